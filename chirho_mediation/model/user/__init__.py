"""A Pyro module that the user wrote, as nodes of the model."""

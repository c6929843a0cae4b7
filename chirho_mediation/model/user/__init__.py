"""A Pyro module that the user wrote, as mechanisms."""

"""From a model and its likelihood to checked posterior draws."""

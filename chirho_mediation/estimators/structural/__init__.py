"""Fitting a structural model, whether of equations or of a user's module."""

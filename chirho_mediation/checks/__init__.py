"""Checks of assumptions against the data."""

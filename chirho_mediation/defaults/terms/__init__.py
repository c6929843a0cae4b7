"""Letting the data shape the default equations: curves, products, levels, scales and noise."""

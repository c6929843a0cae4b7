"""Causal graphs: what they identify, and how. No data and no torch."""

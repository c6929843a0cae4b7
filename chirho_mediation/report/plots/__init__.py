"""Figures, in black, white and grey. Each function returns a matplotlib `Figure`."""

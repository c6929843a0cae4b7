"""Natural effects by cross-fitted influence functions, with no equations."""

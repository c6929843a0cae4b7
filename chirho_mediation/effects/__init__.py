"""Nested counterfactuals from a model and draws, and effects as contrasts of worlds."""

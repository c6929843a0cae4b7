"""Fitting many analyses as one batch of tensors."""

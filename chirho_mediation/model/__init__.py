"""Terms on tensors, one mechanism for each variable, and the structural Pyro module."""

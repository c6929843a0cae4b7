"""The former home of `numerics.regressions`."""

from chirho_mediation.numerics.regressions import linear, logistic, some_rows, with_constant

__all__ = ["linear", "logistic", "some_rows", "with_constant"]

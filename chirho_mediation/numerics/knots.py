"""Where a spline's knots lie, and the natural cubic splines through them."""

import numpy as np
from scipy.interpolate import CubicSpline

RCS_TAIL = 0.05  # of the rows, or half of what lies between two knots if that is less


def knots_of(kind: str, x: np.ndarray, degrees_of_freedom: int) -> np.ndarray:
    """Those of `rcs` leave a tail at each end, so that no far row can bend the curve."""
    if kind == "rcs":
        tail = min(RCS_TAIL, 0.5 / degrees_of_freedom)
        shares = np.linspace(tail, 1 - tail, degrees_of_freedom)
    else:
        shares = np.linspace(0, 1, degrees_of_freedom + 1 if kind == "ns" else degrees_of_freedom - 1)
    knots = _quantiles(np.sort(x), shares)
    return knots if np.diff(knots).all() else _quantiles(np.unique(x), shares)  # the latter for heavy ties


def _quantiles(in_order: np.ndarray, shares: np.ndarray) -> np.ndarray:
    """As `np.quantile`, which takes five times as long as a sort."""
    return np.interp(shares * (len(in_order) - 1), np.arange(len(in_order)), in_order)


def natural_basis(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Return the natural cubic splines that are 1 at one knot and 0 at the others, [knots, rows]."""
    curves = CubicSpline(knots, np.eye(len(knots)), axis=1, bc_type="natural")
    inside = x.clip(knots[0], knots[-1])
    first_slopes, last_slopes = curves(knots[[0, -1]], 1).T
    beyond = x - inside
    return (
        curves(inside)
        + np.outer(first_slopes, beyond.clip(max=0))
        + np.outer(last_slopes, beyond.clip(min=0))
    )

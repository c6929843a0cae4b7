"""Coding levels so that none is the reference."""

from functools import cache

import numpy as np
from scipy.linalg import helmert


@cache
def sum_to_zero(levels: int) -> np.ndarray:
    """Return orthonormal contrasts, [levels, levels - 1].

    Reordering the levels only rotates them, so a spherical prior on their coefficients is the
    same prior under every order.
    """
    return np.ascontiguousarray(-helmert(levels).T)

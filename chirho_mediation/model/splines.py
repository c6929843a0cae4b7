"""Cubic splines, with knots at quantiles, that go on as straight lines beyond the data."""

import numpy as np
import torch
from scipy.interpolate import BSpline, CubicSpline
from torch import Tensor

from chirho_mediation.errors import FormulaError

Breaks = tuple[float, ...]
Pieces = tuple[tuple[float, ...], ...]  # [4, breaks + 1]: each power's coefficient on each piece, cube first


def spline_column(kind: str, x: np.ndarray, freedom: int, column: int) -> tuple[Breaks, Pieces]:
    """Return one basis function. The `freedom` of them, with a constant, span what R's `ns` or `bs` spans."""
    shares = np.linspace(0, 1, freedom + 1 if kind == "ns" else freedom - 1)
    knots = np.quantile(x, shares)
    if len(np.unique(knots)) < len(knots):  # heavy ties
        knots = np.quantile(np.unique(x), shares)
    if len(np.unique(x)) <= freedom:
        raise FormulaError(
            f"{kind}() with df={freedom} needs over {freedom} distinct values; lower df, or use C()"
        )
    unit = np.eye(freedom + 1)[column]
    if kind == "ns":
        curve = CubicSpline(knots, unit, bc_type="natural")
    else:
        curve = BSpline(np.pad(knots, 3, mode="edge"), unit, 3)
    starts = np.insert(knots, 0, knots[0])
    pieces = np.array([curve(starts, 3) / 6, curve(starts, 2) / 2, curve(starts, 1), curve(starts)])
    pieces[:2, [0, -1]] = 0
    return tuple(knots.tolist()), tuple(map(tuple, pieces.tolist()))


def evaluate_spline(x: Tensor, breaks: Breaks, pieces: Pieces) -> Tensor:
    piece = torch.searchsorted(x.new_tensor(breaks), x.contiguous(), right=True)
    beyond = x - x.new_tensor((breaks[0], *breaks))[piece]
    total = x.new_tensor(pieces[0])[piece]
    for coefficients in pieces[1:]:
        total = x.new_tensor(coefficients)[piece].addcmul(total, beyond)
    return total

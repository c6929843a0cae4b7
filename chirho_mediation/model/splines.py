"""Cubic splines, with knots at quantiles, that go on as straight lines beyond the data."""

import numpy as np
import torch
from scipy.interpolate import BSpline, CubicSpline
from torch import Tensor

from chirho_mediation.errors import FormulaError
from chirho_mediation.numerics.knots import knots_of

MAX_SUMMED_KNOTS = 17  # with more, looking each value's piece up is about as fast as summing truncated cubes

Breaks = tuple[float, ...]
Pieces = tuple[tuple[float, ...], ...]  # [4, breaks + 1]: each power's coefficient on each piece, cube first


def spline_column(kind: str, x: np.ndarray, degrees_of_freedom: int, column: int) -> tuple[Breaks, Pieces]:
    """Return one basis function. With a constant, those of `ns` and `bs` span what R's do."""
    distinct = len(np.unique(x))
    # The size of the basis, which spans the constant too.
    functions = degrees_of_freedom if kind == "rcs" else degrees_of_freedom + 1
    if distinct < functions:
        raise FormulaError(
            f"{kind}(..., {degrees_of_freedom}) needs more than {distinct} distinct values; lower it, or use C()"
        )
    knots = knots_of(kind, x, degrees_of_freedom)
    unit = np.eye(functions)[column]
    if kind != "bs":
        curve = CubicSpline(knots, unit, bc_type="natural")
    else:
        curve = BSpline(np.pad(knots, 3, mode="edge"), unit, 3)
    starts = np.insert(knots, 0, knots[0])
    pieces = np.array([curve(starts, 3) / 6, curve(starts, 2) / 2, curve(starts, 1), curve(starts)])
    pieces[:2, [0, -1]] = 0
    return tuple(knots.tolist()), tuple(map(tuple, pieces.tolist()))


def evaluate_spline(x: Tensor, breaks: Breaks, pieces: Pieces) -> Tensor:
    if len(breaks) > MAX_SUMMED_KNOTS:
        return _by_piece(x, breaks, pieces)
    # Add a truncated cube at each inner knot to the first piece.
    cubes, squares, slopes, levels = pieces
    inside = x.clamp(breaks[0], breaks[-1])
    along = inside - breaks[0]
    total = (along * cubes[1]).add_(squares[1]).mul_(along).mul_(along).add_(levels[1])
    total.add_(x.clamp(max=breaks[-1]) - breaks[0], alpha=slopes[0])
    for knot, jump in zip(breaks[1:-1], np.diff(cubes[1:-1]).tolist(), strict=True):
        total.add_((inside - knot).relu_().pow(3), alpha=jump)
    return total.add_((x - breaks[-1]).relu_(), alpha=slopes[-1])


def _by_piece(x: Tensor, breaks: Breaks, pieces: Pieces) -> Tensor:
    piece = torch.searchsorted(x.new_tensor(breaks), x.detach().contiguous())
    along = x - x.new_tensor((breaks[0], *breaks))[piece]
    total, *lower_powers = (coefficients[piece] for coefficients in x.new_tensor(pieces))
    for coefficient in lower_powers:
        total = coefficient.addcmul(total, along)
    return total

"""Cubic splines, with knots at quantiles, that go on as straight lines beyond the data."""

from functools import cached_property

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


class SplineBasis:
    """What all the columns of one spline share at some values, so that each is a short sum."""

    def __init__(self, x: Tensor, breaks: Breaks) -> None:
        self.x = x
        self.breaks = breaks

    def column(self, pieces: Pieces) -> Tensor:
        if len(self.breaks) > MAX_SUMMED_KNOTS:
            piece, along = self._pieces
            total, *lower_powers = (coefficients[piece] for coefficients in self.x.new_tensor(pieces))
            for coefficient in lower_powers:
                total = coefficient.addcmul(total, along)
            return total
        # It is a line that turns at the last knot, a square from the first knot on, and a truncated cube at each.
        cubes, squares, slopes, levels = pieces
        along, up_to_last, past_knots = self._powers
        total = torch.add(along.new_full((), levels[1]), along, alpha=slopes[-1])
        total.add_(up_to_last, alpha=slopes[0] - slopes[-1])
        total.add_(past_knots[0][1], alpha=squares[1])
        for (past, square), jump in zip(past_knots, np.diff(cubes[:-1]).tolist(), strict=True):
            total.addcmul_(past, square, value=jump)
        return total

    @cached_property
    def _powers(self) -> tuple[Tensor, Tensor, list[tuple[Tensor, Tensor]]]:
        """How far each value is from the first knot; that, up to the last knot; and from each knot, with its square."""
        first, *inner, last = self.breaks
        along = self.x - first
        up_to_last = along.clamp(max=last - first)
        past_knots = [up_to_last.relu(), *((up_to_last - (knot - first)).relu_() for knot in inner)]
        return along, up_to_last, [(past, past * past) for past in past_knots]

    @cached_property
    def _pieces(self) -> tuple[Tensor, Tensor]:
        """Each value's piece, and how far along that it lies."""
        x = self.x
        piece = torch.searchsorted(x.new_tensor(self.breaks), x.detach().contiguous())
        return piece, x - x.new_tensor((self.breaks[0], *self.breaks))[piece]

"""Integrating over one latent variable on an even grid that all rows share.

An item with levels then needs one small table for each particle, and a row only adds up the entries of its answers.
A curve in the variable is likewise computed once for all rows.
For a smooth peak the trapezoid rule is all but exact, as long as the peak is not much narrower than the spacing.
"""

from collections.abc import Mapping, Sequence
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from chirho_mediation.model.families.normal import LOG_2
from chirho_mediation.model.measurement import Item
from chirho_mediation.model.node import Parameters

REACH = 6.0  # the grid covers so many sds on each side of every row's mean
MAX_POINTS = 128  # more would cost as much as scoring each row at its own points
MIN_SD = 0.55  # in spacings. The rule's relative error is then 0.5% at most, and at 1 it is 1e-8
MAX_END_SHARE = 1e-3  # of a row's integral, on the two outermost points
MIN_TOTAL = 1e-150  # the gradients divide by its square


class Answers:
    """Which level each row gave to each of a latent variable's items."""

    def __init__(
        self, items: Sequence[Item], values: Mapping[str, Tensor], seen: Mapping[str, Tensor]
    ) -> None:
        """`values` are [rows], and `seen` marks the observed ones, for the items that have gaps."""
        by_kind: dict[tuple, list[Item]] = {}
        for item in items:
            equation = item.equation
            kind = (equation.family_name, equation.link, len(equation.support), equation.is_marker)
            by_kind.setdefault(kind, []).append(item)
        self.items = items
        self.kinds = list(by_kind.values())
        indicators = []
        for equation in (item.equation for kind in self.kinds for item in kind):
            column = values[equation.name]
            is_level = column[:, None] == column.new_tensor(equation.support)
            indicators.append(is_level & seen[equation.name][:, None] if equation.name in seen else is_level)
        self.indicators = torch.cat(indicators, -1)  # [rows, all levels]

    def log_prob(self, parameters: Parameters, latent: Tensor, rows: Tensor) -> Tensor:
        """Map values of the latent variable, [points, 1, ..., 1], to the rows' densities, [points, ..., rows]."""
        tables = []
        for first, *others in self.kinds:
            # Items of one kind differ only in their parameters, so one of them scores them all.
            sites = zip(first.priors, *(item.priors for item in others), strict=True)
            stacked = {alike[0]: torch.stack([parameters[site] for site in alike], -3) for alike in sites}
            equation = first.equation
            values = {equation.of: latent[..., None], equation.name: latent.new_tensor(equation.support)}
            tables.append(first.log_prob(stacked, values).flatten(-2))
        shape = torch.broadcast_shapes(*(table.shape[:-1] for table in tables))
        table = torch.cat([table.expand(*shape, -1) for table in tables], -1)
        return table @ self.indicators[rows].to(table.dtype).T


class GridIntegral(NamedTuple):
    """Each is [..., rows]."""

    log_total: Tensor
    mean: Tensor
    variance: Tensor
    is_sound: Tensor  # the grid is fine enough and wide enough for the row


class Grid:
    def __init__(self, points: Tensor) -> None:
        self.points = points
        self.spacing = points[1] - points[0]
        is_end = (points == points[0]) | (points == points[-1])
        # The powers 0 to 2 of the points, and then a mark for the two ends.
        self.powers = torch.stack([torch.ones_like(points), points, points.square(), is_end.to(points.dtype)])

    @classmethod
    def covering(cls, mean: Tensor, sd: Tensor) -> "Grid | None":
        """Return a grid for peaks like these, both [..., rows], unless it would take too many points."""
        low = (mean - REACH * sd).min()
        high = (mean + REACH * sd).max()
        steps = ((high - low) / sd.min()).item()
        if not steps < MAX_POINTS:
            return None
        return cls(low + (high - low) * low.new_tensor(range(ceil(steps) + 1)) / ceil(steps))

    def integral(self, log_density: Tensor, polynomial: Sequence[Tensor]) -> GridIntegral:
        """Integrate exp(log_density + a quadratic).

        `log_density` is [points, ..., rows], and the three coefficients, from the constant up, are [..., rows].
        """
        *coefficients, first = torch.broadcast_tensors(*polynomial, log_density[0])
        by_point = log_density.expand(-1, *first.shape).flatten(1)
        # In base 2, where the exponential is faster.
        exponents = by_point.addmm(
            self.powers[:3].T, torch.stack(coefficients).flatten(1), beta=1 / LOG_2, alpha=1 / LOG_2
        )
        total, *moments = (self.powers @ exponents.exp2_()).unflatten(1, first.shape)
        has_total = total > MIN_TOTAL
        total = total.clamp(min=MIN_TOTAL)
        mean = moments[0] / total
        variance = moments[1] / total - mean.square()
        is_sound = (
            has_total & (variance > (MIN_SD * self.spacing) ** 2) & (moments[2] < MAX_END_SHARE * total)
        )
        return GridIntegral((total * self.spacing).log(), mean, variance, is_sound)

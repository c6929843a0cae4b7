"""Times to one of several events, with a flexible baseline hazard for each arm and cause.

The hazard is constant within cells of time. Its level there is a fixed shape, taken from the data, times a smooth curve
whose coefficients are fitted, times the row's relative risk, which may differ between a few periods.
"""

from dataclasses import dataclass
from functools import cached_property, reduce
from math import sqrt
from operator import add

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.families.family import DefaultPrior, Family, Traits

SPANS = 6
STEEP = 0.25  # the hazard that builds up in one cell


@dataclass(frozen=True, eq=False)
class Baseline:
    edges: np.ndarray  # [cells + 1]; a cell includes its upper edge
    steps: (
        np.ndarray
    )  # [cells]: where times are tied, how long before its recorded time an event may have come
    periods: np.ndarray  # [cells], from 0
    log_shape: np.ndarray  # [causes, arms, cells]
    basis: np.ndarray  # [causes, curves, cells]

    @property
    def size(self) -> int:
        return self.log_shape[..., 0].size * self.basis.shape[1]

    @property
    def period_edges(self) -> np.ndarray:
        return self.edges[np.r_[0, np.flatnonzero(np.diff(self.periods)) + 1, -1]]

    def cell(self, time: Tensor) -> Tensor:
        return torch.searchsorted(time.new_tensor(self.edges[1:-1]), time.contiguous())

    def earliest(self, time: Tensor) -> Tensor:
        """When an event that is recorded at this time may first have come."""
        return time - time.new_tensor(self.steps)[self.cell(time)]

    def cell_ends(self, start: float, horizon: float) -> list[float]:
        return [start, *self.edges[(start < self.edges) & (self.edges < horizon)].tolist(), horizon]

    def spans(self, start: float, horizon: float) -> list[float]:
        """Return times up to the horizon, between which the causes keep about the same shares."""
        inner = self.edges[1:][(start < self.edges[1:]) & (self.edges[1:] < horizon)]
        even = inner[len(inner) * np.arange(1, SPANS) // SPANS] if len(inner) else inner
        steep = np.exp(self.log_shape).max((0, 1)) * np.diff(self.edges) > STEEP
        times = {*even, *self.period_edges[1:], *self.edges[1:-1][steep[1:] | steep[:-1]]}
        return [*sorted(float(time) for time in times if start < time < horizon), horizon]

    def rates(self, coefficients: Tensor) -> Tensor:
        """Map [..., size] to [..., causes, arms, cells]."""
        curves = coefficients.unflatten(-1, (*self.log_shape.shape[:2], -1)) @ coefficients.new_tensor(
            self.basis
        )
        return (curves + curves.new_tensor(self.log_shape)).exp()


def hazard_score(hazard: Tensor) -> Tensor:
    """The noise of a time by which this much hazard has built up, within 8 sds. `erfinv` is faster than `ndtri`."""
    return (1 - 2 * (-hazard).exp()).clamp(-1 + 1e-15, 1 - 1e-15).erfinv() * sqrt(2)


@dataclass(eq=False, kw_only=True)
class FlexibleHazard(Family):
    baseline: Baseline
    rates: Tensor  # [..., 1, causes, arms, cells]
    arm: Tensor
    risks: list[list[Tensor]]  # for each cause, those of each period, or one for all

    name = "flexible_hazard"
    links = ("log",)
    traits = Traits(positive=True, survival=True)
    accepts = "times from 0"

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        return y >= 0

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(0.0, 2.5)

    def cause_hazards(self, time: Tensor) -> list[Tensor]:
        return self._hazards(time)[0]

    def cumulative_hazard(self, time: Tensor) -> Tensor:
        return reduce(add, self.cause_hazards(time))

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_prob_censored(y, y.new_ones(1))

    def log_prob_censored(self, y: Tensor, event: Tensor) -> Tensor:
        """A tied time stands for the step that ends in it, as for Kaplan and Meier. It is scored per unit of time."""
        cumulative, rates = self._hazards(y, with_rates=True)
        own = rates[0]
        for number, rate in enumerate(rates[1:], 2):
            own = rate.where(event == number, own)
        density = own.log()
        if self.baseline.steps.any():
            within = (reduce(add, rates) * y.new_tensor(self.baseline.steps)[self.baseline.cell(y)]).clamp(
                min=1e-12
            )
            density = density + within + (-(-within).expm1() / within).log()
        return density * (event > 0) - reduce(add, cumulative)

    def value(self, noise: Tensor) -> Tensor:
        """Past the last cell its hazard goes on."""
        edges, left = self.baseline.edges, -torch.special.log_ndtr(-noise)
        time = left.new_full((), edges[0])
        for end, width in zip(edges[1:], [*np.diff(edges)[:-1], np.inf], strict=True):
            rate = reduce(add, self._hazards(left.new_full((1,), end), with_rates=True)[1])
            lasts = (left / rate).clamp(0, width)
            time, left = time + lasts, left - lasts * rate
        return time.clamp(min=0)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        high = hazard_score(self.cumulative_hazard(y))
        return hazard_score(
            self.cumulative_hazard(self.baseline.earliest(y))
        ) if self.baseline.steps.any() else high, high

    @cached_property
    def _tables(self) -> list[list[tuple[Tensor, Tensor]]]:
        """For each of `risks`, the baseline's integral up to each cell and its rate there, [..., arms x cells]."""
        found, baseline = [], self.baseline
        for rates, risks in zip(self.rates.squeeze(-4).unbind(-3), self.risks, strict=True):
            own = (
                [rates]
                if len(risks) == 1
                else [rates * rates.new_tensor(baseline.periods == p) for p in range(len(risks))]
            )
            areas = [x * x.new_tensor(np.diff(baseline.edges)) for x in own]
            found.append(
                [
                    ((area.cumsum(-1) - area).flatten(-2), x.flatten(-2))
                    for area, x in zip(areas, own, strict=True)
                ]
            )
        return found

    def _hazards(self, time: Tensor, with_rates: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """Return each cause's cumulative hazard and, if asked, its hazard."""
        cell, cumulative, rates = self.baseline.cell(time), [], []
        index, into = (
            self.arm * len(self.baseline.steps) + cell,
            (time - time.new_tensor(self.baseline.edges)[cell]).clamp(min=0),
        )
        for tables, risks in zip(self._tables, self.risks, strict=True):
            picked = [
                (_pick(before, index), _pick(rate, index), risk)
                for (before, rate), risk in zip(tables, risks, strict=True)
            ]
            cumulative.append(
                reduce(add, (before.addcmul(rate, into) * risk for before, rate, risk in picked))
            )
            rates += [reduce(add, (rate * risk for _, rate, risk in picked))] if with_rates else []
        return cumulative, rates


def _pick(table: Tensor, index: Tensor) -> Tensor:
    """Map a table [..., any] and an index [..., rows] to [..., rows]."""
    if index.dim() == 1:
        return table.index_select(-1, index)
    shape = np.broadcast_shapes(index.shape[:-1], table.shape[:-1])
    return table.expand(*shape, -1).gather(-1, index.expand(*shape, -1))

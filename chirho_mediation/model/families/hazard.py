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

from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior, Family, Traits
from chirho_mediation.model.families.normal import LOG_2

# Stands for a length of time or a relative risk of 0, so that their product is a number to divide by.
_NEGLIGIBLE = 1e-100


@dataclass(frozen=True, eq=False)
class Baseline:
    edges: np.ndarray  # [cells + 1]; a cell includes its upper edge
    # [cells]: where times are tied, how long before its recorded time an event may have come
    steps: np.ndarray
    periods: np.ndarray  # [cells], from 0
    log_shape: np.ndarray  # [causes, arms, cells]
    basis: np.ndarray  # [causes, curves, cells]

    @property
    def size(self) -> int:
        """The number of coefficients: one for each cause, arm and curve."""
        return self.log_shape[..., 0].size * self.basis.shape[1]

    @property
    def period_edges(self) -> np.ndarray:
        return self.edges[np.r_[0, np.flatnonzero(np.diff(self.periods)) + 1, -1]]

    def cell(self, time: Tensor) -> Tensor:
        """Return the cell of each time, in the shape of `time`."""
        return torch.searchsorted(time.new_tensor(self.edges[1:-1]), time.contiguous())

    def earliest(self, time: Tensor) -> Tensor:
        """Return the earliest that an event recorded at each time may have come, in the shape of `time`."""
        return time - time.new_tensor(self.steps)[self.cell(time)]

    def edges_between(self, start: float, end: float) -> list[float]:
        return self.edges[(start < self.edges) & (self.edges < end)].tolist()

    def rates(self, coefficients: Tensor) -> Tensor:
        """Map [..., size] to [..., causes, arms, cells]."""
        causes, arms, _ = self.log_shape.shape
        by_curve = coefficients.unflatten(-1, (causes, arms, -1))
        curves = by_curve @ coefficients.new_tensor(self.basis)
        return (curves + curves.new_tensor(self.log_shape)).exp()


def hazard_score(hazard: Tensor) -> Tensor:
    """Map a cumulative hazard, of any shape, to the noise of the time at which it is reached, within 8 sds."""
    # `erfinv` is faster than `ndtri`, and `exp2` than `exp`.
    twice_survival = torch.rsub(hazard, 1, alpha=1 / LOG_2).exp2()
    return (1 - twice_survival).clamp(-1 + 1e-15, 1 - 1e-15).erfinv() * sqrt(2)


@dataclass(eq=False, kw_only=True)
class FlexibleHazard(Family):
    baseline: Baseline
    rates: Tensor  # [..., 1, causes, arms, cells]
    arm: Tensor
    risks: list[list[Tensor]]  # relative risks, [..., rows]: for each cause, one a period or one for all

    name = "flexible_hazard"
    links = ("log",)
    traits = Traits(positive=True, survival=True)
    accepts = "times from 0"

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        return y >= 0

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(0.0, PRIOR_SPREAD)

    def cause_hazards(self, time: Tensor) -> list[Tensor]:
        return self._hazards(time)[0]

    def cumulative_hazard(self, time: Tensor) -> Tensor:
        return reduce(add, self.cause_hazards(time))

    def log_survival_ratios(self, start: float, end: float) -> list[Tensor]:
        """Return minus the hazard of each cause that builds up between two times in one cell, each [..., rows]."""
        edges = self.baseline.edges
        cell = np.searchsorted(edges[1:-1], end)
        period = self.baseline.periods[cell]
        length = max(end - max(start, edges[0]), _NEGLIGIBLE)
        return [
            _pick(rates[cell] * -length, self.arm) * risks[min(period, len(risks) - 1)]
            for rates, risks in zip(self._rates_by_cell, self._positive_risks, strict=True)
        ]

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_prob_censored(y, y.new_ones(1))

    def log_prob_censored(self, y: Tensor, event: Tensor) -> Tensor:
        """As for Kaplan and Meier, a tied time stands for the step that ends in it. It is scored per unit of time."""
        cumulative, rates = self._hazards(y, with_rates=True)
        rate_of_cause = rates[0]
        for cause, rate in enumerate(rates[1:], start=2):
            rate_of_cause = rate.where(event == cause, rate_of_cause)
        log_rate = rate_of_cause.log()
        if self.baseline.steps.any():
            step = y.new_tensor(self.baseline.steps)[self.baseline.cell(y)]
            in_step = (reduce(add, rates) * step).clamp(min=1e-12)  # the hazard that builds up in it
            log_rate = log_rate + in_step + (-(-in_step).expm1() / in_step).log()
        return log_rate * (event > 0) - reduce(add, cumulative)

    def value(self, noise: Tensor) -> Tensor:
        """Go through the cells until the hazard that the noise stands for has built up. The last cell has no end."""
        edges = self.baseline.edges
        widths = [*np.diff(edges)[:-1], np.inf]
        hazard_left = -torch.special.log_ndtr(-noise)
        time = hazard_left.new_full((), edges[0])
        for end, width in zip(edges[1:], widths, strict=True):
            rate = reduce(add, self._hazards(hazard_left.new_full((1,), end), with_rates=True)[1])
            time_in_cell = (hazard_left / rate).clamp(0, width)
            time = time + time_in_cell
            hazard_left = hazard_left - time_in_cell * rate
        return time.clamp(min=0)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        high = hazard_score(self.cumulative_hazard(y))
        if not self.baseline.steps.any():
            return high, high
        low = hazard_score(self.cumulative_hazard(self.baseline.earliest(y)))
        return low, high

    @cached_property
    def _rates_by_cell(self) -> list[tuple[Tensor, ...]]:
        """For each cause and cell, [..., arms]."""
        return [rates.unbind(-1) for rates in self.rates.squeeze(-4).unbind(-3)]

    @cached_property
    def _positive_risks(self) -> list[list[Tensor]]:
        return [[risk.clamp(_NEGLIGIBLE, 1 / _NEGLIGIBLE) for risk in risks] for risks in self.risks]

    @cached_property
    def _tables(self) -> list[list[tuple[Tensor, Tensor]]]:
        """For each of `risks`, the baseline's integral up to each cell and its rate there, [..., arms x cells]."""
        by_cause = self.rates.squeeze(-4).unbind(-3)
        return [
            self._cause_tables(rates, len(risks)) for rates, risks in zip(by_cause, self.risks, strict=True)
        ]

    def _cause_tables(self, rates: Tensor, periods: int) -> list[tuple[Tensor, Tensor]]:
        """`rates` is [..., arms, cells]. Each period's table has the rate 0 outside that period."""
        if periods == 1:
            by_period = [rates]
        else:
            by_period = [
                rates * rates.new_tensor(self.baseline.periods == period) for period in range(periods)
            ]
        widths = rates.new_tensor(np.diff(self.baseline.edges))
        tables = []
        for period_rates in by_period:
            area = period_rates * widths
            area_before = area.cumsum(-1) - area
            tables.append((area_before.flatten(-2), period_rates.flatten(-2)))
        return tables

    def _hazards(self, time: Tensor, with_rates: bool = False) -> tuple[list[Tensor], list[Tensor]]:
        """Return each cause's cumulative hazard and, if asked, its hazard, each [..., rows]."""
        cell = self.baseline.cell(time)
        index = self.arm * len(self.baseline.steps) + cell
        time_in_cell = (time - time.new_tensor(self.baseline.edges)[cell]).clamp(min=0)
        cumulative = []
        rates = []
        for tables, risks in zip(self._tables, self.risks, strict=True):
            picked = [
                (_pick(before, index), _pick(rate, index), risk)
                for (before, rate), risk in zip(tables, risks, strict=True)
            ]
            by_period = (before.addcmul(rate, time_in_cell) * risk for before, rate, risk in picked)
            cumulative.append(reduce(add, by_period))
            if with_rates:
                rates.append(reduce(add, (rate * risk for _, rate, risk in picked)))
        return cumulative, rates


def _pick(table: Tensor, index: Tensor) -> Tensor:
    """Map a table [..., any] and an index [..., rows] to [..., rows]."""
    if index.dim() <= 1:
        return table.index_select(-1, index)
    shape = np.broadcast_shapes(index.shape[:-1], table.shape[:-1])
    return table.expand(*shape, -1).gather(-1, index.expand(*shape, -1))

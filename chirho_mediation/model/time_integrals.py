"""Integrals over time under a flexible hazard, taken cell by cell: the restricted mean and the cumulative incidence.

Each goes on from the last edge that it reached, so rising horizons cost one pass over the cells in all.
"""

from collections.abc import Callable
from functools import reduce
from operator import add
from typing import NamedTuple

from torch import Tensor

from chirho_mediation.model.families.hazard import FlexibleHazard
from chirho_mediation.model.families.normal import TINY

Survival = Callable[[float], Tensor]  # maps a time to [..., rows]


class Reached(NamedTuple):
    time: float
    survival: Tensor  # [..., rows]
    total: Tensor


class TimeIntegral:
    """The area under survival from `start` on or, with a `cause`, that cause's share of the loss of survival."""

    def __init__(self, family: FlexibleHazard, start: float, survival: Tensor, cause: int | None) -> None:
        """`survival` is that at the start, [..., rows]."""
        self.family = family
        self.cause = cause
        self.first = Reached(start, survival, survival.new_zeros(()))
        self.reached = self.first  # at an edge
        self.latest = self.first  # at a horizon

    def up_to(self, horizon: float, survival: Survival | None) -> Reached:
        """Return survival at the horizon and the integral up to it.

        Survival falls exponentially within a cell. It does so at the family's hazard, or else to what `survival` says.
        """
        if horizon == self.latest.time:
            return self.latest
        if horizon < self.reached.time:
            self.reached = self.first
        for edge in self.family.baseline.edges_between(self.reached.time, horizon):
            self.reached = self._step(edge, survival)
        self.latest = self._step(horizon, survival)
        return self.latest

    def _step(self, end: float, survival: Survival | None) -> Reached:
        """Go on to a time in the next cell."""
        start, before, total = self.reached
        needs_hazards = survival is None or self.cause is not None
        by_cause = self.family.log_survival_ratios(start, end) if needs_hazards else []
        if survival is None:
            log_ratio = reduce(add, by_cause)
            change = log_ratio.expm1().mul_(before)
            after = before + change
        else:
            after = survival(end).clamp_(min=TINY)
            change = (after - before).clamp_(max=-TINY)
            log_ratio = reduce(add, by_cause) if by_cause else (change / after).neg_().log1p_().neg_()
        if self.cause is not None:
            return Reached(end, after, total.addcdiv(change * by_cause[self.cause], log_ratio, value=-1))
        # The mean of an exponential is the logarithmic mean of its ends.
        return Reached(end, after, total.addcdiv(change, log_ratio, value=end - start))

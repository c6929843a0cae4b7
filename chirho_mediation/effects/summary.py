"""Summing up the draws of an effect, in any number of analyses at once."""

from dataclasses import dataclass, replace
from math import isnan, sqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.effects.effect import FIGURES, Effect
from chirho_mediation.effects.keys import Key, Kind
from chirho_mediation.effects.world import Estimand
from chirho_mediation.model.chunks import in_order
from chirho_mediation.numerics.rubin import imputation_error, widening


class Precision(NamedTuple):
    """What an interval and a Monte Carlo error depend on, besides the draws."""

    level: float
    effective: Tensor  # how many independent draws they are worth, [analyses]
    imputations: int = 1  # how many imputations the draws pool

    @classmethod
    def of_one(cls, level: float, effective: float, imputations: int = 1) -> "Precision":
        return cls(level, torch.tensor([effective], dtype=torch.float64, device="cpu"), imputations)


class Caveat(NamedTuple):
    """Why an effect's figures should not be interpreted."""

    holds: Tensor  # [analyses]
    reason: str


@dataclass(frozen=True, eq=False)
class Effects:
    """One effect in each of several analyses. `Effect` describes the fields that the two share."""

    key: Key
    title: str
    definition: str
    draws: Tensor  # [analyses, draws]
    figures: Tensor  # [analyses, FIGURES], with NaN for one that does not exist
    simulation_error: Tensor  # as a share of the sd, [analyses]
    precision: Precision
    is_ratio: bool = False
    is_excess: bool = False
    caveats: tuple[Caveat, ...] = ()

    def figure(self, name: str) -> Tensor:
        return self.figures[:, FIGURES.index(name)]

    @property
    def sign(self) -> Tensor:
        """1 or -1 where the interval of a difference lies on that side of 0, and otherwise 0."""
        return (self.figure("lower") > 0).int() - (self.figure("upper") < 0).int()

    @property
    def is_ruled_out(self) -> Tensor:
        no_effect = 1 if self.is_ratio else 0
        return (self.figure("sd") == 0) & (self.figure("mean") == no_effect)

    @property
    def is_meaningful(self) -> Tensor:
        meaningful = torch.ones_like(self.simulation_error, dtype=torch.bool)
        for caveat in self.caveats:
            meaningful = meaningful & ~caveat.holds
        return meaningful

    def tagged(self, kind: Kind, text: str) -> "Effects":
        return replace(self, key=self.key.tagged(kind, text)) if text else self

    def with_caveat(self, holds: Tensor | bool, reason: str) -> "Effects":
        """Add a caveat. In the analyses where it `holds`, [analyses], it replaces any earlier one."""
        if holds is False:
            return self
        holds = torch.ones_like(self.simulation_error, dtype=torch.bool) & holds
        others = (Caveat(caveat.holds & ~holds, caveat.reason) for caveat in self.caveats)
        return replace(self, caveats=(*others, Caveat(holds, reason)))

    def of_analysis(self, number: int = 0) -> Effect:
        mean, median, sd, lower, upper, mcse = (
            None if isnan(x) else x for x in self.figures[number].tolist()
        )
        reasons = [caveat.reason for caveat in self.caveats if caveat.holds[number]]
        return Effect(
            key=self.key,
            title=self.title,
            definition=self.definition,
            draws=self.draws[number].cpu().numpy(),
            mean=mean,
            median=median,
            sd=sd,
            lower=lower,
            upper=upper,
            mcse=mcse,
            caveat=", and ".join(reasons) or None,
            is_ratio=self.is_ratio,
            simulation_error=self.simulation_error[number].item(),
            is_excess=self.is_excess,
            imputations=1 if self.key.is_proportion else self.precision.imputations,
        )


def summarised(
    named: Estimand | Effect | Effects,
    draws: Tensor,
    precision: Precision,
    error: Tensor | float = 0.0,
    is_ratio: bool = False,
) -> Effects:
    """Sum up draws, [analyses, draws]. `error` is their simulation error, as a share of the posterior sd."""
    level, effective, imputations = precision
    mean = draws.mean(-1, keepdim=True)
    # The origin is as near to no effect as the draws come, so that rounding moves no interval's end across it.
    no_effect = torch.full_like(mean, 1 if is_ratio else 0)
    origin = no_effect.clamp(draws.amin(-1, keepdim=True), draws.amax(-1, keepdim=True))
    ordered = sorted_draws(draws - origin)
    lower, median, upper = (quantiles(ordered, interval_ranks(level, draws)) + origin).unbind(-1)
    varies = ordered[:, 0] < ordered[:, -1]
    sd = varies * (draws - mean).norm(dim=-1) / sqrt(max(draws.shape[-1] - 1, 1))
    error = varies * torch.ones_like(sd) * error

    squared_error = 1 / effective + error.square()
    if imputations > 1:
        additive = (draws.log() if is_ratio else draws).cpu().numpy()
        squared_error = squared_error + draws.new_tensor(imputation_error(additive, imputations)).square()
        factor = draws.new_tensor(widening(additive, level, imputations)[:, 0])
        lower = _widened(lower, median, factor, is_ratio)
        upper = _widened(upper, median, factor, is_ratio)
    figures = torch.stack([mean[:, 0], median, sd, lower, upper, sd * squared_error.sqrt()], -1)
    return Effects(named.key, named.title, named.definition, draws, figures, error, precision, is_ratio)


def summarise(
    named: Estimand | Effect,
    draws: np.ndarray,
    level: float,
    effective: float,
    error: float = 0.0,
    imputations: int = 1,
) -> Effect:
    """Sum up the draws of one analysis, [draws]. If `named` is an effect, its scale and imputations are kept."""
    is_ratio = isinstance(named, Effect) and named.is_ratio
    imputations = named.imputations if isinstance(named, Effect) else imputations
    precision = Precision.of_one(level, effective, imputations)
    return summarised(named, torch.from_numpy(np.array([draws])), precision, error, is_ratio).of_analysis()


def sorted_draws(draws: Tensor) -> Tensor:
    """Sort [analyses, draws] that lie about 0. A stack's need only single precision, which sorts twice as fast."""
    return in_order(draws.float() if len(draws) > 1 else draws)


def interval_ranks(level: float, like: Tensor) -> Tensor:
    """Return the probabilities of the lower end, the median and the upper end, [analyses, 3]."""
    return like.new_tensor([(1 - level) / 2, 0.5, (1 + level) / 2]).expand(len(like), -1)


def quantiles(ordered: Tensor, ranks: Tensor) -> Tensor:
    """Interpolate sorted draws, [analyses, draws], at ranks from 0 to 1, [analyses, ranks]."""
    last = ordered.shape[-1] - 1
    places = ranks * last
    below = ordered.gather(-1, places.long()).double()
    above = ordered.gather(-1, (places.long() + 1).clamp(max=last)).double()
    return below.lerp(above, places % 1)


def _widened(end: Tensor, median: Tensor, factor: Tensor, is_ratio: bool) -> Tensor:
    """Move an interval's end `factor` times as far from the median, on the log scale if a ratio. All are [analyses]."""
    return median * (end / median) ** factor if is_ratio else median.lerp(end, factor)

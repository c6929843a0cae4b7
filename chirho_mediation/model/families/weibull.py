"""A time to an event, as an accelerated failure time model: the linear predictor is the log of its scale."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior, Parameter, Positive, Traits
from chirho_mediation.model.families.hazard import hazard_score
from chirho_mediation.model.families.normal import TINY


@dataclass(eq=False, kw_only=True)
class Weibull(Positive):
    shape: Tensor

    name = "weibull"
    traits = Traits(positive=True, survival=True)
    parameters = (Parameter("shape"),)
    accepts = "times above 0"

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(np.log(y.mean()), PRIOR_SPREAD, {"shape": (0.0, 1.5)})

    def log_prob(self, y: Tensor) -> Tensor:
        return self.log_prob_censored(y, y.new_ones(1))

    def log_prob_censored(self, y: Tensor, event: Tensor) -> Tensor:
        log_cumulative_hazard = (y.log() - self.eta) * self.shape
        return event * (log_cumulative_hazard + (self.shape.log() - y.log())) - log_cumulative_hazard.exp()

    def value(self, noise: Tensor) -> Tensor:
        cumulative_hazard = -torch.special.log_ndtr(-noise)
        return self.eta.addcdiv(cumulative_hazard.log(), self.shape).exp()

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        z = hazard_score(self.cumulative_hazard(y))
        return z, z

    @property
    def mean(self) -> Tensor:
        return (self.eta + (1 + 1 / self.shape).lgamma()).exp()

    def cumulative_hazard(self, time: Tensor) -> Tensor:
        typical, risk = self._relative_risk
        return ((time.clamp(min=TINY).log() - typical) * self.shape).exp() * risk

    @cached_property
    def _relative_risk(self) -> tuple[Tensor, Tensor]:
        """Return a typical log scale, and each row's risk relative to it, [..., rows], which is the same at all times.

        Taking it against a typical scale means that no unit of time can overflow it.
        """
        typical = self.eta.detach().nanmean()
        return typical, ((typical - self.eta) * self.shape).exp()

"""Overdispersed counts, with variance mean + dispersion x mean^2."""

from dataclasses import dataclass

import numpy as np
from scipy.special import betainc
from torch import Tensor
from torch.nn.functional import softplus

from chirho_mediation.model.families.counts import CountFamily
from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior, Parameter
from chirho_mediation.model.families.special import SOFTPLUS_LINEAR_FROM, on_host


@dataclass(eq=False, kw_only=True)
class NegativeBinomial(CountFamily):
    dispersion: Tensor

    name = "negative_binomial"
    parameters = (Parameter("dispersion"),)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(np.log(y.mean()), PRIOR_SPREAD, {"dispersion": (np.log(0.3), 2.0)})

    def log_prob(self, y: Tensor) -> Tensor:
        size = 1 / self.dispersion
        log_odds = self.eta + self.dispersion.log()
        log_coefficient = (y + size).lgamma() - size.lgamma() - (y + 1).lgamma()
        return (
            log_coefficient + y * log_odds - (y + size) * softplus(log_odds, threshold=SOFTPLUS_LINEAR_FROM)
        )

    def tail(self, y: Tensor, upper: bool) -> Tensor:
        size = 1 / self.dispersion
        mean = self.mean
        if upper:
            return on_host(betainc, y + 1, size, mean / (size + mean))
        return on_host(betainc, size, y + 1, size / (size + mean))

    @property
    def variance(self) -> Tensor:
        return self.mean + self.dispersion * self.mean.square()

"""Successes in a known number of trials, with a logit link for the chance of each."""

from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
from scipy.special import betainc, logit
from torch import Tensor

from chirho_mediation.model.families.counts import CountFamily
from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior, Traits
from chirho_mediation.model.families.normal import ENDLESS
from chirho_mediation.model.families.special import on_host


@dataclass(eq=False, kw_only=True)
class Binomial(CountFamily):
    trials: Tensor

    name = "binomial"
    links = ("logit",)
    traits = Traits(counts=True, positive=True, trials=True)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        """`y` is in units of the mean number of trials."""
        return DefaultPrior(logit(np.clip(y.mean(), 1e-4, 1 - 1e-4)), PRIOR_SPREAD)

    def log_prob(self, y: Tensor) -> Tensor:
        binomial = dist.Binomial(self.trials, logits=self.eta, validate_args=False)
        density = binomial.log_prob(y.minimum(self.trials))
        return density.where(y <= self.trials, -ENDLESS)

    def tail(self, y: Tensor, upper: bool) -> Tensor:
        failures = (self.trials - y).clamp(min=1)
        if upper:
            return on_host(betainc, y + 1, failures, self.eta.sigmoid()).where(y < self.trials, 0.0)
        return on_host(betainc, failures, y + 1, (-self.eta).sigmoid()).where(y < self.trials, 1.0)

    @property
    def mean(self) -> Tensor:
        return self.trials * self.eta.sigmoid()

    @property
    def variance(self) -> Tensor:
        return self.mean * (-self.eta).sigmoid()

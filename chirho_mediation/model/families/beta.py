"""A proportion, with a logit link for its mean and variance mean x (1 - mean) / (1 + precision)."""

from dataclasses import dataclass

import numpy as np
import pyro.distributions as dist
from scipy import special
from torch import Tensor

from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior, Family, Parameter, Traits
from chirho_mediation.model.families.normal import TINY, normal_cdf, normal_score
from chirho_mediation.model.families.special import on_host


@dataclass(eq=False, kw_only=True)
class Beta(Family):
    precision: Tensor

    name = "beta"
    links = ("logit",)
    traits = Traits(positive=True)
    parameters = (Parameter("precision"),)
    accepts = "numbers above 0 and below 1"

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        return (y > 0) & (y < 1)

    @staticmethod
    def linearised(y: Tensor) -> Tensor:
        return y.logit()

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        precision = y.mean() * (1 - y.mean()) / y.var() - 1
        return DefaultPrior(special.logit(y.mean()), PRIOR_SPREAD, {"precision": (np.log(precision), 3.0)})

    @property
    def _shapes(self) -> tuple[Tensor, Tensor]:
        return self.precision * self.mean, self.precision * (-self.eta).sigmoid()

    def log_prob(self, y: Tensor) -> Tensor:
        return dist.Beta(*self._shapes, validate_args=False).log_prob(y)

    def value(self, noise: Tensor) -> Tensor:
        quantile = on_host(special.betaincinv, *self._shapes, normal_cdf(noise))
        return quantile.clamp(TINY, 1 - 1e-16)  # rounding must not give exactly 0 or 1

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        a, b = self._shapes
        z = normal_score(on_host(special.betainc, a, b, y), on_host(special.betainc, b, a, 1 - y))
        return z, z

    @property
    def mean(self) -> Tensor:
        return self.eta.sigmoid()

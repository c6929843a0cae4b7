"""A positive variable with a log link for its mean, and a constant coefficient of variation."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior, Parameter, Positive
from chirho_mediation.model.families.normal import normal_score
from chirho_mediation.model.families.special import gamma_quantile, gamma_tails


@dataclass(eq=False, kw_only=True)
class Gamma(Positive):
    shape: Tensor

    name = "gamma"
    parameters = (Parameter("shape"),)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(np.log(y.mean()), PRIOR_SPREAD, {"shape": (2 * np.log(y.mean() / y.std()), 3.0)})

    def log_prob(self, y: Tensor) -> Tensor:
        shape = self.shape
        log_ratio = y.log() - self.eta
        return shape * (log_ratio - log_ratio.exp()) + (shape * shape.log() - shape.lgamma()) - y.log()

    def value(self, noise: Tensor) -> Tensor:
        return self.mean / self.shape * gamma_quantile(self.shape, noise)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        z = normal_score(*gamma_tails(self.shape, y * self.shape / self.mean))
        return z, z

    @property
    def mean(self) -> Tensor:
        return self.eta.exp()

"""A positive variable whose logarithm is gaussian. Effects are on its mean, in its own units."""

import numpy as np
from torch import Tensor

from chirho_mediation.model.families.family import DefaultPrior, Positive, Traits
from chirho_mediation.model.families.gaussian import Gaussian


class LogNormal(Positive, Gaussian):
    name = "lognormal"
    links = ("log",)
    traits = Traits(positive=True, normal=True)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return Gaussian.default_prior(np.log(y), link)

    def log_prob(self, y: Tensor) -> Tensor:
        return super().log_prob(y.log()) - y.log()

    def value(self, noise: Tensor) -> Tensor:
        return super().value(noise).exp()

    @property
    def mean(self) -> Tensor:
        return (self.eta + 0.5 * self.sd.square()).exp()

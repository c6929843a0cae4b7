"""A normal variable around its linear predictor."""

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from chirho_mediation.model.families.family import DefaultPrior, Family, Parameter, Traits
from chirho_mediation.model.families.normal import HALF_LOG_TAU


@dataclass(eq=False, kw_only=True)
class Gaussian(Family):
    sd: Tensor

    name = "gaussian"
    links = ("identity",)
    traits = Traits(normal=True)
    parameters = (Parameter("sd"),)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(y.mean(), 5 * y.std(), {"sd": (np.log(y.std()), 5.0)})

    def log_prob(self, y: Tensor) -> Tensor:
        return (y - self.eta).square() * (-0.5 / self.sd.square()) - (self.sd.log() + HALF_LOG_TAU)

    def value(self, noise: Tensor) -> Tensor:
        return self.eta.addcmul(self.sd, noise)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        z = (self.linearised(y) - self.eta) / self.sd
        return z, z

    @property
    def mean(self) -> Tensor:
        return self.eta

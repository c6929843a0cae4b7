"""A normal variable around its linear predictor. The extra parameter is the log of its sd."""

from math import log

import numpy as np
from torch import Tensor

from chirho_mediation.families.base import Defaults, Family
from chirho_mediation.families.normal import HALF_LOG_TAU


class Gaussian(Family):
    name = "gaussian"
    links = ("identity",)

    @property
    def extra_names(self) -> tuple[str, ...]:
        return ("sd",)

    def defaults(self, y: np.ndarray) -> Defaults:
        return Defaults(np.array([y.mean()]), 5 * y.std(), (log(y.std()),), (5.0,))

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        log_sd = extra[..., 0]
        return (y - eta[..., 0]).square() * (-0.5 * (-2 * log_sd).exp()) - (log_sd + HALF_LOG_TAU)

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        return eta[..., 0].addcmul(extra[..., 0].exp(), noise[..., 0])

    def noise_range(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        z = (self.linearised(y) - eta[..., 0]) * (-extra[..., 0]).exp()
        return z, z

    def mean(self, eta: Tensor, extra: Tensor) -> Tensor:
        return eta[..., 0]

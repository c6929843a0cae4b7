"""A normal variable around its linear predictor. The extra parameter is the log of its sd."""

from math import log, pi

import numpy as np
from torch import Tensor

from chirho_mediation.families.base import Defaults, Family

HALF_LOG_TAU = 0.5 * log(2 * pi)


class Gaussian(Family):
    name = "gaussian"
    links = ("identity",)

    @property
    def extras(self) -> int:
        return 1

    def defaults(self, y: np.ndarray) -> Defaults:
        return Defaults(np.array([y.mean()]), 5 * y.std(), (log(y.std()),), (5.0,))

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        log_sd = extra[..., 0]
        return (y - eta[..., 0]).square() * (-0.5 * (-2 * log_sd).exp()) - (log_sd + HALF_LOG_TAU)

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        return eta[..., 0].addcmul(extra[..., 0].exp(), noise[..., 0])

    def mean(self, eta: Tensor, extra: Tensor) -> Tensor:
        return eta[..., 0]

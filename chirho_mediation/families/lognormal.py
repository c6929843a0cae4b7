"""A positive variable whose logarithm is gaussian. Effects are on its mean, in its own units."""

import numpy as np
from torch import Tensor

from chirho_mediation.families.base import Defaults
from chirho_mediation.families.gaussian import Gaussian
from chirho_mediation.families.positive import Positive


class LogNormal(Positive, Gaussian):
    name = "lognormal"
    links = ("log",)

    def defaults(self, y: np.ndarray) -> Defaults:
        return super().defaults(np.log(y))

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        return super().log_prob(eta, extra, y.log()) - y.log()

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        return super().value(eta, extra, noise).exp()

    def mean(self, eta: Tensor, extra: Tensor) -> Tensor:
        return (eta[..., 0] + 0.5 * (2 * extra[..., 0]).exp()).exp()

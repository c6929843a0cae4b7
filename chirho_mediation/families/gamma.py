"""A positive variable with a log link for its mean, and a constant coefficient of variation."""

from math import log

import numpy as np
from torch import Tensor

from chirho_mediation.families.base import Defaults
from chirho_mediation.families.normal import normal_score
from chirho_mediation.families.positive import Positive
from chirho_mediation.families.special import gamma_quantile, gamma_tails


class Gamma(Positive):
    name = "gamma"

    @property
    def extra_names(self) -> tuple[str, ...]:
        return ("shape",)

    def defaults(self, y: np.ndarray) -> Defaults:
        return Defaults(np.log([y.mean()]), 2.5, (2 * log(y.mean() / y.std()),), (3.0,))

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        shape, log_ratio = extra[..., 0].exp(), y.log() - eta[..., 0]
        return shape * (log_ratio - log_ratio.exp()) + (shape * extra[..., 0] - shape.lgamma()) - y.log()

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        return (eta[..., 0] - extra[..., 0]).exp() * gamma_quantile(extra[..., 0].exp(), noise[..., 0])

    def noise_range(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        z = normal_score(*gamma_tails(extra[..., 0].exp(), y * (extra[..., 0] - eta[..., 0]).exp()))
        return z, z

    def mean(self, eta: Tensor, extra: Tensor) -> Tensor:
        return eta[..., 0].exp()

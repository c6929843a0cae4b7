"""A variable with two levels: the second occurs when the linear predictor plus latent noise is positive."""

import numpy as np
from torch import Tensor

from chirho_mediation.families.base import Defaults, Family
from chirho_mediation.families.links import LATENTS
from chirho_mediation.families.normal import ENDLESS


class Bernoulli(Family):
    name = "bernoulli"
    links = ("logit", "probit")
    has_levels = True
    accepts = "two values"

    def supports(self, y: np.ndarray) -> np.ndarray:
        commonest = np.argsort(-np.bincount(y.astype(int)), kind="stable")[:2]
        return np.isin(y, commonest)

    def defaults(self, y: np.ndarray) -> Defaults:
        latent = LATENTS[self.link]
        return Defaults(latent.quantile(np.array([y.mean()])), latent.prior_spread)

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        return LATENTS[self.link].log_cdf(eta[..., 0] * (2 * y - 1))

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        return (eta[..., 0] > -LATENTS[self.link].from_normal(noise[..., 0])).to(eta.dtype)

    def noise_range(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        threshold = LATENTS[self.link].to_normal(-eta[..., 0])
        return threshold.where(y == 1, -ENDLESS), threshold.where(y == 0, ENDLESS)

    def probability(self, eta: Tensor, extra: Tensor, level: int) -> Tensor:
        return LATENTS[self.link].cdf(eta[..., 0] if level else -eta[..., 0])

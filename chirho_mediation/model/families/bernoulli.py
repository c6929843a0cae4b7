"""A variable with two levels: the second occurs when the linear predictor plus latent noise is positive."""

import numpy as np
from torch import Tensor

from chirho_mediation.model.families.family import DefaultPrior, Family, Traits
from chirho_mediation.model.families.links import LATENTS
from chirho_mediation.model.families.normal import ENDLESS


class Bernoulli(Family):
    name = "bernoulli"
    links = ("logit", "probit")
    traits = Traits(has_levels=True)
    accepts = "two values"

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        commonest = np.argsort(-np.bincount(y.astype(int)), kind="stable")[:2]
        return np.isin(y, commonest)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(LATENTS[link].quantile(y.mean()), LATENTS[link].prior_spread)

    def log_prob(self, y: Tensor) -> Tensor:
        return LATENTS[self.link].log_cdf(self.eta * (2 * y - 1))

    def value(self, noise: Tensor) -> Tensor:
        return (self.eta > -LATENTS[self.link].from_normal(noise)).to(self.eta.dtype)

    @property
    def threshold(self) -> Tensor:
        """The noise above which the value is 1."""
        return LATENTS[self.link].to_normal(-self.eta)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        threshold = self.threshold
        return threshold.where(y == 1, -ENDLESS), threshold.where(y == 0, ENDLESS)

    def lowest_noise(self, level: int) -> Tensor:
        return LATENTS[self.link].to_normal_roughly(-self.eta)

    def probability(self, level: int) -> Tensor:
        return LATENTS[self.link].cdf(self.eta if level else -self.eta)

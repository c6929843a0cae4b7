"""Ordered levels: the linear predictor plus latent noise, cut at thresholds that lie each `gap` apart.

The thresholds average 0, so the formula keeps its intercept, and reversing the order only changes signs.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from chirho_mediation.model.families.family import DefaultPrior, Family, Parameter, Traits
from chirho_mediation.model.families.links import LATENTS
from chirho_mediation.model.families.normal import ENDLESS


@dataclass(eq=False, kw_only=True)
class Ordinal(Family):
    gap: Tensor  # [..., 1, levels - 2]

    name = "ordinal"
    links = ("logit", "probit")
    traits = Traits(has_levels=True)
    parameters = (Parameter("gap", is_vector=True),)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        latent = LATENTS[link]
        counts = np.bincount(y.astype(int)) + 0.5
        cuts = latent.quantile(np.cumsum(counts)[:-1] / counts.sum())
        return DefaultPrior(-cuts.mean(), latent.prior_spread, {"gap": (np.log(np.diff(cuts)), 1.5)})

    def log_prob(self, y: Tensor) -> Tensor:
        return LATENTS[self.link].log_between(*self._interval(y))

    def probability(self, level: int) -> Tensor:
        cuts = self._thresholds()
        cdf = LATENTS[self.link].cdf
        if level == cuts.shape[-1]:
            return cdf(self.eta - cuts[..., -1])
        up_to_level = cdf(cuts[..., level] - self.eta)
        return up_to_level - cdf(cuts[..., level - 1] - self.eta) if level else up_to_level

    def value(self, noise: Tensor) -> Tensor:
        latent = self.eta + LATENTS[self.link].from_normal(noise)
        return (latent[..., None] > self._thresholds()).sum(-1).to(self.eta.dtype)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        latent = LATENTS[self.link]
        low, high = self._interval(y)
        return latent.to_normal(low), latent.to_normal(high)

    def _thresholds(self) -> Tensor:
        """Return the thresholds between the levels, [..., 1, levels - 1]."""
        cuts = pad(self.gap.cumsum(-1), (1, 0))
        return cuts - cuts.mean(-1, keepdim=True)

    def _interval(self, y: Tensor) -> tuple[Tensor, Tensor]:
        """Return the lowest and the highest latent noise that give each level of `y`, both [..., rows]."""
        cuts = self._thresholds()
        level = (y[..., None] == torch.arange(cuts.shape[-1] + 1, device=y.device)).to(cuts.dtype)
        low = torch.einsum("...l,...l->...", pad(cuts, (1, 0), value=-ENDLESS), level)
        high = torch.einsum("...l,...l->...", pad(cuts, (0, 1), value=ENDLESS), level)
        return low - self.eta, high - self.eta

"""Ordered levels: the linear predictor plus latent noise, cut at thresholds.

The extras are the logs of the gaps between thresholds. The thresholds average 0, so the formula keeps
its intercept, and reversing the order only changes signs.
"""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from chirho_mediation.families.base import Defaults, Family
from chirho_mediation.families.links import LATENTS
from chirho_mediation.families.normal import ENDLESS


class Ordinal(Family):
    name = "ordinal"
    links = ("logit", "probit")
    has_levels = True

    @property
    def extra_names(self) -> tuple[str, ...]:
        return tuple(f"gap{number}" for number in range(1, self.levels - 1))

    def defaults(self, y: np.ndarray) -> Defaults:
        latent, counts = LATENTS[self.link], np.bincount(y.astype(int), minlength=self.levels) + 0.5
        cuts = latent.quantile(np.cumsum(counts)[:-1] / counts.sum())
        gaps = tuple(np.log(np.diff(cuts)))
        return Defaults(np.array([-cuts.mean()]), latent.prior_spread, gaps, (1.5,) * len(gaps))

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        return LATENTS[self.link].log_between(*self._interval(eta, extra, y))

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        latent = eta + LATENTS[self.link].from_normal(noise)
        return (latent > self._thresholds(extra)).sum(-1).to(eta.dtype)

    def noise_range(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        low, high = map(LATENTS[self.link].to_normal, self._interval(eta, extra, y))
        return low, high

    def _thresholds(self, extra: Tensor) -> Tensor:
        cuts = pad(extra.exp().cumsum(-1), (1, 0))
        return cuts - cuts.mean(-1, keepdim=True)

    def _interval(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        cuts = self._thresholds(extra)
        level = (y[..., None] == torch.arange(self.levels, device=y.device)).to(cuts.dtype)
        low = torch.einsum("...l,...l->...", pad(cuts, (1, 0), value=-ENDLESS), level)
        high = torch.einsum("...l,...l->...", pad(cuts, (0, 1), value=ENDLESS), level)
        return low - eta[..., 0], high - eta[..., 0]

"""Unordered levels, by multinomial logit.

The level taken is the one whose utility plus Gumbel noise is largest. Unlike cutting one uniform
number at cumulative probabilities, this makes counterfactuals independent of the levels' order.
"""

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.families.base import Defaults, Family
from chirho_mediation.families.contrasts import sum_to_zero
from chirho_mediation.families.normal import normal_score


class Categorical(Family):
    name = "categorical"
    links = ("logit",)
    has_levels = True

    @property
    def predictors(self) -> int:
        return self.levels - 1

    @property
    def noises(self) -> int:
        return self.levels

    def defaults(self, y: np.ndarray) -> Defaults:
        counts = np.bincount(y.astype(int), minlength=self.levels)
        return Defaults(np.log(counts + 0.5) @ sum_to_zero(self.levels), 2.0)

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        utilities = self._utilities(eta)
        position, axes = y.long()[..., None], max(utilities.dim(), y.dim() + 1)
        utilities, position = (x[(None,) * (axes - x.dim())] for x in (utilities, position))
        return utilities.take_along_dim(position, -1)[..., 0] - utilities.logsumexp(-1)

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        gumbel = -(-torch.special.log_ndtr(noise)).log()
        return (self._utilities(eta) + gumbel).argmax(-1).to(eta.dtype)

    def noise(self, eta: Tensor, extra: Tensor, y: Tensor, fresh: Tensor) -> Tensor:
        """Each level arrives after an exponential wait, and the first wins. The others wait on from there."""
        chances = self._utilities(eta).softmax(-1)
        waits = -torch.special.log_ndtr(fresh)
        won = y[..., None] == torch.arange(self.levels, device=y.device)
        waits = chances * (waits * won).sum(-1, keepdim=True) + waits * ~won
        return normal_score((-waits).exp(), -(-waits).expm1())

    def _utilities(self, eta: Tensor) -> Tensor:
        # Rows stay innermost in memory: reductions over a short last axis are slow.
        return (eta.new_tensor(sum_to_zero(self.levels)) @ eta.mT).mT

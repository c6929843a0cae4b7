"""Unordered levels, by multinomial logit.

The level taken is the one whose utility plus Gumbel noise is largest. Unlike cutting one uniform
number at cumulative probabilities, this makes counterfactuals independent of the levels' order.
"""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.families.contrasts import sum_to_zero
from chirho_mediation.model.families.family import DefaultPrior, Family, Traits
from chirho_mediation.model.families.normal import normal_score


class Categorical(Family):
    name = "categorical"
    links = ("logit",)
    traits = Traits(has_levels=True, ordered=False)

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        counts = np.bincount(y.astype(int))
        return DefaultPrior(np.log(counts + 0.5) @ sum_to_zero(len(counts)), 2.0)

    def log_prob(self, y: Tensor) -> Tensor:
        position = y.long()[..., None, :]  # [..., 1, rows]
        axes = max(self.utilities.dim(), position.dim())
        by_level = _with_leading_axes(self._log_chances, axes)  # [..., levels, rows]
        position = _with_leading_axes(position, axes)
        shape = np.broadcast_shapes(by_level.shape[:-2], position.shape[:-2])
        rows = max(by_level.shape[-1], position.shape[-1])
        return by_level.expand(*shape, -1, rows).gather(-2, position.expand(*shape, 1, rows))[..., 0, :]

    def probability(self, level: int) -> Tensor:
        return self._chances[..., level, :]

    @cached_property
    def _log_chances(self) -> Tensor:
        return self.utilities.mT.log_softmax(-2)

    @cached_property
    def _chances(self) -> Tensor:
        return self.utilities.mT.softmax(-2)

    def value(self, noise: Tensor) -> Tensor:
        gumbel = -(-torch.special.log_ndtr(noise)).log()
        return (self.utilities + gumbel).argmax(-1).to(self.eta.dtype)

    def recover_noise(self, y: Tensor, fresh: Tensor) -> Tensor:
        """Draw noise that produces `y`, [..., rows]. It has the shape of `fresh`, [..., rows, levels].

        Gumbel noise is a race in which each level arrives after an exponential wait, and the first is observed. Waits
        have no memory, so each loser's is the winner's plus a fresh one.
        """
        waits = -torch.special.log_ndtr(fresh)
        won = y[..., None] == torch.arange(waits.shape[-1], device=y.device)
        winning_wait = (waits * won).sum(-1, keepdim=True)
        waits = self.utilities.softmax(-1) * winning_wait + waits * ~won
        return normal_score((-waits).exp(), -(-waits).expm1())

    @cached_property
    def utilities(self) -> Tensor:
        """Map `eta`, [..., rows, levels - 1], to utilities that sum to 0, [..., rows, levels]."""
        contrasts = self.eta.new_tensor(sum_to_zero(self.eta.shape[-1] + 1))
        # Rows stay innermost in memory: reductions over a short last axis are slow.
        return (contrasts @ self.eta.mT).mT


def _with_leading_axes(x: Tensor, axes: int) -> Tensor:
    """Put axes of length 1 in front, until it has this many."""
    return x[(None,) * (axes - x.dim())]

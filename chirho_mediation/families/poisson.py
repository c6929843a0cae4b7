"""Counts whose variance is their mean."""

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.families.base import Defaults
from chirho_mediation.families.counts import PRIOR_SPREAD, Counts


class Poisson(Counts):
    name = "poisson"

    def defaults(self, y: np.ndarray) -> Defaults:
        return Defaults(np.log([y.mean()]), PRIOR_SPREAD)

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        return y * eta[..., 0] - eta[..., 0].exp() - (y + 1).lgamma()

    def tail(self, mean: Tensor, extra: Tensor, y: Tensor, upper: bool) -> Tensor:
        return (torch.special.gammainc if upper else torch.special.gammaincc)(y + 1, mean)

    def variance(self, mean: Tensor, extra: Tensor) -> Tensor:
        return mean

"""Counts whose variance is their mean."""

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.families.counts import CountFamily
from chirho_mediation.model.families.family import PRIOR_SPREAD, DefaultPrior


class Poisson(CountFamily):
    name = "poisson"

    @staticmethod
    def default_prior(y: np.ndarray, link: str) -> DefaultPrior:
        return DefaultPrior(np.log(y.mean()), PRIOR_SPREAD)

    def log_prob(self, y: Tensor) -> Tensor:
        return y * self.eta - self.mean - (y + 1).lgamma()

    def tail(self, y: Tensor, upper: bool) -> Tensor:
        if upper:
            return torch.special.gammainc(y + 1, self.mean)
        return torch.special.gammaincc(y + 1, self.mean)

    @property
    def variance(self) -> Tensor:
        return self.mean

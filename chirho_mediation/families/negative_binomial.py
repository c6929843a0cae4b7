"""Overdispersed counts, with variance mean + dispersion x mean^2."""

from math import log

import numpy as np
from scipy.special import betainc
from torch import Tensor
from torch.nn.functional import softplus

from chirho_mediation.families.base import Defaults
from chirho_mediation.families.counts import PRIOR_SPREAD, Counts
from chirho_mediation.families.special import on_host


class NegativeBinomial(Counts):
    name = "negative_binomial"

    @property
    def extra_names(self) -> tuple[str, ...]:
        return ("dispersion",)

    def defaults(self, y: np.ndarray) -> Defaults:
        return Defaults(np.log([y.mean()]), PRIOR_SPREAD, (log(0.3),), (2.0,))

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        size, log_odds = (-extra[..., 0]).exp(), eta[..., 0] + extra[..., 0]
        ways = (y + size).lgamma() - size.lgamma() - (y + 1).lgamma()
        return ways + y * log_odds - (y + size) * softplus(log_odds, threshold=40.0)

    def tail(self, mean: Tensor, extra: Tensor, y: Tensor, upper: bool) -> Tensor:
        size = (-extra[..., 0]).exp()
        if upper:
            return on_host(betainc, y + 1, size, mean / (size + mean))
        return on_host(betainc, size, y + 1, size / (size + mean))

    def variance(self, mean: Tensor, extra: Tensor) -> Tensor:
        return mean + extra[..., 0].exp() * mean.square()

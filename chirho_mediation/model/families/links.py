"""The latent distributions behind the logit and probit links. Both are symmetric about 0."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import softplus

from chirho_mediation.model.families.family import PRIOR_SPREAD
from chirho_mediation.model.families.normal import TINY, normal_cdf, normal_score
from chirho_mediation.model.families.special import SOFTPLUS_LINEAR_FROM


@dataclass(frozen=True)
class Latent:
    cdf: Callable[[Tensor], Tensor]
    log_cdf: Callable[[Tensor], Tensor]
    from_normal: Callable[[Tensor], Tensor]  # the quantile at a standard normal's probability
    to_normal: Callable[[Tensor], Tensor]
    quantile: Callable[[np.ndarray], np.ndarray]
    prior_spread: float

    def log_between(self, low: Tensor, high: Tensor) -> Tensor:
        """The log-probability of an interval, taken on the side of 0 where it does not round away."""
        flip = low + high > 0
        log_larger = self.log_cdf((-low).where(flip, high))
        log_smaller = self.log_cdf((-high).where(flip, low))
        log_ratio = (log_smaller - log_larger).clamp(max=-TINY)
        return log_larger + (-log_ratio.expm1()).log()


LATENTS = {
    "logit": Latent(
        cdf=torch.sigmoid,
        log_cdf=lambda x: softplus(x, beta=-1.0, threshold=SOFTPLUS_LINEAR_FROM),
        from_normal=lambda z: torch.special.log_ndtr(z) - torch.special.log_ndtr(-z),
        to_normal=lambda x: normal_score(x.sigmoid(), (-x).sigmoid()),
        quantile=special.logit,
        prior_spread=PRIOR_SPREAD,
    ),
    "probit": Latent(
        cdf=normal_cdf,
        log_cdf=torch.special.log_ndtr,
        from_normal=lambda z: z,
        to_normal=lambda x: x,
        quantile=special.ndtri,
        prior_spread=1.5,  # a probit coefficient is about 0.6 of a logit one
    ),
}

"""The latent distributions behind the logit and probit links. Both are symmetric about 0."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import softplus

from chirho_mediation.model.families.family import PRIOR_SPREAD
from chirho_mediation.model.families.normal import TINY, log_normal_between, log_normal_cdf, normal_cdf
from chirho_mediation.model.families.special import SOFTPLUS_LINEAR_FROM


@dataclass(frozen=True)
class Latent:
    cdf: Callable[[Tensor], Tensor]
    log_cdf: Callable[[Tensor], Tensor]
    log_between: Callable[[Tensor, Tensor], Tensor]  # the log-probability of an interval
    from_normal: Callable[[Tensor], Tensor]  # the quantile at a standard normal's probability
    to_normal: Callable[[Tensor], Tensor]
    quantile: Callable[[np.ndarray], np.ndarray]
    prior_spread: float


def _log_logistic_cdf(x: Tensor) -> Tensor:
    return softplus(x, beta=-1.0, threshold=SOFTPLUS_LINEAR_FROM)


def _log_logistic_between(low: Tensor, high: Tensor) -> Tensor:
    """The probability is cdf(high) x cdf(-low) x (1 - exp(low - high)), and no factor rounds away."""
    log_ratio = (low - high).clamp(-SOFTPLUS_LINEAR_FROM, -TINY)
    return _log_logistic_cdf(high) + _log_logistic_cdf(-low) + (-log_ratio.expm1()).log()


def _logistic_to_normal(x: Tensor) -> Tensor:
    """Take the quantile in the lower tail, and mirror it."""
    mirror = x.new_ones(()).copysign(-x.detach())
    return torch.special.ndtri((x * mirror).sigmoid().clamp(min=TINY)) * mirror


LATENTS = {
    "logit": Latent(
        cdf=torch.sigmoid,
        log_cdf=_log_logistic_cdf,
        log_between=_log_logistic_between,
        from_normal=lambda z: torch.special.log_ndtr(z) - torch.special.log_ndtr(-z),
        to_normal=_logistic_to_normal,
        quantile=special.logit,
        prior_spread=PRIOR_SPREAD,
    ),
    "probit": Latent(
        cdf=normal_cdf,
        log_cdf=log_normal_cdf,
        log_between=log_normal_between,
        from_normal=lambda z: z,
        to_normal=lambda x: x,
        quantile=special.ndtri,
        prior_spread=1.5,  # a probit coefficient is about 0.6 of a logit one
    ),
}

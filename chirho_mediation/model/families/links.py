"""The latent distributions behind the logit and probit links. Both are symmetric about 0."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
from scipy import special
from torch import Tensor
from torch.nn.functional import softplus

from chirho_mediation.model.families.family import PRIOR_SPREAD
from chirho_mediation.model.families.normal import TINY, log_normal_between, log_normal_cdf, normal_cdf
from chirho_mediation.model.families.special import SOFTPLUS_LINEAR_FROM

# The table of normal scores for the logistic distribution.
_TABLE_END = 36.0  # the logit of a score just over 8
_SEGMENTS = 8192


@dataclass(frozen=True)
class Latent:
    cdf: Callable[[Tensor], Tensor]
    log_cdf: Callable[[Tensor], Tensor]
    log_between: Callable[[Tensor, Tensor], Tensor]  # the log-probability of an interval
    from_normal: Callable[[Tensor], Tensor]  # the quantile at a standard normal's probability
    to_normal: Callable[[Tensor], Tensor]
    to_normal_roughly: Callable[
        [Tensor], Tensor
    ]  # within 1e-6 up to 8 sds, and too rough to differentiate twice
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


def _tabulated_logistic_to_normal(x: Tensor) -> Tensor:
    """Read a broken line, at a quarter of the cost. Its outermost segments go on without end."""
    slopes, intercepts = x.new_tensor(_logistic_segments())
    place = torch.add(x.new_full((), _SEGMENTS / 2), x, alpha=_SEGMENTS / (2 * _TABLE_END))
    segment = place.nan_to_num_().clamp_(0, _SEGMENTS - 1).int().flatten()
    return (
        intercepts.index_select(0, segment)
        .addcmul_(slopes.index_select(0, segment), x.flatten())
        .view(x.shape)
    )


@cache
def _logistic_segments() -> np.ndarray:
    """Return the slopes and the intercepts, [2, segments]."""
    knots = np.linspace(-_TABLE_END, _TABLE_END, _SEGMENTS + 1)
    scores = _logistic_to_normal(torch.from_numpy(knots)).numpy()
    slopes = np.diff(scores) / np.diff(knots)
    return np.array([slopes, scores[:-1] - slopes * knots[:-1]])


LATENTS = {
    "logit": Latent(
        cdf=torch.sigmoid,
        log_cdf=_log_logistic_cdf,
        log_between=_log_logistic_between,
        from_normal=lambda z: torch.special.log_ndtr(z) - torch.special.log_ndtr(-z),
        to_normal=_logistic_to_normal,
        to_normal_roughly=_tabulated_logistic_to_normal,
        quantile=special.logit,
        prior_spread=PRIOR_SPREAD,
    ),
    "probit": Latent(
        cdf=normal_cdf,
        log_cdf=log_normal_cdf,
        log_between=log_normal_between,
        from_normal=lambda z: z,
        to_normal=lambda x: x,
        to_normal_roughly=lambda x: x,
        quantile=special.ndtri,
        prior_spread=1.5,  # a probit coefficient is about 0.6 of a logit one
    ),
}

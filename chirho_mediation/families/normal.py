"""The standard normal, accurate in both tails."""

from math import log, pi, sqrt

import torch
from torch import Tensor

HALF_LOG_TAU = 0.5 * log(2 * pi)
ENDLESS = 1e4  # stands for infinity, whose gradients would be NaN
_TINY = 1e-300


def normal_cdf(x: Tensor) -> Tensor:
    """`torch.special.ndtr` rounds the lower tail to 0."""
    return torch.erfc(x * -sqrt(0.5)) * 0.5


def normal_score(below: Tensor, above: Tensor) -> Tensor:
    """Return the quantile that has these probabilities on its two sides, from whichever is smaller."""
    lower = below < above
    z = torch.special.ndtri(below.where(lower, above).clamp(min=_TINY))
    return z.where(lower, -z)


def truncated_normal(low: Tensor, high: Tensor, fresh: Tensor) -> Tensor:
    """Map standard normal `fresh` to a standard normal between `low` and `high`."""
    left, right = normal_cdf(-fresh), normal_cdf(fresh)
    below = normal_cdf(low) * left + normal_cdf(high) * right
    above = normal_cdf(-low) * left + normal_cdf(-high) * right
    return normal_score(below, above).maximum(low).minimum(high)

"""The standard normal, accurate in both tails."""

from math import log, pi, sqrt

import torch
from torch import Tensor

HALF_LOG_TAU = 0.5 * log(2 * pi)
ENDLESS = 1e4  # stands for infinity, whose gradients would be NaN
TINY = 1e-300  # stands for 0 where a logarithm or a quantile must stay finite; doubles end near 1e-308
MAX_SCORE = 8  # a standard normal lies beyond this with a probability under 1e-15


def normal_cdf(x: Tensor) -> Tensor:
    """`torch.special.ndtr` rounds the lower tail to 0."""
    return torch.erfc(x * -sqrt(0.5)) * 0.5


def normal_score(below: Tensor, above: Tensor) -> Tensor:
    """Return the quantile that has these probabilities on its two sides, from whichever is smaller."""
    lower = below < above
    z = torch.special.ndtri(below.where(lower, above).clamp(min=TINY))
    return z.where(lower, -z)


def truncated_normal(low: Tensor, high: Tensor, fresh: Tensor) -> Tensor:
    """Map standard normal `fresh` to a standard normal between `low` and `high`. The three shapes broadcast."""
    # The probabilities on each side are interpolated between those at the two ends.
    low_weight = normal_cdf(-fresh)
    high_weight = normal_cdf(fresh)
    below = normal_cdf(low) * low_weight + normal_cdf(high) * high_weight
    above = normal_cdf(-low) * low_weight + normal_cdf(-high) * high_weight
    return normal_score(below, above).maximum(low).minimum(high)

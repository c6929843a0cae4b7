"""The standard normal, accurate in both tails."""

from math import log, pi, sqrt
from typing import Any

import torch
from torch import Tensor

HALF_LOG_TAU = 0.5 * log(2 * pi)
ENDLESS = 1e4  # stands for infinity, whose gradients would be NaN
TINY = 1e-300  # stands for 0 where a logarithm or a quantile must stay finite; doubles end near 1e-308
MAX_SCORE = 8  # a standard normal lies beyond this with a probability under 1e-15
LOG_2 = log(2)
FAR_TAIL = 30.0  # beyond this score, probabilities near the end of the doubles and follow their asymptote
_MAX_ERFC_ARGUMENT = 26.0  # past it the result underflows, which is slow
_MAX_EXPONENT = 900.0  # of 2, within the range of doubles


def normal_cdf(x: Tensor) -> Tensor:
    """`torch.special.ndtr` rounds the lower tail to 0."""
    return torch.erfc(x * -sqrt(0.5)) * 0.5


def normal_score(below: Tensor, above: Tensor) -> Tensor:
    """Return the quantile that has these probabilities on its two sides, from whichever is smaller."""
    is_lower = (below < above).to(below.dtype)  # as a number, since `where` is slow on a mask with no pattern
    return torch.special.ndtri(above.lerp(below, is_lower).clamp(min=TINY)) * (2 * is_lower - 1)


def log_normal_between(low: Tensor, high: Tensor) -> Tensor:
    """Return the log-probability of each interval. The shapes broadcast."""
    return _LogBetween.apply(low, high)


def log_normal_cdf(x: Tensor) -> Tensor:
    """It takes a third of the time of `torch.special.log_ndtr`, and rounds to 0 above `MAX_SCORE`."""
    return _LogBelow.apply(x)


class _LogBetween(torch.autograd.Function):
    """An interval is mirrored into the upper tail, where its probability does not round away."""

    @staticmethod
    def forward(context: Any, low: Tensor, high: Tensor) -> Tensor:
        log_probability = _log_upper_tail(low.maximum(-high), high.maximum(-low))
        context.save_for_backward(low, high, log_probability)
        return log_probability

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        low, high, log_probability = context.saved_tensors
        at_low = _density_over(low, log_probability).mul_(upstream)
        at_high = _density_over(high, log_probability).mul_(upstream)
        return at_low.neg_(), at_high


class _LogBelow(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        log_probability = _log_upper_tail(-x)
        context.save_for_backward(x, log_probability)
        return log_probability

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> Tensor:
        return _density_over(*context.saved_tensors).mul_(upstream)


def _log_upper_tail(start: Tensor, end: Tensor | None = None) -> Tensor:
    """Return the log-probability of lying above `start`, and below any `end` of the same shape.

    An interval that starts beyond `FAR_TAIL` is moved there, and scaled by the asymptote density(x) / x.
    """
    nearer = start.clamp(max=FAR_TAIL)
    excess = start - nearer
    stretch = (excess / FAR_TAIL).add_(1)
    probability = (nearer * sqrt(0.5)).erfc_()
    if end is not None:
        moved_end = (end - excess).addcmul_(end - start, stretch - 1)
        probability -= moved_end.mul_(sqrt(0.5)).clamp_(max=_MAX_ERFC_ARGUMENT).erfc_()
    log_probability = probability.div_(stretch).mul_(0.5).clamp_(min=TINY).log_()
    return log_probability.addcmul_(excess, start + nearer, value=-0.5)


def _density_over(x: Tensor, log_probability: Tensor) -> Tensor:
    """Return the density at `x` over a probability, in the shape of the probability."""
    exponent = (log_probability + HALF_LOG_TAU).addcmul_(x, x, value=0.5).div_(-LOG_2)
    return exponent.clamp_(-_MAX_EXPONENT, _MAX_EXPONENT).exp2_()


def truncated_normal(low: Tensor, high: Tensor, fresh: Tensor) -> Tensor:
    """Map standard normal `fresh` to a standard normal between `low` and `high`. The three shapes broadcast."""
    # The probabilities on each side are interpolated between those at the two ends.
    low_weight = normal_cdf(-fresh)
    high_weight = normal_cdf(fresh)
    below = normal_cdf(low) * low_weight + normal_cdf(high) * high_weight
    above = normal_cdf(-low) * low_weight + normal_cdf(-high) * high_weight
    return normal_score(below, above).maximum(low).minimum(high)

"""Special functions that torch lacks, or cannot differentiate."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np
import torch
from scipy import special
from torch import Tensor

from chirho_mediation.model.families.normal import MAX_SCORE, TINY, normal_cdf

SOFTPLUS_LINEAR_FROM = 40.0  # from here on, log(1 + exp(x)) rounds to x in double precision
_MIN_TABULATED = 50_000  # fewer gamma quantiles than this are computed one by one
_GRID = np.linspace(-MAX_SCORE, MAX_SCORE, 129)
_RELATIVE_STEP = 1e-6  # of central differences
_NEWTON_STEPS = 5
_MIN_LOG_QUANTILE = -600  # so that its exponential does not round to 0


class _OnHost(torch.autograd.Function):
    """A SciPy function of positive arguments, differentiated by central differences."""

    @staticmethod
    def forward(context: Any, function: Callable[..., np.ndarray], *arguments: Tensor) -> Tensor:
        context.function = function
        context.arrays = [argument.cpu().numpy() for argument in arguments]
        return arguments[0].new_tensor(function(*context.arrays))

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        def gradient(which: int) -> Tensor:
            before = context.arrays[:which]
            x = context.arrays[which]
            after = context.arrays[which + 1 :]
            step = _RELATIVE_STEP * x + TINY
            up = context.function(*before, x + step, *after)
            down = context.function(*before, x - step, *after)
            slope = np.nan_to_num((up - down) / (2 * step))
            return (upstream * upstream.new_tensor(slope)).sum_to_size(x.shape)

        gradients = [gradient(i) if wanted else None for i, wanted in enumerate(context.needs_input_grad[1:])]
        return None, *gradients  # the function itself has none


def on_host(function: Callable[..., np.ndarray], *arguments: Tensor) -> Tensor:
    """Apply an elementwise SciPy function to tensors whose shapes broadcast, on the CPU, and keep the gradients."""
    return _OnHost.apply(function, *arguments)


def gamma_tails(shape: Tensor, x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the probabilities that a unit-scale gamma variable is below x and above it."""
    if shape.requires_grad:
        return on_host(special.gammainc, shape, x), on_host(special.gammaincc, shape, x)
    return torch.special.gammainc(shape, x), torch.special.gammaincc(shape, x)


def rough_gamma_quantile(shape: Tensor, z: Tensor) -> Tensor:
    """Approximate `gamma_quantile` by Wilson and Hilferty's cube."""
    return shape * (1 - 1 / (9 * shape) + z / (3 * shape.sqrt())).clamp(min=0) ** 3


def gamma_quantile(shape: Tensor, z: Tensor) -> Tensor:
    """Return the quantile of a unit-scale gamma variable at the normal score `z`, which broadcasts with `shape`.

    Where each shape serves a great deal of noise, the logarithm is tabulated and interpolated by parabolas.
    """
    size = np.broadcast_shapes(shape.shape, z.shape)
    if prod(size) < max(_MIN_TABULATED, 8 * len(_GRID) * shape.numel()):
        return _log_gamma_quantile(shape, z).exp()
    table = _log_gamma_quantile(shape.reshape(-1, 1), z.new_tensor(_GRID)).flatten()
    position = (z - _GRID[0]) / (_GRID[1] - _GRID[0])
    nearest = position.round().clamp(1, len(_GRID) - 2)
    index = nearest.long() + len(_GRID) * torch.arange(shape.numel(), device=z.device).view(shape.shape)
    low = table[index - 1]
    middle = table[index]
    high = table[index + 1]
    step = position - nearest
    return (middle + step / 2 * (high - low + step * (high + low - 2 * middle))).exp()


def _log_gamma_quantile(shape: Tensor, z: Tensor) -> Tensor:
    """Newton's method on the log of the nearer tail, which is concave in log x."""
    lower = z < 0
    target = torch.special.log_ndtr(-z.abs())
    near_zero = (normal_cdf(z).log() + (shape + 1).lgamma()) / shape
    log_x = rough_gamma_quantile(shape, z).log().maximum(near_zero).clamp(min=_MIN_LOG_QUANTILE)
    for _ in range(_NEWTON_STEPS):
        x = log_x.exp()
        log_tail = torch.where(lower, *gamma_tails(shape, x)).clamp(min=TINY).log()
        step = (target - log_tail) * (log_tail - shape * log_x + x + shape.lgamma()).exp()
        log_x = (log_x + step.where(lower, -step).clamp(max=2)).clamp(min=_MIN_LOG_QUANTILE)
    return log_x

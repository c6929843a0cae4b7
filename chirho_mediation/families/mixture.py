"""Noise with mean 0 and sd 1 that is a mixture of three normals, which can be skewed or heavy-tailed."""

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.families.normal import HALF_LOG_TAU, normal_cdf, normal_score

# Of the prior around a rough shape: for the log odds, the shifts and the log sd ratios.
SHAPE_SDS = (0.5, 0.5, 0.2)


class NormalMixture:
    def __init__(self, shape: Tensor) -> None:
        """`shape` is [..., 6]: for two components against the first, the log odds, the shift and the log sd ratio."""
        log_odds, means, log_sds = torch.nn.functional.pad(shape.unflatten(-1, (3, 2)), (1, 0)).unbind(-2)
        weights, sds = log_odds.softmax(-1), log_sds.exp()
        means = means - (weights * means).sum(-1, keepdim=True)
        spread = (weights * (means.square() + sds.square())).sum(-1, keepdim=True).sqrt()
        self.components = list(
            zip(*(x.unbind(-1) for x in (weights, means / spread, sds / spread)), strict=True)
        )

    def log_prob(self, x: Tensor) -> Tensor:
        a, b, c = ((w / sd).log() - 0.5 * ((x - mean) / sd).square() for w, mean, sd in self.components)
        return a.logaddexp(b).logaddexp(c) - HALF_LOG_TAU

    def to_normal(self, x: Tensor) -> Tensor:
        return normal_score(self._tail(x, 1.0), self._tail(x, -1.0))

    def from_normal(self, z: Tensor) -> Tensor:
        """The quantile lies among the components' own. Halve that range, then finish by Newton's method."""
        own = torch.stack([mean + sd * z for _, mean, sd in self.components])
        low, high, side, wanted = own.amin(0), own.amax(0), z.new_ones(()).copysign(-z), normal_cdf(-z.abs())
        for _ in range(8):
            x = (low + high) / 2
            beyond = (self._tail(x, side) - wanted) * side > 0
            low, high = low.where(beyond, x), x.where(beyond, high)
        for _ in range(3):
            step = (self._tail(x, side) - wanted) * side / self.log_prob(x).exp().clamp(min=1e-300)
            x = (x - step).maximum(low).minimum(high)
        return x

    def _tail(self, x: Tensor, side: Tensor | float) -> Tensor:
        a, b, c = (w * normal_cdf((x - mean) / sd * side) for w, mean, sd in self.components)
        return a + b + c


def rough_shape(residuals: np.ndarray) -> np.ndarray:
    """Fit the shape by expectation-maximisation, from a start in which the components share out the tails.

    The fewer the rows, the wider the components are kept: a sharp one would fit their noise.
    """
    smoothing = max(5000 / len(residuals), 1) * residuals.var()
    x = np.quantile(residuals, (np.arange(500) + 0.5) / 500)[:, None]
    weights, means = np.array([0.5, 0.25, 0.25]), np.quantile(x, [0.5, 0.12, 0.88])
    sds = np.array([0.5, 0.7, 0.7]) * x.std()
    for _ in range(60):
        shares = weights / sds * np.exp(-0.5 * ((x - means) / sds) ** 2) + 1e-300
        shares /= shares.sum(1, keepdims=True)
        sizes = shares.sum(0) + 1
        weights, means = sizes / sizes.sum(), (shares * x).sum(0) / sizes
        sds = np.sqrt(((shares * (x - means) ** 2).sum(0) + smoothing) / sizes)
    return np.concatenate(
        [np.log(weights[1:] / weights[0]), (means[1:] - means[0]) / sds[0], np.log(sds[1:] / sds[0])]
    )

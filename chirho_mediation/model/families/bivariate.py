"""One standard normal variable, given that a correlated one lies in a range."""

from math import ceil, pi, sqrt

import numpy as np
from torch import Tensor

from chirho_mediation.model.families.normal import LOG_2, TINY, log_normal_between, normal_cdf

ANGLE_NODES = 2.8  # over sqrt(1 - rho^2): so many keep a joint chance within 1e-6
MAX_ANGLE_NODES = 64
MIN_RANGE = 1e-5  # a point is widened to this, so that it has a chance to divide by


class GivenRange:
    """By Plackett's identity, a joint chance exceeds that under independence by an integral over arcsin(rho).

    Its Gauss-Legendre nodes each take one exponential, where nodes within the range would each take a quantile.
    """

    def __init__(self, low: Tensor, high: Tensor, rho: Tensor, largest_rho: float) -> None:
        """The three shapes broadcast. `largest_rho` bounds the size of `rho`."""
        self.low = low
        self.high = high.maximum(low + MIN_RANGE)
        self.chance = log_normal_between(self.low, self.high).exp().clamp(min=sqrt(TINY))
        count = min(ceil(ANGLE_NODES / sqrt(1 - largest_rho**2)), MAX_ANGLE_NODES)
        points, weights = np.polynomial.legendre.leggauss(count)
        angle = rho.asin()
        self.nodes = []  # each with the exponent's two coefficients, in base 2, and its weight
        for point, weight in zip(points.tolist(), weights.tolist(), strict=True):
            sine = (angle * (point + 1) / 2).sin()
            of_squares = -0.5 / LOG_2 / (1 - sine.square())
            self.nodes.append((of_squares, -2 * sine * of_squares, angle * weight / (4 * pi)))

    def above(self, threshold: Tensor) -> Tensor:
        """Return the chance that it exceeds thresholds, whose shape broadcasts with the range's."""
        square = threshold.square()
        excess = threshold.new_zeros(())
        for end, sign in ((self.low, 1), (self.high, -1)):
            cross = end * threshold
            squares = square.addcmul(end, end)
            for of_squares, of_cross, weight in self.nodes:
                density = (squares * of_squares).addcmul(cross, of_cross).exp2()
                excess = excess.addcmul(density, weight, value=sign)
        return normal_cdf(-threshold).addcdiv(excess, self.chance).clamp(0, 1)

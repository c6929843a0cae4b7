"""Normal noise that covers its space more evenly than independent draws do. Noise is [points, dimensions].

It is made with NumPy, so that every device gets the same.
"""

import numpy as np
from scipy.special import ndtri
from scipy.stats import qmc

# Sobol points lie on a grid of 30 bits that includes 0, whose normal quantile is infinite.
HALF_CELL = 2.0**-31


class SobolNormal:
    """A scrambled Sobol sequence, as standard normal values. Each draw goes on where the last one ended."""

    def __init__(self, dimensions: int, rng: np.random.Generator | int) -> None:
        self.sequence = qmc.Sobol(dimensions, rng=rng)

    def draw(self, count: int, *, positive: bool = False) -> np.ndarray:
        """Return [count, dimensions]. The sequence is balanced in runs of a power of two, so it moves on by one.

        `positive` gives half-normal values. In one dimension, they and their mirror images lie twice as evenly.
        """
        uniform = self.sequence.random(power_of_two(count))[:count]
        return ndtri(0.5 + uniform / 2 if positive else uniform + HALF_CELL)


def sobol_grid(dimensions: int, count: int) -> np.ndarray:
    """Return unscrambled uniform points, [count, dimensions], in the order of their first coordinate.

    They are for callers who randomise them by shifts of their own. `count` is a power of two.
    """
    points = qmc.Sobol(dimensions, scramble=False).random(count)
    return points[np.argsort(points[:, 0])]


def antithetic(noise: np.ndarray) -> np.ndarray:
    """Follow the points by their mirror images, which makes every odd moment exactly 0."""
    return np.concatenate([noise, -noise])


def with_unit_variance(noise: np.ndarray) -> np.ndarray:
    """Rescale each dimension to a mean square of exactly 1."""
    return noise / np.sqrt(np.mean(noise**2, 0))


def with_unit_covariance(noise: np.ndarray) -> np.ndarray:
    """Make the matrix of second moments exactly the identity. It needs more points than dimensions."""
    factor = np.linalg.cholesky(noise.T @ noise / len(noise))
    return np.linalg.solve(factor, noise.T).T


def power_of_two(at_least: float) -> int:
    return 2 ** max(int(np.ceil(np.log2(at_least))), 0)

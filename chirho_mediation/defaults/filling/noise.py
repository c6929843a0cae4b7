"""The shape of an equation's noise, as all rows show it."""

import numpy as np

from chirho_mediation.numerics.newton import Derivatives, maximise

HINGES = (0.03, 0.2, 0.8, 0.97)  # the quantiles of the residuals at which their log-density may bend
BINS = 60
NOISE_MARGIN = 1.0  # sds beyond the residuals, in which none was seen
PENALTY = 1.0  # on each hinge
NOISE_DENSITY_STEPS = 11


class Noise:
    """Of standardised residuals. The log-density is a parabola with hinges, fitted by Lindsey's Poisson regression."""

    def __init__(self, residuals: np.ndarray, weights: np.ndarray) -> None:
        self.hinges = np.quantile(residuals, HINGES).astype(np.float32)
        span = (residuals.min() - NOISE_MARGIN, residuals.max() + NOISE_MARGIN)
        counts, edges = np.histogram(residuals, BINS, span, weights=weights)
        middles = (edges[1:] + edges[:-1]) / 2
        x = np.vstack([np.ones(BINS), middles, middles * middles, self.bends(middles)])
        penalties = np.diag([1e-6] * 3 + [PENALTY] * len(HINGES))  # the parabola is all but free
        self.slopes = _poisson_regression(x, counts, penalties)[1:].astype(np.float32)

    def bends(self, residuals: np.ndarray) -> np.ndarray:
        """Return [hinges, ...]."""
        return np.abs(residuals - self.hinges.reshape(-1, *[1] * residuals.ndim))

    def log_density(self, residuals: np.ndarray, bends: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        line, square = self.slopes[:2]
        return residuals * (line + square * residuals) + np.tensordot(self.slopes[2:], bends, 1)


def _poisson_regression(x: np.ndarray, counts: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Regress the bins' counts on x, [columns, bins], by iteratively reweighted least squares."""

    def normal_equations(predictor: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        expected = np.exp(predictor)
        weighted = x * expected
        return weighted @ x.T + penalties, weighted @ predictor + x @ (counts - expected)

    def derivatives(slopes: np.ndarray) -> Derivatives:
        # No bin can expect more than all the rows, and that bound keeps a step from overshooting.
        products, sums = normal_equations((slopes @ x).clip(-30, np.log(counts.sum())))
        return Derivatives(sums - products @ slopes, products)

    start = np.linalg.solve(*normal_equations(np.log(counts + 0.1)))
    return maximise(derivatives, start, max_steps=NOISE_DENSITY_STEPS).point

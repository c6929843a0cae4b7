"""The shape of an equation's noise, as all rows show it."""

import numpy as np

HINGES = (0.03, 0.2, 0.8, 0.97)  # the quantiles of the residuals at which their log-density may bend
BINS = 60
MARGIN = 1.0  # sds beyond the residuals, in which none was seen
PENALTY = 1.0  # on each hinge
STEPS = 12


class Noise:
    """Of standardised residuals. The log-density is a parabola with hinges, fitted by Lindsey's Poisson regression."""

    def __init__(self, residuals: np.ndarray, weights: np.ndarray) -> None:
        self.hinges = np.quantile(residuals, HINGES).astype(np.float32)
        span = (residuals.min() - MARGIN, residuals.max() + MARGIN)
        counts, edges = np.histogram(residuals, BINS, span, weights=weights)
        middles = (edges[1:] + edges[:-1]) / 2
        x = np.vstack([np.ones(BINS), middles, middles * middles, self.bends(middles)])
        penalties = np.diag([1e-6] * 3 + [PENALTY] * len(HINGES))
        expected = counts + 0.1
        predictor = np.log(expected)
        for _ in range(STEPS):
            weighted = x * expected
            slopes = np.linalg.solve(
                weighted @ x.T + penalties, weighted @ predictor + x @ (counts - expected)
            )
            predictor = (slopes @ x).clip(-30, np.log(counts.sum()))
            expected = np.exp(predictor)
        self.slopes = slopes[1:].astype(np.float32)

    def bends(self, residuals: np.ndarray) -> np.ndarray:
        """Return [hinges, ...]."""
        return np.abs(residuals - self.hinges.reshape(-1, *[1] * residuals.ndim))

    def log_density(self, residuals: np.ndarray, bends: np.ndarray) -> np.ndarray:
        """Up to a constant."""
        line, square = self.slopes[:2]
        return residuals * (line + square * residuals) + np.tensordot(self.slopes[2:], bends, 1)

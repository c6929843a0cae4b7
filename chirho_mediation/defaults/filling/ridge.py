"""Weighted ridge regressions of a column on its regressors, fitted to the rows that have it.

A penalty is a number of rows that show no slope.
"""

import numpy as np

from chirho_mediation.defaults.filling.gaps import Gaps

LINE_PENALTY = 0.3  # the penalty on a straight line
MAX_RIDGE_LEVERAGE = 0.95


def predicted(
    x: np.ndarray, penalties: np.ndarray, gaps: Gaps, weights: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """From regressors [1 or analyses, any, rows] to every row's mean, [analyses, levels or 1, rows].

    The gaps' rows are taken out of the products over all rows, which the analyses of a stack can share.
    """
    y = gaps.standardised
    scaled = x * np.sqrt(weights)[:, None]
    of_gaps = (
        scaled.swapaxes(1, 2)[np.arange(len(y))[:, None] % len(scaled), gaps.rows] * gaps.is_gap[..., None]
    )
    products = scaled @ scaled.swapaxes(1, 2) - of_gaps.swapaxes(1, 2) @ of_gaps
    sums = _times(y * weights[:, None], x.swapaxes(1, 2)) + _prior_noise(y.shape[1], penalties, rng)
    slopes = np.linalg.solve(products + np.diag(penalties), sums.swapaxes(1, 2))
    return _times(slopes.swapaxes(1, 2), x)


class LeavingOneOut:
    """For one analysis, whose regressors are [any, rows]. No row's own value enters its prediction.

    One triangular basis serves the regression on them all, and those on their first few.
    """

    def __init__(
        self, x: np.ndarray, penalties: np.ndarray, weights: np.ndarray, rows: np.ndarray | slice
    ) -> None:
        """It predicts the `rows`."""
        self.x = x
        self.penalties = penalties
        self.weights = weights
        self.rows = rows
        scaled = x * np.sqrt(weights)
        self.whitener = np.linalg.inv(np.linalg.cholesky(scaled @ scaled.T + np.diag(penalties)))
        self.basis = self.whitener @ (x[:, rows] if isinstance(rows, slice) else x.take(rows, 1))

    def predicted(self, y: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
        """Predict y, [levels or 1, rows], from the first `count` regressors."""
        basis = self.basis[:count]
        sums = (y * self.weights) @ self.x.T + _prior_noise(len(y), self.penalties, rng)
        leverage = (np.einsum("pn,pn->n", basis, basis) * self.weights[self.rows]).clip(
            max=MAX_RIDGE_LEVERAGE
        )
        fitted = sums[:, :count] @ self.whitener[:count, :count].T @ basis
        return (fitted - leverage * y[:, self.rows]) / (1 - leverage)


def _prior_noise(responses: int, penalties: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """With this, a line that no row informs is drawn from its prior, and is not taken as flat."""
    return (
        rng.standard_normal((responses, len(penalties))) * np.sqrt(LINE_PENALTY) * (penalties == LINE_PENALTY)
    )


def _times(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A batched product, which is one large one if the analyses share `b`."""
    if len(b) > 1:
        return a @ b
    return (a.reshape(-1, a.shape[-1]) @ b[0]).reshape(*a.shape[:2], -1)

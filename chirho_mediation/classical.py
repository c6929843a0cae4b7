"""Plain regressions on complete rows, for the steps that need no posterior."""

import numpy as np
from scipy.special import expit


def with_constant(x: np.ndarray) -> np.ndarray:
    return np.hstack([x, np.ones((len(x), 1))])


def linear(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    weighted = x.T * weights
    return np.linalg.lstsq(weighted @ x, weighted @ y, rcond=1e-12)[0]


def logistic(x: np.ndarray, y: np.ndarray, weights: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    coefficients, penalty = np.zeros(x.shape[1]), ridge * np.eye(x.shape[1])
    for _ in range(25):
        chance = expit(x @ coefficients).clip(1e-10, 1 - 1e-10)
        curvature = (x.T * (weights * chance * (1 - chance))) @ x + penalty
        step = np.linalg.lstsq(curvature, x.T @ (weights * (y - chance)) - ridge * coefficients, rcond=1e-12)[
            0
        ]
        coefficients += step
        if np.abs(step).max() < 1e-4:
            break
    return coefficients


def some_rows(marked: np.ndarray, most: int) -> np.ndarray:
    """Return the marked rows, or a fixed random sample of them."""
    rows = np.flatnonzero(marked)
    return rows if len(rows) <= most else np.sort(np.random.default_rng(0).choice(rows, most, replace=False))

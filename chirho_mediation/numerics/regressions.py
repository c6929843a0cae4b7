"""Plain regressions on complete rows, for the steps that need no posterior. Designs are [rows, columns]."""

from functools import partial

import numpy as np
from scipy.special import expit

from chirho_mediation.numerics.least_squares import by_normal_equations, least_squares
from chirho_mediation.numerics.newton import Derivatives, maximise

# An eigenvalue of the cross products, over the largest, at which about four digits are left.
REGRESSION_RANK_TOLERANCE = 1e-12
MAX_LOGISTIC_STEPS = 25  # only separated outcomes need so many, and their coefficients would grow for ever
LOGISTIC_STEP_TOLERANCE = 1e-4  # in any coefficient's last step. The error that is left is about its square
MIN_CHANCE = 1e-10  # keeps some curvature in the rows that are predicted perfectly


def with_constant(x: np.ndarray) -> np.ndarray:
    return np.hstack([x, np.ones((len(x), 1))])


def linear(x: np.ndarray, y: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the coefficients of y, which is [rows] or [rows, responses]."""
    return by_normal_equations(x, y, weights, REGRESSION_RANK_TOLERANCE)


def logistic(x: np.ndarray, y: np.ndarray, weights: np.ndarray, ridge: float = 0.0) -> np.ndarray:
    """Return the coefficients. `ridge` is the precision of a normal prior on each."""
    precision = ridge * np.eye(x.shape[1])
    return maximise(
        partial(logistic_derivatives, x=x, y=y, weights=weights, prior_precision=precision),
        np.zeros(x.shape[1]),
        max_steps=MAX_LOGISTIC_STEPS,
        has_converged=lambda step, _: np.abs(step).max() < LOGISTIC_STEP_TOLERANCE,
        solve=partial(least_squares, tolerance=REGRESSION_RANK_TOLERANCE),
    ).point


def logistic_derivatives(
    coefficients: np.ndarray,
    x: np.ndarray,
    y: np.ndarray,
    weights: np.ndarray,
    prior_precision: np.ndarray,
    prior_mean: np.ndarray | float = 0.0,
) -> Derivatives:
    """Those of a logistic regression's log posterior, under a normal prior."""
    chance = expit(x @ coefficients).clip(MIN_CHANCE, 1 - MIN_CHANCE)
    gradient = x.T @ (weights * (y - chance)) - prior_precision @ (coefficients - prior_mean)
    curvature = (x.T * (weights * chance * (1 - chance))) @ x + prior_precision
    return Derivatives(gradient, curvature)


def sampled_rows(marked: np.ndarray, max_rows: int) -> np.ndarray:
    """Return the marked rows, or a fixed random sample of them."""
    rows = np.flatnonzero(marked)
    if len(rows) <= max_rows:
        return rows
    return np.sort(np.random.default_rng(0).choice(rows, max_rows, replace=False))

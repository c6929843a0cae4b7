"""Whether a mediator belongs on a log scale.

Skew alone is no reason, because observed residuals carry any shape. The reason is a spread that grows with the mean.
"""

from collections.abc import Iterator
from math import floor, log10

import numpy as np
from scipy.special import ndtr, ndtri
from scipy.stats import rankdata

from chirho_mediation.numerics.least_squares import orthonormal

MIN_Z = 3.0  # of the test that the spread changes with the mean
# How far below the least value the origin lies, in steps up to the median.
ORIGIN_GAPS = (1 / 64, 1 / 16, 1 / 4, 1.0, 4.0)


def log_origin(
    y: np.ndarray, x: np.ndarray, arm: np.ndarray, below: float = np.inf, among: int = 1
) -> float | None:
    """Return an L under `below`, if log(y - L) evens the spread out.

    `x` is the design, [columns, rows]. It is one `among` so many mediators that are tried.
    """
    step = float(np.median(y) - y.min())
    if not step:
        return None
    basis = orthonormal(x)
    z = growth(y, basis, arm)
    if z <= -ndtri(ndtr(-MIN_Z) / among):  # Bonferroni's correction
        return None

    def likelihood(origin: float) -> float:
        logs = np.log(y - origin)
        residual_squares = np.square(logs - basis @ logs @ basis).sum()
        return -len(y) / 2 * np.log(residual_squares + 1e-300) - logs.sum()  # the last is the Jacobian

    def origins(upper_bound: float) -> Iterator[float]:
        """Each is rounded to four digits of its gap, so that it can be written in a formula."""
        return (round(upper_bound - gap * step, 3 - floor(log10(gap * step))) for gap in ORIGIN_GAPS)

    for origin in sorted(origins(min(float(y.min()), below)), key=likelihood, reverse=True):
        logs = np.log(y - origin)
        if abs(growth(logs, basis, arm)) < z / 2 and _keeps_the_means(logs, basis, arm):
            return origin
    return None


def _keeps_the_means(logs: np.ndarray, basis: np.ndarray, arm: np.ndarray) -> bool:
    """Whether a model of the logarithm gives each arm its observed mean, to within a standard error.

    It does not if the origin lies just under a floor at which many rows pile up, however likely that makes it.
    """
    fitted = basis @ logs @ basis
    for rows in (arm == value for value in np.unique(arm)):
        observed = np.exp(logs[rows])
        implied = np.exp(fitted[rows]).mean() * np.exp((logs - fitted)[rows]).mean()
        if abs(implied - observed.mean()) > observed.std() / np.sqrt(len(observed)):
            return False
    return True


def growth(y: np.ndarray, basis: np.ndarray, arm: np.ndarray) -> float:
    """A z statistic for the correlation, within arms, of the fitted mean with the rank of the residual's size."""
    y = y - y.mean()
    fitted = basis @ y @ basis
    total = 0.0
    for value in np.unique(arm):
        rows = arm == value
        mean = fitted[rows] - fitted[rows].mean()
        residuals = (y - fitted)[rows]
        ranks = rankdata(np.abs(residuals - np.median(residuals)))
        if mean.std() > 1e-8 * y.std() and ranks.std():
            total += mean @ ranks / (mean.std() * ranks.std())
    return total / np.sqrt(len(y))

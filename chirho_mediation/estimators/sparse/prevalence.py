"""The intercept of a case-control study.

Sampling by the outcome changes only the intercept of a logistic regression. So the rows are fitted as they are, and
the intercept is the one at which the model gives the population's prevalence.
"""

import numpy as np
from scipy.optimize import brentq
from scipy.special import expit, logit

_POINTS, _WEIGHTS = np.polynomial.hermite_e.hermegauss(32)
LOG_ODDS_TOLERANCE = 1e-6


def shift_to_prevalence(means: np.ndarray, sds: np.ndarray, weights: np.ndarray, prevalence: float) -> float:
    """Return what to add to the log odds, which are normal in each row. The arrays are [rows]."""
    log_odds = (means[:, None] + sds[:, None] * _POINTS).ravel()
    shares = np.outer(weights / weights.sum(), _WEIGHTS / _WEIGHTS.sum()).ravel()
    wanted = logit(prevalence)
    return brentq(
        lambda shift: np.log(shares @ expit(log_odds + shift) / prevalence + 1e-300),
        wanted - log_odds.max() - 1,
        wanted - log_odds.min() + 1,
        xtol=LOG_ODDS_TOLERANCE,
    )

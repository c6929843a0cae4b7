"""Rubin's rules (1987) for anything that is computed from pooled draws.

With M imputations the total variance is T = W + (1 + 1 / M) B. The reference is a Student-t whose degrees of freedom
depend on B's share of T. That share differs between quantities, so no one set of draws has the right tails for all of
them. The draws therefore carry T, in a pattern from which each quantity's own W and B can be read back.
"""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri, stdtrit

from chirho_mediation.randomness import Stream

MIN_DRAWS = 4  # for each imputation: two go to reading B, and the rest to W


def _turns(imputations: int, draws: int) -> np.ndarray:
    """Mark the imputation whose turn it is in each draw, [draws, imputations]."""
    return np.eye(imputations)[np.arange(draws) % imputations]


@lru_cache(maxsize=4)
def mixing(imputations: int, draws: int) -> np.ndarray:
    """Return the weights [draws, imputations] that give the imputations' centred means the variance (1 + 1 / M) B.

    They are normal scores, uncorrelated with each other and with the turns, and the same under every seed.
    """
    scores = Stream.POOLING.generator(0).standard_normal((draws, imputations))
    if draws >= MIN_DRAWS * imputations:
        basis, triangle = np.linalg.qr(np.hstack([_turns(imputations, draws), scores]))
        # Keeping the signs keeps the pattern readable in the first few hundred draws alone.
        scores = (basis * np.sign(triangle.diagonal()))[:, imputations:] * np.sqrt(draws)
    return scores * np.sqrt((1 + 1 / imputations) / (imputations - 1))


def widening(draws: np.ndarray, level: float, imputations: int) -> np.ndarray:
    """Return the width of Rubin's interval over that of the draws' own, from [..., draws] to [..., 1]."""
    tail = (1 + level) / 2
    count = draws.shape[-1]
    if imputations == 1:
        return np.ones_like(draws[..., :1])
    if count < MIN_DRAWS * imputations:  # B's share cannot be read, so take the fewest degrees of freedom
        return np.full_like(draws[..., :1], stdtrit(imputations - 1, tail) / ndtri(tail))
    # An imputation moves a quantity through its parameters, which are mixed, and its covariates, which take turns.
    design = np.hstack([mixing(imputations, count), _turns(imputations, count)])
    centred = draws - draws.mean(-1, keepdims=True)
    slopes = centred @ design / np.square(design).sum(0)
    estimates = slopes[..., :imputations] + slopes[..., imputations:]
    within = (centred - slopes @ design.T).var(-1, keepdims=True)
    between = (1 + 1 / imputations) * estimates.var(-1, ddof=1, keepdims=True)
    total = within + between
    with np.errstate(all="ignore"):
        freedom = (imputations - 1) * (total / between) ** 2
        ratio = stdtrit(freedom, tail) / ndtri(tail) * np.sqrt(total / centred.var(-1, keepdims=True))
    return np.where(between > 0, ratio, 1.0)


def for_interval(draws: np.ndarray, level: float, imputations: int, on_log_scale: bool = False) -> np.ndarray:
    """Stretch [..., draws] about their median, so that their central interval at this level is Rubin's."""
    if imputations == 1:
        return draws
    if on_log_scale:
        return np.exp(for_interval(np.log(draws), level, imputations))
    median = np.median(draws, axis=-1, keepdims=True)
    return median + (draws - median) * widening(draws, level, imputations)


def interval(draws: np.ndarray, level: float, imputations: int, on_log_scale: bool = False) -> np.ndarray:
    """Return the lower and upper ends, from [..., draws] to [2, ...]. With one imputation they are quantiles."""
    tails = [(1 - level) / 2, (1 + level) / 2]
    return np.quantile(for_interval(draws, level, imputations, on_log_scale), tails, axis=-1)

"""Rubin's rules (1987) for anything that is computed from pooled draws.

With M imputations the total variance is T = W + (1 + 1 / M) B. The reference is a Student-t whose degrees of freedom
depend on B's share of T. That share differs between quantities, so no one set of draws has the right tails for all of
them. The draws therefore carry T, in a pattern from which each quantity's own W and B can be read back.
"""

from functools import lru_cache

import numpy as np
from scipy.special import ndtri, stdtrit

from chirho_mediation.randomness import Stream

MIN_DRAWS_AN_IMPUTATION = 4  # for each imputation: two go to reading B, and the rest to W


def _turns(imputations: int, draws: int) -> np.ndarray:
    """Mark the imputation whose turn it is in each draw, [draws, imputations]."""
    return np.eye(imputations)[np.arange(draws) % imputations]


@lru_cache(maxsize=4)
def mixing(imputations: int, draws: int) -> np.ndarray:
    """Return the weights [draws, imputations] that give the imputations' centred means the variance (1 + 1 / M) B.

    They are normal scores, uncorrelated with each other and with the turns, and the same under every seed.
    """
    scores = Stream.POOLING.generator(0).standard_normal((draws, imputations))
    if draws >= MIN_DRAWS_AN_IMPUTATION * imputations:
        basis, triangle = np.linalg.qr(np.hstack([_turns(imputations, draws), scores]))
        # Keeping the signs keeps the pattern readable in the first few hundred draws alone.
        scores = (basis * np.sign(triangle.diagonal()))[:, imputations:] * np.sqrt(draws)
    return scores * np.sqrt((1 + 1 / imputations) / (imputations - 1))


def _variances(draws: np.ndarray, imputations: int) -> tuple[np.ndarray, np.ndarray]:
    """Read W and B from [..., draws], each as [..., 1]."""
    # An imputation moves a quantity through its parameters, which are mixed, and its covariates, which take turns.
    count = draws.shape[-1]
    design = np.hstack([mixing(imputations, count), _turns(imputations, count)])
    centred = draws - draws.mean(-1, keepdims=True)
    lengths = np.square(design).sum(0)
    slopes = centred @ design / lengths
    estimates = slopes[..., :imputations] + slopes[..., imputations:]
    # The design's columns are orthogonal, so their sums of squares add up.
    residual_squares = np.einsum("...d,...d->...", centred, centred) - np.square(slopes) @ lengths
    return residual_squares[..., None].clip(min=0) / count, estimates.var(-1, ddof=1, keepdims=True)


def imputation_error(draws: np.ndarray, imputations: int) -> np.ndarray:
    """Return the error from having so few imputations, the root of B / M, as a share of the sd of [..., draws]."""
    count = draws.shape[-1]
    if imputations == 1:
        return np.zeros(draws.shape[:-1])
    if count < MIN_DRAWS_AN_IMPUTATION * imputations:  # B cannot be read, and may be all of the variance
        return np.full(draws.shape[:-1], 1 / np.sqrt(imputations))
    within, between = _variances(draws, imputations)
    by_chance = within * 2 * imputations / (count - 2 * imputations)
    variance = draws.var(-1, keepdims=True) + 1e-300
    return np.sqrt((between - by_chance).clip(min=0) / imputations / variance)[..., 0]


def widening(draws: np.ndarray, level: float, imputations: int) -> np.ndarray:
    """Return the width of Rubin's interval over that of the draws' own, from [..., draws] to [..., 1]."""
    tail = (1 + level) / 2
    count = draws.shape[-1]
    if imputations == 1:
        return np.ones_like(draws[..., :1])
    if (
        count < MIN_DRAWS_AN_IMPUTATION * imputations
    ):  # B's share cannot be read, so take the fewest degrees of freedom
        return np.full_like(draws[..., :1], stdtrit(imputations - 1, tail) / ndtri(tail))
    within, between = _variances(draws, imputations)
    between = (1 + 1 / imputations) * between
    total = within + between
    with np.errstate(all="ignore"):
        degrees_of_freedom = (imputations - 1) * (total / between) ** 2
        ratio = (
            stdtrit(degrees_of_freedom, tail) / ndtri(tail) * np.sqrt(total / draws.var(-1, keepdims=True))
        )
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

"""Values spread over a column's whole distribution, among which weights then choose one for each gap."""

from typing import NamedTuple

import numpy as np
from scipy.special import ndtr, ndtri

COUNT = 20
BEYOND = 1.0  # normal scores past the least and the greatest observed value


class CandidateValues(NamedTuple):
    """For some rows that have the value, and then the gaps."""

    values: np.ndarray  # [candidates, rows]
    log_shares: np.ndarray  # of the column's distribution, likewise
    truth: np.ndarray  # the place of the true value among them, for each row that has one


def candidates_for(
    observed: np.ndarray, limits: tuple[float, float], known: np.ndarray, gaps: int, rng: np.random.Generator
) -> CandidateValues:
    """`observed` are sorted. Each row has an even grid of normal scores, which passes through any `known` value."""
    starts = np.flatnonzero(np.diff(observed, prepend=-np.inf))
    if len(starts) <= COUNT:
        rows = len(known) + gaps
        log_counts = np.log(np.diff(starts, append=len(observed)))
        distinct = observed[starts]
        return CandidateValues(
            np.tile(distinct[:, None], rows), np.tile(log_counts[:, None], rows), distinct.searchsorted(known)
        )
    first, last = (observed.searchsorted(known, side) for side in ("left", "right"))
    ranks = (first + (last - first) * rng.random(len(known))).clip(0.5, len(observed) - 0.5)
    edge = -ndtri(0.5 / len(observed))
    step = 2 * (edge + BEYOND) / COUNT
    known_scores = ndtri(ranks / len(observed))
    truth, offsets = np.divmod((known_scores + edge + BEYOND) / step, 1)
    offsets = np.append(offsets, rng.random(gaps))  # a gap's grid lies at random
    z = (np.arange(COUNT)[:, None] + offsets) * step - edge - BEYOND
    values = observed[(ndtr(z) * len(observed)).astype(int)]
    is_beyond = np.abs(z) > edge
    extrapolated = np.interp(
        z[is_beyond], [-edge - BEYOND, -edge, edge, edge + BEYOND], [limits[0], *observed[[0, -1]], limits[1]]
    )
    values[is_beyond] = extrapolated if (observed[starts] % 1).any() else extrapolated.round()
    return CandidateValues(values, -z * z / 2, truth.astype(int))


def tail_limits(observed: np.ndarray) -> tuple[float, float]:
    """How far values may lie beyond the sorted `observed` ones: as the tails go on, up to any tie, 0 or 1.

    If extreme values are missing more often, the most extreme of all are seldom among those that were seen.
    """
    minimum, maximum = observed[[0, -1]].tolist()
    slopes = np.diff(np.quantile(observed, ndtr([-2.0, -1.0, 1.0, 2.0])))
    low = minimum - BEYOND * slopes[0] if observed[1] > minimum else minimum
    high = maximum + BEYOND * slopes[2] if observed[-2] < maximum else maximum
    if minimum >= 0:
        low = max(low, minimum / 2)
    if maximum <= 1:
        high = min(high, (maximum + 1) / 2)
    return (low, high) if (observed % 1).any() else (np.ceil(low), np.floor(high))

"""Predictive mean matching: a gap takes the value of a row whose predicted mean lies near its own."""

import numpy as np
from scipy.spatial import KDTree

from chirho_mediation.defaults.filling.gaps import Choices, Gaps, along
from chirho_mediation.defaults.filling.predictors import Imputation
from chirho_mediation.defaults.filling.regressors import Regressors
from chirho_mediation.defaults.filling.ridge import predicted

FEWEST_DONORS = 4
MOST_DONORS = 12
ROWS_A_DONOR = 12
TIE_BREAK = 1e-7  # noise in the predicted means, so that rows with equal ones do not all have the same donors
APART = 1e4  # between cells, on the scale of the predicted means
MAX_DIMENSIONS = 6  # of the predicted shares of a column's levels


def donated(
    imputation: Imputation, gaps: Gaps, regressors: Regressors, weights: np.ndarray, rng: np.random.Generator
) -> Choices:
    """For a column that belongs to the clusters, those take the place of the rows."""
    x, penalties, _ = regressors.of(imputation)
    cells = regressors.cells(imputation)
    grouping = regressors.setting.per_cluster.get(imputation.name)
    if grouping:
        x = grouping.means(x)
        weights = grouping.means(weights)
        cells = grouping.firsts(cells)
    means = predicted(x, penalties, gaps, weights, rng)
    if not grouping:
        means += regressors.cluster_parts(imputation.crossed, gaps.standardised - means, gaps.seen, rng)
    means += TIE_BREAK * rng.random(means.shape[-1])
    donors, is_usable = _nearest(means, cells, gaps)
    return Choices(_values(donors, means[:, 0], gaps), along(weights, donors) * (is_usable + 1e-12))


def _nearest(means: np.ndarray, cells: np.ndarray, gaps: Gaps) -> tuple[np.ndarray, np.ndarray]:
    """Return the donors, [analyses, gaps, any], and mark those in the gap's own cell, if that has any."""
    count = int(np.clip(gaps.seen.sum(1).min() // ROWS_A_DONOR, FEWEST_DONORS, MOST_DONORS))
    if means.shape[1] == 1:
        donors, exists = _by_rank(means[:, 0] + APART * cells, gaps, count)
    else:
        analyses = zip(means, np.broadcast_to(cells, gaps.seen.shape), gaps.seen, gaps.rows, strict=True)
        donors, exists = map(np.array, zip(*(_by_distance(*parts, count) for parts in analyses), strict=True))
    in_cell = exists & (along(cells, donors) == along(cells, gaps.rows)[..., None])
    return donors, np.where(in_cell.any(-1, keepdims=True), in_cell, exists)


def _by_rank(means: np.ndarray, gaps: Gaps, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Take as many from below as from above, which keeps them from leaning towards the middle."""
    of_donors = np.where(gaps.seen, means, np.inf)
    order = np.argsort(of_donors)
    analyses = zip(of_donors, along(means, gaps.rows), order, strict=True)
    ranks = np.array([np.searchsorted(known, wanted, sorter=sorter) for known, wanted, sorter in analyses])
    places = ranks[..., None] + np.arange(count) - count // 2
    last = gaps.seen.sum(-1)[:, None, None] - 1
    return along(order, places.clip(0, last)), (places >= 0) & (places <= last)


def _by_distance(
    means: np.ndarray, cells: np.ndarray, seen: np.ndarray, rows: np.ndarray, count: int
) -> tuple[np.ndarray, np.ndarray]:
    if len(means) > MAX_DIMENSIONS:
        means = np.linalg.eigh(np.cov(means))[1][:, -MAX_DIMENSIONS:].T @ means
    points = np.column_stack([*means, APART * cells])
    donors = np.flatnonzero(seen)
    distances, places = KDTree(points[donors], balanced_tree=False).query(points[rows], count)
    return donors[places.clip(max=len(donors) - 1)], np.isfinite(distances)


def _values(donors: np.ndarray, means: np.ndarray, gaps: Gaps) -> np.ndarray:
    """Add to a donor's number what its mean falls short of the gap's, and take the nearest value that was observed.

    A value that many rows have, such as a floor at 0, stays as it is, and no other moves to it.
    """
    coding = gaps.coding
    values = along(gaps.values, donors)
    if not len(coding.knots):
        return values
    moved = values + coding.sd * (along(means, gaps.rows)[..., None] - along(means, donors))
    return np.where(np.isin(values, coding.point_masses), values, gaps.nearest_untied(moved))

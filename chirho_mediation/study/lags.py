"""Covariates that hold the last wave's value of a mediator or of the outcome.

They are known by their values, whatever their names and the order of the rows: within a cluster, a lag repeats what
another row has of its variable, though perhaps centred or standardised.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd

from chirho_mediation.errors import listing
from chirho_mediation.notes import Note
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table

MIN_LAG_Z = 5.0  # of the clusters' matches, beyond those that the two columns' own repeats explain
MIN_MATCHED_SHARE = 0.25  # of the rows. With two waves, a lag matches in half of them
ROUNDING = 0.005  # in sds. A lag is often stored with fewer digits than its variable
TRIED_LINES = 64
MAX_POINTS = 500


class Lag(NamedTuple):
    source: str  # the variable whose last value it holds
    values: np.ndarray  # in the source's units


def as_lag(name: str, table: Table, roles: Roles, cluster: np.ndarray) -> Lag | None:
    """Return a covariate as the last wave's value of some variable, if it is one."""
    is_seen = ~table[name].gaps
    if len(table[name].distinct) < 2:
        return None
    likeliest = None
    highest_z = MIN_LAG_Z
    for source in (source for source in roles.modelled if table[source].kind == table[name].kind):
        values = table[source].values
        lag = _in_units_of(values, table[name].values, cluster)
        matches = _in_another_row(lag, values, cluster)
        if matches[is_seen].mean() < MIN_MATCHED_SHARE:
            continue
        # Two columns that only resemble each other match no more often than one of them repeats itself.
        excesses = (is_seen * (1.0 * matches - _in_another_row(x, x, cluster)) for x in (lag, values))
        z = min(_z_of_mean(np.bincount(cluster, excess)) for excess in excesses)
        if z > highest_z:
            likeliest = Lag(source, lag)
            highest_z = z
    return likeliest


def rows_without_a_lag(table: Table, roles: Roles) -> tuple[np.ndarray, list[Note]]:
    """Mark the rows that lack last wave's value, as a first wave does, and say so.

    They serve only as the next wave's past. A filled lag would be drawn like the others, which repeat other rows.
    """
    lacks_a_lag = np.zeros(len(table), dtype=bool)
    incomplete = [name for name in roles.covariates if table[name].gaps.any()]
    if not (roles.cluster and incomplete):
        return lacks_a_lag, []
    grouping = [*filter(None, [roles.strata]), roles.cluster]
    clustered = table.take(table.observed(grouping))
    _, cluster = np.unique([clustered[name].values for name in grouping], axis=1, return_inverse=True)
    lags = [name for name in incomplete if len(clustered) and as_lag(name, clustered, roles, cluster)]
    if not lags:
        return lacks_a_lag, []
    lacks_a_lag = ~table.observed(lags)
    message = (
        f"{lacks_a_lag.sum():,} rows lack last wave's value in {listing(lags)}, as a first wave does. They are not "
        "counted, and serve only as the next wave's past."
    )
    return lacks_a_lag, [Note("first_waves", message)]


def earliest_rows(name: str, table: Table, roles: Roles, cluster: np.ndarray) -> np.ndarray:
    """Mark each cluster's earliest row with a value. For a lag that row follows no other, wherever it stands."""
    seen = np.flatnonzero(~table[name].gaps)
    cluster = cluster[seen]
    is_earliest = np.zeros(len(seen), dtype=bool)
    lag = as_lag(name, table.take(~table[name].gaps), roles, cluster)
    if lag:
        repeat = pd.Series(lag.values).groupby([cluster, lag.values]).cumcount().to_numpy()
        is_earliest = repeat >= _counts(lag.values, table[lag.source].values[seen], cluster)
    # Where the values go round in a circle, only the order of the rows can tell.
    _, first_rows = np.unique(cluster, return_index=True)
    is_earliest[first_rows] |= np.bincount(cluster, is_earliest)[cluster[first_rows]] == 0
    marks = np.zeros(len(table), dtype=bool)
    marks[seen[is_earliest]] = True
    return marks


def _in_units_of(values: np.ndarray, lag: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """Undo any centring and scaling of what may be a lag.

    A cluster's least lag is often its least value, and so for the greatest. Those points lie exactly on one line, which
    is found by trying lines through two points.
    """
    both = np.column_stack([lag, values])
    extremes = np.full((2, cluster.max() + 1, 2), np.nan)
    np.fmin.at(extremes[0], cluster, both)
    np.fmax.at(extremes[1], cluster, both)
    points = extremes[~np.isnan(extremes).any(-1)]
    if not len(points):
        return lag
    points = points[np.lexsort(points.T[::-1])]
    x, y = points[:: len(points) // MAX_POINTS + 1].T
    low = np.linspace(0, len(x) // 2, TRIED_LINES, endpoint=False).astype(int)
    high = low + len(x) // 2
    rises = (x[high] > x[low]) & (y[high] > y[low])
    low = low[rises, None]
    high = high[rises, None]
    on_lines = y[low] + (x - x[low]) * (y[high] - y[low]) / (x[high] - x[low])
    is_on_line = np.abs(np.vstack([x, on_lines]) - y) < _rounding(values)
    best = is_on_line.sum(1).argmax()
    if best == 0:  # the lag as it stands
        return lag
    return np.polyval(np.polyfit(x[is_on_line[best]], y[is_on_line[best]], 1), lag)


def _counts(wanted: np.ndarray, values: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """For each row, count the rows of its cluster whose value is the one that it wants. A gap matches nothing."""
    # The clusters are laid side by side along one line, in units of the rounding.
    both = np.array([wanted, values])
    both = (both - np.nanmin(both)) / _rounding(wanted)
    of_wanted, of_values = both + cluster * (np.nanmax(both) + 3)
    of_values.sort()
    counts = np.searchsorted(of_values, of_wanted + 1) - np.searchsorted(of_values, of_wanted - 1)
    return counts * ~np.isnan(wanted)


def _in_another_row(wanted: np.ndarray, values: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    return _counts(wanted, values, cluster) > (np.abs(wanted - values) < _rounding(wanted))


def _rounding(values: np.ndarray) -> float:
    return ROUNDING * float(np.nanstd(values)) or 1.0


def _z_of_mean(x: np.ndarray) -> float:
    return float(x.mean() * np.sqrt(len(x)) / (x.std() + 1e-12))

"""Covariates that hold the last wave's value of a mediator or of the outcome.

They are known by their values, whatever their names and the order of the rows: within a cluster, a lag repeats what
another row has of its variable.
"""

import numpy as np
import pandas as pd

from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table

MIN_LAG_Z = 5.0  # of the clusters' matches, beyond those that the two columns' own repeats explain


def lag_source(name: str, table: Table, roles: Roles, cluster: np.ndarray) -> str | None:
    """Return the variable of which a covariate is the last wave's value, if there is one."""
    lag = table[name].values
    z_by_source = {}
    for source in roles.modelled:
        values = table[source].values
        if table[source].kind != table[name].kind or not np.isin(table[name].distinct, values).any():
            continue
        matches = _in_another_row(lag, values, cluster)
        # Two columns that only resemble each other match no more often than one of them repeats itself.
        z_by_source[source] = min(
            _z_of_mean(
                np.bincount(cluster, ~np.isnan(lag) * (1.0 * matches - _in_another_row(x, x, cluster)))
            )
            for x in (lag, values)
        )
    likeliest = max(z_by_source, key=z_by_source.__getitem__, default=None)
    return likeliest if likeliest and z_by_source[likeliest] > MIN_LAG_Z else None


def earliest_rows(name: str, table: Table, roles: Roles, cluster: np.ndarray) -> np.ndarray:
    """Mark each cluster's earliest row with a value. For a lag that row follows no other, wherever it stands."""
    seen = np.flatnonzero(~table[name].gaps)
    cluster = cluster[seen]
    is_earliest = np.zeros(len(seen), dtype=bool)
    source = lag_source(name, table.take(~table[name].gaps), roles, cluster)
    if source:
        lag = table[name].values[seen]
        repeat = pd.Series(lag).groupby([cluster, lag]).cumcount().to_numpy()
        is_earliest = repeat >= _counts(lag, table[source].values[seen], cluster)
    # Where the values go round in a circle, only the order of the rows can tell.
    _, first_rows = np.unique(cluster, return_index=True)
    is_earliest[first_rows] |= np.bincount(cluster, is_earliest)[cluster[first_rows]] == 0
    marks = np.zeros(len(table), dtype=bool)
    marks[seen[is_earliest]] = True
    return marks


def _counts(wanted: np.ndarray, values: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    """For each row, count the rows of its cluster whose value is the one that it wants. A gap matches nothing."""
    distinct, codes = np.unique(np.append(wanted, values), return_inverse=True)
    of_wanted, of_values = codes.reshape(2, -1) + cluster * len(distinct)
    of_values.sort()
    counts = np.searchsorted(of_values, of_wanted, "right") - np.searchsorted(of_values, of_wanted, "left")
    return counts * ~np.isnan(wanted)


def _in_another_row(wanted: np.ndarray, values: np.ndarray, cluster: np.ndarray) -> np.ndarray:
    return _counts(wanted, values, cluster) > (wanted == values)


def _z_of_mean(x: np.ndarray) -> float:
    return float(x.mean() * np.sqrt(len(x)) / (x.std() + 1e-12))

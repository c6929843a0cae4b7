"""The columns that clusters give rise to: their names, and their means."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from chirho_mediation.errors import DataError, FormulaError
from chirho_mediation.study.formula.terms import Expression, columns_of, is_plain_mean, spell
from chirho_mediation.study.lags import earliest_rows
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

MIN_REPEATS = 10  # rows beyond the first of each cluster, for a pattern within clusters to count
ACCIDENT = 1e-3  # a pattern in the rows is no coincidence if chance would give it less often than this


SIZE = "size()"


class Mean(NamedTuple):
    """A column's mean in each row's cluster or, with a `level`, the share of the cluster that has it."""

    name: str
    of: str
    level: float | None = None

    def terms(self, table: Table) -> np.ndarray:
        """The values that it averages: the column's own, or an indicator of the level."""
        column = table[self.of]
        if self.level is None:
            return column.values
        return np.where(column.gaps, np.nan, column.values == self.level)


def means_of(call: Expression, table: Table) -> list[Mean]:
    """Return the columns that a formula's mean(x), first(x) or size() stands for."""
    kind = call[1][0]
    if kind == "size":
        return [Mean(SIZE, "")]
    function = "first" if kind == "first" else "mean"
    column = table[columns_of(call)[0]]
    if len(column.distinct) <= 2 or not (column.kind == "text" or kind == "C"):  # as in mean(C(x))
        return [Mean(f"{function}({column.name})", column.name)]
    return [
        Mean(f"{function}({column.name}[{column.label(x)}])", column.name, x)
        for x in column.distinct[1:].tolist()
    ]


def with_means(
    table: Table,
    calls: Iterable[Expression],
    cluster: np.ndarray | None,
    roles: Roles,
    read: Sequence[str],
) -> Table:
    """Add the means of the observed values. `read` are the columns that came from the user's table."""
    for call in calls:
        if cluster is None:
            raise FormulaError(f"{spell(call)} is computed within clusters, so it needs cluster")
        for mean in means_of(call, table):
            if mean.name in read:
                raise DataError(f"the column {mean.name!r} has the name of a term that we compute; rename it")
            table = table.with_column(Column(mean.name, "number", _values(call, mean, table, roles, cluster)))
    return table


def _values(call: Expression, mean: Mean, table: Table, roles: Roles, cluster: np.ndarray) -> np.ndarray:
    if mean.name == SIZE:
        return np.bincount(cluster)[cluster].astype(float)
    terms = mean.terms(table)
    if not is_plain_mean(call):
        terms = np.where(earliest_rows(mean.of, table, roles, cluster), terms, np.nan)
    return cluster_means(terms, cluster, stated_weights(table, roles))


def stated_weights(table: Table, roles: Roles) -> np.ndarray:
    """The user's weights, before cases or compliers are weighted up."""
    return table[roles.weights].values if roles.weights else np.ones(len(table))


def cluster_means(values: np.ndarray, cluster: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Return the mean of each row's cluster, [rows]. A cluster with no value gets the mean of all rows."""
    seen = ~np.isnan(values)
    counted = seen if weights is None else seen * weights
    totals = np.bincount(cluster, counted)
    sums = np.bincount(cluster, np.where(seen, values, 0) * counted)
    means = np.full(len(totals), values[seen].mean())
    np.divide(sums, totals, out=means, where=totals > 0)
    return means[cluster]


def level_index(column: Column) -> np.ndarray:
    return np.searchsorted(column.distinct, column.values)


def combined_column(table: Table, names: Sequence[str]) -> Column:
    """Return a column with a level for each combination that occurs, as `school:class` has."""
    if len(names) == 1:
        return table[names[0]]
    cells, index = np.unique(np.column_stack([table[n].values for n in names]), axis=0, return_inverse=True)
    levels = tuple(":".join(table[n].label(x) for n, x in zip(names, cell, strict=True)) for cell in cells)
    return replace(
        table[names[-1]],
        name=":".join(names),
        kind="text",
        values=index.astype(float),
        levels=levels,
        title="",
        codes={},
    )


def with_units_apart(table: Table, roles: Roles) -> Table:
    """Give sampling units that are numbered anew in each stratum a label of their own."""
    if not (roles.strata and roles.cluster):
        return table
    units = combined_column(table, [roles.strata, roles.cluster])
    if len(units.distinct) == len(table[roles.cluster].distinct):
        return table
    return table.with_column(replace(units, name=roles.cluster))


def groupings_of(roles: Roles) -> list[tuple[str, ...]]:
    """List the columns that together tell a row's cluster, for `cluster` and for each bar in the formulas."""
    if not roles.cluster:
        return []
    return list(dict.fromkeys([(*filter(None, [roles.strata]), roles.cluster), *roles.groupings]))


def is_nested(inner: np.ndarray, outer: np.ndarray) -> bool:
    """Whether each inner cluster lies in one outer cluster. Both arrays number each row's cluster from 0."""
    outer_of = np.zeros(inner.max() + 1, dtype=outer.dtype)
    outer_of[inner] = outer
    return bool((outer_of[inner] == outer).all())


def differs_in_a_cluster(values: np.ndarray, clusters: np.ndarray | list[np.ndarray]) -> bool:
    """Whether any cluster has two values. Gaps count for nothing, in the values or in the clusters."""
    by_cluster = pd.Series(values).groupby(clusters)
    return bool((by_cluster.min() < by_cluster.max()).any())


def varies_within(table: Table, name: str, cluster: str) -> pd.Series:
    """For each cluster with several values of a column, tell whether they differ."""
    seen = table.observed([name, cluster])
    values = pd.Series(table[name].values[seen]).groupby(table[cluster].values[seen])
    return (values.min() < values.max())[values.size() > 1]


def is_cluster_level(table: Table, name: str, cluster: str) -> bool:
    """Whether a column never varies within a cluster, with repeats enough for that to be no accident."""
    if varies_within(table, name, cluster).any():
        return False
    seen = table.observed([name, cluster])
    repeats = seen.sum() - len(np.unique(table[cluster].values[seen]))
    shares = np.unique(table[name].values[seen], return_counts=True)[1] / max(seen.sum(), 1)
    return bool(repeats >= MIN_REPEATS and (len(shares) == 1 or (shares @ shares) ** repeats < ACCIDENT))


def check_levels(table: Table, roles: Roles) -> None:
    """Refuse a mediator or an outcome that a whole cluster shares, if the treatment varies within clusters."""
    treatment = roles.treatment
    cluster = roles.cluster
    if cluster is None or not varies_within(table, treatment, cluster).any():
        return
    for name in roles.modelled:
        if len(table[name].distinct) > 1 and is_cluster_level(table, name, cluster):
            raise DataError(
                f"{name!r} is the same throughout each {cluster}, while {treatment!r} varies within them, so "
                f"only whole clusters can be compared. Make a table with one row for each {cluster}, and take "
                f"its mean of {treatment!r} as the treatment"
            )


def differs_between(call: Expression, table: Table, cluster: str) -> bool:
    """Whether mean(x) tells anything that x does not. It does not if every cluster has the same mix."""
    index = level_index(table[cluster])
    terms = [mean.terms(table) for mean in means_of(call, table)]
    means = [cluster_means(x, index) for x in terms]
    pairs = list(zip(terms, means, strict=True))
    if not all(np.ptp(mean) > 1e-9 * np.nanstd(x) for x, mean in pairs):
        return False
    # If x is constant within each cluster, its mean there is x itself.
    return any(np.nanstd(x - mean) > 1e-9 * np.nanstd(x) for x, mean in pairs)

"""Values that are written on only one of a person's rows, as REDCap exports the arm and the baseline form."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import ACCIDENT, differs_in_a_cluster, groupings_of, joined
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.refusals.comparable import NAMED_LIKE_AN_ID
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

USUAL = 0.8  # a share of the clusters


def is_written_once(values: np.ndarray, clusters: np.ndarray) -> bool:
    """Whether most clusters have the value on just one of their rows and none has two values, by no accident."""
    if differs_in_a_cluster(values, clusters):
        return False
    by_cluster = pd.Series(values).groupby(clusters)
    is_telling = ((by_cluster.size() > 1) & (by_cluster.count() > 0)).to_numpy()
    sizes = by_cluster.size().to_numpy()[is_telling]
    counts = by_cluster.count().to_numpy()[is_telling]
    if 2 * np.count_nonzero(counts == 1) <= len(counts):
        return False
    # With gaps at random in a column that varies: the chance that no cluster shows two values.
    seen = counts.sum() / sizes.sum()
    agree = np.square(pd.Series(values).value_counts(normalize=True)).sum()
    blank = (1 - seen) ** sizes
    chance = np.prod(((1 - seen + seen * agree) ** sizes - blank) / (agree * (1 - blank)))
    if by_cluster.head(1).count() == by_cluster.count().sum():  # and that each is on its cluster's first row
        chance = min(chance, np.prod(1 / sizes))
    return bool(chance < ACCIDENT)


def with_first_rows_carried(table: Table, roles: Roles, options: Options) -> tuple[Table, list[Note]]:
    """Give a cluster's other rows what was written once. Rows that are empty in the model's columns stay so."""
    is_empty = table.empty(roles.measured)
    groupings = groupings_of(roles)
    # The stratum or site that a cluster lies in may be written once too.
    innermost = [names[-1:] for names in groupings]
    affected = (*roles.modelled, *roles.items, roles.event)
    notes = []
    for names in dict.fromkeys([*innermost, *groupings]):
        known = table.observed(names)
        holed = [name for name, column in table.columns.items() if (column.gaps & known & ~is_empty).any()]
        if not holed:
            continue
        clusters = np.full(len(table), np.nan)
        clusters[known] = joined(table.take(known), [*filter(None, [options.imputation]), *names]).values
        if differs_in_a_cluster(table[roles.treatment].values, clusters):  # then what it affects is the row's
            holed = [name for name in holed if name not in affected]
        carried = []
        for column in (table[name] for name in holed if name not in roles.latent):
            own = np.where(is_empty & column.gaps, np.nan, clusters)
            may_be_own = options.missing == "drop" or column.name in affected
            filled = carried_over(column, own, names[-1], may_be_own)
            if filled is not None:
                table = table.with_column(filled)
                carried.append(column.name)
        if carried:
            message = (
                f"Written once for each {names[-1]}, and taken to hold for its other rows: {listing(carried)}. "
                "If a value belongs to its own row alone, keep only those rows."
            )
            notes.append(Note("filled_from_cluster", message))
    return table, notes


def carried_over(column: Column, clusters: np.ndarray, cluster: str, may_be_own: bool) -> Column | None:
    """Fill a column that was written once for each cluster. Rows whose cluster is NaN stay as they are.

    A value at no usual place is refused, unless it `may_be_own` to its row, the others being gaps.
    """
    rows = ~np.isnan(clusters)
    if not is_written_once(column.values[rows], clusters[rows]):
        return None
    if not _has_a_usual_place(column.gaps[rows], clusters[rows]):
        if may_be_own:
            return None
        raise DataError(
            f"{column.name!r} has a value on one row of each {cluster!r}, but not always on the same one, which is "
            f"ambiguous. If it holds for the whole {cluster}, write it on every row, or sort the rows by visit. If "
            "it was measured on that row alone, set missing='drop' and, unless this is a survey, leave cluster out"
        )
    first = pd.Series(column.values).groupby(clusters).transform("first").to_numpy()
    return replace(column, values=np.where(rows, first, column.values))


def _has_a_usual_place(gaps: np.ndarray, clusters: np.ndarray) -> bool:
    """A form belongs to one visit, whereas the one member of a household who gives blood may be any."""
    by_cluster = pd.Series(gaps).groupby(clusters)
    place = by_cluster.cumcount().to_numpy()
    after = by_cluster.cumcount(ascending=False).to_numpy()
    is_telling = ~gaps & (place + after > 0) & (by_cluster.transform("sum").to_numpy() == place + after)
    at_one_place = max(np.bincount(count[is_telling]).max() for count in (place, after))
    return bool(at_one_place >= USUAL * is_telling.sum())


def refuse_unnamed_cluster(
    table: Table, treatment: str, key: str, rows: np.ndarray, has_cluster: bool
) -> None:
    """Any column has some ties, so one that is not named like an identifier must account for most of the gaps."""
    keyed = rows & ~table[key].gaps
    arms = table[treatment].values[keyed]
    people = table[key].values[keyed]
    explained = np.isin(people[np.isnan(arms)], people[~np.isnan(arms)]).sum()
    if 2 * explained <= table[treatment].gaps[rows].sum() and not NAMED_LIKE_AN_ID.search(key):
        return
    if is_written_once(arms, people):
        other_way = "write it on every row" if has_cluster else "make a table with one row for each"
        raise DataError(
            f"{treatment!r} is written on only one of the rows of each {key!r}, so the other rows are not other "
            f"people whose treatment is unknown. With cluster={key!r} it holds for them all; or {other_way}"
        )

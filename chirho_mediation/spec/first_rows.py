"""Values that are written on only one of a person's rows, as REDCap exports the arm and the baseline form."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.spec.clusters import ACCIDENT, groupings_of, joined
from chirho_mediation.spec.comparable import NAMED_LIKE_AN_ID
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table


def is_written_once(values: np.ndarray, clusters: np.ndarray) -> bool:
    """Whether most clusters have the value on just one of their rows and none has two values, by no accident."""
    by_cluster = pd.Series(values).groupby(clusters)
    if (by_cluster.min() < by_cluster.max()).any():
        return False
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


def with_first_rows_carried(table: Table, roles: Roles, is_empty: np.ndarray) -> tuple[Table, list[Note]]:
    """Give a cluster's other rows what was written once. Empty rows stay so."""
    notes = []
    for names in groupings_of(roles):
        known = table.observed(names)
        holed = [name for name, column in table.columns.items() if (column.gaps & known & ~is_empty).any()]
        if not holed:
            continue
        clusters = np.full(len(table), np.nan)
        clusters[known] = joined(table.take(known), names).values
        treatments = pd.Series(table[roles.treatment].values).groupby(clusters)
        if (treatments.min() < treatments.max()).any():  # then what it affects belongs to the row
            holed = [name for name in holed if name not in (*roles.modelled, *roles.items, roles.event)]
        carried = []
        for column in (table[name] for name in holed if name not in roles.latent):
            rows = known & ~(is_empty & column.gaps)
            if is_written_once(column.values[rows], clusters[rows]):
                first = pd.Series(column.values).groupby(clusters).transform("first").to_numpy()
                table = table.with_column(replace(column, values=np.where(rows, first, column.values)))
                carried.append(column.name)
        if carried:
            message = f"Written once for each {names[-1]}, and taken to hold for its other rows: {listing(carried)}."
            notes.append(Note("filled_from_cluster", message))
    return table, notes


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

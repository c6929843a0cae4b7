"""Values that are written on only one of a person's rows, as REDCap exports the arm and the baseline form."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import ACCIDENT, combined_column, differs_in_a_cluster, groupings_of
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.refusals.comparable import NAMED_LIKE_AN_ID
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

MIN_SHARE_AT_ONE_PLACE = (
    0.8  # of the clusters must have the value at the same place, for that to be one visit's form
)


def is_written_once(values: np.ndarray, clusters: np.ndarray) -> bool:
    """Whether most clusters have the value on just one row, none has two values, and chance cannot explain that."""
    if differs_in_a_cluster(values, clusters):
        return False
    by_cluster = pd.Series(values).groupby(clusters)
    is_informative = ((by_cluster.size() > 1) & (by_cluster.count() > 0)).to_numpy()
    sizes = by_cluster.size().to_numpy()[is_informative]
    counts = by_cluster.count().to_numpy()[is_informative]
    if 2 * np.count_nonzero(counts == 1) <= len(counts):
        return False
    # With gaps at random in a column that varies: the chance that no cluster shows two values.
    p_observed = counts.sum() / sizes.sum()
    p_agree = np.square(pd.Series(values).value_counts(normalize=True)).sum()  # of two rows drawn at random
    p_all_blank = (1 - p_observed) ** sizes
    p_one_value = ((1 - p_observed + p_observed * p_agree) ** sizes - p_all_blank) / (
        p_agree * (1 - p_all_blank)
    )
    chance = np.prod(p_one_value)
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
        with_gaps = [
            name for name, column in table.columns.items() if (column.gaps & known & ~is_empty).any()
        ]
        if not with_gaps:
            continue
        clusters = np.full(len(table), np.nan)
        clusters[known] = combined_column(
            table.take(known), [*filter(None, [options.imputation]), *names]
        ).values
        # If the treatment varies within a cluster, the variables that it affects belong to their own rows.
        if differs_in_a_cluster(table[roles.treatment].values, clusters):
            with_gaps = [name for name in with_gaps if name not in affected]
        carried = []
        for column in (table[name] for name in with_gaps if name not in roles.latent):
            clusters_to_fill = np.where(is_empty & column.gaps, np.nan, clusters)
            may_belong_to_row = options.missing == "drop" or column.name in affected
            filled = carried_over(column, clusters_to_fill, names[-1], may_belong_to_row)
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


def carried_over(
    column: Column, clusters: np.ndarray, cluster: str, may_belong_to_row: bool
) -> Column | None:
    """Fill a column that was written once for each cluster. Rows whose cluster is NaN stay as they are.

    Return None if it was not written so. If the one value's place differs from cluster to cluster, the column is
    ambiguous. It is then refused, unless the value `may_belong_to_row` alone, and the other rows are true gaps.
    """
    rows = ~np.isnan(clusters)
    if not is_written_once(column.values[rows], clusters[rows]):
        return None
    if not _has_a_usual_place(column.gaps[rows], clusters[rows]):
        if may_belong_to_row:
            return None
        raise DataError(
            f"{column.name!r} has a value on one row of each {cluster!r}, but not always on the same one, which is "
            f"ambiguous. If it holds for the whole {cluster}, write it on every row, or sort the rows by visit. If "
            "it was measured on that row alone, set missing='drop' and, unless this is a survey, leave cluster out"
        )
    first = pd.Series(column.values).groupby(clusters).transform("first").to_numpy()
    return replace(column, values=np.where(rows, first, column.values))


def _has_a_usual_place(gaps: np.ndarray, clusters: np.ndarray) -> bool:
    """Whether most clusters have their one value at the same place, counting from the first or from the last row.

    A form belongs to one visit, and so has such a place. The one member of a household who gives blood may be any.
    """
    by_cluster = pd.Series(gaps).groupby(clusters)
    place = by_cluster.cumcount().to_numpy()
    after = by_cluster.cumcount(ascending=False).to_numpy()
    other_rows = place + after
    is_only_value = ~gaps & (other_rows > 0) & (by_cluster.transform("sum").to_numpy() == other_rows)
    at_one_place = max(np.bincount(count[is_only_value]).max() for count in (place, after))
    return bool(at_one_place >= MIN_SHARE_AT_ONE_PLACE * is_only_value.sum())


def refuse_unnamed_cluster(
    table: Table, treatment: str, key: str, rows: np.ndarray, has_cluster: bool
) -> None:
    """Refuse a treatment that is written once for each value of `key`, a column that was not named as the cluster.

    Any column has some ties, so one that is not named like an identifier must account for most of the gaps.
    """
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

"""Reading the columns that the options name, and choosing the rows to fit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.errors import ColumnError, DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import is_cluster_level
from chirho_mediation.study.events import check_blanks
from chirho_mediation.study.first_rows import carried_over
from chirho_mediation.study.imputations import aligned, refuse_stacked, unstacked
from chirho_mediation.study.labels import check_labels
from chirho_mediation.study.options.assign_roles import cluster_columns
from chirho_mediation.study.options.options import FitOptions, Options, ReadingOptions
from chirho_mediation.study.refusals.repeated_people import refuse_repeated_people
from chirho_mediation.study.refusals.unnumbered_stacks import refuse_unnumbered_stack
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import Source, read_header, read_table


def read_columns(
    data: Source,
    names: list[str],
    options: ReadingOptions,
    sites: Sequence[str] = (),
    by: str | None = None,
    may_be_stacked: bool = False,
) -> Table:
    """`sites` are those of the names that come from a user's module, and `by` is the one that names groups."""
    identifiers = [by]
    if isinstance(options, FitOptions):
        identifiers += [*cluster_columns(options), options.strata, options.imputation]
    reading = replace(
        reading_of(options), identifiers=tuple(name for name in identifiers if name and name in names)
    )
    if isinstance(options, FitOptions) and options.weights and options.weights in names:
        reading = replace(reading, weights=options.weights)
    imputation = options.imputation if isinstance(options, FitOptions) else None
    if imputation in names:
        reading = replace(reading, imputation=imputation)
    try:
        table = read_table(data, names, reading)
    except ColumnError as error:
        if error.name not in sites:
            raise
        raise DataError(
            f"the model's site {error.name!r} matches no column: {error}. If each row has its own and nobody "
            f"measured it, say so with latent={{{error.name!r}: []}}. Only one number for all rows is a PyroSample"
        ) from None

    if isinstance(options, FitOptions) and table.header:
        check_labels(
            dict(options), [*table.header, *table.aliases, *options.latent, *getattr(options, "blocks", ())]
        )

    def with_one_more(name: str) -> Table:
        return read_table(data, [*names, name], replace(reading, identifiers=(*reading.identifiers, name)))

    if imputation and imputation in names:
        table = aligned(table, imputation, table.header, with_one_more)
    elif not (imputation or may_be_stacked):
        header = [name for name in table.header if not (by and loose(name) == loose(by))]
        used = [column.title for column in table.columns.values()]
        refuse_stacked(header, used, with_one_more, isinstance(options, FitOptions))
        clusters = cluster_columns(options) if isinstance(options, FitOptions) else []
        refuse_unnumbered_stack(table, clusters, with_one_more)
    if isinstance(options, FitOptions) and not may_be_stacked and (not imputation or imputation in names):
        table = _with_groups_carried(table, by, options) if by else table
        one_imputation = unstacked(table, imputation)[0] if imputation else table
        refuse_repeated_people(one_imputation, options, data, _locating(options), by)
    return replace(table, header=())


def _with_groups_carried(table: Table, by: str, options: FitOptions) -> Table:
    """Copy a group that is written once for each person to their other rows, which would otherwise be in no group."""
    for name in cluster_columns(options):
        if table.resolve(name) in table.columns and table[by].gaps.any():
            filled = carried_over(table[by], table[name].values, name, options.missing == "drop")
            table = table if filled is None else table.with_column(filled)
    return table


def reading_of(options: ReadingOptions) -> Reading:
    codes: dict[str | None, tuple[object, ...]] = {}
    for entry in options.missing_values:
        by_column: Mapping[Any, tuple[object, ...]] = entry if isinstance(entry, dict) else {None: (entry,)}
        for name, more in by_column.items():
            codes[name] = (*codes.get(name, ()), *more)
    return replace(
        _locating(options),
        decimal=options.decimal,
        letter_case=options.letter_case,
        missing_values=codes,
        types=options.types,
    )


def column_names(data: Source, names: list[str], options: ReadingOptions) -> list[str]:
    return read_header(data, names, _locating(options))


def _locating(options: ReadingOptions) -> Reading:
    """The options that say where the table is."""
    ends = (entry.split("-") for entry in options.skip_lines)
    return Reading(options.sheet, options.encoding, skip_lines=tuple((int(a), int(b)) for a, b in ends))


def design_columns(roles: Roles) -> list[str]:
    """The columns that say how a row was sampled or weighted."""
    names = [*filter(None, (roles.cluster, roles.strata, roles.weights)), *chain(*roles.groupings)]
    if roles.has_compliers:
        names += [str(roles.instrument), roles.treatment]
    return names


def choose_rows(table: Table, roles: Roles, options: Options) -> tuple[Table, list[Note]]:
    """Keep one set of rows for all equations. What describes the sampling cannot be modelled, so it must be there."""
    design = design_columns(roles)
    if options.prevalence is not None:
        design.append(roles.outcome)
    required = list(table.columns) if options.missing == "drop" else design
    notes: list[Note] = []
    if roles.event:
        check_blanks(table, roles.outcome, roles.event)
    if roles.cluster and options.missing == "model":
        table, notes = _with_cluster_level_filled(table, roles.columns, roles.cluster)
    keep = table.observed(required)
    if not keep.any():
        raise DataError(
            f"no row is complete (missing: {_counts(table, required)}); leave out the columns with most gaps"
        )
    if not keep.all():
        message = (
            f"{(~keep).sum():,} of {len(table):,} rows were dropped as incomplete "
            f"(missing: {_counts(table, required)}). The effects describe the other rows, "
            "and are biased if those differ from the rest."
        )
        notes.append(Note("rows_dropped", message))
    if roles.weights:
        weightless = keep & _weightless(table, roles.weights)
        if weightless.any():
            notes.append(Note("rows_dropped", f"{weightless.sum():,} rows with a weight of 0 were left out."))
            keep &= ~weightless
    table = table.take(keep)
    measured = (*roles.columns, *roles.items, *filter(None, (roles.event, roles.entry, roles.instrument)))
    return _join_censoring(table, roles), notes + gap_notes(table, measured, roles)


def _with_cluster_level_filled(table: Table, names: Sequence[str], cluster: str) -> tuple[Table, list[Note]]:
    """Fill the gaps of a column that is constant within clusters from its cluster's other rows.

    Imputed row by row, it would come to vary within clusters.
    """
    shared = [name for name in names if table[name].gaps.any() and is_cluster_level(table, name, cluster)]
    notes = []
    for name in shared:
        by_cluster = pd.Series(table[name].values).groupby(table[cluster].values)
        column = replace(table[name], values=by_cluster.transform("first").to_numpy(copy=True))
        if not (table[name].gaps & ~column.gaps).any():
            continue
        table = table.with_column(column)
        message = f"{name} is the same throughout each {cluster}, so its gaps were filled from the other rows there."
        notes.append(Note("filled_from_cluster", message))
    return table, notes


def read_present(
    data: Source, wanted: Sequence[str], needed: Sequence[str], options: ReadingOptions
) -> tuple[list[str], Table]:
    """Return the `wanted` names that the source has, and a table of those and the `needed` columns."""
    names = list(wanted)
    while True:
        try:
            return names, read_columns(data, [*names, *needed], options)
        except ColumnError as error:
            if error.name not in names or len(names) == 1:
                raise
            names.remove(error.name)


def gap_notes(table: Table, names: tuple[str, ...], roles: Roles) -> list[Note]:
    incomplete = np.count_nonzero(~table.observed(names))
    if incomplete:
        message = (
            f"{incomplete:,} of {len(table):,} rows {'is' if incomplete == 1 else 'are'} incomplete "
            f"(missing: {_counts(table, names)}). All rows are used, and the values are taken to be missing at "
            "random, given the columns that the analysis reads."
        )
        return [Note("gaps_modelled", message)]
    if roles.auxiliary:
        return [Note("auxiliary_unused", "No value is missing, so the auxiliary columns were not needed.")]
    return []


def _counts(table: Table, names: list[str] | tuple[str, ...]) -> str:
    return listing(
        f"{name} {table[name].gaps.sum():,}" for name in dict.fromkeys(names) if table[name].gaps.any()
    )


def _weightless(table: Table, name: str) -> np.ndarray:
    column = table[name]
    if column.kind == "text" or column.distinct[-1] <= 0:
        raise DataError(f"weights must be positive numbers, but {name!r} has {column.describe_values()}")
    if column.distinct[0] < 0:
        row = int(np.argmax(column.values < 0))
        raise DataError(
            f"weights cannot be negative, but {name!r} is {column.values[row]:g} on {table.place(row)}"
        )
    return column.values == 0


def _join_censoring(table: Table, roles: Roles) -> Table:
    """A time, its event and its entry are one observation, so a gap in any of them empties the time and the event."""
    if not (roles.event or roles.entry):
        return table
    lost = ~table.observed([*filter(None, (roles.outcome, roles.event, roles.entry))])
    for name in filter(None, (roles.outcome, roles.event)):
        table = table.with_column(replace(table[name], values=np.where(lost, np.nan, table[name].values)))
    return table

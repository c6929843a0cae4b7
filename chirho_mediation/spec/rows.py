"""Which rows are fitted, and how their columns are coded."""

from collections.abc import Mapping
from typing import Any

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Options, ReadingOptions
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import Source, read_table


def read_columns(data: Source, names: list[str], options: ReadingOptions) -> Table:
    codes: dict[str | None, tuple[object, ...]] = {}
    for entry in options.missing_values:
        by_column: Mapping[Any, tuple[object, ...]] = entry if isinstance(entry, dict) else {None: (entry,)}
        for name, more in by_column.items():
            codes[name] = (*codes.get(name, ()), *more)
    reading = Reading(
        options.sheet, options.encoding, options.decimal, options.letter_case, codes, options.types
    )
    return read_table(data, names, reading)


def drop_incomplete(table: Table) -> tuple[Table, list[Note]]:
    """Keep one set of rows for all equations."""
    complete = table.observed(list(table.columns))
    if complete.all():
        return table, []
    counts = listing(f"{name} {c.gaps.sum():,}" for name, c in table.columns.items() if c.gaps.any())
    if not complete.any():
        raise DataError(f"no row is complete (missing: {counts}); leave out the columns with most gaps")
    message = (
        f"{(~complete).sum():,} of {len(table):,} rows were dropped as incomplete (missing: {counts}). "
        "The effects describe the complete rows, and are biased if those differ from the rest."
    )
    return table.take(complete), [Note("rows_dropped", message)]


def code_levels(table: Table, options: Options) -> Table:
    """Numbers declared `categorical` are names of levels, in every equation that reads them."""
    for name, equation in options.equations.items():
        if equation.family == "categorical" and table[name].kind == "number":
            table = table.with_column(table[name].with_levels(table[name].distinct))
    return table

"""Which rows are fitted, and how their columns are coded."""

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Options
from chirho_mediation.tables.column import Table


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

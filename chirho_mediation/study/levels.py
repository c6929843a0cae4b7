"""The order of a column's levels, where its equation states one."""

from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.study.options.options import Options
from chirho_mediation.tables.column import Column, Table, Value


def code_levels(table: Table, options: Options) -> Table:
    """Put levels in their stated order. Numbers declared `categorical` are names, in every equation."""
    for name, equation in options.equations.items():
        if name in options.latent:
            continue
        column = table[name]
        if equation.levels:
            if equation.family not in ("ordinal", "categorical"):
                raise OptionError(f"levels orders the values of {name!r}, so it needs family: ordinal")
            column = _in_order(column, equation.levels, table)
        elif equation.family == "categorical" and column.kind == "number":
            column = column.with_levels(column.distinct)
        elif equation.family == "ordinal" and column.kind == "text" and not column.ordered:
            raise OptionError(
                f"{name!r} is ordinal, with {column.describe_values()}; state their order in its equation, "
                "as levels: [lowest, ..., highest]"
            )
        table = table.with_column(column)
    return table


def _in_order(column: Column, levels: tuple[Value, ...], table: Table) -> Column:
    order = []
    for level in column.as_labels(levels, "levels"):
        try:
            order.append(column.encode(level, "levels"))
        except OptionError:
            continue  # a point of the scale that nobody chose
    if len(set(order)) < len(order):
        raise OptionError(f"the levels of {column.name!r} name one value twice: {listing(levels)}")
    unlisted = ~np.isin(column.values, order) & ~column.gaps
    if unlisted.any():
        row = int(np.argmax(unlisted))
        raise DataError(
            f"{column.name!r} is {column.label(column.values[row])!r} on {table.place(row)}, which is not among its "
            f"levels, {listing(levels)}; add it there, or to missing_values"
        )
    order = [value for value in order if value in column.distinct]
    if column.kind != "text" and order == sorted(order):
        return column
    return replace(column.with_levels(np.array(order)), ordered=True)

"""Columns as a matrix of numbers, for plain regressions."""

from collections.abc import Iterable

import numpy as np

from chirho_mediation.tables.column import Table


def coded(table: Table, names: Iterable[str], rows: np.ndarray) -> np.ndarray:
    """Return standardised numbers, and an indicator for each level but the first, [rows, columns]."""
    columns = [np.empty((len(table.places[rows]), 0))]
    for name in names:
        column = table[name]
        x = column.values[rows, None]
        if column.kind == "text":
            columns.append(x == column.distinct[1:])
        else:
            columns.append((x - np.nanmean(x)) / (np.nanstd(x) or 1))
    return np.hstack(columns)

"""Finding the table in a grid of cells that may also hold titles, blank rows and footnotes."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from chirho_mediation.errors import DataError
from chirho_mediation.tables.limits import check_rows
from chirho_mediation.tables.names import locate, loose
from chirho_mediation.tables.raw import RawColumn, RawTable, as_text, cell_text

HEAD_ROWS = 200  # the header is looked for in this many


def header_score(row: Sequence[Any], names: Sequence[str]) -> tuple[int, int]:
    """The header is the row with most of the names asked for or, with none of them, the most words."""
    cells = {loose(cell_text(cell)) for cell in row} - {""}
    found = len(cells.intersection(map(loose, names)))
    return found, 0 if found else sum(any(c.isalpha() for c in cell) for cell in cells)


def is_footnote(text: str) -> bool:
    return bool(re.search(r"[^\W\d]{2}.*[ :]|[ :#*].*[^\W\d]{2}", text.strip()))


def width_of(row: Sequence[Any]) -> int:
    """Count the cells up to the last that holds something."""
    width = len(row)
    while width and isinstance(row[width - 1], str) and not row[width - 1].strip():
        width -= 1
    return width


def gather_rows(
    header: list[str], rows: Iterable[tuple[int, Sequence[Any]]], names: Sequence[str], word: str, fields: int
) -> RawTable:
    """Collect numbered rows. Each has `fields` cells, give or take empty ones beyond the header."""
    positions = locate(header, names)
    cells: dict[int, list[Any]] = {position: [] for position in (0, *positions.values())}
    places: list[int] = []
    named = width_of(header)
    lone: tuple[int, int] | None = None  # a short row of prose, which is fine if no data follow
    for place, row in rows:
        filled = width_of(row)
        if not filled:
            continue
        if len(row) < max(named, 2) and is_footnote(row[0]):
            lone, row = lone or (place, len(row)), [row[0], *[""] * fields]
        elif lone or len(row) < named or filled > fields or (named < filled and len(row) != fields):
            place, count = lone or (place, len(row))
            raise DataError(
                f"the rows are ragged: {word} {place} has {count} fields where the header has {named}. "
                "Look there for a missing or extra separator, and put quotes around values that hold one"
            )
        for position, column in cells.items():
            column.append(row[position])
        places.append(place)
        check_rows(len(places))
    columns = {position: RawColumn(as_text(column)) for position, column in cells.items()}
    return RawTable(header, positions, columns, np.array(places, dtype=np.int64), word)

"""Finding the table in a grid of cells that may also hold titles, blank rows and footnotes."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from chirho_mediation.errors import DataError, listing, suggestion
from chirho_mediation.tables.limits import check_rows
from chirho_mediation.tables.names import locate, loose
from chirho_mediation.tables.raw import RawColumn, RawTable, as_text, cell_text, context_positions

HEAD_ROWS = 200  # the header is looked for in this many rows from the top


def header_score(row: Sequence[Any], names: Sequence[str]) -> tuple[int, int]:
    """Score a row as the header: first by how many of the names it holds and, if it holds none, by its words."""
    cells = {loose(cell_text(cell)) for cell in row} - {""}
    matches = len(cells.intersection(map(loose, names)))
    if matches:
        return matches, 0
    return 0, sum(any(character.isalpha() for character in cell) for cell in cells)


def named_tables(tables: list[str], wanted: str | int | None, word: str) -> list[str]:
    """Of a file's sheets or data frames, return the one that `sheet` names or, without it, all."""
    if wanted is None:
        return tables
    if wanted in tables:
        return [str(wanted)]
    alike = [name for name in tables if name.strip().casefold() == str(wanted).strip().casefold()]
    if alike:
        return alike[:1]
    if str(wanted) in map(str, range(1, len(tables) + 1)):
        return [tables[int(wanted) - 1]]
    raise DataError(
        f"there is no {word} {wanted!r} (they count from 1); {suggestion(str(wanted), tables, f'{word}s')}"
    )


def choose_table(scores: Mapping[str, tuple[int, int]], word: str) -> str:
    """Return the one table whose header has the best score."""
    highest = max(scores.values())
    fitting = [name for name, score in scores.items() if score == highest]
    names_matched, _ = highest
    if len(fitting) > 1 and names_matched:
        raise DataError(
            f"the {word}s {listing(map(repr, fitting))} all have these columns; choose one with sheet="
        )
    return fitting[0]


def is_prose(text: str) -> bool:
    """Whether it reads as a title or a footnote, as 'Source: registry' does, and 'Patient 12' does not."""
    words = len(re.findall(r"[^\W\d_]{2,}", text))
    return words >= 3 or (words > 0 and bool(re.search(r"^\s*[*#†‡(]|[:=]|\.\s*$", text)))


def width_of(row: Sequence[Any]) -> int:
    """Count the cells up to the last that holds something."""
    width = len(row)
    while width and isinstance(row[width - 1], str) and not row[width - 1].strip():
        width -= 1
    return width


def gather_rows(
    header: list[str], rows: Iterable[tuple[int, Sequence[Any]]], names: Sequence[str], word: str, count: int
) -> RawTable:
    """Collect about `count` numbered rows. Each is as wide as the header, give or take empty cells beyond it."""
    positions = locate(header, names)
    wanted = (*context_positions(width_of(header), count), *positions.values())
    cells: dict[int, list[Any]] = {position: [] for position in wanted}
    places: list[int] = []
    blanks = []
    footnotes = []
    named = width_of(header)
    fields = len(header)  # with any empty titles at its end
    for place, row in rows:
        filled = width_of(row)
        if not filled:
            blanks.append(place)
        elif len(row) < named and _is_footnote(row):
            footnotes.append(place)
        elif len(row) < named or filled > fields or (named < filled and len(row) != fields):
            fix = "Look there for a missing or extra separator, and put quotes around values that hold one"
            if not places and len(row) == fields + 1:
                fix = f"If a column has no title, as row names may not, add one to the header. Otherwise: {fix.lower()}"
            raise DataError(
                f"the rows are ragged: {word} {place} has {len(row)} fields where the header has {named}. "
                f"{fix}; or, if it is not data, leave it out with skip_lines={place}"
            )
        else:
            for position, column in cells.items():
                column.append(row[position])
            places.append(place)
            check_rows(len(places))
    columns = {position: RawColumn(as_text(cells.pop(position))) for position in list(cells)}
    table = RawTable(header, positions, columns, np.array(places, dtype=np.int64), word)
    return replace(table, blank_places=tuple(blanks), footnote_places=tuple(footnotes))


def _is_footnote(row: Sequence[str]) -> bool:
    """Whether a short line is a remark, and not a row of data that was cut off. A footnote may cite a year."""
    numbers = [cell for cell in row if re.fullmatch(r"[-+.,\d ]*\d[-+.,\d ]*", cell)]
    if width_of(row) == 1:
        return not numbers and (is_prose(row[0]) or len(row[0].split()) > 1 or not re.search(r"\w", row[0]))
    return (
        is_prose(" ".join(row))
        and all(re.fullmatch(r"(?:19|20)\d\d\.?", cell) for cell in numbers)
        and (" " in row[0].strip() or is_prose(row[0]))
    )

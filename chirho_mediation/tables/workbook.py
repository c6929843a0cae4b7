"""Excel and OpenDocument workbooks."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from python_calamine import CalamineError, CalamineWorkbook, CellError

from chirho_mediation.errors import DataError
from chirho_mediation.tables.grid import HEAD_ROWS, choose_table, gather_rows, header_score, named_tables
from chirho_mediation.tables.limits import MAX_SHEET_CELLS
from chirho_mediation.tables.numbers import DAYS
from chirho_mediation.tables.raw import RawTable, Reading, cell_text
from chirho_mediation.tables.sheet_xml import Cell, SheetFacts, Units, sheet_facts


class _Sheet(NamedTuple):
    rows: list[list[Any]]
    header: list[str]
    top: int  # the header's row, from 0
    score: tuple[int, int]
    units: Units
    merged: list[tuple[Cell, Cell]]


def read_workbook(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    facts = sheet_facts(path)
    # An OpenDocument workbook is loaded whole when it is opened.
    _check_extent(sheet for sheet in facts.values() if sheet.merged is not None)
    try:
        with CalamineWorkbook.from_path(path) as book:
            candidates = {
                name: facts.get(name, SheetFacts())
                for name in named_tables(book.sheet_names, reading.sheet, "sheet")
            }
            _check_extent(candidates.values())
            sheets = {}
            for name, candidate in candidates.items():
                sheet = _load(book, name, candidate, names, reading)
                if sheet is not None:
                    sheets[name] = sheet
    except CalamineError as error:
        raise ValueError(f"it is no sound workbook ({error})") from None
    if not sheets:
        raise DataError("the workbook is empty")
    chosen = sheets[choose_table({name: sheet.score for name, sheet in sheets.items()}, "sheet")]
    rows = chosen.rows
    reading.check_skips(len(rows), "row")
    numbered = (
        (number, [cell.value if isinstance(cell, CellError) else cell for cell in row])
        for number, row in enumerate(rows[chosen.top + 1 :], start=chosen.top + 2)
        if not reading.skips(number)
    )
    table = gather_rows(chosen.header, numbered, names, "row", len(rows) - chosen.top - 1)
    with_units = {
        position: replace(table.columns[position], units=_units(chosen, position, table.places))
        for position in table.positions.values()
    }
    return replace(table, columns=table.columns | with_units)


def _units(sheet: _Sheet, position: int, places: np.ndarray) -> np.ndarray | None:
    """The unit of each cell of a column: the library gives a percentage or an amount as a bare number."""
    units = np.full(len(sheet.rows), "", dtype=object)
    for first, last, unit in sheet.units.get(position, ()):
        units[first : last + 1] = unit
    units[[isinstance(row[position], timedelta) for row in sheet.rows]] = DAYS
    if not units.any():
        return None
    for (top, left), (bottom, _) in sheet.merged:
        if left == position and top < len(units):
            units[top : bottom + 1] = units[top]
    return units[places - 1]


def _load(
    book: CalamineWorkbook, name: str, facts: SheetFacts, names: Sequence[str], reading: Reading
) -> _Sheet | None:
    sheet = book.get_sheet_by_name(name, load_merged_cells=facts.merged is None)
    rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
    if not rows:
        return None
    if facts.errors:  # the library leaves out the last rows and columns if it sees nothing in them
        last_cells = [last for _, last, _ in facts.errors]
        width = max(len(rows[0]), *(column + 1 for _, column in last_cells))
        height = max(row + 1 for row, _ in last_cells)
        rows += [[] for _ in range(len(rows), height)]
        rows = [row + [""] * (width - len(row)) for row in rows]
    for first, last, text in facts.errors:
        _fill(rows, first, last, text)
    merged = sheet.merged_cell_ranges if facts.merged is None else facts.merged
    _unmerge(rows, merged)
    # The rows under titles that span several columns, unless that is one title for the whole table.
    grouped = {
        bottom + 1
        for (_, left), (bottom, right) in merged
        if right > left and bottom < len(rows) and _filled_cells(rows[bottom]) > 1
    }
    titles = {
        top: _titles(rows[top], rows[top - 1] if top in grouped else None)
        for top in range(min(len(rows), HEAD_ROWS))
        if not reading.skips(top + 1)
    }
    scores = {top: header_score(header, names) for top, header in titles.items()}
    if not scores:
        return None
    # Among equal scores, the lower row of a header of two rows wins.
    top = max(scores, key=lambda top: (scores[top], top in grouped and top - 1 in scores))
    return _Sheet(rows, titles[top], top, scores[top], facts.units, merged)


def _filled_cells(row: list[Any]) -> int:
    return sum(cell != "" for cell in row)


def _unmerge(rows: list[list[Any]], merged: list[tuple[Cell, Cell]]) -> None:
    """Give each cell of a range its value. Text that is alone in its row is a title or a footnote, and stays one."""
    area = 0
    for (top, left), (bottom, right) in merged:
        if top >= len(rows) or left >= len(rows[top]):
            continue
        value = rows[top][left]
        if value == "":
            continue
        is_banner = right > left and isinstance(value, str) and _filled_cells(rows[top]) == 1
        if not is_banner:
            area += _fill(rows, (top, left), (bottom, right), value)
        if area > MAX_SHEET_CELLS:
            raise DataError("the sheet's merged cells overlap; unmerge them")


def _fill(rows: list[list[Any]], first: Cell, last: Cell, value: Any) -> int:
    """Put a value in every cell of a range that lies within the sheet, and return how many those are."""
    columns = range(first[1], min(last[1] + 1, len(rows[0])))
    filled = rows[first[0] : last[0] + 1]
    for row in filled:
        row[columns.start : columns.stop] = [value] * len(columns)
    return len(filled) * len(columns)


def _titles(row: list[Any], above: list[Any] | None) -> list[str]:
    """In a header of two rows, a title that repeats takes its group's title first: 'Baseline score'."""
    titles = [cell_text(cell) for cell in row]
    if above is None:
        return titles
    uses = Counter(titles)
    full_titles = []
    for group, title in zip(map(cell_text, above), titles, strict=True):
        if title and uses[title] > 1 and group != title:
            full_titles.append(f"{group} {title}".strip())
        else:
            full_titles.append(title or group)
    return full_titles


def _check_extent(sheets: Iterable[SheetFacts]) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell in a far corner would take all memory."""
    extents = [(sheet.rows * sheet.columns, sheet.rows, sheet.columns) for sheet in sheets]
    if sum(cells for cells, _, _ in extents) > MAX_SHEET_CELLS:
        _, rows, columns = max(extents)
        letters = ""
        while columns:
            columns, letter = divmod(columns - 1, 26)
            letters = chr(ord("A") + letter) + letters
        raise DataError(
            f"a sheet reaches {letters}{rows}, which takes the workbook past the limit of {MAX_SHEET_CELLS:,} "
            "cells; delete stray cells, or save the table as CSV"
        )

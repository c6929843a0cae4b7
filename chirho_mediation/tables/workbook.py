"""Excel workbooks."""

import re
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook

from chirho_mediation.errors import DataError, listing, suggestion
from chirho_mediation.tables.grid import HEAD_ROWS, gather_rows, header_score
from chirho_mediation.tables.limits import MAX_SHEET_CELLS, check_size, unpacked_limit
from chirho_mediation.tables.raw import RawTable, Reading, cell_text

_FILLED_CELL = re.compile(rb'<c r="([A-Z]+)([0-9]+)"[^>/]*>')


def read_workbook(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    if zipfile.is_zipfile(path):
        _check_extent(path)
    try:
        with CalamineWorkbook.from_path(path) as book:
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=False).to_python(skip_empty_area=False)
                for name in _candidates(book.sheet_names, reading.sheet)
            }
    except CalamineError as error:
        raise DataError(f"cannot read {path} as a workbook: {error}") from None
    headers = {name: _header(rows, names) for name, rows in sheets.items() if rows}
    if not headers:
        raise DataError(f"{path} is empty")
    best = max(score for score, _ in headers.values())
    fitting = [name for name, (score, _) in headers.items() if score == best]
    if len(fitting) > 1 and best[0]:
        raise DataError(
            f"the sheets {listing(map(repr, fitting))} all have these columns; choose one with sheet="
        )
    rows, top = sheets[fitting[0]], headers[fitting[0]][1]
    header = [cell_text(cell) for cell in rows[top]]
    return gather_rows(header, enumerate(rows[top + 1 :], start=top + 2), names, "row", len(header))


def _candidates(sheets: list[str], wanted: str | int | None) -> list[str]:
    if wanted is None:
        return sheets
    if alike := [name for name in sheets if name.strip().casefold() == str(wanted).strip().casefold()]:
        return alike[:1]
    if str(wanted) in map(str, range(1, len(sheets) + 1)):
        return [sheets[int(wanted) - 1]]
    raise DataError(
        f"there is no sheet {wanted!r} (they count from 1); {suggestion(str(wanted), sheets, 'sheets')}"
    )


def _header(rows: list[list[Any]], names: Sequence[str]) -> tuple[tuple[int, int], int]:
    scores = [header_score(row, names) for row in rows[:HEAD_ROWS]]
    return max(scores), scores.index(max(scores))


def _check_extent(path: Path) -> None:
    """A sheet is loaded as a full rectangle, so one stray cell in a far corner would take all memory."""
    with zipfile.ZipFile(path) as archive:
        check_size(sum(part.file_size for part in archive.infolist()), unpacked_limit(path.stat().st_size))
        for name in archive.namelist():
            rows, letters = 0, {b"A"}
            for cell in _FILLED_CELL.finditer(archive.read(name) if "worksheets/" in name else b""):
                rows = max(rows, int(cell[2]))
                letters.add(cell[1])
            last = max(letters, key=lambda column: (len(column), column))
            columns = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(last)))
            if rows * columns > MAX_SHEET_CELLS:
                raise DataError(
                    f"a sheet reaches {last.decode()}{rows}, past the limit of {MAX_SHEET_CELLS:,} cells; "
                    "delete stray cells, or save the table as CSV"
                )

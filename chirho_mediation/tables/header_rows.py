"""Rows under the header that are headers too."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow.compute as pc

from chirho_mediation.errors import DataError
from chirho_mediation.tables.limits import SAMPLE_SIZE
from chirho_mediation.tables.names import loose
from chirho_mediation.tables.profiles import Profile
from chirho_mediation.tables.raw import RawTable

_MAX_EXTRA_ROWS = 3  # of questions, units or column numbers, directly under the header
_MAX_COMPARED_ROWS = 10_000  # rows are compared with the header one at a time, which is slow


def find_header_rows(table: RawTable, columns: Mapping[int, Profile]) -> np.ndarray:
    """Mark the repeats of the header, and Qualtrics' extra rows. Refuse what else looks like a header."""
    used = {position: column for position, column in columns.items() if column.is_used}
    is_header = np.zeros(len(table.places), dtype=bool)
    doubtful = np.zeros_like(is_header)
    # In most tables some column is all numbers, and then no row needs a look.
    candidates = np.logical_and.reduce([column.words >= 0 for column in used.values()])
    if candidates.any():
        stands_out = [
            column.unlike | column.rare | _holds_title(column, table.header[position])
            for position, column in used.items()
        ]
        candidates &= np.logical_or.reduce(stands_out)
    titles = {}
    if candidates.any():
        titles = {position: loose(table.header[position]) for position in columns if position >= 0}
    for row in np.flatnonzero(candidates)[:_MAX_COMPARED_ROWS]:
        words = {position: loose(columns[position].word(row)) for position in titles}
        same = {position for position, title in titles.items() if title and words[position] == title}
        used_words = {words[position] for position in used}
        if same >= set(used) and len(same) >= min(2, len(titles)):
            is_header[row] = True
        elif all(re.match(r'\{"?importid', word) for word in used_words):
            is_header[max(row - 1, 0) : row + 1] = (
                True  # Qualtrics puts its questions above their identifiers
            )
        elif len(used) > 1 and used_words <= set(titles.values()):
            doubtful[row] = len(used_words) == len(used)  # the titles, in another order
    for row in np.flatnonzero(~is_header[: _MAX_EXTRA_ROWS + 2])[:_MAX_EXTRA_ROWS]:
        if not (_describes_columns(columns, row) or _numbers_columns(table, columns, row)):
            break
        doubtful[row] = True
    if doubtful.any():
        rows = np.flatnonzero(doubtful)
        places, skip = table.describe(rows)
        example = next(filter(None, (column.word(rows[0]) for column in used.values())), "")
        shown = f"{example!r:.60}" if example else "column numbers"
        raise DataError(
            f"there seems to be a second header on {places}, with {shown}. "
            f"If it is one, and the columns under it keep their order, leave it out with {skip}"
        )
    return is_header


def _holds_title(column: Profile, title: str) -> np.ndarray:
    same = pc.equal(pc.utf8_lower(column.vocabulary), title.strip().lower())
    return np.append(np.asarray(same), False)[column.words]


def _describes_columns(columns: Mapping[int, Profile], row: int) -> bool:
    """Whether the row holds only words that are unlike their columns, as a row of questions or units does."""
    if any(column.is_used and column.has_number[row] and column.is_regular for column in columns.values()):
        return False
    filled = [column for column in columns.values() if column.filled[row] and column.is_regular]
    used = [column for column in filled if column.is_used]
    if not used or not all(column.unlike[row] for column in used):
        return False
    unused = [column.unlike[row] for column in filled if not column.is_used]
    if unused and not any(unused):  # it has an ordinary identifier or age, so it is a person
        return False
    # One rare level and nothing else may be a person with gaps, and one line of prose is a title.
    if len(filled) > 1:
        return True
    is_first_column = used[0] is next(iter(columns.values()))
    return used[0].is_numeric and not is_first_column


def _numbers_columns(table: RawTable, columns: Mapping[int, Profile], row: int) -> bool:
    """Whether the row reads (1), (2), (3), or 1, 2, 3 in a way that a person's values could not."""
    numbers = {}
    is_bracketed = False
    is_atypical = False
    for position, column in columns.items():
        cells = table.columns[position].cells
        text = "" if isinstance(cells, np.ndarray) else cells[row].as_py().strip()
        in_brackets = re.fullmatch(r"[(\[]([0-9]{1,4})[)\]]", text)
        if in_brackets:
            numbers[position] = float(in_brackets[1])
            is_bracketed = True
        elif column.has_number[row]:
            value = column.numbers[row]
            numbers[position] = abs(value)  # a spreadsheet takes (1) for -1
            is_atypical |= _is_atypical(value, column.numbers[row + 1 : row + SAMPLE_SIZE])
        elif column.is_used and column.filled[row] and not column.unlike[row]:
            return False
        # Column numbers rise by 1 from each column to the next, so all lie equally far from their positions.
        offsets = {number - position for position, number in numbers.items() if position >= 0}
        if len(offsets) > 1:
            return False
    if not offsets or offsets.pop() not in range(1 - min(numbers), 2):
        return False
    if is_bracketed:
        return len(numbers) >= 2
    return len(numbers) >= 3 and is_atypical and len(table.places) > 10


def _is_atypical(value: float, others: np.ndarray) -> bool:
    """Whether a value lies outside the range of the others, or is whole where nearly all of them are not."""
    if not (others <= value).any() or not (others >= value).any():
        return True
    return bool(value % 1 == 0 and np.mean(others % 1 > 0) > 0.9)

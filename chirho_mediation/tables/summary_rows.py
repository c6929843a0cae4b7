"""Rows that describe a table and are no part of it.

A row is left out only if its numbers are a statistic of other rows, beyond chance. One that looks like a summary
and cannot be proved to be is refused.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise

import numpy as np

from chirho_mediation.errors import DataError
from chirho_mediation.tables.limits import sampling_step
from chirho_mediation.tables.profiles import Profile
from chirho_mediation.tables.proofs import MAX_TEST_WORK, match_rows
from chirho_mediation.tables.raw import RawTable
from chirho_mediation.tables.row_signs import EDGE_ROWS, Signs, find_signs

DOUBT = 1e-3  # a person seldom has numbers so improbable, but too often for a proof
_BLOCK_ROWS = 12  # rows in a block of summaries
_FAR_IQRS = 10  # interquartile ranges from the lower quartile, beyond which a number may be a subtotal
_LONGEST_NAME = 4  # Max, Min and SD may be people, and Median is not


def find_summary_rows(table: RawTable, profiles: Mapping[int, Profile]) -> np.ndarray:
    """Mark the summaries and footnotes.

    A suspect row is refused unless it is proved to be a summary. Other tested rows are kept unless they are.
    """
    columns = list(profiles.values())
    is_first_unnamed = table.header[0].strip() in ("", "Unnamed: 0")
    if is_first_unnamed and not columns[0].is_used and columns[0].has_number.all():
        columns = columns[1:]  # an unnamed index numbers summaries and people alike
    signs = find_signs(columns)
    rows = len(table.places)
    no_data = signs.no_data
    labelled = signs.named | signs.unlike
    odd = signs.hole | signs.impossible
    at_edge = _from_the_ends(labelled | odd | no_data)
    tail = _tail(table, signs)

    suspect = _set_off(table, signs, labelled | odd) & (labelled | signs.hole)
    suspect |= signs.named & signs.misplaced
    suspect |= signs.named & signs.impossible & (signs.unlike | at_edge)
    suspect |= signs.unlike & at_edge & odd
    suspect &= ~no_data
    tested = suspect | odd | signs.seldom_named | signs.misplaced | (labelled & at_edge)
    tested |= tail | _possible_subtotals(columns)
    tested &= ~no_data

    agrees = np.zeros(rows, dtype=bool)  # its numbers equal a statistic
    likely = np.zeros(rows, dtype=bool)  # and a person's seldom would
    proved = np.zeros(rows, dtype=bool)
    for row, match in match_rows(columns, signs, tested, suspect).items():
        agrees[row] = True
        likely[row] = match.chance < DOUBT
        proved[row] = match.is_proof
        if at_edge[row]:
            stands_out = labelled[row] or signs.impossible[row]
            is_label = signs.unlike[row] or len(_label(columns, row)) > _LONGEST_NAME
            if (likely[row] and stands_out) or (match.is_named and is_label):
                suspect[row] = True

    if proved.any():  # the rest of a block of summaries is suspect too
        plainly_labelled = signs.unlike & (signs.named | signs.misplaced)
        last_block = _from_the_ends((agrees | at_edge) & (np.arange(rows) > rows // 2))
        in_block = _runs_down(proved, plainly_labelled | (labelled & (odd | last_block)) | no_data)
        in_block |= _runs_up(proved, plainly_labelled | likely)
        in_block |= _runs_down(proved & last_block, last_block)
        in_block |= _between_summaries(proved | suspect)
        if (proved & tail).any() and not signs.has_identifier:
            in_block |= tail
        suspect |= in_block & ~no_data
    _refuse_unproved(table, columns, suspect, proved)

    left_out = proved | signs.footnote
    # In a DataFrame of the model's columns alone, a blank row may be a person with gaps.
    if left_out.any() or not columns[0].is_used:
        return left_out | signs.blank
    return left_out


def _refuse_unproved(
    table: RawTable, columns: Sequence[Profile], suspect: np.ndarray, proved: np.ndarray
) -> None:
    doubtful = np.flatnonzero(suspect & ~proved)
    if not doubtful.size:
        return
    places, _ = table.describe(doubtful)
    _, skip = table.describe(np.flatnonzero(suspect | proved))
    word = _label(columns, doubtful[0])
    label = f" ({word!r:.60})" if word else ""
    raise DataError(
        f"there seems to be a summary on {places}{label}, but its numbers do not prove it. If it is not data, "
        f"leave it out with {skip}; if it is, put it among the other rows and label it as they are"
    )


def _breaks(table: RawTable, signs: Signs) -> np.ndarray:
    """Return the positions of the blank rows, and of the rows under those that the reader has left out."""
    return np.append(np.searchsorted(table.places, table.blank_places), np.flatnonzero(signs.blank))


def _tail(table: RawTable, signs: Signs) -> np.ndarray:
    """Mark the last few rows, if they alone stand under a blank row."""
    rows = len(table.places)
    breaks = _breaks(table, signs)
    breaks = breaks[(breaks > 0) & (breaks < rows)]
    start = breaks.min(initial=rows)
    if rows - start > min(_BLOCK_ROWS, rows // 4):
        return np.zeros(rows, dtype=bool)
    return np.arange(rows) >= start


def _between_summaries(is_summary: np.ndarray) -> np.ndarray:
    """Mark the last few rows, from the third of three summaries in a row, if the table ends in a summary.

    Quartiles in such a block look like people.
    """
    rows = len(is_summary)
    if not is_summary[-1]:
        return np.zeros(rows, dtype=bool)
    in_block = np.arange(rows) >= rows - _BLOCK_ROWS
    is_third = is_summary & np.roll(is_summary, 1) & np.roll(is_summary, 2) & in_block
    return np.logical_or.accumulate(is_third)


def _possible_subtotals(columns: Sequence[Profile]) -> np.ndarray:
    """Mark the few rows that lie far out in two of the model's columns, as subtotals among the data do."""
    rows = len(columns[0].numbers)
    far_columns = np.zeros(rows, dtype=int)
    for column in columns:
        if not column.is_used:
            continue
        sample = np.sort(column.numbers[column.has_number][:: sampling_step(rows)])
        if not len(sample):
            continue
        lower_quartile = sample[len(sample) // 4]
        iqr = sample[3 * len(sample) // 4] - lower_quartile
        if iqr > 0:
            far_columns += np.abs(column.numbers - lower_quartile) > _FAR_IQRS * iqr
    is_far = far_columns > 1
    if np.count_nonzero(is_far) > min(EDGE_ROWS, MAX_TEST_WORK // rows):
        return np.zeros(rows, dtype=bool)
    return is_far


def _label(columns: Sequence[Profile], row: int) -> str:
    """Return the row's first word that names a statistic or is unlike its column, or ''."""
    for column in columns:
        if column.words[row] >= 0 and (column.names_statistic[row] or column.unlike[row]):
            return column.word(row)
    return ""


def _from_the_ends(marked: np.ndarray) -> np.ndarray:
    """Keep the marks that run unbroken from the first row or the last."""
    leading = np.argmin(marked)
    trailing = np.argmin(marked[::-1])
    at_ends = np.zeros_like(marked)
    at_ends[:leading] = True
    at_ends[len(marked) - trailing :] = True
    return at_ends


def _runs_down(starts: np.ndarray, through: np.ndarray) -> np.ndarray:
    """Mark the rows that are reached from a start by going down through marked rows."""
    position = np.arange(len(starts))
    last_start = np.maximum.accumulate(np.where(starts, position, -1))
    last_stop = np.maximum.accumulate(np.where(through | starts, -1, position))
    return last_start > last_stop


def _runs_up(starts: np.ndarray, through: np.ndarray) -> np.ndarray:
    return _runs_down(starts[::-1], through[::-1])[::-1]


def _set_off(table: RawTable, signs: Signs, marked: np.ndarray) -> np.ndarray:
    """Mark the short blocks at either end that a blank row parts from the data, if most of their rows are marked."""
    rows = len(marked)
    edges = np.union1d(_breaks(table, signs), [0, rows]).astype(int)
    blocks = [slice(start, stop) for start, stop in pairwise(edges)]
    has_data = ~signs.no_data
    is_set_off = np.zeros(rows, dtype=bool)
    for from_end in (blocks, blocks[::-1]):
        for block in from_end:
            marks = marked[block][has_data[block]]
            if block.stop - block.start > rows / 2 or (len(marks) and marks.mean() <= 0.5):
                break
            is_set_off[block] = True
    return is_set_off

"""Deciding whether a column is numbers or levels, and refusing one that is plainly neither."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError
from chirho_mediation.notes import Note
from chirho_mediation.tables.cells import Cells
from chirho_mediation.tables.column import TRUTH, Column, number_label
from chirho_mediation.tables.gaps import check_gap_words
from chirho_mediation.tables.identifiers import check_digits, lossless_numbers
from chirho_mediation.tables.levels import text_column
from chirho_mediation.tables.limits import sampling_step
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.repeats import Repeats
from chirho_mediation.tables.strays import (
    COMMON_SHARE,
    SCALE_END,
    USUAL_CODES,
    check_stray_codes,
    lone_values,
    rows_marked,
)
from chirho_mediation.tables.units import check_units
from chirho_mediation.tables.value_labels import labelled_column

_MAX_NUMBERED_LEVELS = 12  # distinct numbers that could be the names of levels
_MAX_NUMBERS_AMONG_BANDS = 6  # as 0, 1 and 2 are beside '3+'
_SAMPLED_WORDS = 200  # that are matched against the patterns below
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.?"
_DATE = re.compile(
    rf"\d{{1,4}}([-/.])\d{{1,2}}\1\d{{1,4}}(?:[ T].*)?|\d{{1,2}}[- ]?{_MONTH}[- ,]*\d{{2,4}}.*"
    rf"|(?:19|20)\d\d-[01]\d|{_MONTH}-\d{{2,4}}|\d{{1,2}}-{_MONTH}"
    rf"|{_MONTH} \d{{1,2}},? \d{{4}}.*|\d{{1,2}}:\d\d(?::\d\d)?(?: ?[ap]m)?",
    re.IGNORECASE,
)
_BAND = re.compile(
    r"[<>≤≥]=? ?\d+|\d+ ?(?:\+|[-–] ?\d+|to \d+|(?:or|and) \w+)|(?:over|under|\w+ than) \d+", re.I
)
_WITH_UNIT = re.compile(r"[+-]?\d[\d.,]* ?(\D+)")


def type_column(
    name: str, cells: Cells, reading: Reading, repeats: Repeats, place: Callable[[int], str]
) -> tuple[Column, list[Note]]:
    declared = reading.kind_of(name)
    gap_notes = check_gap_words(name, cells, declared, place)
    if declared == "identifier":
        check_digits(name, cells, place)
        cells = lossless_numbers(cells)
        if not cells.vocabulary and not cells.source.labels and not np.isnan(cells.numbers).all():
            return Column(name, "number", cells.numbers), []
    numbers = cells.numbers
    has_word = cells.words >= 0
    if np.isinf(numbers).any():
        row = int(np.argmax(np.isinf(numbers)))
        raise DataError(f"{name!r} is infinite on {place(row)}; correct the value, or leave the cell empty")
    if not has_word.any():
        column = Column(name, "number", numbers)
        if column.gaps.all():
            raise DataError(f"{name!r} has no values: every cell is missing")
        if declared is None:
            check_stray_codes(column, cells.source.labels, repeats, place)
        if cells.source.labels and declared != "number":
            return labelled_column(column, cells.source.labels)
        if declared == "text":
            return column.with_levels(column.distinct), []
        unit_notes = check_units(name, cells, place)
        return column, [*cells.notes, *unit_notes, *far_values(column, place)]

    distinct = np.unique(numbers[~np.isnan(numbers)])
    words = [cells.vocabulary[word] for word in np.flatnonzero(np.bincount(cells.words[has_word]))]
    if declared not in ("text", "identifier"):
        share_of_words = has_word.sum() / (has_word | ~np.isnan(numbers)).sum()
        if declared == "number" or not _are_levels(words, distinct, share_of_words):
            row = int(np.argmax(has_word))
            word = cells.vocabulary[cells.words[row]]
            raise DataError(
                f"{name!r} holds numbers, but is {word!r:.60} on {place(row)}. Correct it; or, if it marks a gap, "
                f"add it to missing_values; or, if the values are names of levels, set types={{{name!r}: 'text'}}; "
                "or, if the row is not data, name it in skip_lines"
            )
        _refuse_disguised(name, words)
    codes = cells.words
    if len(distinct):
        codes = np.where(np.isnan(numbers), codes, len(cells.vocabulary) + np.searchsorted(distinct, numbers))
    vocabulary = [*cells.vocabulary, *map(number_label, distinct)]
    column, notes = text_column(name, codes, vocabulary, cells.source.categories, reading.letter_case)
    return replace(column, ordered=cells.source.ordered), [*gap_notes, *notes]


def _are_levels(words: list[str], numbers: np.ndarray, share_of_words: float) -> bool:
    """Whether words and numbers together read as levels, as 1, 2 and '3+' do, and 0, 1 and 'unknown' do not."""
    if len(numbers) == 0 or (set(numbers) <= {0, 1} and all(word.casefold() in TRUTH for word in words)):
        return True
    if len(numbers) > _MAX_NUMBERED_LEVELS or not (numbers == numbers.round()).all():
        return False
    if len(numbers) <= _MAX_NUMBERS_AMONG_BANDS and all(map(_BAND.fullmatch, words)):
        return True
    distinct_words = {word.casefold() for word in words}
    return len(distinct_words) > len(numbers) and share_of_words > 1 / 3


def _refuse_disguised(name: str, words: list[str]) -> None:
    """Refuse words that are dates, times or numbers with a unit, each of which would become a level."""
    sample = words[:: sampling_step(len(words), _SAMPLED_WORDS)]
    override = f"or, to take each value as a level, set types={{{name!r}: 'text'}}"
    if np.mean([bool(_DATE.fullmatch(word)) for word in sample]) > 0.5:
        raise DataError(
            f"{name!r} holds dates or times, such as {words[0]!r}. Turn them into a number, such as the year "
            f"or the days since a start; {override}"
        )
    units = [match[1] for match in map(_WITH_UNIT.fullmatch, sample) if match]
    if len(words) > _MAX_NUMBERED_LEVELS and len(units) > 0.5 * len(sample) and len(set(units)) <= 3:
        raise DataError(
            f"{name!r} holds numbers with text attached, such as {words[0]!r}. Remove the text; {override}"
        )


def far_values(column: Column, place: Callable[[int], str]) -> list[Note]:
    return _suspect_codes(column, place) or lone_values(column, place)


def _suspect_codes(column: Column, place: Callable[[int], str]) -> list[Note]:
    """Note a usual missing-value code that lies far from the other values, or is the only negative one."""
    extremes = {np.nanmin(column.values), np.nanmax(column.values)}
    for code in sorted(extremes.intersection(USUAL_CODES)):
        rest = column.distinct[~np.isin(column.distinct, USUAL_CODES)]
        if len(rest) < 2:
            continue
        is_common = np.count_nonzero(column.values == code) >= COMMON_SHARE * np.count_nonzero(~column.gaps)
        if code == -1 and is_common and rest[-1] < SCALE_END / 2:  # as in a contrast
            continue
        if np.abs(rest - code).min() > np.ptp(rest) or code < 0 <= rest[0]:
            message = (
                f"{column.name} is {code:g} {rows_marked(column.values == code, place)}, apart from its other values, "
                "and is used as a true value. If it marks a gap, add it to missing_values."
            )
            return [Note("possible_missing_code", message)]
    return []

"""Deciding whether a column is numbers or levels, and refusing one that is plainly neither."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.cells import Cells
from chirho_mediation.tables.column import TRUTH, Column, number_label
from chirho_mediation.tables.levels import text_column
from chirho_mediation.tables.names import tidy

FEW = 12  # distinct numbers that could be the names of levels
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
_USUAL_CODES = (
    -9999,
    -999,
    -99,
    -98,
    -97,
    -88,
    -77,
    -9,
    -8,
    -7,
    97,
    98,
    99,
    997,
    998,
    999,
    9998,
    9999,
    99999,
)


def type_column(
    name: str, cells: Cells, declared: str | None, letter_case: str | None, place: Callable[[int], str]
) -> tuple[Column, list[Note]]:
    numbers, has_word = cells.numbers, cells.words >= 0
    if np.isinf(numbers).any():
        row = int(np.argmax(np.isinf(numbers)))
        raise DataError(f"{name!r} is infinite on {place(row)}; correct the value, or leave the cell empty")
    if not has_word.any():
        column = Column(name, "number", numbers)
        if column.gaps.all():
            raise DataError(f"{name!r} has no values: every cell is missing")
        if cells.source.labels and declared != "number":
            return _labelled(column, cells, letter_case)
        if declared == "text":
            return column.with_levels(column.distinct), []
        return column, [*cells.notes, *_suspect_codes(column)]

    distinct = np.unique(numbers[~np.isnan(numbers)])
    words = [cells.vocabulary[word] for word in np.flatnonzero(np.bincount(cells.words[has_word]))]
    if declared != "text":
        if declared == "number" or not _are_levels(
            words, distinct, has_word.sum() / (has_word | ~np.isnan(numbers)).sum()
        ):
            row = int(np.argmax(has_word))
            word = cells.vocabulary[cells.words[row]]
            raise DataError(
                f"{name!r} holds numbers, but is {word!r:.60} on {place(row)}. Correct it; or, if it marks a gap, "
                f"add it to missing_values; or, if the values are names of levels, set types={{{name!r}: 'text'}}"
            )
        _refuse_disguised(name, words)
    codes = cells.words
    if len(distinct):
        codes = np.where(np.isnan(numbers), codes, len(cells.vocabulary) + np.searchsorted(distinct, numbers))
    vocabulary = [*cells.vocabulary, *map(number_label, distinct)]
    column, notes = text_column(name, codes, vocabulary, cells.source.categories, letter_case)
    return replace(column, ordered=cells.source.ordered), notes


def _are_levels(words: list[str], numbers: np.ndarray, share_of_words: float) -> bool:
    """Whether words and numbers together read as levels, as 1, 2 and '3+' do, and 0, 1 and 'unknown' do not."""
    if len(numbers) == 0 or (set(numbers) <= {0, 1} and all(word.casefold() in TRUTH for word in words)):
        return True
    whole = len(numbers) <= FEW and bool((numbers == numbers.round()).all())
    are_bands = len(numbers) <= 6 and all(map(_BAND.fullmatch, words))
    return whole and (
        are_bands or (len({word.casefold() for word in words}) > len(numbers) and share_of_words > 1 / 3)
    )


def _refuse_disguised(name: str, words: list[str]) -> None:
    sample = words[:: len(words) // 200 + 1]
    override = f"or, to take each value as a level, set types={{{name!r}: 'text'}}"
    if np.mean([bool(_DATE.fullmatch(word)) for word in sample]) > 0.5:
        raise DataError(
            f"{name!r} holds dates or times, such as {words[0]!r}. Turn them into a number, such as the year "
            f"or the days since a start; {override}"
        )
    units = [match[1] for match in map(_WITH_UNIT.fullmatch, sample) if match]
    if len(words) > FEW and len(units) > 0.5 * len(sample) and len(set(units)) <= 3:
        raise DataError(
            f"{name!r} holds numbers with text attached, such as {words[0]!r}. Remove the text; {override}"
        )


def _labelled(column: Column, cells: Cells, letter_case: str | None) -> tuple[Column, list[Note]]:
    """Value labels make levels, in the order of their codes, if every value has one."""
    labels = {code: tidy(label) for code, label in cells.source.labels.items() if code in column.distinct}
    if len(labels) < len(column.distinct):
        plain = column.distinct[~np.isin(column.distinct, list(labels))]
        reach = max(np.ptp(plain) / 4, 1)
        for code, label in labels.items():
            if not plain[0] - reach <= code <= plain[-1] + reach or code < 0 <= plain[0]:
                raise DataError(
                    f"{column.name!r} holds numbers, but {code:g} is labelled {label!r}. If it marks a gap, add it "
                    f"to missing_values; if it is a true value, set types={{{column.name!r}: 'number'}}"
                )
        shown = listing(f"{code:g} = {label}" for code, label in labels.items())
        message = f"{column.name} is read as numbers, because only some of its values have labels: {shown}."
        return column, [Note("partly_labelled", message)] if labels else []
    vocabulary = [labels[code] for code in column.distinct]
    words = np.where(column.gaps, -1, np.searchsorted(column.distinct, column.values))
    text, notes = text_column(column.name, words, vocabulary, tuple(vocabulary), letter_case or "keep")
    codes = {label: code for code, label in labels.items()}
    is_indicator = column.is_indicator and len(text.levels) == 2
    return replace(text, kind="boolean" if is_indicator else text.kind, ordered=True, codes=codes), notes


def _suspect_codes(column: Column) -> list[Note]:
    for code in {np.nanmin(column.values), np.nanmax(column.values)}.intersection(_USUAL_CODES):
        rest = column.distinct[~np.isin(column.distinct, _USUAL_CODES)]
        if len(rest) > 1 and (np.abs(rest - code).min() > np.ptp(rest) or code < 0 <= rest[0]):
            message = (
                f"{column.name} is {code:g} in {np.count_nonzero(column.values == code):,} rows, far from its other "
                "values, and is used as a true value. If it marks a gap, add it to missing_values."
            )
            return [Note("possible_missing_code", message)]
    return []

"""Columns that name clusters or groups. They are text: 1.1 is not 1.10, and an 18th digit counts."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError
from chirho_mediation.tables.cells import Cells
from chirho_mediation.tables.column import number_label
from chirho_mediation.tables.raw import EXACT_BELOW

_WHOLE = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.0)?")
_PLAIN_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]*)?(?:e[+-][0-9]+)?")
_ROUNDED = re.compile(r"-?[0-9][.,][0-9]*[eE]\+(?:1[1-9]|[2-9][0-9])")  # as spreadsheets shorten long numbers
_MAX_EXACT_FLOAT = 2**53


def check_digits(name: str, cells: Cells, place: Callable[[int], str]) -> None:
    """Refuse identifiers whose last digits were lost before we saw them."""
    rounded = [i for i, word in enumerate(cells.vocabulary) if _ROUNDED.fullmatch(word)]
    lost = np.isin(cells.words, rounded) | (np.abs(cells.numbers) > _MAX_EXACT_FLOAT)
    if lost.any():
        row = int(np.argmax(lost))
        value = cells.vocabulary[cells.words[row]] if rounded else cells.numbers[row]
        raise DataError(
            f"the identifier {name!r} is {value} on {place(row)}: it was stored as a rounded number, so its last "
            f"digits are lost. Store it as text or, if no two were merged, set types={{{name!r}: 'number'}}"
        )


def lossless_numbers(cells: Cells) -> Cells:
    """Turn identifiers into numbers if no two then become equal, so that every format gives the same column."""
    words = cells.vocabulary
    if not words:
        if not (np.abs(cells.numbers) >= EXACT_BELOW).any():
            return cells
        distinct = np.unique(cells.numbers[~np.isnan(cells.numbers)])
        codes = np.where(np.isnan(cells.numbers), -1, np.searchsorted(distinct, cells.numbers))
        return Cells(np.full(len(codes), np.nan), codes, tuple(f"{x:.0f}" for x in distinct), cells.source)
    if cells.source.categories or not all(map(_PLAIN_NUMBER.fullmatch, words)):
        return cells
    numbers = np.array([*map(float, words), np.nan])
    distinct_numbers = set(map(number_label, numbers[:-1]))
    stay_distinct = len(distinct_numbers) == len(set(words)) or all(map(_WHOLE.fullmatch, words))
    if not stay_distinct or (np.abs(numbers) >= EXACT_BELOW).any():
        return cells
    return replace(cells, numbers=numbers[cells.words], words=np.full(len(cells.words), -1), vocabulary=())

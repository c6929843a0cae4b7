"""What a column's cells usually look like, so that rows which are not people stand out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.tables.cells import GAP_SIGNS, GAP_WORDS, Cells, word_positions
from chirho_mediation.tables.raw import RawColumn, RawTable
from chirho_mediation.tables.statistics import statistic_named

MAX_RARE_ROWS = 4  # a summary's label may stand once for each arm, and still be rare
MOST_ROWS = 0.6  # the share of the rows that decides what a column is like
_FEW_WORDS = 50  # for so few, Python is done before Arrow has compiled its pattern
_LOOSE_NUMBER = re.compile(r"^-?[0-9]+(?:[.,][0-9]*)?(?:[eE][+-]?[0-9]+)?$")
_FORMS_READ = 5_000  # at each end of a column of free text


class _Forms(NamedTuple):
    """A word's form is the word with its digits masked, so that P01 and P2 have the same form."""

    texts: pa.Array  # [forms]
    of_row: np.ndarray  # [rows]: a position in `texts`, or one past the last for a row with no word
    counts: np.ndarray  # [forms]


@dataclass(frozen=True, eq=False)
class Profile:
    """A row has a number, or a word (its position in `vocabulary`, else -1), or neither."""

    numbers: np.ndarray
    words: np.ndarray
    vocabulary: pa.Array
    is_used: bool  # by the model

    @cached_property
    def has_number(self) -> np.ndarray:
        return ~np.isnan(self.numbers)

    @cached_property
    def filled(self) -> np.ndarray:
        return self.has_number | (self.words >= 0) if len(self.vocabulary) else self.has_number

    @cached_property
    def is_numeric(self) -> bool:
        return bool(np.count_nonzero(self.has_number) > MOST_ROWS * np.count_nonzero(self.filled))

    def word(self, row: int) -> str:
        return self.vocabulary[self.words[row]].as_py() if self.words[row] >= 0 else ""

    def numbers_in(self, rows: np.ndarray) -> np.ndarray:
        """Return the numbers of those of these rows that have one."""
        return self.numbers[rows][self.has_number[rows]]

    def value_at(self, rows: np.ndarray | int) -> np.ndarray:
        """Put numbers and words on one scale, for comparing rows. A word is an imaginary number."""
        return np.where(self.words[rows] >= 0, 1j * (self.words[rows] + 1), self.numbers[rows])

    @cached_property
    def _forms(self) -> _Forms:
        if len(self.vocabulary) <= _FEW_WORDS:
            masked = pa.array(
                [re.sub("[0-9]+", "9", word) for word in self.vocabulary.to_pylist()], pa.string()
            )
        else:
            masked = pc.replace_substring_regex(self.vocabulary, "[0-9]+", "9")
        encoded = masked.dictionary_encode()
        no_word = len(encoded.dictionary)
        of_row = np.append(np.asarray(encoded.indices), [no_word])[self.words]
        counts = np.bincount(of_row, minlength=no_word + 1)[:-1]
        return _Forms(encoded.dictionary, of_row, counts)

    @cached_property
    def _rare_forms(self) -> np.ndarray:
        tenth_of_rows = max(len(self.words) // 10, 1)
        return self._forms.counts <= min(tenth_of_rows, MAX_RARE_ROWS)

    def _rows_with(self, forms: np.ndarray) -> np.ndarray:
        """Turn a mask of the forms into a mask of the rows."""
        if not forms.any():
            return np.zeros(len(self.words), dtype=bool)
        return np.append(forms, False)[self._forms.of_row]

    @cached_property
    def rare(self) -> np.ndarray:
        """Mark the words whose form few rows have."""
        return self._rows_with(self._rare_forms)

    @cached_property
    def is_regular(self) -> bool:
        """Whether most rows have a number or a common form of word, as they do not in names or comments."""
        common = self._forms.counts[~self._rare_forms].sum() if len(self.vocabulary) else 0
        return bool(np.count_nonzero(self.has_number) + common > MOST_ROWS * len(self.words))

    @cached_property
    def unlike(self) -> np.ndarray:
        """Mark the words that are unlike the rest of the column."""
        return self._rows_with((self._rare_forms | self.is_numeric) & self.is_regular)

    @cached_property
    def names_statistic(self) -> np.ndarray:
        """Mark the words, such as Mean, that name a statistic and are too few to be a level."""
        forms, _, counts = self._forms
        named = np.zeros(len(forms), dtype=bool)
        read = np.flatnonzero(counts <= max(MAX_RARE_ROWS, len(self.words) / 3))
        read = np.concatenate([read[:_FORMS_READ], read[_FORMS_READ:][-_FORMS_READ:]])
        named[read] = [bool(statistic_named(form)) for form in forms.take(read).to_pylist()]
        return self._rows_with(named)

    def is_binary(self, rows: np.ndarray) -> bool:
        """Whether these rows hold exactly two distinct numbers."""
        x = self.numbers_in(rows)
        others = x[x != x[:1]]
        return len(others) > 0 and bool((others == others[0]).all())

    def is_identifier(self, rows: np.ndarray) -> bool:
        """Whether each of these rows has its own whole number, or its own word of one form."""
        rows = rows[self.filled[rows]]
        whole = not (self.numbers[rows] % 1 > 0).any()
        if not whole or not self.is_regular or not len(rows):
            return False
        return len(np.unique(self.value_at(rows))) == len(rows)


def profile_columns(table: RawTable, used: Mapping[int, Cells]) -> dict[int, Profile]:
    """Profile every column that was read, by position, with a DataFrame's index last."""
    profiles = {}
    for position in sorted(table.columns, key=lambda position: (position < 0, position)):
        cells = used.get(position)
        if cells is None or (cells.vocabulary and np.isnan(cells.numbers).all()):
            profiles[position] = _of_raw(table.columns[position], cells)
        else:
            profiles[position] = _of_numbers(cells)
    return profiles


def _of_numbers(cells: Cells) -> Profile:
    return Profile(cells.numbers, cells.words, pa.array(cells.vocabulary, pa.large_string()), True)


def _of_raw(column: RawColumn, used: Cells | None) -> Profile:
    """Profile a column by a quick reading that refuses nothing. `used` is its full reading, if the model has one."""
    if isinstance(column.cells, np.ndarray):
        return Profile(
            column.cells, np.full(len(column.cells), -1, np.int8), pa.array([], pa.string()), False
        )
    coded = column.cells.dictionary_encode()
    texts = pc.utf8_trim_whitespace(coded.dictionary)
    rows = np.asarray(coded.indices)
    if used is None and len(texts) <= _FEW_WORDS:
        levels = texts.to_pylist()
        if not any(_LOOSE_NUMBER.match(level) or level.lower() in GAP_SIGNS + GAP_WORDS for level in levels):
            return Profile(np.full(len(rows), np.nan), rows, texts, False)
    is_number = pc.match_substring_regex(texts, _LOOSE_NUMBER.pattern)
    number_texts = pc.replace_substring(pc.if_else(is_number, texts, None), ",", ".")
    numbers = np.asarray(pc.cast(number_texts, pa.float64()))
    is_word = ~np.asarray(is_number)
    if used is None:
        gaps = pa.array(GAP_SIGNS + GAP_WORDS, texts.type)
        is_word &= ~np.asarray(pc.is_in(pc.utf8_lower(texts), gaps))
    else:  # the full reading knows which cells are gaps
        is_word &= np.bincount(rows[used.words >= 0], minlength=len(texts)) > 0
    words = word_positions(is_word)
    return Profile(numbers[rows], words[rows], texts.filter(is_word), used is not None)

"""What a column's cells usually look like, so that rows which are not people stand out."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.tables.cells import GAP_SIGNS, GAP_WORDS, Cells
from chirho_mediation.tables.raw import RawColumn, RawTable
from chirho_mediation.tables.statistics import statistic_named

RARE = 4  # rows: a label may stand once for each arm
MOST = 0.6  # of the rows
_FEW_WORDS = 50  # for so few, Python is done before Arrow has compiled its pattern
_NUMBER = re.compile(r"^-?[0-9]+(?:[.,][0-9]*)?(?:[eE][+-]?[0-9]+)?$")
_FORMS_READ = 5_000  # at each end of a column of free text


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
        return bool(np.count_nonzero(self.has_number) > MOST * np.count_nonzero(self.filled))

    def word(self, row: int) -> str:
        return self.vocabulary[self.words[row]].as_py() if self.words[row] >= 0 else ""

    def value_at(self, rows: np.ndarray | int) -> np.ndarray:
        """Numbers and words on one scale, for comparing rows."""
        return np.where(self.words[rows] >= 0, 1j * (self.words[rows] + 1), self.numbers[rows])

    @cached_property
    def _forms(self) -> tuple[pa.Array, np.ndarray, np.ndarray]:
        """The words with their digits masked, so that P01 and P2 are alike; each row's form; and their counts."""
        if len(self.vocabulary) <= _FEW_WORDS:
            masked = pa.array(
                [re.sub("[0-9]+", "9", word) for word in self.vocabulary.to_pylist()], pa.string()
            )
        else:
            masked = pc.replace_substring_regex(self.vocabulary, "[0-9]+", "9")
        forms = masked.dictionary_encode()
        rows = np.append(np.asarray(forms.indices), [len(forms.dictionary)])[self.words]
        return forms.dictionary, rows, np.bincount(rows, minlength=len(forms.dictionary) + 1)[:-1]

    @cached_property
    def _rare_forms(self) -> np.ndarray:
        return self._forms[2] <= min(max(len(self.words) // 10, 1), RARE)

    def _mark(self, forms: np.ndarray) -> np.ndarray:
        return (
            np.append(forms, False)[self._forms[1]] if forms.any() else np.zeros(len(self.words), dtype=bool)
        )

    @cached_property
    def rare(self) -> np.ndarray:
        return self._mark(self._rare_forms)

    @cached_property
    def is_regular(self) -> bool:
        """Whether most rows have a number or a common form of word, as they do not in names or comments."""
        common = self._forms[2][~self._rare_forms].sum() if len(self.vocabulary) else 0
        return bool(np.count_nonzero(self.has_number) + common > MOST * len(self.words))

    @cached_property
    def unlike(self) -> np.ndarray:
        """Mark the words that are unlike the rest of the column."""
        return self._mark((self._rare_forms | self.is_numeric) & self.is_regular)

    @cached_property
    def names_statistic(self) -> np.ndarray:
        """Mark the words, such as Mean, that name a statistic and are too few to be a level."""
        forms, _, counts = self._forms
        named = np.zeros(len(forms), dtype=bool)
        read = np.flatnonzero(counts <= max(RARE, len(self.words) / 3))
        read = np.concatenate([read[:_FORMS_READ], read[_FORMS_READ:][-_FORMS_READ:]])
        named[read] = [bool(statistic_named(form)) for form in forms.take(read).to_pylist()]
        return self._mark(named)

    def is_binary(self, rows: np.ndarray) -> bool:
        x = self.numbers[rows][self.has_number[rows]]
        others = x[x != x[:1]]
        return len(others) > 0 and bool((others == others[0]).all())

    def is_identifier(self, rows: np.ndarray) -> bool:
        """Whether each of these rows has its own whole number, or its own word of one form."""
        rows = rows[self.filled[rows]]
        whole = not (self.numbers[rows] % 1 > 0).any()
        return whole and self.is_regular and len(np.unique(self.value_at(rows))) == len(rows) > 0


def profile_columns(table: RawTable, used: Mapping[int, Cells]) -> dict[int, Profile]:
    """Profile every column that was read, by position, with a DataFrame's index last."""
    return {
        position: _of_numbers(cells)
        if (cells := used.get(position)) and not (cells.vocabulary and np.isnan(cells.numbers).all())
        else _of_raw(column, cells)
        for position, column in sorted(table.columns.items(), key=lambda item: (item[0] < 0, item[0]))
    }


def _of_numbers(cells: Cells) -> Profile:
    return Profile(cells.numbers, cells.words, pa.array(cells.vocabulary, pa.large_string()), True)


def _of_raw(column: RawColumn, used: Cells | None) -> Profile:
    """A quick reading, which refuses nothing."""
    if isinstance(column.cells, np.ndarray):
        return Profile(
            column.cells, np.full(len(column.cells), -1, np.int8), pa.array([], pa.string()), False
        )
    coded = column.cells.dictionary_encode()
    texts, rows = pc.utf8_trim_whitespace(coded.dictionary), np.asarray(coded.indices)
    if used is None and len(texts) <= _FEW_WORDS:
        levels = texts.to_pylist()
        if not any(_NUMBER.match(level) or level.lower() in GAP_SIGNS + GAP_WORDS for level in levels):
            return Profile(np.full(len(rows), np.nan), rows, texts, False)
    is_number = pc.match_substring_regex(texts, _NUMBER.pattern)
    numbers = np.asarray(
        pc.cast(pc.replace_substring(pc.if_else(is_number, texts, None), ",", "."), pa.float64())
    )
    is_gap = np.asarray(pc.is_in(pc.utf8_lower(texts), pa.array(GAP_SIGNS + GAP_WORDS, texts.type)))
    is_word = ~np.asarray(is_number) & ~(is_gap & (used is None))
    if used is not None:  # its gaps are known
        is_word &= np.bincount(rows[used.words >= 0], minlength=len(texts)) > 0
    words = np.where(is_word, np.cumsum(is_word) - 1, -1)
    return Profile(numbers[rows], words[rows], texts.filter(is_word), used is not None)

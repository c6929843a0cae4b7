"""Rows that describe a table and are no part of it: totals, means and footnotes."""

import re
from collections.abc import Mapping
from itertools import pairwise, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.tables.cells import Cells
from chirho_mediation.tables.grid import is_footnote
from chirho_mediation.tables.raw import RawColumn

_TOTAL = r"\b(?:(?:sub-?)?totals?|totale|totaal|totaux|sums?|summe|gesamt)\b"
_STATISTIC = re.compile(
    r"(?:grand )?(?:all|overall|means?|averages?|avg|median|sd|std\.?(?: ?dev\.?)?|min|max|count|n) ?(?::|\(.*\))?",
    re.I,
)
_EDGE = 8
_MAX_SUBTOTALS = 2_000


def find_summary_rows(columns: Mapping[str, Cells], first: RawColumn) -> np.ndarray:
    """Mark them. `first` is the file's first column, where their labels usually stand."""
    labels = first.cells.cast(pa.large_string()) if isinstance(first.cells, pa.Array) else None
    finder = _Finder(list(columns.values()), labels)
    rows = finder.rows
    found = np.zeros(rows, dtype=bool)
    labelled = np.flatnonzero(finder.mentions_total()).tolist()
    for start, row in pairwise([-1, *labelled] if len(labelled) <= _MAX_SUBTOTALS else []):
        found[row] = finder.adds_up(row, finder.figures(slice(start + 1, row)), means=False)
    if rows > 2 and any(word.startswith('{"ImportId"') for word in finder.words(1)):
        found[:2] = True  # Qualtrics puts the questions and their identifiers under the header

    tail = max(rows - _EDGE, rows // 2)
    figures = finder.figures(np.flatnonzero(~found[:tail]) if found.any() else slice(tail))
    for row in (row for row in range(tail, rows) if not found[row]):
        if finder.is_labelled(row) or finder.adds_up(row, figures, means=True):
            found[row:] = True  # whatever follows a total is no person either
            break
        figures = finder.figures(slice(row, row + 1), figures)
    rest = finder.figures(np.flatnonzero(~found[1:]) + 1 if found.any() else slice(1, None))
    found[0] |= finder.is_labelled(0) or finder.adds_up(0, rest, means=True)
    return found


class _Figures(NamedTuple):
    total: float
    rows: int
    least: float
    most: float


class _Finder:
    def __init__(self, columns: list[Cells], labels: pa.Array | None) -> None:
        self.columns, self.labels, self.rows = columns, labels, len(columns[0].numbers)

    def words(self, row: int) -> list[str]:
        return [cells.vocabulary[cells.words[row]] for cells in self.columns if cells.words[row] >= 0]

    def mentions_total(self) -> np.ndarray:
        marked = np.zeros(self.rows, dtype=bool)
        if self.labels is not None:
            marked |= np.asarray(pc.match_substring_regex(self.labels, _TOTAL, ignore_case=True))
        for cells in self.columns:
            if words := [i for i, word in enumerate(cells.vocabulary) if re.search(_TOTAL, word, re.I)]:
                marked |= np.isin(cells.words, words)
        return marked

    def is_labelled(self, row: int) -> bool:
        """Whether a label that no other row has calls it a summary, or it holds a line of prose alone."""
        rare = self.words(row)
        if any(
            cells.words[row] >= 0 and np.count_nonzero(cells.words == cells.words[row]) > 1
            for cells in self.columns
        ):
            return False  # it has a level that others have too: this is a person
        label = self.labels[row].as_py() if self.labels is not None else ""
        if label and pc.sum(pc.equal(self.labels, label)).as_py() == 1:
            rare.append(label.strip())
        numbers = [cells.numbers[row] for cells in self.columns]
        if len(set(rare)) == 1 and np.isnan(numbers).all() and is_footnote(rare[0]):
            return True
        # Among names or initials, Max and SD are people, unless their numbers are of a kind that nobody has.
        among_names = self.labels is not None and pc.utf8_is_alpha(self.labels[self.rows // 2]).as_py()
        odd = any(
            np.isfinite(x) and x % 1 > 0 and not _fractions(cells.numbers[_EDGE:-_EDGE][:200])
            for x, cells in zip(numbers, self.columns, strict=True)
        )
        is_statistic = any(map(_STATISTIC.fullmatch, rare)) and (
            odd or not among_names or bool(self.words(row))
        )
        return is_statistic or any(re.match(f"(?:grand )?{_TOTAL}", word, re.I) for word in rare)

    def figures(self, rows: np.ndarray | slice, earlier: list[_Figures] | None = None) -> list[_Figures]:
        """Sum up each column's numbers in some rows, on top of the figures of earlier ones."""
        found = []
        for cells, before in zip(
            self.columns, earlier or repeat(_Figures(0, 0, np.inf, -np.inf)), strict=False
        ):
            x = cells.numbers[rows]
            finite = np.isfinite(x)
            x = x if finite.all() else x[finite]
            found.append(
                _Figures(
                    before.total + x.sum(),
                    before.rows + len(x),
                    x.min(initial=before.least),
                    x.max(initial=before.most),
                )
            )
        return found

    def adds_up(self, row: int, others: list[_Figures], means: bool) -> bool:
        """Whether most of its numbers are the others' sums or means, in a way that a person's could not be."""
        agree, impossible = [], False
        for cells, rest in zip(self.columns, others, strict=True):
            value = cells.numbers[row]
            if np.isfinite(value):
                is_sum = rest.rows >= 3 and abs(value - rest.total) <= 0.002 * abs(value) + 0.006
                is_mean = (
                    means
                    and rest.rows >= 3
                    and abs(value - rest.total / rest.rows) <= 0.002 * abs(value) + 0.006
                )
                impossible |= is_sum and not rest.least <= value <= rest.most
                impossible |= bool(is_mean and value % 1 > 0 and _fractions(cells.numbers) <= 2)
                agree.append(is_sum or is_mean)
        # A table of a few small whole numbers can add up by chance.
        return bool(impossible and np.mean(agree) > (0.5 if self.rows > 30 else 0.99))


def _fractions(numbers: np.ndarray) -> int:
    return int(np.count_nonzero(numbers > np.floor(numbers)))

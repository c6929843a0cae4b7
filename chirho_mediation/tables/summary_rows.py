"""Rows that describe a table and are no part of it: totals, means and footnotes."""

import re
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.tables.cells import Cells
from chirho_mediation.tables.grid import is_footnote
from chirho_mediation.tables.raw import RawColumn

_TOTAL = r"(?:sub-?)?totals?|totale|totaal|totaux|sums?|summe|gesamt"
_STATISTIC = r"all|overall|means?|averages?|avg|median|sd|std\.?(?: ?dev\.?)?|min|max|count"
_ONLY_A_SUMMARY = re.compile(rf"(?:grand )?(?:{_TOTAL}|{_STATISTIC}) ?(?::|\(.*\))?", re.IGNORECASE)
_MENTIONS_TOTAL = rf"(?i)\b(?:{_TOTAL})\b"
_EDGE = 8
_MAX_SUBTOTALS = 2_000


def find_summary_rows(columns: Mapping[str, Cells], first: RawColumn) -> np.ndarray:
    """Mark them. `first` is the file's first column, where their labels usually stand."""
    labels = first.cells.cast(pa.large_string()) if isinstance(first.cells, pa.Array) else None
    finder = _Finder(list(columns.values()), labels)
    found = np.zeros(finder.rows, dtype=bool)
    labelled = np.flatnonzero(finder.mentions_total())
    labelled = labelled if len(labelled) <= _MAX_SUBTOTALS else labelled[:0]
    for start, row in zip([0, *(labelled + 1).tolist()], labelled.tolist(), strict=False):
        found[row] = finder.adds_up(row, slice(start, row), means=False)
    for edge in (range(finder.rows - 1, -1, -1), range(finder.rows)):
        for row in edge[:_EDGE]:
            others = ~found
            others[row] = False
            found[row] = found[row] or finder.is_labelled(row) or finder.adds_up(row, others, means=True)
            if not found[row]:
                break
    return found


class _Finder:
    def __init__(self, columns: list[Cells], labels: pa.Array | None) -> None:
        self.columns, self.labels, self.rows = columns, labels, len(columns[0].numbers)

    def mentions_total(self) -> np.ndarray:
        marked = np.zeros(self.rows, dtype=bool)
        if self.labels is not None:
            marked |= np.asarray(pc.match_substring_regex(self.labels, _MENTIONS_TOTAL))
        for cells in self.columns:
            if words := [i for i, word in enumerate(cells.vocabulary) if re.search(_MENTIONS_TOTAL, word)]:
                marked |= np.isin(cells.words, words)
        return marked

    def is_labelled(self, row: int) -> bool:
        """Whether a label that no other row has calls it a summary, or it holds a line of prose alone."""
        rare, common = [], False
        for cells in self.columns:
            if cells.words[row] >= 0 and np.count_nonzero(cells.words == cells.words[row]) > 1:
                common = True  # a level that others have too: this is a person
            elif cells.words[row] >= 0:
                rare.append(cells.vocabulary[cells.words[row]])
        label = self.labels[row].as_py() if self.labels is not None else ""
        if label and pc.sum(pc.equal(self.labels, label)).as_py() == 1:
            rare.append(label.strip())
        alone = len(set(rare)) == 1 and all(np.isnan(cells.numbers[row]) for cells in self.columns)
        return not common and any(
            _ONLY_A_SUMMARY.fullmatch(word) or (alone and is_footnote(word)) for word in rare
        )

    def adds_up(self, row: int, others: np.ndarray | slice, means: bool) -> bool:
        """Whether its numbers are the others' sums or means, in a way that a person's could not be."""
        impossible = False
        for cells in self.columns:
            value = cells.numbers[row]
            if np.isnan(value):
                continue
            rest = cells.numbers[others]
            rest = rest[np.isfinite(rest)]
            if len(rest) < 3:
                return False
            if np.isclose(value, rest.sum(), rtol=0.002, atol=0.006):
                impossible |= not rest.min() <= value <= rest.max()
            elif means and np.isclose(value, rest.mean(), rtol=0.002, atol=0.006):
                impossible |= not value.is_integer() and bool((rest == rest.round()).all())
            else:
                return False
        return impossible

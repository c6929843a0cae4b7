"""What makes a row look unlike a person. A sign alone never drops one: it says which rows to test, or to ask about."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from chirho_mediation.tables.grid import is_prose
from chirho_mediation.tables.limits import SAMPLE_SIZE, sampling_step
from chirho_mediation.tables.profiles import MOST_ROWS, Profile
from chirho_mediation.tables.statistics import step_of

EDGE_ROWS = 40  # rows at each end, which do not count towards what is usual
_MAX_FOOTNOTES = 10_000  # rows are tested for a footnote one at a time, which is slow
_MIN_USUAL = 8  # fewer usual rows cannot show what is unusual
# How far a number lies outside the range of the usual rows, in multiples of that range.
_FAR = 3
_VERY_FAR = 12


@dataclass(frozen=True, eq=False)
class Signs:
    """Masks of the rows. The usual rows are those with no label, away from the ends."""

    named: np.ndarray  # a label names a statistic
    seldom_named: np.ndarray  # and few other rows have that label
    unlike: np.ndarray  # a label is unlike its column
    misplaced: np.ndarray  # a label stands in place of a number that identifies a row
    hole: np.ndarray  # an identifier, level or code is missing that every usual row has
    impossible: np.ndarray  # numbers have more decimals than the usual ones, or lie far from them
    footnote: np.ndarray  # it holds text and nothing for the model
    blank: np.ndarray
    has_identifier: bool
    unlabelled: np.ndarray  # a sample of the rows with no label, by position

    @property
    def no_data(self) -> np.ndarray:
        return self.footnote | self.blank


def _any(masks: Iterable[np.ndarray], rows: int) -> np.ndarray:
    union = np.zeros(rows, dtype=bool)
    for mask in masks:
        union |= mask
    return union


def find_signs(columns: Sequence[Profile]) -> Signs:
    first = columns[0]
    rows = len(first.words)
    with_words = [column for column in columns if len(column.vocabulary)]
    named = _any((column.names_statistic for column in with_words), rows)
    seldom_named = _any((column.names_statistic & column.rare for column in with_words), rows)
    unlike = _any((c.unlike for c in with_words if c is first or c.is_used or not c.is_numeric), rows)
    misplaced = np.zeros(rows, dtype=bool)
    for column in with_words:
        if column.is_numeric:
            misplaced |= column.unlike if column is first else column.unlike & column.names_statistic
    blank = ~_any((column.filled for column in columns), rows)

    is_unlabelled = ~(named | unlike | blank)
    if np.count_nonzero(first.filled) > MOST_ROWS * rows:
        is_unlabelled &= first.filled
    edge = min(EDGE_ROWS, rows // 4)
    is_usual = is_unlabelled.copy()
    is_usual[:edge] = False
    is_usual[rows - edge :] = False
    usual = _sample(is_usual)
    others = np.flatnonzero(~is_usual & ~blank)
    has_identifier = not first.is_used and first.is_identifier(usual)

    hole = np.zeros(rows, dtype=bool)
    impossible = np.zeros(rows, dtype=bool)
    if len(usual) >= _MIN_USUAL:
        for column in columns:
            if column.filled.all():
                continue
            # People lack measurements. A summary lacks what cannot be summed up: an identifier, a level, a code.
            is_identifier = column is first and has_identifier
            cannot_be_summed = is_identifier or not column.is_numeric or column.is_binary(usual)
            if cannot_be_summed and (column.filled | ~is_usual).all():
                hole[others] |= ~column.filled[others]
        impossible[others] = _impossible([c for c in columns if c.is_used or c is first], others, usual)
    if has_identifier:
        # An ordinary identifier shows a person, in spite of a rare level, a gap or an imputed mean.
        people = others[_has_ordinary_identifier(first, others, usual)]
        plainly_summary = misplaced | (named & impossible)
        people = people[~plainly_summary[people]]
        for sign in (named, unlike, hole):
            sign[people] = False
        far_numbers = np.sum([_is_far(c, people, usual) for c in columns if c.is_used], axis=0)
        impossible[people] &= far_numbers > 1
    return Signs(
        named=named,
        seldom_named=seldom_named,
        unlike=unlike,
        misplaced=misplaced,
        hole=hole,
        impossible=impossible,
        footnote=_footnotes(columns, (named & unlike) | misplaced, others),
        blank=blank,
        has_identifier=has_identifier,
        unlabelled=_sample(is_unlabelled),
    )


def _has_ordinary_identifier(identifiers: Profile, rows: np.ndarray, usual: np.ndarray) -> np.ndarray:
    is_label = identifiers.unlike[rows] | identifiers.names_statistic[rows]
    is_fraction = identifiers.numbers[rows] % 1 > 0
    return identifiers.filled[rows] & ~is_label & ~is_fraction & ~_is_far(identifiers, rows, usual)


def _sample(mask: np.ndarray) -> np.ndarray:
    rows = np.flatnonzero(mask)
    return rows[:: sampling_step(len(rows))]


def _impossible(columns: Sequence[Profile], rows: np.ndarray, usual: np.ndarray) -> np.ndarray:
    """Mark those of `rows` whose numbers have more decimals than the usual rows', or lie far from them.

    One such number may be an outlier, so it takes two, unless it is the row's only one or its column is binary.
    """
    strange_count = np.zeros(len(rows), dtype=int)
    number_count = np.zeros(len(rows), dtype=int)
    for column in columns:
        x = column.numbers[rows]
        usual_numbers = column.numbers_in(usual)
        decimals = next((d for d in range(6) if (usual_numbers.round(d) == usual_numbers).all()), None)
        if decimals is None:
            has_more_decimals = np.zeros(len(rows), dtype=bool)
        else:
            has_more_decimals = np.isfinite(x) & (x.round(decimals) != x)
        is_strange = has_more_decimals | _is_far(column, rows, usual)
        strange_count += is_strange
        if is_strange.any() and column.is_binary(usual):
            strange_count += has_more_decimals | _is_far(column, rows, usual, _VERY_FAR)
        number_count += np.isfinite(x)
    return strange_count >= np.clip(number_count, 1, 2)


def _is_far(column: Profile, rows: np.ndarray, usual: np.ndarray, times: int = _FAR) -> np.ndarray:
    """Mark those of `rows` that lie outside the range of the usual rows by more than `times` that range."""
    x = column.numbers[rows]
    usual_numbers = column.numbers_in(usual)
    if not len(usual_numbers):
        return np.isfinite(x)
    margin = times * (np.ptp(usual_numbers) or step_of(usual_numbers[0]))
    return (x < usual_numbers.min() - margin) | (x > usual_numbers.max() + margin)


def _footnotes(columns: Sequence[Profile], labelled: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Mark the rows that hold a remark, or a label for other columns' figures, and no value that the model uses."""
    is_footnote = np.zeros(len(labelled), dtype=bool)
    used = [column for column in columns if column.is_used]
    rows = rows[~_any((column.has_number[rows] for column in used), len(rows))]
    if not len(rows):
        return is_footnote
    counts = np.sum([column.filled for column in columns], axis=0)
    usual_count = np.median(counts[:SAMPLE_SIZE])
    first = columns[0]
    for row in rows[:_MAX_FOOTNOTES]:
        filled = [column for column in columns if column.filled[row]]
        if labelled[row] and not any(column.is_used for column in filled):
            is_footnote[row] = True
        elif len(filled) < min(3, usual_count) and all(_is_remark(column, row, counts) for column in filled):
            text = " ".join(column.word(row) for column in filled)
            is_heading = filled == [first] and first.unlike[row] and (" " in text or not first.is_used)
            is_footnote[row] = is_heading or is_prose(text)
    return is_footnote


def _is_remark(column: Profile, row: int, counts: np.ndarray) -> bool:
    """Whether the row's word is no level or identifier of the column. `counts` has each row's filled cells."""
    if column.unlike[row] or column.rare[row]:
        return True
    if not is_prose(column.word(row)):
        return False
    # If a fuller row has the same words, they are a level.
    has_same_word = column.words == column.words[row]
    return bool(counts[has_same_word].max() == counts[row])

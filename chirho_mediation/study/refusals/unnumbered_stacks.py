"""Recognising stacked imputations that no column numbers, as in mice's "stacked" form.

They are copies of one table that differ only where it had gaps. The copies may follow one another, or each person's
rows may, or they may have been sorted since. A person's visits differ from that in having
columns that are hardly ever the same.
"""

from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice, product
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import DataError, MediationError
from chirho_mediation.tables.column import Table

MAX_IMPUTATIONS = 200  # that are looked for
MIN_PEOPLE = 20  # in each copy; fewer could agree by chance
MAX_PEOPLE = 2_000  # that are compared
MAX_OTHER_COLUMNS = 50  # outside the analysis, that are read in search of an imputed one
# The share of the values that all copies have alike: in each column, and on average.
MIN_SHARE_ALIKE = 0.25
MIN_MEAN_SHARE_ALIKE = 0.7
MIN_PEAK_RATIO = (
    4  # rows with a given number of copies must outnumber by this factor those with one more or one fewer
)


class _Layout(NamedTuple):
    copies: int
    by_person: bool

    def of(self, values: np.ndarray) -> np.ndarray:
        """Return [copies, people]."""
        x = values.reshape(-1, self.copies).T if self.by_person else values.reshape(self.copies, -1)
        return np.nan_to_num(x[:, :MAX_PEOPLE], nan=np.inf)

    def share_alike(self, values: np.ndarray) -> float:
        """The share of the people who have the same value in all copies."""
        x = self.of(values)
        return float((x == x[0]).all(0).mean())


def refuse_unnumbered_stack(table: Table, clusters: Sequence[str], read: Callable[[str], Table]) -> None:
    """`read` gives the same rows with one more column, since the imputed ones may not be in the analysis."""
    stack = _copies_in_order(table, read) or _copies_in_any_order(table)
    if stack is None:
        return
    copies, people = stack
    named = (table[name] for name in clusters if table.resolve(name) in table.columns)
    if any(len(cluster.distinct) >= MIN_MEAN_SHARE_ALIKE * people for cluster in named):
        return
    raise DataError(
        f"the {len(table):,} rows are {copies} copies of {people:,} rows that differ only in some values, as "
        "stacked imputations do, so they are not so many people. Give the table as it was before imputing; or add "
        "the column that numbers the copies, as mice's 'long' form has it, and name that as imputation. "
        "If they are repeated measurements, or members of a household, name what they share as cluster"
    )


def _copies_in_order(table: Table, read: Callable[[str], Table]) -> tuple[int, int] | None:
    """Return the numbers of copies and of people."""
    rows = len(table)
    counts = [count for count in range(min(MAX_IMPUTATIONS, rows // MIN_PEOPLE), 1, -1) if not rows % count]
    layouts = (_Layout(*parts) for parts in product(counts, (False, True)))
    layout = next((layout for layout in layouts if _is_repeated(table, layout)), None)
    if layout is None:
        return None
    columns = chain((column.values for column in table.columns.values()), _other_columns(table, read))
    if any(MIN_SHARE_ALIKE <= layout.share_alike(values) < 1 for values in columns if len(values) == rows):
        return layout.copies, rows // layout.copies
    return None


def _copies_in_any_order(table: Table) -> tuple[int, int] | None:
    """Return the numbers of copies and of people, if many rows occur equally often, as those without gaps would."""
    # Equal rows have equal sums under random weights, and other rows almost never do.
    mixing = np.random.default_rng(0).random(len(table.columns))
    sums = sum(
        np.nan_to_num(c.values, nan=np.pi) * share
        for c, share in zip(table.columns.values(), mixing, strict=True)
    )
    repeats = np.unique(sums, return_counts=True)[1]
    tally = np.bincount(
        repeats, minlength=MAX_IMPUTATIONS + 2
    )  # how many distinct rows occur 0, 1, ... times
    copies = 3 + int(np.argmax(tally[3 : MAX_IMPUTATIONS + 1] * np.arange(3, MAX_IMPUTATIONS + 1)))
    stands_out = tally[copies] >= max(MIN_PEOPLE, MIN_PEAK_RATIO * (tally[copies - 1] + tally[copies + 1]))
    # The rows that had gaps mostly occur once.
    if stands_out and copies * tally[copies] >= MIN_SHARE_ALIKE * len(table) and tally[1] > tally[copies - 1]:
        return copies, round(len(table) / copies)
    return None


def _is_repeated(table: Table, layout: _Layout) -> bool:
    """In every column that varies, people must agree with themselves far more often than with other people."""
    shares = []
    are_alike: np.ndarray | bool = True
    for column in table.columns.values():
        kept = layout.share_alike(column.values)
        first = layout.of(column.values)[0]
        by_chance = max(np.mean(first == np.roll(first, step)) for step in (1, len(first) // 3))
        if kept < MIN_SHARE_ALIKE or (
            by_chance < 0.9 and kept < by_chance + MIN_SHARE_ALIKE * (1 - by_chance)
        ):
            return False
        shares.append(kept)
        are_alike = are_alike & (first[:, None] == first[: 2 * MIN_PEOPLE])
    # A planned experiment repeats a few combinations of values, and a sample of people has many.
    is_varied = np.mean(np.sum(are_alike, 0) == 1) > 0.5
    return bool(len(shares) > 1 and is_varied and np.mean(shares) > MIN_MEAN_SHARE_ALIKE)


def _other_columns(table: Table, read: Callable[[str], Table]) -> Iterator[np.ndarray]:
    used = {column.title for column in table.columns.values()}
    for name in islice((name for name in table.header if name not in used), MAX_OTHER_COLUMNS):
        try:
            yield read(name)[name].values
        except MediationError:  # a column that the analysis does not use cannot stop it
            continue

"""Testing whether a row is a summary of other rows.

A pool is a set of people that it might summarise: everyone, those above it, or the block next to it, either whole or
within one group.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chirho_mediation.tables.profiles import MAX_RARE_ROWS, Profile
from chirho_mediation.tables.row_signs import EDGE_ROWS, Signs
from chirho_mediation.tables.statistics import MIN_POOL, agreeing, chance_of, statistic_named

# How improbable it must be that a person has a row's numbers.
PROOF = 1e-6
PROOF_IF_NAMED = 1e-2  # when its label names the very statistic that they equal

MIN_REPEATED_MEASUREMENTS = 2  # a minimum or a median repeats one
MAX_TEST_WORK = 200_000  # rows tested times all rows, which is what testing against the whole table costs
_MAX_TESTED = 2_000  # where more rows are marked, only those near the ends are tested
_UNMARKED_EDGE = 6  # last rows that are screened for a mean, in a table without identifiers
_MAX_GROUPS = 12  # levels of a column that are each tried as a pool, for a row that has none of them
_MIN_ROWS_A_LEVEL = 3  # on average. A column with more values than that is a measurement
_LEADING_COLUMNS = 3  # numbers here may name groups, even if the model does not use them


class Match(NamedTuple):
    """A row's numbers equal a statistic of some pool."""

    chance: float  # that a person has those numbers
    is_named: bool  # the row's label names that statistic

    @property
    def is_proof(self) -> bool:
        return self.chance < (PROOF_IF_NAMED if self.is_named else PROOF)


def match_rows(
    columns: Sequence[Profile], signs: Signs, tested: np.ndarray, suspect: np.ndarray
) -> dict[int, Match]:
    """Return, by row, the matches of the `tested` rows.

    The `suspect` rows are in no pool. The other tested rows may be people, so pools are tried with and without them.
    """
    rows = len(tested)
    marked = set(np.flatnonzero(tested).tolist())
    if len(marked) > _MAX_TESTED:
        marked = {row for row in marked if _is_near_an_end(row, rows)}
    no_data = signs.no_data
    unmarked: set[int] = set()
    if not signs.has_identifier and 4 * _UNMARKED_EDGE <= rows <= MAX_TEST_WORK // _UNMARKED_EDGE:
        unmarked = _near_means(columns, ~(suspect | no_data)) - marked
    if not marked and not unmarked:
        return {}
    is_thorough = len(marked) * rows <= MAX_TEST_WORK and len(marked) <= 2 * EDGE_ROWS
    prover = _Prover(columns, signs, suspect | no_data, tested | no_data, is_thorough)
    matches: dict[int, Match] = {}
    waiting = sorted(marked | unmarked, reverse=True)
    after_summary = None
    while waiting:
        row = waiting.pop()
        match = prover.match(row)
        if match is None:
            continue
        is_in_block = match.is_proof or row == after_summary
        if is_in_block or row in marked:
            matches[row] = match
            prover.proved[row] = match.is_proof
        if is_in_block:
            # A minimum or a median looks like a person, so the row after a summary is tested too.
            after_summary = row + 1
            if after_summary < rows and after_summary not in waiting[-1:]:
                waiting.append(after_summary)
    return matches


def _has_levels(numbers: np.ndarray) -> bool:
    return len(np.unique(numbers)) <= len(numbers) / _MIN_ROWS_A_LEVEL


def _is_near_an_end(row: int, rows: int) -> bool:
    return row < EDGE_ROWS or row >= rows - EDGE_ROWS


def _near_means(columns: Sequence[Profile], people: np.ndarray) -> set[int]:
    """Find the rows at the ends that lie near the means of the people above them, or of their group among those.

    The first row is compared with the people below it.
    """
    position = np.arange(len(people))
    ends = np.append(0, position[-_UNMARKED_EDGE:])
    pools = people & (position < ends[:, None])  # [ends, rows]
    pools[0, 1:] = people[1:]
    used = [column for column in columns if column.is_used]
    numbers = np.array([column.numbers for column in used]).T  # [rows, used]
    at_ends = numbers[ends]
    known = np.isfinite(numbers)
    addends = np.hstack([np.where(known, numbers, 0), known])  # one product then gives sums and counts
    # A mean may have been rounded to a whole number or to one decimal.
    rounding = np.where(at_ends % 1 == 0, 0.501, 0.051) + 1e-6 * np.abs(at_ends)

    def near_mean_of(pools: np.ndarray) -> np.ndarray:
        totals = pools @ addends
        means = totals[:, : len(used)] / totals[:, len(used) :]
        differs = np.abs(at_ends - means) > rounding
        return ~differs.any(1) & pools.any(1)

    is_near = near_mean_of(pools)
    for column in used:
        codes = column.numbers if column.is_numeric else column.words
        may_form_groups = len(set(codes[:EDGE_ROWS].tolist())) <= 2 * MAX_RARE_ROWS or not column.filled.all()
        if may_form_groups:
            is_near |= near_mean_of(pools & (codes == codes[ends, None]))
    return set(ends[is_near].tolist())


class _People(NamedTuple):
    """The rows that are taken for people. Any other row that is not blank ends a block of them."""

    rows: np.ndarray
    blocks: np.ndarray  # each one's block


class _Prover:
    """Matches rows with pools. Unless it `is_thorough`, a row in mid-table is tested against blocks only."""

    def __init__(
        self,
        columns: Sequence[Profile],
        signs: Signs,
        not_people: np.ndarray,
        perhaps_not_people: np.ndarray,
        is_thorough: bool,
    ) -> None:
        self.columns = columns
        self.signs = signs
        self.rows = len(signs.blank)
        self.is_thorough = is_thorough
        self.proved = np.zeros(self.rows, dtype=bool)
        exclusions = [not_people]
        if not np.array_equal(not_people, perhaps_not_people):
            exclusions.append(perhaps_not_people)
        self.people = [
            _People(np.flatnonzero(~excluded), np.cumsum(excluded & ~signs.blank)[~excluded])
            for excluded in exclusions
        ]
        self.levels: dict[Profile, np.ndarray] = {}  # of the columns that may form groups
        for position, column in enumerate(columns):
            if column.is_used or position < _LEADING_COLUMNS or not column.is_numeric:
                values = column.value_at(signs.unlabelled)
                levels = np.unique(values[~np.isnan(values)])
                if 1 < len(levels) <= len(values) / _MIN_ROWS_A_LEVEL:
                    self.levels[column] = levels

    def match(self, row: int) -> Match | None:
        """Return the first match that is a proof or, failing that, the most convincing one."""
        with_numbers = self._columns_with_numbers(row)
        if not with_numbers:
            return None
        named = self._statistics_named(row)
        matches = []
        for pool, group_columns in self._pools(row):
            compared = [column for column in with_numbers if column not in group_columns]
            pool = self._without_summaries(pool, row)
            if len(pool) < MIN_POOL:
                continue
            statistics = agreeing([(column.numbers, column.filled) for column in compared], row, pool)
            if not statistics:
                continue
            if self._repeats_a_person(row, with_numbers):
                return None
            people = self._without_summaries(self.people[-1].rows, row)
            chance = chance_of([column.numbers for column in compared], row, people)
            match = Match(chance, is_named=bool(named & statistics))
            if match.is_proof:
                return match
            matches.append(match)
        return min(matches, key=lambda match: (not match.is_named, match.chance), default=None)

    def _repeats_a_person(self, row: int, columns: Sequence[Profile]) -> bool:
        """Whether a row with no label has another's measurements, as the same person in another imputation does.

        It would equal the median or a quartile of any small group with that person in the middle.
        """
        if self._has_label(row):
            return False
        measurements = [column.numbers for column in columns if not _has_levels(column.numbers)]
        if len(measurements) < MIN_REPEATED_MEASUREMENTS:
            return False
        others = self._without_summaries(self.people[-1].rows, row)
        return bool(np.logical_and.reduce([x[others] == x[row] for x in measurements]).any())

    def _has_label(self, row: int) -> bool:
        """An empty cell where others have a name counts as one."""
        return bool(self.signs.named[row] or self.signs.unlike[row] or self.signs.hole[row])

    def _statistics_named(self, row: int) -> set[str]:
        # Among a column's levels, Average is a level, unless something else marks the row.
        is_odd = self.signs.hole[row] or self.signs.impossible[row]
        labels = [
            column.word(row)
            for column in self.columns
            if is_odd or column is self.columns[0] or not column.is_regular or column.is_numeric
        ]
        return {name for label in labels for name in statistic_named(label)}

    def _columns_with_numbers(self, row: int) -> list[Profile]:
        """Return the model's columns in which the row has a number.

        The other columns count too if the row has no label, or if the model's show no more than its group.
        """
        columns = [c for c in self.columns if c.is_used and np.isfinite(c.numbers[row])]
        shows_only_group = len(columns) < 2 and all(c.numbers[row] in self.levels.get(c, ()) for c in columns)
        if shows_only_group or not self._has_label(row):
            columns += [c for c in self.columns[1:] if not c.is_used and np.isfinite(c.numbers[row])]
        # Measurements go before levels. They seldom agree by chance, so most pools fail at the first column.
        return sorted(columns, key=lambda column: column in self.levels)

    def _without_summaries(self, pool: np.ndarray, row: int) -> np.ndarray:
        return pool[~self.proved[pool] & (pool != row)]

    def _pools(self, row: int) -> Iterator[tuple[np.ndarray, list[Profile]]]:
        """Give each pool's rows, and the columns that name its group."""
        for people, blocks in self.people:
            above = int(np.searchsorted(people, row))  # how many people stand above the row
            if self.is_thorough or _is_near_an_end(row, self.rows):
                for count in sorted({above, len(people)}):
                    yield people[:count], []
                    yield from self._groups(row, people[:count])
            for neighbour in (above - 1, above):
                if 0 <= neighbour < len(people):
                    start, stop = np.searchsorted(blocks, [blocks[neighbour], blocks[neighbour] + 1])
                    block = people[start:above] if neighbour < above else people[above:stop]
                    if len(block):
                        yield block, [c for c in self.levels if (c.value_at(block) == c.value_at(row)).all()]

    def _groups(self, row: int, pool: np.ndarray) -> Iterator[tuple[np.ndarray, list[Profile]]]:
        """Give the parts of a pool that share one level with the row, and then the part that shares all its words."""
        shares_all_words = np.ones(len(pool), dtype=bool)
        word_columns: list[Profile] = []
        for column, levels in self.levels.items():
            values = column.value_at(pool)
            row_value = column.value_at(row)
            if row_value in levels:
                shares_level = values == row_value
                yield pool[shares_level], [column]
                if not column.is_numeric:
                    shares_all_words &= shares_level
                    word_columns.append(column)
            elif len(levels) <= _MAX_GROUPS:  # the row's label may name the group
                for level in levels:
                    yield pool[values == level], []
        if len(word_columns) > 1:
            yield pool[shares_all_words], word_columns

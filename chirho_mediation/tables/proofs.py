"""Testing rows against pools of people: all, those above, or a neighbouring block; whole or by group."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from chirho_mediation.tables.profiles import RARE, Profile
from chirho_mediation.tables.row_signs import EDGE, Signs
from chirho_mediation.tables.statistics import MIN_POOL, agreeing, chance_of, statistic_named

# How improbable it must be that a person has a row's numbers.
PROOF = 1e-6
PROOF_IF_NAMED = 1e-2  # when its label names the very statistic that they equal

_MAX_TESTED = 2_000
_MAX_WORK = 200_000  # rows tested times rows, beyond which one in mid-table is tested against blocks only
_UNMARKED_EDGE = 6  # last rows that are screened for a mean, in a table without identifiers
_MAX_GROUPS = 12


class Match(NamedTuple):
    """A row's numbers equal a statistic of some pool."""

    chance: float
    is_named: bool

    @property
    def is_proof(self) -> bool:
        return self.chance < (PROOF_IF_NAMED if self.is_named else PROOF)


def match_rows(
    columns: Sequence[Profile], signs: Signs, tested: np.ndarray, suspect: np.ndarray
) -> dict[int, Match]:
    """Match the `tested` rows. The `suspect` ones are in no pool; the others may be people, so both are tried."""
    rows, idle = len(tested), signs.footnote | signs.blank
    marked = set(np.flatnonzero(tested).tolist())
    if len(marked) > _MAX_TESTED:
        marked = {row for row in marked if not EDGE <= row < rows - EDGE}
    unmarked: set[int] = set()
    if not signs.has_identifier and 4 * _UNMARKED_EDGE <= rows <= _MAX_WORK // _UNMARKED_EDGE:
        unmarked = _near_means(columns, ~(suspect | idle)) - marked
    if not marked and not unmarked:
        return {}
    is_thorough = len(marked) * rows <= _MAX_WORK and len(marked) <= 2 * EDGE
    prover = _Prover(columns, signs, [suspect | idle, tested | idle], is_thorough)
    found: dict[int, Match] = {}
    waiting, last_in_block = sorted(marked | unmarked, reverse=True), -2
    while waiting:
        row = waiting.pop()
        follows = row == last_in_block + 1
        match = prover.match(row)
        if match and (match.is_proof or follows or row in marked):
            found[row], prover.proved[row] = match, match.is_proof
        if match and (match.is_proof or follows):
            # A minimum or a median looks like a person, so the row after a summary is tested too.
            last_in_block = row
            if row + 1 < rows and row + 1 not in waiting[-1:]:
                waiting.append(row + 1)
    return found


def _near_means(columns: Sequence[Profile], people: np.ndarray) -> set[int]:
    """Find the rows at the ends that lie near the means of those above (or below), or of their own group there."""
    position = np.arange(len(people))
    ends = np.append(0, position[-_UNMARKED_EDGE:])
    pools = people & (position < ends[:, None])
    pools[0, 1:] = people[1:]
    used = [column for column in columns if column.is_used]
    numbers = np.array([column.numbers for column in used]).T
    own, known = numbers[ends], np.isfinite(numbers)
    addends = np.hstack([np.where(known, numbers, 0), known])
    rounding = np.where(own % 1 == 0, 0.501, 0.051) + 1e-6 * np.abs(own)

    def is_near(pools: np.ndarray) -> np.ndarray:
        totals = pools @ addends
        is_off = np.abs(own - totals[:, : len(used)] / totals[:, len(used) :]) > rounding
        return ~is_off.any(1) & pools.any(1)

    found = is_near(pools)
    for column in used:
        codes = column.numbers if column.is_numeric else column.words
        if len(set(codes[:EDGE].tolist())) <= 2 * RARE or not column.filled.all():  # it may form groups
            found |= is_near(pools & (codes == codes[ends, None]))
    return set(ends[found].tolist())


class _Prover:
    def __init__(
        self, columns: Sequence[Profile], signs: Signs, not_people: list[np.ndarray], is_thorough: bool
    ) -> None:
        self.columns, self.signs, self.rows, self.is_thorough = columns, signs, len(signs.blank), is_thorough
        self.proved = np.zeros(self.rows, dtype=bool)
        self.people = [  # their rows, and each one's block
            (np.flatnonzero(~mask), np.cumsum(mask & ~signs.blank)[~mask])
            for mask in not_people[: 1 if np.array_equal(not_people[0], not_people[1]) else 2]
        ]
        self.levels: dict[Profile, np.ndarray] = {}  # of the columns that may form groups
        for position, column in enumerate(columns):
            if column.is_used or position < 3 or not column.is_numeric:
                values = column.value_at(signs.unlabelled)
                levels = np.unique(values[~np.isnan(values)])
                if 1 < len(levels) <= len(values) / 3:
                    self.levels[column] = levels

    def match(self, row: int) -> Match | None:
        figures = self._figures(row)
        # Among a column's levels, Average is a level, unless something else marks the row.
        is_odd = self.signs.hole[row] or self.signs.impossible[row]
        labels = [
            c.word(row)
            for c in self.columns
            if is_odd or c is self.columns[0] or not c.is_regular or c.is_numeric
        ]
        named = {name for label in labels for name in statistic_named(label)}
        matches = []
        for pool, keys in self._pools(row) if figures else ():
            shown = [column for column in figures if column not in keys]
            pool = self._without_summaries(pool, row)
            if len(pool) < MIN_POOL:
                continue
            if statistics := agreeing([(c.numbers, c.filled) for c in shown], row, pool):
                people = self._without_summaries(self.people[-1][0], row)
                matches.append(
                    Match(chance_of([c.numbers for c in shown], row, people), bool(named & statistics))
                )
                if matches[-1].is_proof:
                    return matches[-1]
        return min(matches, key=lambda match: (not match.is_named, match.chance), default=None)

    def _figures(self, row: int) -> list[Profile]:
        """The model's columns in which it has a number. The others count too if it has no label, or little there."""
        figures = [c for c in self.columns if c.is_used and np.isfinite(c.numbers[row])]
        is_bare = not (self.signs.named[row] or self.signs.unlike[row] or self.signs.hole[row])
        if is_bare or (len(figures) < 2 and all(c.numbers[row] in self.levels.get(c, ()) for c in figures)):
            figures += [c for c in self.columns[1:] if not c.is_used and np.isfinite(c.numbers[row])]
        # The first will seldom agree, which saves time.
        return sorted(figures, key=lambda c: c in self.levels)

    def _without_summaries(self, pool: np.ndarray, row: int) -> np.ndarray:
        return pool[~self.proved[pool] & (pool != row)]

    def _pools(self, row: int) -> Iterator[tuple[np.ndarray, list[Profile]]]:
        """Give each pool's rows, and the columns that name its group."""
        for people, blocks in self.people:
            at = int(np.searchsorted(people, row))
            spans = set()
            if self.is_thorough or not EDGE <= row < self.rows - EDGE:
                spans = {(0, at), (0, len(people))}
            for start, stop in sorted(spans):
                yield people[start:stop], []
                yield from self._groups(row, people[start:stop])
            for neighbour in (at - 1, at):
                if 0 <= neighbour < len(people):
                    start, stop = np.searchsorted(blocks, [blocks[neighbour], blocks[neighbour] + 1])
                    block = people[start:at] if neighbour < at else people[at:stop]
                    if len(block):
                        yield block, [c for c in self.levels if (c.value_at(block) == c.value_at(row)).all()]

    def _groups(self, row: int, pool: np.ndarray) -> Iterator[tuple[np.ndarray, list[Profile]]]:
        together = np.ones(len(pool), dtype=bool)
        words: list[Profile] = []
        for column, levels in self.levels.items():
            values, own = column.value_at(pool), column.value_at(row)
            if own in levels:
                yield pool[values == own], [column]
                if not column.is_numeric:
                    together, words = together & (values == own), [*words, column]
            elif len(levels) <= _MAX_GROUPS:  # its label may name the group
                yield from ((pool[values == level], []) for level in levels)
        if len(words) > 1:
            yield pool[together], words

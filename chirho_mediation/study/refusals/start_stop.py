"""Refusing start-stop rows, in which one person's follow-up is cut into several rows.

A key is whatever may identify a person: an identifier, or values that the person's rows share. The tests allow for a
key that different people share.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
from scipy.special import bdtrc, gammaln

from chirho_mediation.errors import DataError
from chirho_mediation.study.clusters import MIN_REPEATS, groupings_of, is_cluster_level
from chirho_mediation.study.events import MAX_SHARE_OF_EXCEPTIONS, REFUSAL_P_VALUE, spells_of
from chirho_mediation.study.options.options import FitOptions, Options
from chirho_mediation.study.refusals.comparable import NAMED_LIKE_AN_ID
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table


def keys_of(table: Table, roles: Roles) -> Iterator[tuple[str, ...]]:
    """Any column may change from one of a person's rows to the next, so several keys are tried."""
    columns = tuple(name for name in roles.columns if name not in (roles.outcome, roles.entry))
    yield from groupings_of(roles)
    yield columns
    yield tuple(name for name in columns if name not in roles.modelled)
    yield from ((name,) for name in columns if len(table[name].distinct) > MIN_REPEATS)
    yield ()


def check_start_stop(table: Table, options: FitOptions, keys: Iterable[tuple[str, ...]]) -> None:
    spells = spells_of(table, options)
    if spells is None:
        return
    rows, start, stop, cause, entry = spells
    share_before = np.searchsorted(np.sort(stop), stop) / len(stop)

    for names in dict.fromkeys(keys):
        key = _numbered([table[name].values[rows] for name in names], len(stop))
        if key.max() + 1 == len(key):
            continue
        alike = f" with the same {', '.join(names)}" if names else ""
        count = _continued(start, stop, key)
        if count:
            raise _refusal(
                f"{count:,} rows have their {entry!r} at the {options.outcome!r} of another row{alike}"
            )
        # An event that can recur ends every row but the last.
        for has_ending, ending in ((cause > 0, "has an event"), (cause == 0, "is censored")):
            if _come_last(stop, has_ending, share_before[has_ending], key):
                raise _refusal(
                    f"among rows{alike}, only the one with the longest {options.outcome!r} {ending}"
                )


def check_common_cuts(table: Table, options: FitOptions) -> None:
    """Without any key, start-stop rows still show where everyone's follow-up is cut at the same times."""
    spells = spells_of(table, options)
    if spells and _is_cut_at_common_times(spells.start, spells.stop):
        raise _refusal(
            f"each later {spells.entry!r} is a {options.outcome!r} at which every row then at risk ends"
        )


def check_repeated_times(table: Table, options: Options, keys: Iterable[str]) -> None:
    """Refuse a row for each visit, on which the person's one time and event are repeated."""
    spells = spells_of(table, options)
    if spells is None:
        return
    has_event = spells.rows.copy()  # different people's censored times are often alike
    has_event[spells.rows] = spells.cause > 0
    events = table.take(has_event)
    for key in keys:
        # A mere copy of the time fixes it too, but not the treatment.
        fixed = [options.outcome] if NAMED_LIKE_AN_ID.search(key) else [options.outcome, options.treatment]
        if all(is_cluster_level(events, name, key) for name in fixed):
            raise DataError(
                f"rows with the same {key} have the same {' and '.join(map(repr, fixed))}, so there seem to be "
                "several rows for the same person, as for visits. Each row would count as a person. Keep one row for "
                f"each, with the mediators as they were at the start; or, if {key} is computed from the time, remove it"
            )


def _refusal(evidence: str) -> DataError:
    return DataError(
        f"{evidence}, so these look like start-stop (counting process) data, with several rows for the same person. "
        "Each row would count as a person. Keep one row for each, with the first entry, the last time, how it "
        "ended, and the mediators as they were at the start; for a later mediator, start everyone's follow-up at "
        "its visit (a landmark analysis)"
    )


def _numbered(columns: list[np.ndarray], rows: int) -> np.ndarray:
    """Number the distinct rows from 0. A gap is a value like any other."""
    if not columns:
        return np.zeros(rows, dtype=int)
    return pd.Series(np.zeros(rows)).groupby(columns, dropna=False, sort=False).ngroup().to_numpy()


def _continued(start: np.ndarray, stop: np.ndarray, key: np.ndarray) -> int:
    """Count the rows that start where another of their key stops, if that is no accident.

    With rounded ages, one person may start where another stops by chance. Take the n starts and stops at one time and
    key. If they are different people's, the number of starts is binomial, and equals n / 2 at most as often as with a
    fair coin. If they are one person's, it always does.
    """
    starts = (start > start.min()) & (start < stop)
    stops = (stop <= start.max()) & (start < stop)
    if not (starts.any() and stops.any()):
        return 0
    times = np.concatenate([start[starts], stop[stops]])
    cell = _numbered([times, np.concatenate([key[starts], key[stops]])], len(times))
    sizes = np.bincount(cell)
    entries = np.bincount(cell[: starts.sum()], minlength=len(sizes))
    is_balanced = 2 * entries == sizes
    even = sizes[sizes % 2 == 0]
    if 2 * is_balanced.sum() <= len(even):  # which rows that were merely copied can reach
        return 0
    chance = np.exp(gammaln(even + 1) - 2 * gammaln(even / 2 + 1) - even * np.log(2)).mean()
    p_value = bdtrc(is_balanced.sum() - 1, len(even), chance)
    return int(entries[is_balanced].sum()) if p_value < REFUSAL_P_VALUE else 0


def _come_last(stop: np.ndarray, marked: np.ndarray, share_before: np.ndarray, key: np.ndarray) -> bool:
    """Whether no row lasts as long as a marked one of its key, though by chance many would.

    `share_before` has, for each marked row, the share of all rows that stop before it.
    """
    by_key = pd.Series(stop).groupby(key)
    is_longest = stop == by_key.transform("max").to_numpy()
    is_last = is_longest & (np.bincount(key, is_longest)[key] == 1)
    expected = np.sum(1 - share_before ** (np.bincount(key)[key[marked]] - 1))
    exceptions = np.count_nonzero(marked & ~is_last)
    # A Poisson count is 0 with chance exp(-expected).
    return bool(expected > -np.log(REFUSAL_P_VALUE) and exceptions <= MAX_SHARE_OF_EXCEPTIONS * expected)


def _is_cut_at_common_times(start: np.ndarray, stop: np.ndarray) -> bool:
    """Whether no row runs past a later start, and no more rows start at any time than stop at it."""
    cuts, entries = (part[1:] for part in np.unique(start, return_counts=True))
    ends = np.sort(stop)
    exits = np.searchsorted(ends, cuts, "right") - np.searchsorted(ends, cuts)
    runs_past = np.searchsorted(cuts, stop) > np.searchsorted(cuts, start, "right")
    return bool(entries.sum() >= MIN_REPEATS and (entries <= exits).all() and not runs_past.any())

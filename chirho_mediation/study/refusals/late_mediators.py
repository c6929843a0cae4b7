"""Recognising a mediator that was measured at a visit, which the rows with an early event did not reach."""

from itertools import product

import numpy as np
from scipy.stats import hypergeom

from chirho_mediation.errors import DataError
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import ACCIDENT
from chirho_mediation.study.events import MAX_SHARE_OF_EXCEPTIONS, REFUSAL_P_VALUE, Spells, spells_of
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table

MIN_ROWS_COMPARED = 20  # later rows, with which the early events are compared
MIN_GAP_RATIO = 5  # gaps must be this many times as common at one level of the outcome, to get a note
EARLY_SHARE = 0.25  # the share of the events that count as early


def check_late_mediators(table: Table, roles: Roles, options: Options) -> list[Note]:
    """Modelled as a gap, such a mediator would explain events that came before it. If times show it, refuse."""
    measured = (column for name in roles.modelled[:-1] for column in roles.latent.get(name, [name]))
    with_gaps = [name for name in measured if table[name].gaps.any()]
    spells = spells_of(table, options) if with_gaps else None
    if spells is None:
        return _gaps_at_one_level(table, with_gaps, roles.outcome) if options.missing == "model" else []
    clocks = {repr(roles.outcome): spells.stop}
    if roles.entry:
        clocks[f"{roles.outcome!r} less {roles.entry!r}"] = spells.stop - spells.start
    for name in with_gaps:
        gaps = table[name].gaps[spells.rows]
        for clock, times in clocks.items():
            early = _early_events(times, gaps, spells)
            if early is not None:
                raise DataError(
                    f"{name!r} is missing in {gaps[early].sum():,} of the {early.sum():,} rows with an event where "
                    f"{clock} is {times[early].max():g} or less, and far less often afterwards, so it seems to have "
                    "been measured at a later visit. It cannot mediate the events before that, and those who reach "
                    "the visit are a selected group. For a landmark analysis, keep only the rows still at risk at "
                    f"the visit, and count {roles.outcome!r} from it; the effects are then among those rows. "
                    "`effect` gives the total effect for everyone"
                )
    if options.missing != "model":
        return []
    return [
        note
        for name in with_gaps
        for note in _gaps_among_early_events(name, table[name].gaps[spells.rows], spells)
    ]


def _gaps_among_early_events(name: str, gaps: np.ndarray, spells: Spells) -> list[Note]:
    """Only give a note: where visits are spread over a long time, the gaps end at no one time, and may be random."""
    durations = spells.stop - spells.start
    events = np.flatnonzero(spells.cause > 0)
    if not len(events):
        return []
    is_early = (spells.cause > 0) & (durations <= np.quantile(durations[events], EARLY_SHARE))
    count = np.count_nonzero(gaps & is_early)
    if 2 * count <= is_early.sum() or _fisher(gaps[events], is_early[events]) >= ACCIDENT:
        return []
    evidence = f"{name} is missing in {count:,} of the {is_early.sum():,} rows with the earliest events"
    return [_note(name, evidence, "Then do a landmark analysis, from a time by which it had been measured")]


def _gaps_at_one_level(table: Table, mediators: list[str], outcome: str) -> list[Note]:
    """Without times, early deaths look just like a sound design that measures only some of the survivors."""
    column = table[outcome]
    if not mediators or len(column.distinct) != 2:
        return []
    known = ~column.gaps
    notes = []
    for name, level in product(mediators, column.distinct):
        gaps = table[name].gaps[known]
        has_level = column.values[known] == level
        count = np.count_nonzero(gaps & has_level)
        is_lopsided = gaps[has_level].mean() > MIN_GAP_RATIO * gaps[~has_level].mean()
        if is_lopsided and _fisher(gaps, has_level) < ACCIDENT:
            evidence = f"Of the {gaps.sum():,} rows that lack {name}, {count:,} have {outcome} = {column.label(level)}"
            advice = "Then set missing='drop', for the effects among those who reached the visit"
            notes.append(_note(name, evidence, advice))
    return notes


def _fisher(first: np.ndarray, second: np.ndarray) -> float:
    """The chance that two marks would fall on the same rows as often as this: Fisher's exact test, on one side."""
    both = np.count_nonzero(first & second)
    return float(hypergeom.sf(both - 1, len(first), first.sum(), second.sum()))


def _note(name: str, evidence: str, advice: str) -> Note:
    return Note(
        "mediator_may_be_late",
        f"{evidence}. If that is because the outcome came before {name} could be measured, as a death before a visit "
        f"does, these effects are wrong: {name} is made to explain what preceded it. {advice}.",
    )


def _early_events(times: np.ndarray, gaps: np.ndarray, spells: Spells) -> np.ndarray | None:
    """Mark the first events of a kind, if they all but always have a gap and the next ones do not.

    Gaps that only grow rarer with time have no such edge. Rows that were censored early may have a gap or not.
    """
    order = np.argsort(times, kind="stable")
    for cause in np.unique(spells.cause[spells.cause > 0]):
        events = order[spells.cause[order] == cause]
        counts = np.arange(1, len(events) + 1)
        lacking = np.cumsum(gaps[events])
        is_last_at_its_time = np.diff(times[events], append=np.inf) > 0
        nearly_all_lack_so_far = counts - lacking <= MAX_SHARE_OF_EXCEPTIONS * counts
        is_edge = gaps[events] & is_last_at_its_time & nearly_all_lack_so_far
        if not is_edge.any():
            continue
        last = np.flatnonzero(is_edge)[-1]
        edge = times[events[last]]
        # Gaps may go with having an event at all, so censored rows are compared only if no event is left.
        following = events[last + 1 :] if last + 1 < len(events) else order[times[order] > edge]
        compared = np.append(events[: last + 1], following[: max(counts[last], MIN_ROWS_COMPARED)])
        if _fisher(gaps[compared], np.arange(len(compared)) <= last) < REFUSAL_P_VALUE:
            return (spells.cause == cause) & (times <= edge)
    return None

"""Which values of an event column are events, and which mark a censored time."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.options.options import FitOptions
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table, Value

MAX_CAUSES = 6  # kinds of event
MIN_ENTERED = 10  # in each arm, before risks count
REFUSAL_P_VALUE = 1e-5  # small enough to refuse a design on, though several patterns are looked for
MAX_SHARE_OF_EXCEPTIONS = 0.02  # the share of rows that may break such a pattern, as errors of data entry do
# With such a name, as ADaM's CNSR has, or such a label, 1 is apt to mean that there was no event.
_ONE_IS_CENSORED = re.compile(
    r"(?i)censor|(?<![a-z])(cens|cnsr|alive|living|survived|survivor|(event)?free)(?![a-z])"
)


class Spells(NamedTuple):
    """The follow-up of the `rows` that have all of it."""

    rows: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    cause: np.ndarray  # numbered from 1, and 0 if censored
    entry: str | None


def spells_of(table: Table, options: FitOptions) -> Spells | None:
    """Return None unless the outcome is a time to an event, in numbers."""
    time = table[options.outcome]
    equation = next((e for name, e in options.equations.items() if table.resolve(name) == time.name), None)
    if equation is None:
        return None
    if not (equation.event or equation.entry or equation.family in ("weibull", "flexible_hazard")):
        return None
    times = [time.name, *filter(None, [equation.entry])]
    rows = table.observed([*times, *filter(None, [equation.event])])
    if not rows.any() or any(table[name].kind == "text" for name in times):
        return None
    start = table[equation.entry].values[rows] if equation.entry else np.zeros(rows.sum())
    cause = np.ones(rows.sum(), dtype=int)
    if equation.event:
        check_blanks(table, time.name, equation.event)
        event = table[equation.event]
        cause = cause_numbers(event.values[rows], causes_of(event, equation.censored))
    return Spells(rows, start, time.values[rows], cause, equation.entry)


def causes_of(column: Column, censored: Sequence[Value]) -> tuple[float, ...]:
    has = f"the event column {column.name!r} has {column.describe_values()}"
    codes = [column.encode(value, "censored") for value in censored]
    absent = [code for code in codes if code and code not in column.distinct]
    if absent:
        raise OptionError(f"censored={absent[0]:g} never occurs: {has}")
    if not censored:
        codes = _evident_censoring_codes(column)
        if not codes:
            raise DataError(f"{has}; name the one that marks a censored time with censored, in the equation")
    causes = tuple(value for value in column.distinct.tolist() if value not in codes)
    if not 0 < len(causes) <= MAX_CAUSES:
        raise DataError(
            f"{has}; besides the code for a censored time, it needs from 1 to {MAX_CAUSES} kinds of event"
        )
    return causes


def _evident_censoring_codes(column: Column) -> list[float]:
    """The levels that are labelled as censored, or else 0, unless the column's name suggests that 1 is censored."""
    labelled = [float(n) for n, level in enumerate(column.levels) if re.match("censor", level, re.IGNORECASE)]
    if labelled or column.kind == "text":
        return labelled
    may_have_zero = 0 in column.distinct or column.distinct.tolist() == [1]
    one_may_be_censored = any(map(_ONE_IS_CENSORED.search, (column.name, *column.levels[1:2])))
    return [0.0] if may_have_zero and not one_may_be_censored else []


def cause_numbers(values: np.ndarray, causes: Sequence[float]) -> np.ndarray:
    """Number the events from 1, and give a censored time 0."""
    return (values[:, None] == np.array(causes)) @ np.arange(1, len(causes) + 1)


def check_times(table: Table, time: str, entry: str | None) -> None:
    for column in (table[name] for name in (time, entry) if name):
        if column.kind == "text":
            raise DataError(f"times are numbers, but {column.name!r} has {column.describe_values()}")
        if (column.values < 0).any():
            row = int(np.argmax(column.values < 0))
            raise DataError(
                f"times cannot be negative, but {column.name!r} is {column.values[row]:g} on {table.place(row)}"
            )
    if not entry:
        return
    late = table[entry].values > table[time].values
    if late.any():
        raise DataError(
            f"the entry, {entry!r}, comes after the time {time!r} on {table.place(int(late.argmax()))}; "
            "both must be on one scale, such as age at entry and age at the end of follow-up"
        )


def check_blanks(table: Table, time: str, event: str) -> None:
    column = table[event]
    if len(column.distinct) != 1:
        return
    blank = column.gaps & ~table[time].gaps
    if blank.any():
        raise DataError(
            f"the event column {event!r} has {column.describe_values()}, and is empty in {blank.sum():,} rows that "
            "have a time. If those are censored, write 0 there; if not, empty their times too"
        )


def risks_from(table: Table, roles: Roles) -> float:
    """The time from which risks count: when each arm has had entries enough to show a hazard."""
    if not roles.entry:
        return 0.0
    seen = table.observed([roles.outcome, roles.entry])
    treatment = table[roles.treatment]
    if len(treatment.distinct) <= MAX_ARMS:
        arms = [seen & (treatment.values == x) for x in treatment.distinct]
    else:
        arms = [seen]
    entries = (np.sort(table[roles.entry].values[rows]) for rows in arms if rows.any())
    return float(max(x[min(MIN_ENTERED - 1, len(x) // 10)] for x in entries))

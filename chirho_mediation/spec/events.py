"""Which values of an event column are events, and which mark a censored time."""

import re
from collections.abc import Sequence

import numpy as np

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.tables.column import Column, Table, Value

MAX_CAUSES = 6


def causes_of(column: Column, censored: Sequence[Value]) -> tuple[float, ...]:
    has = f"the event column {column.name!r} has {column.describe_values()}"
    codes = [column.encode(value, "censored") for value in censored]
    if strays := [code for code in codes if code and code not in column.distinct]:
        raise OptionError(f"censored={strays[0]:g} never occurs: {has}")
    if not censored:
        codes = [
            float(n) for n, level in enumerate(column.levels) if re.match("censor", level, re.IGNORECASE)
        ]
        if column.kind != "text" and (0 in column.distinct or column.distinct.tolist() == [1]):
            # In a column that is named for censoring, as ADaM's CNSR is, 1 is apt to mean censored.
            codes = [] if re.search(r"(?i)censor|(?<![a-z])(cens|cnsr)(?![a-z])", column.name) else [0.0]
        if not codes:
            raise DataError(f"{has}; name the one that marks a censored time with censored, in the equation")
    causes = tuple(value for value in column.distinct.tolist() if value not in codes)
    if not 0 < len(causes) <= MAX_CAUSES:
        raise DataError(
            f"{has}; besides the code for a censored time, it needs from 1 to {MAX_CAUSES} kinds of event"
        )
    return causes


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
    if entry and (late := table[entry].values > table[time].values).any():
        raise DataError(
            f"the entry, {entry!r}, comes after the time {time!r} on {table.place(int(late.argmax()))}; "
            "both must be on one "
            "scale, such as age at entry and age at the end of follow-up"
        )

"""Arms in which a mediator has one value by design, as hours of therapy are 0 for every control."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chirho_mediation.tables.column import Column, Table

MIN_ROWS = 5
BY_CHANCE = 1e-3


class PointMass(NamedTuple):
    treatment: str
    arm: float
    value: float


def arms_of(treatment: Column, most_arms: int) -> list[float]:
    """Of a dose with many values, only 0 counts as an arm."""
    is_discrete = treatment.kind == "text" or len(treatment.distinct) <= most_arms
    return treatment.distinct.tolist() if is_discrete else [0.0]


def find_point_masses(column: Column, treatment: Column, most_arms: int) -> tuple[PointMass, ...]:
    seen = ~(column.gaps | treatment.gaps)
    y, x = column.values[seen], treatment.values[seen]
    found = []
    for arm in arms_of(treatment, most_arms):
        own = y[x == arm]
        constant = MIN_ROWS <= len(own) < len(y) and not np.ptp(own)
        if constant and np.mean(y[x != arm] == own[0]) ** len(own) < BY_CHANCE:
            found.append(PointMass(treatment.name, arm, float(own[0])))
    # If no arm varies, the mediator is a function of the treatment, and is refused as one.
    return tuple(found) if not np.isin(x, [mass.arm for mass in found]).all() else ()


def outside(masses: tuple[PointMass, ...], column: str, table: Table) -> Table:
    """Return the table with gaps for the treatment and the column in those arms, which say nothing of its equation."""
    if not masses:
        return table
    inside = np.isin(table[masses[0].treatment].values, [mass.arm for mass in masses])
    for name in (masses[0].treatment, column):
        table = table.with_column(replace(table[name], values=np.where(inside, np.nan, table[name].values)))
    return table

"""Arms in which a mediator has one value by design, as hours of therapy are 0 for every control."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chirho_mediation.tables.column import Column, Table

# An arm is taken as constant by design if it has this many rows, and if the other arms' values would rarely all agree.
MIN_POINT_MASS_ROWS = 5
MAX_CHANCE_OF_TIES = 1e-3


class PointMass(NamedTuple):
    treatment: str
    arm: float
    value: float


def arms_of(treatment: Column, max_arms: int) -> list[float]:
    """Of a dose with many values, only 0 counts as an arm."""
    is_discrete = treatment.kind == "text" or len(treatment.distinct) <= max_arms
    return treatment.distinct.tolist() if is_discrete else [0.0]


def find_point_masses(column: Column, treatment: Column, max_arms: int) -> tuple[PointMass, ...]:
    seen = ~(column.gaps | treatment.gaps)
    y = column.values[seen]
    x = treatment.values[seen]
    masses = []
    for arm in arms_of(treatment, max_arms):
        in_arm = y[x == arm]
        if not MIN_POINT_MASS_ROWS <= len(in_arm) < len(y) or np.ptp(in_arm):
            continue
        chance_of_ties = np.mean(y[x != arm] == in_arm[0]) ** len(in_arm)
        if chance_of_ties < MAX_CHANCE_OF_TIES:
            masses.append(PointMass(treatment.name, arm, float(in_arm[0])))
    # If no arm varies, the mediator is a function of the treatment, and is refused as one.
    if np.isin(x, [mass.arm for mass in masses]).all():
        return ()
    return tuple(masses)


def outside(masses: tuple[PointMass, ...], column: str, table: Table) -> Table:
    """Return the table with gaps for the treatment and the column in those arms, which say nothing of its equation."""
    if not masses:
        return table
    inside = np.isin(table[masses[0].treatment].values, [mass.arm for mass in masses])
    for name in (masses[0].treatment, column):
        table = table.with_column(replace(table[name], values=np.where(inside, np.nan, table[name].values)))
    return table

"""What the data and the equations can say of a group of people."""

from collections.abc import Mapping

import numpy as np

from chirho_mediation.errors import listing
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import ACCIDENT
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.formula.terms import quote
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

MAX_SUBGROUPS = 20


def lack_of_overlap(
    table: Table, roles: Roles, arms: Arms, at: Mapping[str, float], among: Mapping[str, float]
) -> str | None:
    """Say why a group's effects cannot be told from its rows, if one of the arms has none like them."""
    treatment = table[roles.treatment]
    values = {name: value for name, value in {**among, **at}.items() if name != roles.treatment}
    by_level = [n for n in values if table[n].levels or len(table[n].distinct) <= MAX_SUBGROUPS]
    by_level = [
        n for n in by_level if n not in at or not _is_probed_as_number(table[n], at[n], treatment, arms)
    ]
    inside = np.all([~treatment.gaps, *(table[name].values == values[name] for name in by_level)], axis=0)
    # `at` a value that nobody has is an extrapolation, and has its own note.
    if not values or not inside.any():
        return None
    if arms.is_shift or (not treatment.levels and len(treatment.distinct) > MAX_SUBGROUPS):
        return None if np.ptp(treatment.values[inside]) else f"{treatment.name} does not vary in this group"
    for value in arms.values:
        rows = inside & (treatment.values == value)
        numbers = (
            (table[name].values[rows], values[name]) for name in values if name not in (*by_level, *at)
        )
        if value in treatment.distinct and not (
            rows.any() and all((x <= wanted).any() and (x >= wanted).any() for x, wanted in numbers)
        ):
            return f"this group has no rows with {treatment.name} = {treatment.label(value)}, so there is no overlap"
    return None


def _is_probed_as_number(column: Column, value: float, treatment: Column, arms: Arms) -> bool:
    """Whether the other values of a scale can speak for this one, whichever arms its own rows are in.

    They can if every arm has rows on both sides of it, or if its rows are so few that they miss an arm by accident.
    Equations that take it by level then leave its effects undetermined, which has a caveat of its own.
    """
    if column.levels or len(column.distinct) <= 2:
        return False
    count = np.count_nonzero((column.values == value) & ~treatment.gaps)
    for arm in (arm for arm in arms.values if arm in treatment.distinct):
        in_arm = treatment.values == arm
        is_between = (column.values[in_arm] <= value).any() and (column.values[in_arm] >= value).any()
        if not is_between and (1 - in_arm[~treatment.gaps].mean()) ** count < ACCIDENT:
            return False
    return True


def moderation_notes(
    model: StructuralModel, roles: Roles, names: set[str], only_indirect: bool = False
) -> list[Note]:
    """Say which paths the formulas hold equal, whatever the value of the columns that pick a group."""
    terms = {name: node.equation.design.columns_by_term for name, node in model.regressions.items()}
    if not terms:
        return []
    treatment, between, notes = roles.treatment, set(roles.modelled[:-1]), []
    for name in sorted(names):
        # The arms differ only in their covariates.
        by = set(roles.covariates) if name == treatment else {name}
        crossed = {column: set().union(*(term for term in own if term & by)) for column, own in terms.items()}
        direct = (
            only_indirect
            or treatment in crossed[roles.outcome]
            or treatment not in model.equations[roles.outcome].parents
        )
        indirect = between & crossed[roles.outcome] or any(treatment in crossed[m] for m in between)
        if by and not (direct and indirect):
            equal = [*["direct"] * (not direct), *["indirect"] * (not indirect)]
            example, mediator = quote(sorted(by)[0]), roles.mediators[0]
            wanted = [f"{quote(treatment)}:{example} for {roles.outcome}"] * (not direct)
            wanted += [
                f"{quote(treatment)}:{example} for {mediator}",
                f"{quote(mediator)}:{example} for {roles.outcome}",
            ] * (not indirect)
            message = (
                f"No formula lets the {' or the '.join(equal)} path differ with {listing(sorted(by))}, so there the "
                f"model all but gives every group everyone's effect. Add terms such as {listing(wanted)}."
            )
            notes.append(Note("no_moderation_terms", message))
    return notes

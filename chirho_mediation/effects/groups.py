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

MAX_SUBGROUPS = 20  # a number with more distinct values is taken as continuous


def lack_of_overlap(
    table: Table, roles: Roles, arms: Arms, at: Mapping[str, float], among: Mapping[str, float]
) -> str | None:
    """Say why a group's effects cannot be told from its rows, if one of the arms has none like them."""
    treatment = table[roles.treatment]
    values = {name: value for name, value in {**among, **at}.items() if name != roles.treatment}
    # A row is in the group if it matches the discrete columns exactly.
    discrete = [name for name in values if table[name].levels or len(table[name].distinct) <= MAX_SUBGROUPS]
    matched = [
        name
        for name in discrete
        if name not in at or not _can_interpolate(table[name], at[name], treatment, arms)
    ]
    in_group = np.all([~treatment.gaps, *(table[name].values == values[name] for name in matched)], axis=0)
    # `at` a value that nobody has is an extrapolation, and has its own note.
    if not values or not in_group.any():
        return None
    if arms.is_shift or (not treatment.levels and len(treatment.distinct) > MAX_SUBGROUPS):
        return None if np.ptp(treatment.values[in_group]) else f"{treatment.name} does not vary in this group"
    continuous = [name for name in values if name not in matched and name not in at]
    for arm in arms.values:
        if arm not in treatment.distinct:
            continue
        rows = in_group & (treatment.values == arm)
        if not rows.any() or not all(
            _in_range(values[name], table[name].values[rows]) for name in continuous
        ):
            return f"this group has no rows with {treatment.name} = {treatment.label(arm)}, so there is no overlap"
    return None


def _in_range(value: float, observed: np.ndarray) -> bool:
    return bool((observed <= value).any() and (observed >= value).any())


def _can_interpolate(column: Column, value: float, treatment: Column, arms: Arms) -> bool:
    """Whether the other values of a numeric scale can inform the effect at this one, even if an arm lacks it.

    They can if every arm has rows on both sides of it, or if its rows are so few that they miss an arm by accident.
    Equations that take it by level then leave its effects undetermined, which has a caveat of its own.
    """
    if column.levels or len(column.distinct) <= 2:
        return False
    count = np.count_nonzero((column.values == value) & ~treatment.gaps)
    for arm in (arm for arm in arms.values if arm in treatment.distinct):
        in_arm = treatment.values == arm
        chance_to_miss_arm = (1 - in_arm[~treatment.gaps].mean()) ** count
        if not _in_range(value, column.values[in_arm]) and chance_to_miss_arm < ACCIDENT:
            return False
    return True


def moderation_notes(
    model: StructuralModel, roles: Roles, names: set[str], only_indirect: bool = False
) -> list[Note]:
    """Say which paths the formulas hold equal, whatever the value of the columns that pick a group."""
    terms = {name: node.equation.design.columns_by_term for name, node in model.regressions.items()}
    if not terms:
        return []
    treatment = roles.treatment
    outcome = roles.outcome
    intermediates = set(roles.modelled[:-1])
    notes = []
    for name in sorted(names):
        # The arms differ only in their covariates.
        modifiers = set(roles.covariates) if name == treatment else {name}
        # For each equation, the columns that share a term with a modifier.
        interacting = {
            column: set().union(*(term for term in of_equation if term & modifiers))
            for column, of_equation in terms.items()
        }
        direct_is_fixed = (
            not only_indirect
            and treatment in model.equations[outcome].parents
            and treatment not in interacting[outcome]
        )
        indirect_can_differ = bool(intermediates & interacting[outcome]) or any(
            treatment in interacting[column] for column in intermediates
        )
        if not modifiers or (indirect_can_differ and not direct_is_fixed):
            continue
        example = quote(min(modifiers))
        mediator = roles.mediators[0]
        fixed_paths = []
        suggestions = []
        if direct_is_fixed:
            fixed_paths.append("direct")
            suggestions.append(f"{quote(treatment)}:{example} for {outcome}")
        if not indirect_can_differ:
            fixed_paths.append("indirect")
            suggestions.append(f"{quote(treatment)}:{example} for {mediator}")
            suggestions.append(f"{quote(mediator)}:{example} for {outcome}")
        message = (
            f"No formula lets the {' or the '.join(fixed_paths)} path differ with {listing(sorted(modifiers))}, so "
            f"there the model all but gives every group everyone's effect. Add terms such as {listing(suggestions)}."
        )
        notes.append(Note("no_moderation_terms", message))
    return notes

"""The equations of an analysis, as terms are added to them.

A term that reads only covariates is sure once it is added: leaving out a confounder's term costs bias, and keeping it
costs little. One that reads the treatment or a mediator is optional, and the fit averages over it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from chirho_mediation.defaults.equations.plan import MIN_ARM_ROWS
from chirho_mediation.defaults.terms.additions import EVEN, SURE, Addition, extended, width
from chirho_mediation.defaults.terms.sample import Sample, thinned
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.build import MAX_PARAMETERS
from chirho_mediation.model.design import MAX_COLUMNS
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table

Chances = dict[tuple[Addition, ...], float]  # by additions that are in or out together


class Extension:
    def __init__(self, analysis: Analysis, averages: bool) -> None:
        """Unless it `averages`, every term is sure."""
        self.analysis = analysis
        self.averages = averages
        self.plans = {plan.column: plan for plan in analysis.equations}
        self.added: dict[str, Chances] = {}
        self._originals: dict[str, EquationPlan] = {}

    @cached_property
    def rows(self) -> tuple[Table, Sampling]:
        return thinned(self.analysis.table, self.analysis.study.sampling)

    def sample(self, plan: EquationPlan) -> Sample:
        return Sample(plan, *self.rows)

    @cached_property
    def guessed(self) -> dict[str, np.ndarray]:
        """Marks for the values that were filled in, on the rows that are searched."""
        study = self.analysis.study
        is_searched = np.isin(study.table.places, self.rows[0].places)
        return {name: marks[is_searched] for name, marks in study.guessed.items()}

    def reads_a_cause(self, addition: Addition) -> bool:
        roles = self.analysis.roles
        return not {roles.treatment, *roles.modelled}.isdisjoint(addition.columns)

    def is_optional(self, addition: Addition) -> bool:
        return self.averages and self.reads_a_cause(addition) and addition.can_be_optional

    def add(self, name: str, additions: Sequence[Addition], chance: float, required: bool = False) -> bool:
        """Add terms that are in or out together, after their margins. Say whether the equation changed.

        Those that are `required` go in however few the rows are.
        """
        current = self.plans[name]
        if not all(set(addition.columns) <= set(current.formula.row_level_columns) for addition in additions):
            return False
        chances = dict(self.added.get(name, {}))
        groups: Chances = {
            (margin,): max(chance, EVEN) for addition in additions for margin in addition.margins[:-1]
        }
        groups[tuple(additions)] = chance
        for group, group_chance in groups.items():
            group_chance = group_chance if self.is_optional(group[0]) else SURE
            chances[group] = max(group_chance, chances.get(group, 0.0))

        original = self._originals.setdefault(name, current)
        written = extended(original, chances, self.analysis.table)
        plan = replace(current, formula=written.formula, optional=written.optional)
        if plan.form == current.form or not (required or self._has_room(plan, current)):
            return False
        self.plans[name] = plan
        self.added[name] = chances
        return True

    def _has_room(self, plan: EquationPlan, before: EquationPlan) -> bool:
        table = self.analysis.table
        sample = self.sample(before)
        if not sample.is_usable:
            return False
        columns = width(plan.formula, table)
        earlier_columns = width(before.formula, table)
        predictors = 1 if plan.family.traits.ordered else len(table[plan.column].distinct)
        room = max((response.room(earlier_columns) for response in sample.responses), default=0)
        return columns - earlier_columns <= room and columns <= min(
            MAX_COLUMNS, MAX_PARAMETERS / 2 / predictors
        )

    def pool_small_arms(self) -> None:
        """An arm that its own terms could fit exactly cannot have an sd of its own."""
        table = self.analysis.table
        treatment = table[self.analysis.roles.treatment]
        for name in self.added:
            plan = self.plans[name]
            if not plan.variance_by_arm or treatment.name not in plan.formula.columns:
                continue
            arm_rows = np.unique(self.sample(plan).values[treatment.name], return_counts=True)[1]
            arm_columns = width(plan.formula, table, treatment.name) / max(len(treatment.distinct) - 1, 1)
            if arm_rows.min(initial=len(table)) < max(MIN_ARM_ROWS, 2 * arm_columns + 4):
                self.plans[name] = replace(plan, variance_by_arm=False)

"""How many columns an equation's rows can carry."""

from collections.abc import Callable

import numpy as np

from chirho_mediation.defaults.equations.plan import MIN_ARM_ROWS
from chirho_mediation.defaults.terms.additions import width
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.tables.column import Table

ARM_ROWS_A_COLUMN = 5


class ColumnBudget:
    def __init__(self, table: Table, arms: str | None, sample: Callable[[EquationPlan], Sample]) -> None:
        """`arms` is the treatment, unless that is a dose."""
        self.table = table
        self.arms = arms
        self.sample = sample
        self.known: dict[str, tuple[float, float]] = {}

    def allows(self, plan: EquationPlan, before: EquationPlan) -> bool:
        max_columns, arm_rows = self._sizes(plan)
        columns = self._arm_columns(plan)
        crowds_an_arm = arm_rows < ARM_ROWS_A_COLUMN * columns and columns > self._arm_columns(before)
        return not crowds_an_arm and width(plan.formula, self.table) <= max_columns

    def allows_variances(self, plan: EquationPlan) -> bool:
        """An arm that its own terms could fit exactly cannot have an sd of its own."""
        return self._sizes(plan)[1] >= max(MIN_ARM_ROWS, 2 * self._arm_columns(plan) + 4)

    def _sizes(self, plan: EquationPlan) -> tuple[float, float]:
        """Return the most columns that it may have, and the complete rows of its smallest arm."""
        if plan.column not in self.known:
            sample = self.sample(plan)
            arm_rows = np.inf
            if self.arms in plan.formula.columns and sample.count:
                arm_rows = np.unique(sample.values[self.arms], return_counts=True)[1].min()
            responses = sample.responses if sample.is_usable else []
            self.known[plan.column] = max((r.max_columns for r in responses), default=0), arm_rows
        return self.known[plan.column]

    def _arm_columns(self, plan: EquationPlan) -> float:
        if self.arms is None:
            return 0.0
        return width(plan.formula, self.table, self.arms) / max(len(self.table[self.arms].distinct) - 1, 1)

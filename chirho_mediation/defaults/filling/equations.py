"""The equations of the analysis as the filling reads them: their terms, and the values that they can take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from chirho_mediation.model.design import Design, build_design
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.factors import Factor, build_factor
from chirho_mediation.model.transforms import evaluate
from chirho_mediation.study.formula.terms import Term, columns_of, means_in, quote
from chirho_mediation.tables.column import Table

Columns = Mapping[str, np.ndarray]  # each [1 or analyses, rows]


@dataclass(frozen=True, eq=False)
class AnalysisEquation:
    """It has its offset as one more term, and lacks its cluster means."""

    responses: tuple[str, ...]  # its column and, for a time, the event
    design: Design
    varying: tuple[str, ...]  # the columns whose slopes vary between clusters
    arms: str | None  # the treatment, if it has arms

    @classmethod
    def of(cls, plan: EquationPlan, table: Table, arms: str | None) -> "AnalysisEquation":
        design = build_design(_terms(plan), table, plan.column)
        varying = columns_of(
            *(factor for part in plan.formula.varying for term in part.terms for factor in term)
        )
        numbers = (name for name in varying if name in design.columns and len(table[name].levels) <= 2)
        return cls((plan.column, *filter(None, [plan.event])), design, tuple(numbers), arms)

    @cached_property
    def bends(self) -> Design:
        """Its products and curves."""
        factors = self.design.factors
        terms = (
            term for term in self.design.terms if len(term) > 1 or any(_is_curve(factors[f]) for f, _ in term)
        )
        return Design(factors, tuple(terms))

    def is_bent_in(self, name: str) -> bool:
        """Whether a column enters other than as a straight line in each arm."""
        partners = set().union(*(columns for columns in self.design.columns_by_term if name in columns))
        is_curved = any(name in factor.columns and _is_curve(factor) for factor in self.design.factors)
        return is_curved or name in self.varying or bool(partners - {name, self.arms})


def _is_curve(factor: Factor) -> bool:
    """A number that is taken by level is one too."""
    return not factor.is_linear and (not factor.levels or factor.label != quote(factor.columns[0]))


def _terms(plan: EquationPlan) -> list[Term]:
    terms = [(), *plan.formula.terms, *plan.zero_terms]
    if plan.formula.offset:
        terms.append((plan.formula.offset,))
    if plan.trials:  # the mean is the trials times a chance
        trials = ("column", plan.trials)
        terms += [(*term, trials) for term in terms if len(term) < 2 and trials not in term]
    return [term for term in dict.fromkeys(terms) if not means_in(*term)]


def matrix(design: Design, values: Columns) -> np.ndarray:
    """Map columns [1 or analyses, rows] to [1 or analyses, width, rows]. A value outside a term's domain gives 0."""
    read = set().union(*design.columns_by_term) or values
    x = design.matrix({name: torch.from_numpy(values[name]) for name in read}).mT.nan_to_num(0, 0, 0).numpy()
    return x if x.ndim == 3 else x[None]


def can_be(name: str, value: float, plans: Sequence[EquationPlan], table: Table) -> bool:
    """Whether the analysis could take a value of a column that no row has."""
    if table[name].kind != "number":
        return False
    for plan in plans:
        if plan.column != name:
            continue
        if plan.family.traits.has_levels or value > (plan.fixed_trials or np.inf):
            return False
        if not plan.family.supports(np.array([value - plan.origin]))[0]:
            return False
    if any(plan.trials == name for plan in plans) and (value % 1 or value < 0):
        return False
    written = dict.fromkeys(
        f for plan in plans for term in _terms(plan) for f in term if name in columns_of(f)
    )
    for expression in written:
        factor = build_factor(expression, table)
        values = {other: np.nanmedian(table[other].values) for other in factor.columns} | {name: value}
        tensors = {other: torch.tensor([x], dtype=torch.float64) for other, x in values.items()}
        if factor.levels or not evaluate(factor.expression, tensors).isfinite().all():
            return False
    return True


def ordered_pairs(plans: Sequence[EquationPlan]) -> list[tuple[str, str]]:
    """The columns that cannot exceed another, each with that one: successes and their trials, an entry and its time."""
    pairs = [(plan.column, plan.trials) for plan in plans if plan.trials]
    return pairs + [
        (plan.times.roles.entry, plan.column) for plan in plans if plan.times and plan.times.roles.entry
    ]


def within_bounds(
    name: str, values: np.ndarray, others: Columns, pairs: Sequence[tuple[str, str]]
) -> np.ndarray:
    """Keep a column on its side of those with which it forms `ordered_pairs`."""
    for lower, upper in pairs:
        if name == lower:
            values = np.fmin(values, others[upper])
        elif name == upper:
            values = np.fmax(values, others[lower])
    return values

"""Refusing transforms that suit a mediator's observed values, but not those that its family gives it."""

from collections.abc import Iterator, Mapping

import torch

from chirho_mediation.errors import FormulaError
from chirho_mediation.model.factors import Factor
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.transforms import evaluate
from chirho_mediation.study.formula.terms import COMPARISONS, Expression, columns_of
from chirho_mediation.tables.column import Table

MAX_SHARE_ON_THRESHOLD = 0.02  # of the rows. Past it, it matters on which side they count
TAIL = 4  # the standard deviations from its mean within which a mediator may well lie in some world


def check_domains(equations: Mapping[str, FormulaEquation], table: Table) -> None:
    for factor in dict.fromkeys(factor for equation in equations.values() for factor in equation.factors):
        for name in factor.columns:
            if name not in equations:
                continue
            parent = equations[name]
            fault = _fault(factor, parent, table)
            if fault:
                raise FormulaError(
                    f"{factor.label} does not suit the {parent.family.name} family of {parent.name!r}: {fault}"
                )


def _fault(factor: Factor, parent: FormulaEquation, table: Table) -> str | None:
    if parent.traits.has_levels:
        return None
    if factor.levels:
        return "the family gives values between and beyond these levels. Give it a family with levels, or drop C()"
    values = {name: torch.from_numpy(table[name].values) for name in factor.columns}
    observed = values[parent.name][~values[parent.name].isnan()]
    for head, *arguments in _parts(factor.expression, parent.name):
        if head in COMPARISONS and parent.traits.continuous:
            tied = (evaluate(arguments[0], values) == evaluate(arguments[1], values)).double().mean()
            if head in ("==", "!=") or tied > MAX_SHARE_ON_THRESHOLD:
                return "rows lie exactly on the threshold, where the family puts none. Give it a family with levels"
        divisor = _divisor(head, arguments)
        is_positive = parent.traits.positive and parent.origin >= 0
        if divisor and not is_positive and parent.name in columns_of(divisor):
            ends = (observed.mean() + side * TAIL * observed.std() for side in (-1, 1))
            low, high = (evaluate(divisor, values | {parent.name: end}) for end in ends)
            if (low * high <= 0).any():
                return "the divisor can reach 0, so the outcome has no mean. Give it a positive family"
    return None


def _parts(expression: Expression, column: str) -> Iterator[Expression]:
    """Yield the operations that read a column."""
    if expression[0] != "column" and column in columns_of(expression):
        yield expression
        for argument in expression[1:]:
            yield from _parts(argument, column)


def _divisor(head: str, arguments: list[Expression]) -> Expression | None:
    if head == "^" and not columns_of(arguments[1]) and evaluate(arguments[1], {"": torch.zeros(1)}) < 0:
        return arguments[0]
    return arguments[1] if head == "/" else None

"""The arrows that a model has, each with the coefficients that make it up."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chirho_mediation.model.coefficients import RawTerm, raw_terms, shown_sign
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.tables.column import Table


class Arrow(NamedTuple):
    cause: str
    effect: str
    moderators: tuple[str, ...]  # the other columns of the terms that read the cause
    # Its slope on the scale of the link: draws of the coefficient of each moderator, and under () of the cause alone.
    # None if it is a curve, has several levels, or lies in a user's module.
    slope: dict[RawTerm, np.ndarray] | None


def arrows(model: StructuralModel, table: Table, draws: Parameters) -> Iterator[Arrow]:
    """A cluster's mean of a variable counts as that variable, where the treatment moves it."""
    for name, equation in model.equations.items():
        for cause in dict.fromkeys(model.moving_means.get(parent, parent) for parent in equation.parents):
            if not isinstance(equation, FormulaEquation):
                yield Arrow(cause, name, (), None)
                continue
            terms = [columns for columns in equation.design.columns_by_term if cause in columns]
            others = (
                other
                for other in equation.design.columns
                if other != cause and any(other in t for t in terms)
            )
            yield Arrow(cause, name, tuple(others), _slope(cause, equation, table, draws))


def _slope(
    cause: str, equation: FormulaEquation, table: Table, draws: Parameters
) -> dict[RawTerm, np.ndarray] | None:
    design = equation.design
    factors = [factor for factor in design.factors if cause in factor.columns]
    is_elsewhere = any(other and cause in other.columns for other in (equation.zero, equation.time_varying))
    if len(factors) != 1 or is_elsewhere or equation.predictors > 1 or not equation.traits.ordered:
        return None
    (factor,) = factors
    if factor.expression != ("column", cause) or len(factor.levels) not in (0, 2):
        return None
    shown_level = table[cause].label(factor.levels[1]) if factor.levels else None
    coefficients = draws[equation.site("coefficients")].cpu().numpy()
    by_moderator = {}
    for term, row in raw_terms(design, table).items():
        if any(part.column == cause and part.level == shown_level for part in term):
            moderators = tuple(part for part in term if part.column != cause)
            by_moderator[moderators] = shown_sign(term, equation) * (coefficients @ row)
    return by_moderator or None

"""A binary outcome's coefficients are shown for the level that was asked for."""

from dataclasses import fields, replace

from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.coefficients import FirstLevelEquation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.regression import Regression
from chirho_mediation.study.contrast import asks_for_first_level
from chirho_mediation.study.question import Question


def oriented(fit: Fit, question: Question) -> Fit:
    """Return a fit with the same draws and effects, whose coefficients follow the question's `outcome_level`."""
    node = fit.model.regressions.get(fit.roles.outcome)
    if node is None or not (node.equation.support and node.equation.traits.ordered):
        return fit
    is_first = asks_for_first_level(fit.table[fit.roles.outcome], question)
    if is_first == isinstance(node.equation, FirstLevelEquation):
        return fit
    pool = fit.roles.mediators if fit.roles.pooled else ()
    nodes = [fit.model.regressions[name] for name in (*pool, fit.roles.outcome)]
    recoded = [_for_level(node, is_first, pool) for node in nodes]
    return replace(fit, model=fit.model.with_nodes(*recoded))


def _for_level(node: Regression, is_first: bool, pool: tuple[str, ...]) -> Regression:
    """Return the same regression, with its coefficients shown for the first level or for the second."""
    values = {field.name: getattr(node.equation, field.name) for field in fields(FormulaEquation)}
    equation = FirstLevelEquation(**values, flipped_parents=pool) if is_first else FormulaEquation(**values)
    return Regression(equation, node.priors)

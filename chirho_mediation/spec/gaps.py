"""Equations for the treatment, the covariates and the auxiliary columns, where gaps call for them."""

import numpy as np
from scipy.stats import skew

from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import Expression, columns_of, quote
from chirho_mediation.spec.equations import Equation, default_family
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Column, Table

MAX_SCORES = 7  # a number with up to this many values is modelled by its levels


def gap_equations(
    equations: tuple[Equation, ...], roles: Roles, table: Table
) -> tuple[tuple[Equation, ...], tuple[Equation, ...]]:
    """Return those that come before the mediators, and those that come after the outcome.

    An incomplete treatment or covariate depends on the complete ones and on those with fewer gaps. An auxiliary
    column depends on everything else, so it informs the gaps and leaves the other equations as they are.
    """
    if not any(table[name].gaps.any() for name in roles.columns):
        return (), ()
    factors = [factor for equation in equations for factor in equation.formula.factors]
    given = sorted((roles.treatment, *roles.covariates), key=lambda name: table[name].gaps.sum())
    terms = {
        name: f"C({quote(name)})" if ("C", ("column", name)) in factors else quote(name)
        for name in table.columns
    }
    before = [
        _equation(table[name], [terms[other] for other in given[:position]], factors)
        for position, name in enumerate(given)
        if table[name].gaps.any()
    ]
    earlier = [terms[name] for name in (*given, *roles.modelled, *([roles.event] if roles.event else []))]
    after = [
        _equation(table[name], [*earlier, *map(quote, roles.auxiliary[:position])], [])
        for position, name in enumerate(roles.auxiliary)
    ]
    return tuple(before), tuple(after)


def _equation(column: Column, terms: list[str], factors: list[Expression]) -> Equation:
    formula = parse_formula(" + ".join(terms) or "1", column.name)
    return Equation(column.name, formula, _family(column, factors), for_gaps=True)


def _family(column: Column, factors: list[Expression]) -> str:
    if column.kind != "number" or len(column.distinct) <= 2:
        return default_family(column)
    if ("C", ("column", column.name)) in factors:
        return "categorical"
    if len(column.distinct) <= MAX_SCORES:
        return "ordinal"
    x = column.values[~column.gaps]
    restricted = any(_restricts(factor, column.name) for factor in factors)
    if x.min() > 0 and (restricted or abs(skew(np.log(x))) < skew(x) - 0.5):
        return "lognormal"
    if x.min() == 0 and not (x % 1).any() and (restricted or skew(x) > 1):
        return "negative_binomial"
    return "gaussian"


def _restricts(expression: Expression, name: str) -> bool:
    """Whether it takes a logarithm or a root of the column."""
    head, *arguments = expression
    if head == "column" or name not in columns_of(expression):
        return False
    return head.startswith(("log", "sqrt")) or any(_restricts(argument, name) for argument in arguments)

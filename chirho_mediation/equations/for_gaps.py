"""Equations for the treatment, the covariates and the auxiliary columns, where gaps call for them."""

from collections.abc import Collection

import numpy as np
from scipy.stats import skew

from chirho_mediation.equations.plan import EquationPlan, default_family
from chirho_mediation.families import Categorical, Gaussian, LogNormal, NegativeBinomial, Ordinal
from chirho_mediation.families.family import Family
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import Expression, columns_of, quote
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Column, Table

MAX_SCORES = 7  # a number with up to this many values is modelled by its levels


def gap_equations(
    roles: Roles,
    table: Table,
    factors: list[Expression],
    by_level: Collection[str],
    modelled: Collection[str] = (),
) -> tuple[tuple[EquationPlan, ...], tuple[EquationPlan, ...]]:
    """Return those that come before the mediators, and those that come after the outcome.

    An incomplete treatment or covariate depends on the complete ones and on those with fewer gaps, and a latent one on
    them all. An auxiliary column depends on everything else, so it informs the gaps and leaves the other equations as
    they are. `factors` are those of the other equations, `by_level` the numbers that enter those as levels, and
    `modelled` the columns that a user's module gives.
    """
    has_gaps = any(table[name].gaps.any() for name in (*roles.columns, *roles.items))
    if not (has_gaps or roles.latent):
        return (), ()
    given = sorted(
        (name for name in (roles.treatment, *roles.covariates) if name not in modelled),
        key=lambda name: (name in roles.latent, table[name].gaps.sum()),
    )
    terms = {name: f"C({quote(name)})" if name in by_level else quote(name) for name in table.columns}
    before = [
        _equation(
            table[name],
            [terms[other] for other in given[:position]],
            Gaussian
            if name in roles.latent
            else Categorical
            if name in by_level
            else _family(table[name], factors),
        )
        for position, name in enumerate(given)
        if table[name].gaps.any() or name in roles.latent
    ]
    earlier = [terms[name] for name in (*given, *roles.modelled, *([roles.event] if roles.event else []))]
    after = [
        _equation(table[name], [*earlier, *map(quote, roles.auxiliary[:position])], _family(table[name], []))
        for position, name in enumerate(roles.auxiliary if has_gaps else ())
    ]
    return tuple(before), tuple(after)


def _equation(column: Column, terms: list[str], family: type[Family]) -> EquationPlan:
    formula = parse_formula(" + ".join(terms) or "1", column.name)
    return EquationPlan(column.name, formula, family, for_gaps=True)


def _family(column: Column, factors: list[Expression]) -> type[Family]:
    if column.kind != "number" or len(column.distinct) <= 2:
        return default_family(column)
    if len(column.distinct) <= MAX_SCORES:
        return Ordinal
    x = column.values[~column.gaps]
    restricted = any(_restricts(factor, column.name) for factor in factors)
    if x.min() > 0 and (restricted or abs(skew(np.log(x))) < skew(x) - 0.5):
        return LogNormal
    if x.min() == 0 and not (x % 1).any() and (restricted or skew(x) > 1):
        return NegativeBinomial
    return Gaussian


def _restricts(expression: Expression, name: str) -> bool:
    """Whether it takes a logarithm or a root of the column."""
    head, *arguments = expression
    if head in ("column", "number") or name not in columns_of(expression):
        return False
    return head.startswith(("log", "sqrt")) or any(_restricts(argument, name) for argument in arguments)

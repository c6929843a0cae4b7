"""Equations for a latent treatment or covariate, whose distribution no other equation gives."""

from collections.abc import Collection

from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Gaussian
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import quote
from chirho_mediation.study.roles import Roles


def latent_cause_plans(
    roles: Roles, by_level: Collection[str], modelled: Collection[str]
) -> list[EquationPlan]:
    """Each reads the measured ones, and the latent ones before it.

    `by_level` are the numbers that other equations take as levels, and `modelled` the columns that have an equation.
    """
    causes = [name for name in (roles.treatment, *roles.covariates) if name not in modelled]
    terms = [
        f"C({quote(name)})" if name in by_level else quote(name)
        for name in causes
        if name not in roles.latent
    ]
    plans = []
    for name in (name for name in causes if name in roles.latent):
        plans.append(
            EquationPlan(name, parse_formula(" + ".join(terms) or "1", name), Gaussian, for_gaps=True)
        )
        terms.append(quote(name))
    return plans

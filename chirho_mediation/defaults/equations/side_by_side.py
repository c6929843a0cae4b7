"""When mediators stand side by side, and are not chained.

A chain of equations can describe any dependence between mediators, but its cost grows with the square of their number.
Side by side, each reads only what came before them all, and their noises are correlated. That gives the same effects
unless a question sets some mediators apart from the others.
"""

from collections.abc import Sequence
from math import prod

from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families.gaussian import Gaussian
from chirho_mediation.study.equation_options import formulas_of
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.study.roles import Roles

MAX_CHAINED = 4
MAX_CHAINED_PLAIN = 20  # with flexible=False
MAX_CHAINED_COMBINATIONS = 64  # of the mediators' levels


def could_stand_side_by_side(analysis: Analysis) -> bool:
    roles = analysis.roles
    if not _are_many(analysis):
        return False
    written = formulas_of(analysis.stated.equations, analysis.table.resolve)
    mediators = set(roles.mediators)
    reads_another = any(set(written[name].columns) & mediators for name in mediators & written.keys())
    has_own_order = roles.predictors or roles.order or roles.later_treatments
    # Latent variables and cluster effects are inferred from how the mediators go together.
    is_joint = roles.latent or (roles.cluster and not analysis.study.is_weighted)
    wants_posterior = analysis.settings.inference != "auto" or analysis.settings.intervals == "model"
    return not (reads_another or has_own_order or is_joint or wants_posterior or analysis.demands.needs_chain)


def _are_many(analysis: Analysis) -> bool:
    mediators = analysis.roles.mediators
    if not analysis.stated.flexible:
        return len(mediators) > MAX_CHAINED_PLAIN
    combinations = prod(len(analysis.table[name].levels) or 1 for name in mediators)
    return len(mediators) > MAX_CHAINED or (len(mediators) > 1 and combinations > MAX_CHAINED_COMBINATIONS)


def suit_the_outcome(plans: Sequence[EquationPlan], roles: Roles) -> bool:
    """Only normal noises are correlated, so with other mediators the outcome must not feel their dependence."""
    *earlier, outcome = plans
    if all(p.family.traits.normal and not p.point_masses for p in earlier if p.column in roles.mediators):
        return True
    mediators = set(roles.mediators)
    return outcome.family is Gaussian and all(
        len(mediators.intersection(columns_of(*term))) <= 1 for term in outcome.formula.terms
    )

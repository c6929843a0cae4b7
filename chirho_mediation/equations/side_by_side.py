"""When mediators stand side by side, and are not chained.

A chain of equations can describe any dependence between mediators, but its cost grows with the square of their number.
Side by side, each reads only what came before them all, and their noises are correlated. That gives the same effects
unless a question sets some mediators apart from the others.
"""

from collections.abc import Sequence
from math import prod

from chirho_mediation.equations.plan import EquationPlan
from chirho_mediation.families.gaussian import Gaussian
from chirho_mediation.formula.terms import columns_of
from chirho_mediation.spec.options import Options, Question
from chirho_mediation.spec.roles import Roles, written_formulas
from chirho_mediation.tables.column import Table

MAX_CHAINED = 4
MAX_CHAINED_PLAIN = 20  # with flexible=False
MAX_COMBINATIONS = 64  # of the mediators' levels


def needs_chain(question: Question, roles: Roles) -> bool:
    some_are_set = any(len(values) < len(roles.mediators) for values in question.controlled)
    refits = question.rho or question.rho_prior or question.reliability
    return bool(question.ordered or question.worlds or some_are_set or refits)


def could_stand_side_by_side(options: Options, roles: Roles, table: Table) -> bool:
    levels = prod(len(table[name].levels) or 1 for name in roles.mediators)
    if len(roles.mediators) <= (MAX_CHAINED if options.flexible else MAX_CHAINED_PLAIN) and not (
        options.flexible and len(roles.mediators) > 1 and levels > MAX_COMBINATIONS
    ):
        return False
    written = written_formulas(options, table.resolve)
    reads_another = any(
        set(written[m].columns) & set(roles.mediators) for m in roles.mediators if m in written
    )
    has_own_order = roles.predictors or roles.order or roles.later_treatments
    # Latent variables and cluster effects are inferred from how the mediators go together.
    is_joint = roles.latent or (roles.cluster and not options.is_weighted)
    wants_posterior = options.inference != "auto" or options.intervals == "model"
    return not (reads_another or has_own_order or is_joint or wants_posterior or needs_chain(options, roles))


def suit_the_outcome(plans: Sequence[EquationPlan], roles: Roles) -> bool:
    """Only normal noises are correlated, so with other mediators the outcome must not feel their dependence."""
    *earlier, outcome = plans
    if all(p.family.traits.normal and not p.point_masses for p in earlier if p.column in roles.mediators):
        return True
    mediators = set(roles.mediators)
    return outcome.family is Gaussian and all(
        len(mediators.intersection(columns_of(*term))) <= 1 for term in outcome.formula.terms
    )

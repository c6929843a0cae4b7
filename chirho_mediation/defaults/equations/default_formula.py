"""The formula of an equation that the user did not write, before the data add any terms."""

from collections.abc import Iterable, Mapping

from chirho_mediation.model.analysis import Analysis
from chirho_mediation.study.formula.terms import columns_of, quote

ROWS_A_TERM = 30


def default_formula(
    name: str, exposure: str | None, per_cluster: bool, means: Mapping[str, str], analysis: Analysis
) -> str:
    """`means` holds the term for each column whose cluster mean it takes.

    In an equation that is `per_cluster`, the mean stands in the column's place.
    """
    roles = analysis.roles
    earlier = roles.modelled[: roles.modelled.index(name)]
    if roles.side_by_side and name in roles.mediators:
        earlier = roles.post_treatment
    usual = (roles.treatment, *earlier, *roles.covariates)
    predictors = [
        other for other in usual if other in roles.predictors.get(name, usual) and other != exposure
    ]
    if per_cluster:
        predictors = [other for other in predictors if other not in means]
    all_treatments = (roles.treatment, *roles.later_treatments)
    treatments = [quote(other) for other in predictors if other in all_treatments]
    others = [other for other in predictors if other not in all_treatments]

    if analysis.stated.interaction is False or not treatments:
        crossed = []
        causes = treatments
    else:
        crossed = _crossed_with_treatment(name, others, len(treatments), analysis)
        factors = [*treatments, _sum_of(map(quote, crossed))] if crossed else treatments
        causes = [" * ".join(factors)]
    rest = [other for other in others if other not in crossed]

    moderator = analysis.demands.moderator
    if moderator and moderator in rest:
        paths = [*causes, *(quote(other) for other in rest if other in roles.modelled)]
        rest = [other for other in rest if other not in (moderator, *roles.modelled)]
        term = f"C({quote(moderator)})" if analysis.demands.moderator_by_level else quote(moderator)
        causes = [f"{_sum_of(paths)} * {term}" if paths else term]
    return " + ".join([*causes, *map(quote, rest), *means.values()]) or "1"


def crossed_mediators(name: str, parents: Iterable[str], analysis: Analysis) -> list[str]:
    """Return the mediators whose slope in an equation may differ with the treatment."""
    roles = analysis.roles
    if analysis.stated.interaction is False or roles.later_treatments or name in roles.mediators:
        return []
    return [other for other in parents if other in roles.mediators]


def has_sure_products(analysis: Analysis) -> bool:
    """Whether its equations have every treatment x mediator that they may, and average over nothing."""
    treatment = analysis.roles.treatment
    for plan in analysis.equations:
        products = [set(columns_of(*term)) for term in plan.formula.terms]
        crossed = crossed_mediators(plan.column, plan.formula.row_level_columns, analysis)
        if plan.optional or any({treatment, mediator} not in products for mediator in crossed):
            return False
    return True


def _forces_products(name: str, analysis: Analysis) -> bool:
    """Whether treatment x mediator is in for sure. Otherwise the search for terms adds it as optional."""
    stated = analysis.stated
    is_searched = stated.flexible and name not in stated.priors
    is_asked_about = analysis.demands.sets_a_mediator or analysis.demands.moderator is not None
    return bool(stated.interaction) or is_asked_about or not is_searched


def _crossed_with_treatment(name: str, others: list[str], treatments: int, analysis: Analysis) -> list[str]:
    roles = analysis.roles
    if roles.mediators and not roles.later_treatments:
        return crossed_mediators(name, others, analysis) if _forces_products(name, analysis) else []
    # A total effect may vary with anything, where there are rows enough to tell.
    table = analysis.table
    columns = 1 + sum(max(len(table[other].levels) - 1, 1) for other in others)
    combinations = 2**treatments - 1
    return others if len(table) >= ROWS_A_TERM * columns * combinations else []


def _sum_of(terms: Iterable[str]) -> str:
    first, *others = terms
    return f"({' + '.join([first, *others])})" if others else first

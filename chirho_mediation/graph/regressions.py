"""When a chain of regressions estimates an effect, and which regressions. Being identified is not enough."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice

from chirho_mediation.graph.dag import SELECTION, Graph

MAX_TRIES = 200


@dataclass(frozen=True)
class RegressionPlan:
    covariates: list[str]
    post_treatment: list[str]
    mediators: list[str]
    predictors: dict[str, list[str]]  # for each variable with an equation
    mediators_confounded: bool = False  # with one another, which rules out setting them apart
    later_treatments: tuple[str, ...] = ()  # in a plan, the mediators that are treatments


def regression_plan(
    graph: Graph,
    treatment: str,
    mediators: Sequence[str],
    outcome: str,
    covariates: Sequence[str] | None = None,
    including: Collection[str] = (),
    precise: bool = True,
) -> RegressionPlan | None:
    """Find covariates, or check those given, under which the treatment and then the mediators are as good as random."""
    later, mediators = graph.descendants([treatment]), graph.sorted(mediators)
    if SELECTION in later:
        return None
    held = graph.cut(out_of=mediators)
    confounders = (later & graph.ancestors(mediators) & held.ancestors([outcome])) - graph.descendants(
        mediators
    )
    no_effects = graph.cut(out_of=[treatment])
    controlled = no_effects.cut(into=mediators)

    def holds(given: Collection[str], post: list[str]) -> bool:
        return (
            no_effects.separated([treatment], [*post, *mediators], given)
            and controlled.separated([treatment], [outcome], given)
            and held.separated(mediators, [outcome], [treatment, *post, *given])
        )

    baseline = graph.sorted(
        {*graph.ancestors([treatment, *mediators, outcome, *graph.selected]), *including}
        - later
        - {outcome, *mediators}
    )
    optional = [name for name in baseline if name not in including]
    left_out = islice(
        chain.from_iterable(combinations(optional, count) for count in range(len(optional) + 1)),
        MAX_TRIES if len(optional) < 15 else 1,
    )
    candidates = (
        [list(covariates)]
        if covariates is not None
        else [[n for n in baseline if n not in out] for out in left_out]
    )
    options = dict.fromkeys([(), tuple(graph.sorted(confounders - {treatment}))])
    found = next(
        (
            (given, list(post))
            for post in options
            for given in candidates
            if not later.intersection(given) and holds(given, list(post))
        ),
        None,
    )
    if found is None:
        return None
    given, post = found
    modelled = [*post, *mediators, outcome]
    for name in optional if covariates is None else ():
        fewer = [other for other in given if other != name]
        if not (precise and any(name in graph.parents[v] for v in modelled)) and holds(fewer, post):
            given = fewer
    predictors = _predictors(graph, [*given, treatment], modelled)
    apart = all(
        graph.cut(out_of=mediators[:position]).separated(
            [name], mediators[:position], [treatment, *post, *given]
        )
        for position, name in enumerate(mediators)
    )
    return RegressionPlan(given, post, mediators, predictors, not apart)


def sequential_plan(graph: Graph, treatments: Sequence[str], outcome: str) -> RegressionPlan | None:
    """Robins's g-formula, if each treatment is unconfounded given its past. The later treatments count as mediators."""
    treatments, later = graph.sorted(treatments), graph.descendants(treatments)
    history = graph.sorted(graph.ancestors([*treatments, outcome]) - {outcome})
    covariates = [name for name in history if name not in later]
    between = [name for name in history if name in later and name != treatments[0]]
    between = between[: between.index(treatments[-1]) + 1]
    order = [*covariates, treatments[0], *between]
    for position, name in enumerate(treatments):
        cut = graph.cut(into=treatments[position + 1 :], out_of=[name])
        past = order[: order.index(name)]
        if SELECTION in later or not cut.separated([name], [outcome], past):
            return None
    return RegressionPlan(
        covariates,
        [],
        between,
        _predictors(graph, [*covariates, treatments[0]], [*between, outcome]),
        later_treatments=tuple(treatments[1:]),
    )


def _predictors(graph: Graph, given: list[str], modelled: list[str]) -> dict[str, list[str]]:
    return {
        name: graph.needed(name, [*given, *modelled[:position]]) for position, name in enumerate(modelled)
    }

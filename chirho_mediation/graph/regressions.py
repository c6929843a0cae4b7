"""When a chain of regressions estimates an effect, and which regressions. Being identified is not enough."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice

from chirho_mediation.graph.adjustment import front_door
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
    order: tuple[str, ...] = ()  # of the mediators and post_treatment, if they alternate
    front_door: bool = False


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
    waves = tuple(graph.sorted((later & graph.ancestors(mediators)) - {treatment, *mediators}))
    no_effects = graph.cut(out_of=[treatment])
    controlled = no_effects.cut(into=mediators)

    def holds(given: Collection[str], post: list[str]) -> bool:
        if not (
            no_effects.separated([treatment], [*post, *mediators], given)
            and controlled.separated([treatment], [outcome], given)
        ):
            return False
        if alternates(post):
            return _each_is_random(
                graph, mediators, outcome, [treatment, *given], graph.sorted([*post, *mediators])
            )
        return held.separated(mediators, [outcome], [treatment, *post, *given])

    def alternates(post: list[str]) -> bool:
        return bool(graph.descendants(mediators).intersection(post))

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
    options = dict.fromkeys([(), tuple(graph.sorted(confounders - {treatment})), waves])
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
    order = graph.sorted([*post, *mediators]) if alternates(post) else []
    modelled = [*(order or [*post, *mediators]), outcome]
    for name in optional if covariates is None else ():
        fewer = [other for other in given if other != name]
        if not (precise and any(name in graph.parents[v] for v in modelled)) and holds(fewer, post):
            given = fewer
    predictors = _predictors(graph, [*given, treatment], modelled)
    confounded = _are_confounded(graph, mediators, [treatment, *post, *given]) and not order
    return RegressionPlan(given, post, mediators, predictors, confounded, order=tuple(order))


def front_door_plan(
    graph: Graph, treatment: str, mediators: Sequence[str], outcome: str, including: Collection[str] = ()
) -> RegressionPlan | None:
    """Find a front door that holds the mediators. Whatever else it needs comes before them, or beside them."""
    later, mediators = graph.descendants([treatment]), graph.sorted(mediators)
    others = graph.sorted(
        (later & graph.ancestors([outcome])) - graph.descendants(mediators) - {treatment, outcome}
    )
    for post in ([], others):
        if door := front_door(graph, treatment, outcome, including, [*post, *mediators]):
            given = [*door.covariates, treatment]
            predictors = _predictors(graph, given, [*post, *mediators, outcome])
            confounded = _are_confounded(graph, mediators, [*given, *post])
            return RegressionPlan(door.covariates, post, mediators, predictors, confounded, front_door=True)
    return None


def _are_confounded(graph: Graph, mediators: list[str], given: list[str]) -> bool:
    return not all(
        graph.cut(out_of=mediators[:position]).separated([name], mediators[:position], given)
        for position, name in enumerate(mediators)
    )


def _each_is_random(
    graph: Graph, causes: Sequence[str], outcome: str, given: list[str], order: list[str]
) -> bool:
    """Whether each of some causes is unconfounded with the outcome, given its past, once the later ones are set."""
    return all(
        graph.cut(into=causes[position + 1 :], out_of=[name]).separated(
            [name], [outcome], [*given, *order[: order.index(name)]]
        )
        for position, name in enumerate(causes)
    )


def sequential_plan(graph: Graph, treatments: Sequence[str], outcome: str) -> RegressionPlan | None:
    """Robins's g-formula, if each treatment is unconfounded given its past. The later treatments count as mediators."""
    treatments, later = graph.sorted(treatments), graph.descendants(treatments)
    history = graph.sorted(graph.ancestors([*treatments, outcome]) - {outcome})
    covariates = [name for name in history if name not in later]
    between = [name for name in history if name in later and name != treatments[0]]
    between = between[: between.index(treatments[-1]) + 1]
    if SELECTION in later or not _each_is_random(
        graph, treatments, outcome, covariates, [treatments[0], *between]
    ):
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

"""When a chain of regressions estimates an effect, and which regressions. Being identified is not enough."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import chain, combinations, islice, product

from chirho_mediation.study.graph.adjustment import front_door
from chirho_mediation.study.graph.dag import SELECTION, Graph

# There are 2^n sets of n covariates, so the search for a valid one is cut short.
_MAX_COVARIATE_SETS = 200
_TOO_MANY_TO_SEARCH = 15  # with this many optional covariates, only the full set is tried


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
    """Find covariates, or check those given, under which the treatment and then the mediators are as good as random.

    The covariates take in those of `including`. With `precise`, they keep the direct causes of the modelled variables,
    even where those confound nothing.
    """
    later = graph.descendants([treatment])
    mediators = graph.sorted(mediators)
    if SELECTION in later:
        return None
    no_treatment_effects = graph.cut(out_of=[treatment])
    no_mediator_effects = graph.cut(out_of=mediators)
    controlled = no_treatment_effects.cut(into=mediators)
    after_mediators = graph.descendants(mediators)

    def alternates(post_treatment: list[str]) -> bool:
        """Whether some of these follow a mediator, as they do in waves of measurement."""
        return bool(after_mediators.intersection(post_treatment))

    def holds(given: Collection[str], post_treatment: list[str]) -> bool:
        if not no_treatment_effects.separated([treatment], [*post_treatment, *mediators], given):
            return False
        if not controlled.separated([treatment], [outcome], given):
            return False
        if alternates(post_treatment):
            order = graph.sorted([*post_treatment, *mediators])
            return _sequentially_ignorable(graph, mediators, outcome, [treatment, *given], order)
        return no_mediator_effects.separated(mediators, [outcome], [treatment, *post_treatment, *given])

    # Try no post-treatment variables, then those that confound the mediators, then all that lead to a mediator.
    between = (later & graph.ancestors(mediators)) - {treatment, *mediators}
    confounders = (between & no_mediator_effects.ancestors([outcome])) - after_mediators
    post_treatment_sets = dict.fromkeys([(), tuple(graph.sorted(confounders)), tuple(graph.sorted(between))])
    if covariates is None:
        causes = graph.ancestors([treatment, *mediators, outcome, *graph.selected])
        baseline = graph.sorted({*causes, *including} - later - {outcome, *mediators})
        optional = [name for name in baseline if name not in including]
        covariate_sets = _covariate_sets(baseline, optional)
    else:
        optional = []
        covariate_sets = [list(covariates)]
    for post_treatment, given in product(map(list, post_treatment_sets), covariate_sets):
        if not later.intersection(given) and holds(given, post_treatment):
            break
    else:
        return None

    order = graph.sorted([*post_treatment, *mediators]) if alternates(post_treatment) else []
    modelled = [*(order or [*post_treatment, *mediators]), outcome]
    for name in optional:
        if precise and any(name in graph.parents[variable] for variable in modelled):
            continue
        fewer = [other for other in given if other != name]
        if holds(fewer, post_treatment):
            given = fewer
    predictors = _predictors(graph, [*given, treatment], modelled)
    confounded = not order and _are_confounded(graph, mediators, [treatment, *post_treatment, *given])
    return RegressionPlan(given, post_treatment, mediators, predictors, confounded, order=tuple(order))


def _covariate_sets(baseline: list[str], optional: list[str]) -> list[list[str]]:
    """Return all the baseline variables, then all but one of the optional ones, then all but two, and so on."""
    if len(optional) >= _TOO_MANY_TO_SEARCH:
        return [baseline]
    omissions = chain.from_iterable(combinations(optional, count) for count in range(len(optional) + 1))
    return [
        [name for name in baseline if name not in omitted]
        for omitted in islice(omissions, _MAX_COVARIATE_SETS)
    ]


def front_door_plan(
    graph: Graph, treatment: str, mediators: Sequence[str], outcome: str, including: Collection[str] = ()
) -> RegressionPlan | None:
    """Find a front door that holds the mediators. Whatever else it needs comes before them, or beside them."""
    mediators = graph.sorted(mediators)
    on_path = (graph.descendants([treatment]) & graph.ancestors([outcome])) - {treatment, outcome}
    if not on_path.issuperset(mediators):
        return None
    others = graph.sorted(on_path - graph.descendants(mediators))
    for post_treatment in ([], others):
        door = front_door(graph, treatment, outcome, including, [*post_treatment, *mediators])
        if door is not None:
            given = [*door.covariates, treatment]
            predictors = _predictors(graph, given, [*post_treatment, *mediators, outcome])
            confounded = _are_confounded(graph, mediators, [*given, *post_treatment])
            return RegressionPlan(
                door.covariates, post_treatment, mediators, predictors, confounded, front_door=True
            )
    return None


def _are_confounded(graph: Graph, mediators: list[str], given: list[str]) -> bool:
    return not all(
        graph.cut(out_of=mediators[:position]).separated([name], mediators[:position], given)
        for position, name in enumerate(mediators)
    )


def _sequentially_ignorable(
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
    later = graph.descendants(treatments)
    treatments = graph.sorted(treatments)
    history = graph.sorted(graph.ancestors([*treatments, outcome]) - {outcome})
    covariates = [name for name in history if name not in later]
    between = [name for name in history if name in later and name != treatments[0]]
    between = between[: between.index(treatments[-1]) + 1]
    if SELECTION in later:
        return None
    if not _sequentially_ignorable(graph, treatments, outcome, covariates, [treatments[0], *between]):
        return None
    return RegressionPlan(
        covariates=covariates,
        post_treatment=[],
        mediators=between,
        predictors=_predictors(graph, [*covariates, treatments[0]], [*between, outcome]),
        later_treatments=tuple(treatments[1:]),
    )


def _predictors(graph: Graph, given: list[str], modelled: list[str]) -> dict[str, list[str]]:
    return {
        name: graph.needed(name, [*given, *modelled[:position]]) for position, name in enumerate(modelled)
    }

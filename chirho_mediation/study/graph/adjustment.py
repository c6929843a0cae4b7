"""Adjustment sets, the front door and instruments, and what each variable may be used for."""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from chirho_mediation.errors import listing
from chirho_mediation.study.graph.dag import SELECTION, Graph


class Adjustment:
    """The adjustment criterion of Shpitser, VanderWeele and Robins, for the effect of some treatments on an outcome."""

    def __init__(self, graph: Graph, treatments: Sequence[str], outcome: str) -> None:
        self.graph = graph
        self.treatments = treatments
        self.outcome = outcome
        intervened = graph.cut(into=treatments)
        leading_to_outcome = graph.cut(out_of=treatments).ancestors([outcome])
        self.on_path = (intervened.descendants(treatments) & leading_to_outcome) - set(treatments)
        self.forbidden = intervened.descendants(self.on_path) | set(treatments)
        # Without the first edge of each causal path, only back doors join the treatments to the outcome.
        first_edges = [edge for edge in graph.dag.out_edges(treatments) if edge[1] in self.on_path]
        self.back_doors = graph.cut(edges=first_edges)
        self.allowed = [name for name in graph.order if name not in self.forbidden and name != outcome]
        self.later = graph.descendants(treatments)

    def holds(self, covariates: Collection[str]) -> bool:
        """Whether adjusting for these covariates gives the effect."""
        if not self.back_doors.separated(self.treatments, [self.outcome], covariates):
            return False
        if self.forbidden.intersection(covariates):
            return False
        if SELECTION not in self.later:
            return True
        # Selection follows the treatment: it must distort neither the outcome's regression nor the covariates.
        keeps_regression = self.graph.separated(
            [self.outcome], [SELECTION], [*self.treatments, *covariates], selected=False
        )
        return keeps_regression and self.graph.separated(covariates, [SELECTION], selected=False)

    def smallest(self, including: Iterable[str] = (), without: Collection[str] = ()) -> list[str] | None:
        """Return a minimal adjustment set, of baseline variables if they suffice, or None."""
        including = set(including)
        if not including <= set(self.allowed):
            return None
        among = [name for name in self.allowed if name not in without]
        for candidates in ([name for name in among if name not in self.later], among):
            covariates = self.back_doors.separator(self.treatments, [self.outcome], candidates, including)
            if covariates is not None and self.holds(covariates):
                return covariates
        return None

    def most_precise(self, including: Iterable[str] = ()) -> list[str] | None:
        """The smallest set, with the outcome's other baseline causes where they keep it valid."""
        smallest = self.smallest(including)
        if smallest is None:
            return None
        measured_on_path = self.on_path.intersection(self.graph.order)
        causes = {parent for name in measured_on_path for parent in self.graph.parents[name]} - self.later
        return self.smallest({*including, *causes}) or smallest

    def advice(self, name: str) -> tuple[str, str]:
        """Say whether a variable must, may or must not be adjusted for, and why."""
        if name in self.on_path:
            return "must not", "it lies on the path from the treatment to the outcome"
        if name in self.forbidden:
            return (
                "must not",
                "it follows the treatment, as an effect of the outcome or of a variable on the path",
            )
        smallest = self.smallest()
        if smallest is None:
            if SELECTION in self.later:
                return "does not help", "no adjustment can undo the selection"
            return "does not help", "no set of measured variables closes every back door"
        with_it = self.smallest([name])
        if with_it is None:
            if name in self.later:
                return "must not", "it follows the treatment and opens a collider that nothing can close"
            return "must not", "it opens a collider that nothing can close"
        if self.smallest(without=[name]) is None:
            return "must", "no other measured variables close its back door"
        if name in smallest:
            return "may", "it closes a back door that other variables could close too"
        if not self.holds([*smallest, name]):
            companions = listing(other for other in with_it if other != name)
            return "may", f"it opens a collider, so only together with {companions}"
        return "may", "it neither opens a path nor is needed to close one"


class FrontDoor(NamedTuple):
    mediators: list[str]
    covariates: list[str]


def front_door(
    graph: Graph, treatment: str, outcome: str, including: Collection[str] = (), through: Sequence[str] = ()
) -> FrontDoor | None:
    """Find variables that carry the whole effect and are confounded with neither end, given baseline covariates.

    With `through`, only that set is tried.
    """
    later = graph.descendants([treatment])
    between = graph.sorted((later & graph.ancestors([outcome])) - {treatment, outcome})
    baseline = graph.sorted(graph.ancestors([treatment, outcome, *including]) - later)
    if SELECTION in later or not between:
        return None
    no_effects = graph.cut(out_of=[treatment])

    def holds(mediators: list[str], covariates: Collection[str]) -> bool:
        cut = graph.cut(out_of=mediators)
        return (
            outcome not in cut.descendants([treatment])
            and no_effects.separated([treatment], mediators, covariates)
            and cut.separated(mediators, [outcome], [treatment, *covariates])
        )

    if through:
        candidates = [list(through)]
    else:
        children = [name for name in between if treatment in graph.parents[name]]
        parents = [name for name in between if name in graph.parents[outcome]]
        candidates = [children, parents, between, *([name] for name in between)]
    required = [name for name in baseline if name in including]
    optional = [name for name in baseline if name not in including]
    for mediators in candidates:
        if not mediators:
            continue
        if holds(mediators, required):
            return FrontDoor(mediators, required)
        if holds(mediators, baseline):
            covariates = baseline
            for name in optional:
                fewer = [other for other in covariates if other != name]
                if holds(mediators, fewer):
                    covariates = fewer
            return FrontDoor(mediators, covariates)
    return None


def instruments(
    graph: Graph, treatment: str, outcome: str, including: Collection[str] = ()
) -> dict[str, list[str]]:
    """Return each instrument with the covariates that it needs, which take in those of `including`."""
    later = graph.descendants([treatment, outcome])
    if later.intersection(including):
        return {}
    no_effects = graph.cut(out_of=[treatment])
    earlier = [name for name in graph.order if name not in later]
    covariates_by_instrument = {}
    for name in earlier:
        if name in including:
            continue
        given = no_effects.separator([name], [outcome], set(earlier) - {name}, including)
        if given is not None and not graph.separated([name], [treatment], given):
            covariates_by_instrument[name] = given
    return covariates_by_instrument

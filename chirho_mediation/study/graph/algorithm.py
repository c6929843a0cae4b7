"""Complete identification, by factorising over districts (Tian and Pearl; Shpitser for nested effects).

A district is a set of variables that unmeasured causes tie together. x is the treated value, and x* the control.
Each function returns a formula for a counterfactual distribution, or raises `Blocked` with the structure in the way.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from chirho_mediation.errors import listing
from chirho_mediation.study.graph.dag import Graph
from chirho_mediation.study.graph.expressions import At, Expression, P, factors_of, product, ratio, total


class Blocked(Exception):
    """The effect is not identified."""


def intervened(graph: Graph, symbols: Mapping[str, str], outcomes: Collection[str]) -> Expression:
    """P(outcomes | do(each variable = its symbol)). An empty symbol leaves the variable free."""
    named = {name: symbol for name, symbol in symbols.items() if symbol}
    relevant = graph.ancestors_within(outcomes, set(graph.order) - symbols.keys())
    return _assemble(graph, relevant, outcomes, symbols.keys(), lambda district: named)


def on_the_treated(graph: Graph, treatment: str, outcome: str) -> Expression:
    """P(outcome(x*) | treatment = x): the natural value of the treatment stays in the graph, but feeds nothing."""
    relevant = graph.ancestors_within([outcome, treatment], graph.order)

    def symbols(district: frozenset[str]) -> dict[str, str]:
        children = [name for name in graph.sorted(district) if treatment in graph.parents[name]]
        if treatment in district and children:
            raise Blocked(
                f"unmeasured causes tie {treatment} to its child {children[0]}, through "
                f"{listing(graph.sorted(district))}. "
                "For a treatment with only two values, it follows from the total effect wherever that is identified"
            )
        return {treatment: "x" if treatment in district else "x*"}

    joint = _assemble(graph, relevant, [outcome, treatment], [treatment], symbols)
    return ratio(joint, At(P((treatment,)), {treatment: "x"}))


def nested(
    graph: Graph, treatment: str, mediators: Sequence[str], outcome: str, at_control: Collection[str]
) -> Expression:
    """P(outcome) when paths whose first mediator is in `at_control` carry x*, and all others carry x."""
    relevant = graph.ancestors_within([outcome], set(graph.order) - {treatment})
    # For each variable, the treatment's values on the paths that go on from it to the outcome.
    carries: dict[str, set[str]] = {name: set() for name in relevant}
    for name in reversed(graph.sorted(relevant)):
        if name == outcome or name in mediators:
            carries[name] = {"x*" if name in at_control else "x"}
        for parent in graph.parents[name] & relevant:
            carries[parent] |= carries[name]
    children = [name for name in graph.sorted(relevant) if treatment in graph.parents[name]]
    witness = next((name for name in children if len(carries[name]) > 1), None)
    if witness:
        raise Blocked(
            f"{witness} is a recanting witness: {treatment} affects it, and it leads to {outcome} both along the "
            "paths in question and along others, so it would have to answer to two treatments at once"
        )

    def symbols(district: frozenset[str]) -> dict[str, str]:
        values = {value for name in children if name in district for value in carries[name]}
        if len(values) > 1:
            raise Blocked(
                f"{listing(graph.sorted(district))} form a recanting district: they share unmeasured causes, and would "
                "have to answer to two treatments at once"
            )
        return {treatment: next(iter(values), "x")}

    return _assemble(graph, relevant, [outcome], [treatment], symbols)


def randomly_mediated(
    graph: Graph, treatment: str, mediators: Sequence[str], outcome: str, given: Sequence[str]
) -> Expression:
    """P(outcome) under x, with the mediators drawn from their distribution under x* given baseline variables."""
    response = intervened(graph, {treatment: "x", **dict.fromkeys(mediators, "")}, [outcome, *given])
    draw = intervened(graph, {treatment: "x*"}, [*mediators, *given])
    if given:
        draw = ratio(draw, P(tuple(given)))
    return total([*given, *mediators], product([response, draw]))


def _assemble(
    graph: Graph,
    relevant: frozenset[str],
    kept: Collection[str],
    intervened_on: Iterable[str],
    symbols: Callable[[frozenset[str]], Mapping[str, str]],
) -> Expression:
    """Multiply the distributions of the districts of `relevant`, and sum out all its variables but `kept`.

    `symbols` gives the values at which a district sees the variables that are intervened on.
    """
    scope = graph.ancestors_within(relevant, graph.order)
    whole_districts = graph.districts(scope)
    # All values are settled first, so that a recanting district is reported before any hedge.
    values_by_district = {district: symbols(district) for district in graph.districts(relevant)}
    factors = []
    for district, values in values_by_district.items():
        enclosing = next(whole for whole in whole_districts if district <= whole)
        observed = product(_conditional(graph, name, scope) for name in reversed(graph.sorted(enclosing)))
        for factor in factors_of(_narrow(graph, district, enclosing, observed)):
            factors.append(At(factor, values) if factor.free.intersection(values) else factor)
    formula = total((name for name in graph.sorted(relevant) if name not in kept), product(factors))
    # The formula may name variables whose values do not matter. Average over them.
    irrelevant = tuple(graph.sorted(formula.free - {*kept, *intervened_on}))
    return total(irrelevant, product([P(irrelevant), formula])) if irrelevant else formula


def _conditional(graph: Graph, name: str, scope: frozenset[str]) -> P:
    """Its probability given all earlier variables, less those that it is independent of."""
    earlier = scope.intersection(graph.order[: graph.order.index(name) + 1])
    district = next(district for district in graph.districts(earlier) if name in district)
    with_parents = district.union(*(graph.parents[member] for member in district))
    return P((name,), tuple(graph.sorted(with_parents - {name})))


def _narrow(graph: Graph, wanted: frozenset[str], known: frozenset[str], formula: Expression) -> Expression:
    """From the distribution of `known` with all else held, get that of `wanted` with all else held."""
    while True:
        needed = graph.ancestors_within(wanted, known)
        if needed == known and needed != wanted:
            raise Blocked(
                f"{listing(graph.sorted(known - wanted))} and {listing(graph.sorted(wanted))} are linked both by "
                "arrows and by unmeasured causes, and nothing measured tells the two links apart (a hedge)"
            )
        formula = total(graph.sorted(known - needed), formula)
        if needed == wanted:
            return formula
        order = graph.sorted(needed)
        known = next(district for district in graph.districts(needed) if wanted <= district)
        # The ratio of two successive margins is one variable's distribution given those before it.
        margins = [total(order[position:], formula) for position in range(len(order))] + [formula]
        formula = product(
            ratio(margins[i + 1], margins[i]) for i in reversed(range(len(order))) if order[i] in known
        )

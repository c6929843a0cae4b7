"""The equations that some worlds run: the person's own, and a fresh copy for each group of mediators drawn."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from chirho_mediation.effects.world import Group
from chirho_mediation.model.equation import Equation


class NodeCopy(NamedTuple):
    copy: int
    name: str


class Copied(NamedTuple):
    equation: Equation
    parents: frozenset[NodeCopy]


def unroll(equations: Mapping[str, Equation], groups: Sequence[Group]) -> list[dict[NodeCopy, Copied]]:
    """Return each group's copy and then the person's own, each in causal order. The outcome is the last equation."""
    copies = []
    outcome = list(equations)[-1]
    for number, wanted in enumerate([*groups, (outcome,)]):
        # The person's own equations read each drawn mediator from its group's copy.
        source = {}
        if outcome in wanted:
            source = {name: copy for copy, group in enumerate(groups) for name in group}
        needed = ancestors(equations, wanted, source)
        nodes = {}
        for name, equation in equations.items():
            if name in needed:
                parents = frozenset(
                    NodeCopy(source.get(p, number), p) for p in equation.inputs if p in equations
                )
                nodes[NodeCopy(number, name)] = Copied(equation, parents)
        copies.append(nodes)
    return copies


def ancestors(
    equations: Mapping[str, Equation], of: Iterable[str], stop_at: Collection[str] = ()
) -> set[str]:
    """Return the variables `of` and their ancestors. The search leaves out those in `stop_at`, and goes no further."""
    needed = set(of)
    for name in reversed(list(equations)):
        if name in needed:
            needed.update(parent for parent in equations[name].inputs if parent not in stop_at)
    return needed

"""How each mediator is integrated out: by its mean, by summing over its values, or by sampling its noise."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod

from chirho_mediation.worlds.copies import Copied, Node

MAX_NODES = 256  # combinations of values


@dataclass(frozen=True)
class Plan:
    summed: Mapping[Node, tuple[float, ...]]  # each gets an axis for these values
    sampled: Mapping[Node, slice]  # its share of the noise dimensions
    clusters: Mapping[str, slice]  # likewise for a column's cluster effects, which all its copies share
    noises: int

    @property
    def nodes(self) -> int:
        return prod(map(len, self.summed.values()))

    def is_mean(self, node: Node) -> bool:
        return node not in self.summed and node not in self.sampled


def plan_integration(equations: Mapping[Node, Copied], ceilings: Mapping[str, int] | None = None) -> Plan:
    """The last equation is the outcome's. `ceilings` gives, for counts, a value that they hardly ever pass."""
    linear = _enter_linearly(equations)
    others = {node: form for node, (form, _) in equations.items() if node not in linear}
    summed = {node: form.support for node, form in others.items() if form.support}
    if len(summed) > 1 and prod(map(len, summed.values())) > MAX_NODES:
        summed = {}  # once any level is sampled, so many samples are needed that summing the rest does not pay
    for node in others:
        ceiling = (ceilings or {}).get(node[1], MAX_NODES)
        if (ceiling + 1) * prod(map(len, summed.values())) <= MAX_NODES:
            summed[node] = tuple(range(ceiling + 1))
    sampled, clusters, noises = {}, {}, 0
    for node, form in others.items():
        if node not in summed:
            sampled[node] = slice(noises, noises := noises + form.noises)
    one_copy = len({copy for copy, _ in equations}) == 1
    for node, (form, _) in equations.items():
        averages_out = one_copy and node in linear and form.is_linear_in(set())
        if form.cluster_effects and not averages_out and node[1] not in clusters:
            clusters[node[1]] = slice(noises, noises := noises + form.cluster_effects)
    return Plan(summed, sampled, clusters, noises)


def _enter_linearly(equations: Mapping[Node, Copied]) -> set[Node]:
    """Find the outcome, and the mediators in which its mean is linear, so that their own means are exact."""
    *mediators, outcome = equations
    linear = {outcome}
    for node in reversed(mediators):
        reached = {node}
        for other, (form, parents) in equations.items():
            if touched := reached & parents:
                reached.add(other)
                if other not in linear or not form.is_linear_in({name for _, name in touched}):
                    break
        else:
            linear.add(node)
    return linear

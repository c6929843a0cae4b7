"""How each node is integrated out: by its mean, by summing over its values, or by sampling its noise."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence, Sized
from dataclasses import dataclass
from math import prod

from chirho_mediation.effects.copies import Copied, NodeCopy
from chirho_mediation.effects.world import Group

MAX_SUMMED_COMBINATIONS = 256  # of levels. Beyond this many, sampling them costs less


@dataclass(frozen=True)
class IntegrationPlan:
    """Which nodes are summed over and which are sampled. All the others stand at their means."""

    summed: Mapping[NodeCopy, tuple[float, ...]]  # each with the values that it takes
    # Each summed node's axis, from 0. Nodes whose levels are never crossed share one.
    axes: Mapping[NodeCopy, int]
    leaves: Collection[NodeCopy]  # summed nodes that only the outcome reads, each in separate terms
    sampled: Mapping[NodeCopy, slice]  # its share of the noise dimensions
    noises: int
    dependent: Collection[NodeCopy]  # summed nodes whose noise goes with that of another that is integrated

    @property
    def dims(self) -> int:
        return len(set(self.axes.values()))

    @property
    def nodes(self) -> int:
        return _combinations(self.summed, self.axes)

    def is_mean(self, node: NodeCopy) -> bool:
        return node not in self.summed and node not in self.sampled


def plan_integration(
    copies: Mapping[NodeCopy, Copied],
    groups: Sequence[Group],
    ceilings: Mapping[str, int],
    shared: Collection[str],
    by_parts: bool,
) -> IntegrationPlan:
    """The last equation is the outcome's. `ceilings` gives, for counts, a value that they hardly ever pass.

    The copies of a `shared` node have the same noise, which only sampling can give them. `by_parts` says that the
    outcome's mean is taken a parent at a time.
    """
    # Shared nodes that occur in several copies.
    tied = {
        name for name, count in Counter(node.name for node in copies).items() if count > 1 and name in shared
    }
    linear = _enter_linearly(copies)
    others = {node: copy.equation for node, copy in copies.items() if node not in linear or node.name in tied}
    summed = {node: e.support for node, e in others.items() if e.support and node.name not in tied}
    read = {parent for copy in list(copies.values())[:-1] for parent in copy.parents}
    leaves = {node for node in others if by_parts and not groups and node not in read}
    # A group with levels needs only their chances, so its copy's other levels are summed away at once.
    folded = {
        n: group for n, group in enumerate(groups) if all(NodeCopy(n, name) in summed for name in group)
    }
    names = {name for group in folded.values() for name in group}

    def owner_of(node: NodeCopy) -> object:
        """Nodes with the same owner share an axis of levels."""
        if node in leaves:
            return ""
        return node.name if node.copy in folded and node.name in names else node

    owners = {node: owner_of(node) for node in others}
    if len(summed) > 1 and _combinations(summed, owners) > MAX_SUMMED_COMBINATIONS:
        # Once any level is sampled, so many samples are needed that summing the rest does not pay.
        summed = {node: support for node, support in summed.items() if node in leaves}
    for node in others:
        if ceilings.get(node.name, MAX_SUMMED_COMBINATIONS) < MAX_SUMMED_COMBINATIONS:
            with_count = summed | {node: tuple(range(ceilings[node.name] + 1))}
            if _combinations(with_count, owners) <= MAX_SUMMED_COMBINATIONS:
                summed = with_count
    sampled = {}
    dimensions: dict[object, slice] = {}
    noises = 0
    # A drawn variable takes the noise that it has in the natural worlds, so that their errors cancel.
    drawn = {NodeCopy(number, name) for number, group in enumerate(groups) for name in group}
    for node in sorted((node for node in others if node not in summed), key=lambda node: node not in drawn):
        owner = node.name if node.name in tied else node
        if owner not in dimensions:
            dimensions[owner] = slice(noises, noises + others[node].noises)
            noises += others[node].noises
        sampled[node] = dimensions[owner]
    order = list(dict.fromkeys(owners[node] for node in summed))
    axes = {node: order.index(owners[node]) for node in summed}
    leaves &= summed.keys()
    correlated = [node for node, equation in others.items() if equation.correlations and node not in leaves]
    in_copy = Counter(node.copy for node in correlated)
    dependent = {node for node in correlated if node in summed and in_copy[node.copy] > 1}
    return IntegrationPlan(summed, axes, leaves, sampled, noises, dependent)


def _combinations(summed: Mapping[NodeCopy, Sized], axes: Mapping[NodeCopy, object]) -> int:
    """Count the combinations of levels: the product of the axes' lengths."""
    longest: dict[object, int] = {}
    for node, values in summed.items():
        longest[axes[node]] = max(longest.get(axes[node], 1), len(values))
    return prod(longest.values())


def _is_linear_in(copy: Copied, nodes: set[NodeCopy]) -> bool:
    return copy.equation.is_linear_in({parent.name for parent in nodes & copy.parents})


def _enter_linearly(copies: Mapping[NodeCopy, Copied]) -> set[NodeCopy]:
    """Find the outcome, and the nodes in which its mean is linear, so that their own means are exact.

    The mean of a product is not the product of the means, if the noises are correlated.
    """
    *earlier, outcome = copies
    linear = {outcome}
    children = {node: list[NodeCopy]() for node in copies}
    for node, copy in copies.items():
        for parent in copy.parents & children.keys():
            children[parent].append(node)
    # For each linear node, itself and its descendants.
    downstream: dict[NodeCopy, set[NodeCopy]] = {outcome: {outcome}}
    correlated = {node for node, copy in copies.items() if copy.equation.correlations}
    with_products = {
        node
        for node, copy in copies.items()
        if correlated and not copy.equation.is_additive_in({parent.name for parent in copy.parents})
    }
    for node in reversed(earlier):
        if not all(child in linear for child in children[node]):
            continue
        descendants = set().union(*(downstream[child] for child in children[node]))
        if node in correlated and not with_products.isdisjoint(descendants):
            continue
        moved = {node, *descendants}
        if all(_is_linear_in(copies[other], moved) for other in descendants):
            linear.add(node)
            downstream[node] = moved
    return linear

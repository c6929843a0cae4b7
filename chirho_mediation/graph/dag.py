"""A causal graph, and the graph over its measured variables."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import combinations

import networkx as nx

from chirho_mediation.errors import GraphError, suggestion
from chirho_mediation.tables.names import loose

SELECTION = "<selection>"


def hidden_cause(first: str, second: str) -> str:
    """Name the unmeasured variable that `first <-> second` stands for."""
    return "<the common cause of {} and {}>".format(*sorted((first, second)))


@dataclass(frozen=True, eq=False)
class Graph:
    """A DAG. Each `<->` is a latent node, and selection is a latent child of the selected variables."""

    dag: nx.DiGraph
    latent: frozenset[str]
    # Dagitty's "exposure", "outcome" and "adjusted".
    marked: dict[str, tuple[str, ...]] = field(default_factory=dict)

    @cached_property
    def order(self) -> list[str]:
        """The measured variables, causes first."""
        position = {name: number for number, name in enumerate(self.dag)}
        return [
            v
            for v in nx.lexicographical_topological_sort(self.dag, position.__getitem__)
            if v not in self.latent
        ]

    @property
    def selected(self) -> list[str]:
        return list(self.dag.predecessors(SELECTION)) if SELECTION in self.dag else []

    def sorted(self, names: Collection[str]) -> list[str]:
        return [name for name in self.order if name in names]

    def find(self, name: str, role: str) -> str:
        """Return the measured node that a name refers to."""
        alike = [name] if name in self.dag else [node for node in self.dag if loose(node) == loose(name)]
        if len(alike) != 1:
            raise GraphError(
                f"the graph has no variable {name!r}, named as {role}; {suggestion(name, self.order, 'variables')}"
            )
        if alike[0] in self.latent:
            raise GraphError(f"{name!r} is marked [latent] in the graph, so it cannot be {role}")
        return alike[0]

    def ancestors(self, of: Iterable[str]) -> set[str]:
        """Including the variables themselves."""
        return {node for layer in nx.bfs_layers(self.dag.reverse(copy=False), list(of)) for node in layer}

    def descendants(self, of: Iterable[str]) -> set[str]:
        return {node for layer in nx.bfs_layers(self.dag, list(of)) for node in layer}

    def cut(
        self, into: Iterable[str] = (), out_of: Iterable[str] = (), edges: Iterable[tuple[str, str]] = ()
    ) -> "Graph":
        dag = self.dag.copy()
        dag.remove_edges_from([*self.dag.in_edges(list(into)), *self.dag.out_edges(list(out_of)), *edges])
        return replace(self, dag=dag)

    def separated(
        self, first: Iterable[str], second: Iterable[str], given: Iterable[str] = (), selected: bool = True
    ) -> bool:
        """d-separation, among the selected unless told otherwise."""
        given = {*given, *([SELECTION] if selected and self.selected else [])}
        first, second = set(first) - given, set(second) - given
        return not (first and second) or nx.is_d_separator(self.dag, first, second, given)

    def separator(
        self, first: Iterable[str], second: Iterable[str], among: Iterable[str], including: Iterable[str] = ()
    ) -> list[str] | None:
        """Return a minimal separating set drawn from `among`, or None."""
        included = {*including, *([SELECTION] if self.selected else [])}
        found = nx.find_minimal_d_separator(
            self.dag, set(first), set(second), included=included, restricted={*among, *included}
        )
        return None if found is None else self.sorted(found)

    def needed(self, variable: str, candidates: list[str]) -> list[str]:
        """Drop the candidates that say nothing about a variable once the others are known."""
        kept = list(candidates)
        for name in reversed(candidates):
            if self.separated([variable], [name], set(kept) - {name}):
                kept.remove(name)
        return kept

    @cached_property
    def parents(self) -> dict[str, set[str]]:
        """Each measured variable's measured causes, direct or through latent variables only."""
        return {name: self._upstream(name) - self.latent for name in self.order}

    @cached_property
    def confounded(self) -> nx.Graph:
        """Joins the measured variables that share a latent cause."""
        shared, reaches = nx.empty_graph(self.order), dict[str, list[str]]()
        for name in self.order:
            for cause in self._upstream(name) & self.latent:
                reaches.setdefault(cause, []).append(name)
        shared.add_edges_from(pair for names in reaches.values() for pair in combinations(names, 2))
        return shared

    def districts(self, within: Collection[str]) -> list[frozenset[str]]:
        """The sets that latent causes tie together, in the graph over these variables."""
        found = map(frozenset, nx.connected_components(self.confounded.subgraph(within)))
        return sorted(found, key=lambda district: -max(map(self.order.index, district)))

    def ancestors_within(self, of: Iterable[str], within: Collection[str]) -> frozenset[str]:
        found = set(of)
        for name in reversed(self.order):
            if name in found:
                found |= self.parents[name].intersection(within)
        return frozenset(found)

    def _upstream(self, name: str) -> set[str]:
        found, waiting = set[str](), [name]
        while waiting:
            fresh = set(self.dag.predecessors(waiting.pop())) - found
            found |= fresh
            waiting += fresh & self.latent
        return found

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
        causes_first = nx.lexicographical_topological_sort(self.dag, key=position.__getitem__)
        return [name for name in causes_first if name not in self.latent]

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
        """Return the variables themselves, and all their causes."""
        return {node for layer in nx.bfs_layers(self.dag.reverse(copy=False), list(of)) for node in layer}

    def descendants(self, of: Iterable[str]) -> set[str]:
        """Return the variables themselves, and all their effects."""
        return {node for layer in nx.bfs_layers(self.dag, list(of)) for node in layer}

    def cut(
        self, into: Iterable[str] = (), out_of: Iterable[str] = (), edges: Iterable[tuple[str, str]] = ()
    ) -> "Graph":
        """Return the graph without the arrows into some variables, those out of others, and the edges listed."""
        dag = self.dag.copy()
        dag.remove_edges_from([*self.dag.in_edges(list(into)), *self.dag.out_edges(list(out_of)), *edges])
        return replace(self, dag=dag)

    def separated(
        self, first: Iterable[str], second: Iterable[str], given: Iterable[str] = (), selected: bool = True
    ) -> bool:
        """Whether two sets are d-separated given a third. Selection is conditioned on, unless `selected` is False."""
        given = set(given)
        if selected and self.selected:
            given.add(SELECTION)
        first = set(first) - given
        second = set(second) - given
        if not first or not second:
            return True
        return nx.is_d_separator(self.dag, first, second, given)

    def separator(
        self, first: Iterable[str], second: Iterable[str], among: Iterable[str], including: Iterable[str] = ()
    ) -> list[str] | None:
        """Return a minimal separating set drawn from `among`, or None."""
        included = set(including)
        if self.selected:
            included.add(SELECTION)
        separator = nx.find_minimal_d_separator(
            self.dag, set(first), set(second), included=included, restricted={*among, *included}
        )
        return None if separator is None else self.sorted(separator)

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
        effects_by_cause: dict[str, list[str]] = {}
        for name in self.order:
            for cause in self._upstream(name) & self.latent:
                effects_by_cause.setdefault(cause, []).append(name)
        shared = nx.empty_graph(self.order)
        for effects in effects_by_cause.values():
            shared.add_edges_from(combinations(effects, 2))
        return shared

    def districts(self, within: Collection[str]) -> list[frozenset[str]]:
        """The sets that latent causes tie together, in the graph over these variables."""
        districts = map(frozenset, nx.connected_components(self.confounded.subgraph(within)))
        return sorted(districts, key=lambda district: -max(map(self.order.index, district)))

    def ancestors_within(self, of: Iterable[str], within: Collection[str]) -> frozenset[str]:
        """Return the variables themselves, and their measured causes along paths that stay `within` a set."""
        ancestors = set(of)
        for name in reversed(self.order):
            if name in ancestors:
                ancestors |= self.parents[name].intersection(within)
        return frozenset(ancestors)

    def _upstream(self, name: str) -> set[str]:
        """Return a variable's parents, and the parents of each latent one, and so on."""
        causes: set[str] = set()
        waiting = [name]
        while waiting:
            new_causes = set(self.dag.predecessors(waiting.pop())) - causes
            causes |= new_causes
            waiting += new_causes & self.latent
        return causes

"""Reading a graph from dagitty's text, a file of it, or networkx."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NoReturn

import networkx as nx

from chirho_mediation.errors import GraphError, listing
from chirho_mediation.graph.dag import SELECTION, Graph, hidden_cause
from chirho_mediation.paths import user_path
from chirho_mediation.tables.encodings import decode
from chirho_mediation.tables.names import loose

MAX_CHARACTERS = 1_000_000
MAX_EDGES = 20_000
_TOKEN = re.compile(
    r"""(?P<skip>[\s;,]+|(?:\#|//)[^\n]*)
      | "(?P<quoted>(?:[^"\\]|\\.)*)"
      | (?P<mark><->|->|<-|--|[{}\[\]=])
      | (?P<name>(?:[^\s;,"{}\[\]=<>@()-]|-(?![->]))+)
      | (?P<other>.)""",
    re.VERBOSE,
)
_MARKS = {
    "latent": ("latent", "l", "unobserved", "u"),
    "selected": ("selected", "s"),
    "adjusted": ("adjusted", "a"),
    "exposure": ("exposure", "e", "source"),
    "outcome": ("outcome", "o", "target"),
}
_FLAGS = {spelling: mark for mark, spellings in _MARKS.items() for spelling in spellings}
# Dagitty's places and captions in the drawing, and its coefficients for simulations.
_UNUSED = ("pos", "bb", "label", "beta", "eps")


def graph_text(source: Any) -> str:
    """Return dagitty text for text, a path or a networkx graph, so that options stay plain data."""
    if isinstance(source, nx.Graph):
        if not source.is_directed():
            raise GraphError("a networkx graph must be directed")
        nodes = [
            f"{_quoted(n)} [{','.join(_set_flags(about, _FLAGS, f'node {n!r}'))}]"
            for n, about in source.nodes(data=True)
        ]
        edges = [
            f"{_quoted(a)} {'<->' if _set_flags(about, ['bidirected'], f'edge {(a, b)}') else '->'} {_quoted(b)}"
            for a, b, about in source.edges(data=True)
        ]
        return "\n".join(["dag {", *nodes, *edges, "}"])
    if not isinstance(source, str | os.PathLike):
        raise GraphError(
            f"graph must be dagitty text, the path of a file of it, or a networkx graph, not {source!r:.60}"
        )
    if not is_path(source):
        return str(source)
    try:
        with user_path(source).open("rb") as stream:
            return decode(stream.read(MAX_CHARACTERS + 1), None)
    except OSError as error:
        raise GraphError(
            f"graph {str(source)!r:.80} has no arrows, and cannot be read as a file: {error.strerror}"
        ) from None


def _set_flags(attributes: dict[str, Any], known: Collection[str], owner: str) -> list[str]:
    flags = {name: value for name, value in attributes.items() if name not in (*_UNUSED, "weight")}
    for name, value in flags.items():
        if name not in known or value not in (True, False):
            raise GraphError(
                f"the graph's {owner} has the attribute {name}={value!r:.40}, which is not understood. A node can be "
                f"{listing(_MARKS)}, and an edge bidirected, each True or False"
            )
    return [name for name, value in flags.items() if value]


def is_path(source: object) -> bool:
    return isinstance(source, os.PathLike) or (
        isinstance(source, str) and not re.search(r"->|<-|[{\n]", source)
    )


def _quoted(node: object) -> str:
    return '"' + str(node).replace("\\", "\\\\").replace('"', '\\"') + '"'


def read_graph(source: Any, feedback: Sequence[str] = ()) -> Graph:
    """`feedback` names a treatment and an outcome that may cause each other."""
    return _Parser(graph_text(source)).graph(feedback)


class _Parser:
    def __init__(self, text: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise GraphError(f"the graph is longer than the limit of {MAX_CHARACTERS:,} characters")
        self.text, self.position = text, 0
        self.tokens = [match for match in _TOKEN.finditer(text) if match.lastgroup != "skip"]
        self.dag, self.flags = nx.DiGraph(), dict[str, list[str]]()

    def graph(self, feedback: Sequence[str]) -> Graph:
        if self._peek() in ("dag", "digraph", "pdag", "mag", "pag") and "{" in (self._peek(1), self._peek(2)):
            if self._peek() not in ("dag", "digraph"):
                self._refuse("only a dag can be read")
            self.position += 1 if self._peek(1) == "{" else 2
        self._statements(0)
        if self.position < len(self.tokens):
            self._refuse("this } closes nothing")
        pair = [next((node for node in self.dag if loose(node) == loose(name)), name) for name in feedback]
        if pair and self.dag.has_edge(*pair) and self.dag.has_edge(*pair[::-1]):
            self._solve(*pair)
        if not nx.is_directed_acyclic_graph(self.dag):
            cycle = nx.find_cycle(self.dag)
            place = self._place(max(self.dag.edges[edge]["at"] for edge in cycle))
            raise GraphError(
                f"the graph has a cycle, {' -> '.join([cycle[0][0], *(b for _, b in cycle)])}, closed at {place}"
            )
        self.dag.add_edges_from((name, SELECTION) for name in self.flags.get("selected", ()))
        marked = {role: tuple(self.flags.get(role, ())) for role in ("exposure", "outcome", "adjusted")}
        if both := set(marked["adjusted"]) & set(self.flags.get("latent", ())):
            raise GraphError(
                f"the graph marks {listing(sorted(both))} as both latent and adjusted; keep one mark"
            )
        return Graph(self.dag, frozenset([*self.flags.get("latent", ()), SELECTION]), marked)

    def _solve(self, treatment: str, outcome: str) -> None:
        """In equilibrium the treatment depends on all that moves the outcome, its noise included."""
        about, noise = self.dag.edges[outcome, treatment], hidden_cause(treatment, outcome)
        self.dag.remove_edge(outcome, treatment)
        self.dag.add_edge(noise, outcome, **about)
        self.dag.add_edges_from(
            [(name, treatment) for name in self.dag.predecessors(outcome) if name != treatment], **about
        )
        self.flags.setdefault("latent", []).append(noise)

    def _statements(self, depth: int) -> list[str]:
        """Read up to a closing brace, and return the variables named."""
        named: list[str] = []
        while self._peek() not in ("}", None):
            if self._peek(1) == "=":
                if self._peek() not in (*_UNUSED, "rankdir"):
                    self._refuse("this setting is not understood; leave it out")
                self.position += 3
                continue
            left, alone = self._operand(depth), True
            named += left
            while (arrow := self._peek()) in ("->", "<-", "<->", "--"):
                if arrow == "--":
                    self._refuse("an edge needs a direction: ->, <- or <->")
                at, self.position, alone = self.tokens[self.position].start(), self.position + 1, False
                right = self._operand(depth)
                self._connect(left, str(arrow), right, at)
                named, left = named + right, right
            self._attributes(left if alone else None)
        return named

    def _operand(self, depth: int) -> list[str]:
        if self._peek() == "{" and depth < 20:
            self.position += 1
            names = self._statements(depth + 1)
            if self._peek() != "}":
                self._refuse("a { is never closed")
            self.position += 1
            return names
        if self._peek() is None or self.tokens[self.position].lastgroup not in ("name", "quoted"):
            self._refuse("a variable's name should stand here; put quotes around one with spaces or symbols")
        token, self.position = self.tokens[self.position], self.position + 1
        name = token["name"] or re.sub(r"\\(.)", r"\1", token["quoted"])
        self.dag.add_node(name)
        return [name]

    def _connect(self, left: list[str], arrow: str, right: list[str], at: int) -> None:
        if self.dag.number_of_edges() + len(left) * len(right) > MAX_EDGES:
            self._refuse(f"it has more than the limit of {MAX_EDGES:,} edges")
        for a, b in ((a, b) for a in left for b in right):
            edges = [(a, b) if arrow == "->" else (b, a)]
            if arrow == "<->":
                self.flags.setdefault("latent", []).append(cause := hidden_cause(a, b))
                edges = [(cause, a), (cause, b)]
            self.dag.add_edges_from(edges, at=at)

    def _attributes(self, nodes: list[str] | None) -> None:
        if self._peek() != "[":
            return
        self.position += 1
        while (word := self._peek()) != "]":
            if word is None:
                self._refuse("a [ is never closed")
            if word == "dir":
                self._refuse("write a hidden common cause as <->, and point other arrows with -> or <-")
            value = str(self._peek(2)).strip('"').lower() if self._peek(1) == "=" else None
            if word in _UNUSED and value is not None:
                pass
            elif word not in _FLAGS or value not in (None, "1", "true"):
                self._refuse(
                    f"the attribute {word}{'' if value is None else '=' + value:.40} is not understood. A "
                    "variable can be "
                    f"marked {listing(_MARKS)}, as in U [latent]"
                )
            elif nodes is None:
                self._refuse(
                    f"[{word}] follows an edge; mark the variable in a statement of its own, as in U [{word}]"
                )
            else:
                self.flags.setdefault(_FLAGS[word], []).extend(nodes)
            self.position += 1 if value is None else 3
        self.position += 1

    def _peek(self, ahead: int = 0) -> str | None:
        """The next token as written, so that a quoted brace is no brace."""
        return self.tokens[self.position + ahead][0] if self.position + ahead < len(self.tokens) else None

    def _place(self, at: int) -> str:
        return f"line {self.text.count(chr(10), 0, at) + 1}, column {at - self.text.rfind(chr(10), 0, at)}"

    def _refuse(self, reason: str) -> NoReturn:
        ended = self.position >= len(self.tokens)
        place = (
            "its end"
            if ended
            else f"{self._place(self.tokens[self.position].start())} ({self._peek()!r:.30})"
        )
        raise GraphError(f"cannot read the graph at {place}: {reason}")

"""Reading a graph from dagitty's text, a file of it, or networkx."""

import os
import re
from collections.abc import Collection, Sequence
from itertools import product
from typing import Any, NoReturn

import networkx as nx

from chirho_mediation.errors import GraphError, listing
from chirho_mediation.study.graph.dag import SELECTION, Graph, hidden_cause
from chirho_mediation.tables.encodings import decode
from chirho_mediation.tables.names import loose
from chirho_mediation.user_paths import user_path

# These lie far above any graph that a person draws, and keep a bad file from exhausting memory or the stack.
MAX_GRAPH_CHARACTERS = 1_000_000
MAX_EDGES = 20_000
_MAX_BRACE_DEPTH = 20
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
        return _networkx_text(source)
    if not isinstance(source, str | os.PathLike):
        raise GraphError(
            f"graph must be dagitty text, the path of a file of it, or a networkx graph, not {source!r:.60}"
        )
    if not is_path(source):
        return str(source)
    try:
        with user_path(source).open("rb") as stream:
            return decode(stream.read(MAX_GRAPH_CHARACTERS + 1), None)
    except OSError as error:
        raise GraphError(
            f"graph {str(source)!r:.80} has no arrows, and cannot be read as a file: {error.strerror}"
        ) from None


def _networkx_text(graph: nx.Graph) -> str:
    if not graph.is_directed():
        raise GraphError("a networkx graph must be directed")
    lines = []
    for node, attributes in graph.nodes(data=True):
        flags = _true_flags(attributes, _FLAGS, f"node {node!r}")
        lines.append(f"{_quoted(node)} [{','.join(flags)}]")
    for start, end, attributes in graph.edges(data=True):
        is_bidirected = _true_flags(attributes, ["bidirected"], f"edge {(start, end)}")
        arrow = "<->" if is_bidirected else "->"
        lines.append(f"{_quoted(start)} {arrow} {_quoted(end)}")
    return "\n".join(["dag {", *lines, "}"])


def _true_flags(attributes: dict[str, Any], known: Collection[str], owner: str) -> list[str]:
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
        if len(text) > MAX_GRAPH_CHARACTERS:
            raise GraphError(f"the graph is longer than the limit of {MAX_GRAPH_CHARACTERS:,} characters")
        self.text = text
        self.position = 0
        self.tokens = [match for match in _TOKEN.finditer(text) if match.lastgroup != "skip"]
        self.dag = nx.DiGraph()
        self.flags: dict[str, list[str]] = {}  # the variables that have each mark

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
            self._remove_feedback(*pair)
        if not nx.is_directed_acyclic_graph(self.dag):
            cycle = nx.find_cycle(self.dag)
            place = self._place(max(self.dag.edges[edge]["at"] for edge in cycle))
            path = " -> ".join([cycle[0][0], *(end for _, end in cycle)])
            raise GraphError(f"the graph has a cycle, {path}, closed at {place}")
        self.dag.add_edges_from((name, SELECTION) for name in self.flags.get("selected", ()))
        marked = {role: tuple(self.flags.get(role, ())) for role in ("exposure", "outcome", "adjusted")}
        both = set(marked["adjusted"]) & set(self.flags.get("latent", ()))
        if both:
            raise GraphError(
                f"the graph marks {listing(sorted(both))} as both latent and adjusted; keep one mark"
            )
        return Graph(self.dag, frozenset([*self.flags.get("latent", ()), SELECTION]), marked)

    def _remove_feedback(self, treatment: str, outcome: str) -> None:
        """In equilibrium the treatment depends on all that moves the outcome, its noise included."""
        attributes = self.dag.edges[outcome, treatment]
        noise = hidden_cause(treatment, outcome)
        self.dag.remove_edge(outcome, treatment)
        self.dag.add_edge(noise, outcome, **attributes)
        causes = [name for name in self.dag.predecessors(outcome) if name != treatment]
        self.dag.add_edges_from([(name, treatment) for name in causes], **attributes)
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
            left = self._operand(depth)
            named += left
            has_edge = False
            while self._peek() in ("->", "<-", "<->", "--"):
                arrow = self.tokens[self.position]
                if arrow[0] == "--":
                    self._refuse("an edge needs a direction: ->, <- or <->")
                self.position += 1
                right = self._operand(depth)
                self._connect(left, arrow[0], right, arrow.start())
                named += right
                left = right
                has_edge = True
            self._attributes(None if has_edge else left)
        return named

    def _operand(self, depth: int) -> list[str]:
        """Read a variable, or a group of them in braces."""
        if self._peek() == "{" and depth < _MAX_BRACE_DEPTH:
            self.position += 1
            names = self._statements(depth + 1)
            if self._peek() != "}":
                self._refuse("a { is never closed")
            self.position += 1
            return names
        if self._peek() is None or self.tokens[self.position].lastgroup not in ("name", "quoted"):
            self._refuse("a variable's name should stand here; put quotes around one with spaces or symbols")
        token = self.tokens[self.position]
        self.position += 1
        name = token["name"] or re.sub(r"\\(.)", r"\1", token["quoted"])
        self.dag.add_node(name)
        return [name]

    def _connect(self, left: list[str], arrow: str, right: list[str], at: int) -> None:
        if self.dag.number_of_edges() + len(left) * len(right) > MAX_EDGES:
            self._refuse(f"it has more than the limit of {MAX_EDGES:,} edges")
        for first, second in product(left, right):
            if arrow == "->":
                edges = [(first, second)]
            elif arrow == "<-":
                edges = [(second, first)]
            else:
                cause = hidden_cause(first, second)
                self.flags.setdefault("latent", []).append(cause)
                edges = [(cause, first), (cause, second)]
            self.dag.add_edges_from(edges, at=at)

    def _attributes(self, nodes: list[str] | None) -> None:
        """Read a list in square brackets, if one follows. `nodes` is None after an edge, which takes no marks."""
        if self._peek() != "[":
            return
        self.position += 1
        while self._peek() != "]":
            word = self._peek()
            if word is None:
                self._refuse("a [ is never closed")
            if word == "dir":
                self._refuse("write a hidden common cause as <->, and point other arrows with -> or <-")
            value = str(self._peek(2)).strip('"').lower() if self._peek(1) == "=" else None
            if word in _UNUSED and value is not None:
                pass
            elif word not in _FLAGS or value not in (None, "1", "true"):
                assignment = "" if value is None else f"={value}"
                self._refuse(
                    f"the attribute {word}{assignment:.40} is not understood. A variable can be "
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
        line = self.text.count("\n", 0, at) + 1
        column = at - self.text.rfind("\n", 0, at)
        return f"line {line}, column {column}"

    def _refuse(self, reason: str) -> NoReturn:
        if self.position >= len(self.tokens):
            place = "its end"
        else:
            token = self.tokens[self.position]
            place = f"{self._place(token.start())} ({token[0]!r:.30})"
        raise GraphError(f"cannot read the graph at {place}: {reason}")

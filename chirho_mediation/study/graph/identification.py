"""`identify`, and what it returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from textwrap import fill
from typing import Any

from chirho_mediation.errors import GraphError, listing
from chirho_mediation.study.graph.dag import Graph
from chirho_mediation.study.graph.dagitty import read_graph
from chirho_mediation.study.graph.notation import write
from chirho_mediation.study.graph.verdicts import Verdict, Verdicts

TITLES = {
    "te": "Total effect",
    "ett": "Effect on the treated",
    "cde": "Controlled direct effect",
    "natural": "Natural direct and indirect effects",
    "interventional": "Interventional direct and indirect effects",
    "path": "Path-specific effects",
}


@dataclass(frozen=True, eq=False, repr=False)
class Identification:
    """What a graph allows. `variables` says, for the total effect, whether to adjust for each one, and why."""

    heading: str
    verdicts: dict[str, Verdict]
    variables: dict[str, tuple[str, str]]
    adjusted: list[str]  # those that the graph marks so
    adjusted_suffices: bool

    def to_dict(self) -> dict[str, Any]:
        content = {key: _verdict_dict(verdict) for key, verdict in self.verdicts.items()}
        if self.adjusted:
            content["adjusted"] = {"variables": self.adjusted, "valid": self.adjusted_suffices}
        content["variables"] = {
            name: {"adjust": use, "reason": why} for name, (use, why) in self.variables.items()
        }
        return content

    def __repr__(self) -> str:
        parts = [self.heading, *(describe(key, verdict) for key, verdict in self.verdicts.items())]
        if self.adjusted:
            verdict = "gives" if self.adjusted_suffices else "does NOT give"
            parts.append(
                f"Adjusting for {listing(self.adjusted)}, as the graph marks, {verdict} the total effect."
            )
        if self.variables:
            lines = (_wrapped(f"{name}: {use}, since {why}.") for name, (use, why) in self.variables.items())
            parts.append("\n".join(["Adjust for it, for the total effect?", *lines]))
        return "\n\n".join(parts)


def _verdict_dict(verdict: Verdict) -> dict[str, Any]:
    entry: dict[str, Any] = {"identified": verdict.identified, "reason": verdict.reason}
    if verdict.formula is not None:
        entry["strategy"] = verdict.strategy
        entry["distribution"] = verdict.of
        entry["formula"] = write(verdict.formula)
        entry["latex"] = write(verdict.formula, latex=True)
    else:
        entry["measure"] = list(verdict.measure)
    if verdict.adjust is not None:
        entry["adjust"] = list(verdict.adjust)
    if verdict.instruments is not None:
        entry["instruments"] = {name: list(given) for name, given in verdict.instruments.items()}
    return entry


def describe(key: str, verdict: Verdict) -> str:
    state = f"identified ({verdict.strategy})" if verdict.identified else "NOT identified"
    lines = [f"Because {verdict.reason}."]
    if verdict.formula is not None:
        lines.append(f"P({verdict.of}) = {write(verdict.formula)}")
    if verdict.measure:
        lines.append(f"Measuring any one of these would identify it: {listing(verdict.measure)}.")
    if verdict.instruments:
        named = (
            name + (f" (given {listing(given)})" if given else "")
            for name, given in verdict.instruments.items()
        )
        lines.append(f"Instruments, which identify an effect under further assumptions: {listing(named)}.")
    return "\n".join([f"{TITLES[key]}: {state}", *map(_wrapped, lines)])


def _wrapped(line: str) -> str:
    return fill(line, 100, initial_indent="  ", subsequent_indent="    ", break_on_hyphens=False)


def identify(
    graph: Any,
    treatment: str | Sequence[str] | None = None,
    outcome: str | None = None,
    mediators: str | Sequence[str] | None = None,
) -> Identification:
    """Say which effects a causal graph identifies, with a formula or the structure in the way. No data are needed.

    Parameters
    ----------
    graph
        dagitty text, the path of a file of it, or a networkx `DiGraph`.
    treatment, outcome
        Variables; several treatments for their joint effect. By default, those that the graph marks.
    mediators
        For controlled, natural, interventional and path-specific effects.
    """
    causal_graph = read_graph(graph)
    treatments = _variables(causal_graph, treatment, "exposure", "the treatment")
    outcomes = _variables(causal_graph, outcome, "outcome", "the outcome")
    if not treatments or len(outcomes) != 1:
        raise GraphError(
            "name a treatment and one outcome, or mark them in the graph as [exposure] and [outcome]"
        )
    mediators = _variables(causal_graph, mediators, "", "a mediator")
    verdicts = Verdicts(causal_graph, treatments, outcomes[0], mediators)
    through = f", through {listing(verdicts.mediators)}" if verdicts.mediators else ""
    heading = f"Effect of {listing(treatments)} on {outcomes[0]}{through}. x is the treated value, and x* the control."
    adjusted = [name for name in causal_graph.marked["adjusted"] if name not in (*treatments, *outcomes)]
    valid = bool(adjusted) and verdicts.adjustment.holds(adjusted)
    others = [name for name in causal_graph.order if name not in (*treatments, *outcomes)]
    advice = {name: verdicts.adjustment.advice(name) for name in others}
    return Identification(heading, verdicts.all(), advice, adjusted, valid)


def _variables(graph: Graph, given: str | Sequence[str] | None, mark: str, role: str) -> list[str]:
    """Return the nodes that the user named for a role or, if none were named, those that the graph marks."""
    if given is None:
        given = graph.marked.get(mark, ())
    names = given if isinstance(given, list | tuple) else [given]
    return [graph.find(str(name), role) for name in names]

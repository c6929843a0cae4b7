"""Whether each effect is identified, how, and if not, why."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from chirho_mediation.errors import GraphError, listing
from chirho_mediation.graph import algorithm
from chirho_mediation.graph.adjustment import Adjustment, front_door, instruments
from chirho_mediation.graph.algorithm import Blocked
from chirho_mediation.graph.dag import SELECTION, Graph
from chirho_mediation.graph.expressions import At, Expression, P, product, total
from chirho_mediation.graph.regressions import regression_plan, sequential_plan


@dataclass(frozen=True)
class Verdict:
    """`formula` gives the distribution `of`, in which x is the treated value and x* the control."""

    identified: bool
    reason: str
    of: str = ""
    strategy: str | None = None
    formula: Expression | None = None
    adjust: Sequence[str] | None = None
    instruments: Mapping[str, list[str]] | None = None
    measure: Sequence[str] = ()  # unmeasured variables, any one of which would identify it


class Verdicts:
    def __init__(
        self, graph: Graph, treatments: Sequence[str], outcome: str, mediators: Sequence[str] = ()
    ) -> None:
        self.graph, self.treatments, self.outcome, self.mediators = (
            graph,
            treatments,
            outcome,
            graph.sorted(mediators),
        )
        self.treatment, named = treatments[0], [*treatments, *mediators, outcome]
        if len(set(named)) < len(named):
            raise GraphError(f"a variable has two roles among {listing(named)}; give each one role")
        if mediators and len(treatments) > 1:
            raise GraphError("mediators cannot go with several treatments; name one treatment")
        for name in mediators:
            if name in graph.ancestors([self.treatment]) or name in graph.descendants([outcome]):
                raise GraphError(
                    f"in the graph, {name!r} causes the treatment or follows the outcome, so it is no mediator"
                )
        self.symbols = {
            name: "x" if len(treatments) == 1 else f"x{n}" for n, name in enumerate(treatments, start=1)
        }
        self.adjustment = Adjustment(graph, treatments, outcome)

    def all(self) -> dict[str, Verdict]:
        keys = ["te", "ett", *(["cde", "natural", "interventional"] if self.mediators else [])]
        return {key: self.explained(key) for key in [*keys, *["path"] * (len(self.mediators) > 1)]}

    def explained(self, key: str) -> Verdict:
        """The verdict, with what would change it."""
        verdict = self.verdict(key)
        if verdict.identified or (key == "ett" and len(self.treatments) > 1):
            return verdict
        graph, helps = self.graph, []
        relevant = graph.ancestors([self.outcome, *self.treatments, *self.mediators, *graph.selected])
        for name in (name for name in graph.dag if name in graph.latent and name in relevant):
            measured = replace(graph, latent=graph.latent - {name})
            if Verdicts(measured, self.treatments, self.outcome, self.mediators).verdict(key).identified:
                helps.append(name.strip("<>"))
        found = (
            instruments(graph, self.treatment, self.outcome)
            if key == "te" and len(self.treatments) == 1
            else None
        )
        return replace(verdict, measure=helps, instruments=found)

    def verdict(self, key: str) -> Verdict:
        method: Callable[[], Verdict] = getattr(self, f"_{key}")
        try:
            verdict = method()
        except Blocked as blocked:
            return Verdict(False, str(blocked))
        if self.graph.selected and SELECTION not in self.adjustment.later:
            return replace(verdict, reason=f"{verdict.reason}; it is the effect among the selected")
        return verdict

    @cached_property
    def _unselected(self) -> Graph:
        """A graph for the selected people alone, in which selection has confounded all that led to it."""
        graph = self.graph
        if not graph.selected:
            return graph
        if SELECTION in self.adjustment.later:
            late = [name for name in graph.selected if name in self.adjustment.later]
            raise Blocked(
                f"the rows are selected on {listing(late)}, which is or follows {listing(self.treatments)}. How "
                "the treatment "
                "changes who is selected cannot be recovered from them, nor can any effect that averages over it"
            )
        dag = graph.dag.copy()
        dag.remove_node(SELECTION)
        dag.add_edges_from(("<being selected>", name) for name in graph.ancestors(graph.selected))
        return Graph(dag, graph.latent | {"<being selected>"})

    def _adjusted(
        self, symbols: Mapping[str, str], covariates: list[str], of: str, weight: Expression | None = None
    ) -> Verdict:
        regression = At(P((self.outcome,), (*symbols, *covariates)), symbols)
        formula = (
            total(covariates, product([regression, weight or P(tuple(covariates))]))
            if covariates
            else regression
        )
        reason = (
            f"adjusting for {listing(covariates)} closes every back door"
            if covariates
            else "no back door is open"
        )
        return Verdict(True, reason, of, "adjustment", formula, covariates)

    def _te(self) -> Verdict:
        x, y, of = self.treatment, self.outcome, f"{self.outcome}({', '.join(self.symbols.values())})"
        if (covariates := self.adjustment.smallest()) is not None:
            return self._adjusted(self.symbols, covariates, of)
        if len(self.treatments) == 1 and (door := front_door(self.graph, x, y)):
            through, given = tuple(door.mediators), tuple(door.covariates)
            inner = total([x], product([P((y,), (x, *through, *given)), P((x,), given)]))
            formula = total(
                [*given, *through],
                product([*[P(given)] * bool(given), At(P(through, (x, *given)), {x: "x"}), inner]),
            )
            return Verdict(
                True, f"all of the effect runs through {listing(through)}", of, "front door", formula, given
            )
        formula = algorithm.intervened(self._unselected, self.symbols, [y])
        if len(self.treatments) > 1 and sequential_plan(self.graph, self.treatments, y):
            return Verdict(
                True, "each treatment is unconfounded given its past", of, "sequential back door", formula
            )
        return Verdict(
            True, "no adjustment set exists, but this formula holds", of, "general formula", formula
        )

    def _ett(self) -> Verdict:
        if len(self.treatments) > 1:
            raise Blocked("the effect on the treated is given for one treatment only")
        x, of = self.treatment, f"{self.outcome}(x*) | {self.treatment}=x"
        covariates = self.adjustment.smallest()
        if covariates is not None and not self.adjustment.later.intersection(covariates):
            return self._adjusted({x: "x*"}, covariates, of, At(P(tuple(covariates), (x,)), {x: "x"}))
        formula = algorithm.on_the_treated(self._unselected, x, self.outcome)
        strategy = "front door" if front_door(self.graph, x, self.outcome) else "general formula"
        return Verdict(
            True, "no unmeasured cause ties the treatment to one of its children", of, strategy, formula
        )

    def _cde(self) -> Verdict:
        symbols = self.symbols | {
            name: "m" if len(self.mediators) == 1 else f"m{n}" for n, name in enumerate(self.mediators, 1)
        }
        of = f"{self.outcome}({', '.join(symbols.values())})"
        if (covariates := Adjustment(self.graph, list(symbols), self.outcome).smallest()) is not None:
            return self._adjusted(symbols, covariates, of)
        formula = algorithm.intervened(self._unselected, symbols, [self.outcome])
        return Verdict(
            True,
            "the joint effect of the treatment and the mediators is identified",
            of,
            "general formula",
            formula,
        )

    def _natural(self) -> Verdict:
        x, y, through, of = self.treatment, self.outcome, tuple(self.mediators), f"{self.outcome}(x, M(x*))"
        formula = algorithm.nested(self._unselected, x, through, y, through)
        plan = regression_plan(self.graph, x, through, y, precise=False)
        if plan is None or plan.post_treatment:
            return Verdict(
                True, "the total effect is identified, and no district recants", of, "edge g-formula", formula
            )
        given = tuple(plan.covariates)
        factors: list[Expression] = [
            At(P((y,), (x, *through, *given)), {x: "x"}),
            At(P(through, (x, *given)), {x: "x*"}),
            *[P(given)] * bool(given),
        ]
        reason = f"given {listing(given)}, nothing" if given else "nothing"
        formula = total([*given, *through], product(factors))
        return Verdict(
            True,
            f"{reason} confounds the treatment, the mediators and the outcome",
            of,
            "adjustment",
            formula,
            given,
        )

    def _path(self) -> Verdict:
        for count in range(len(self.mediators), 0, -1):
            formula = algorithm.nested(
                self._unselected, self.treatment, self.mediators, self.outcome, self.mediators[:count]
            )
        of = f"{self.outcome}, with x* on the paths through {self.mediators[0]} and x on the others"
        return Verdict(
            True,
            "no district recants, whichever mediators' paths are switched",
            of,
            "edge g-formula",
            formula,
        )

    def _interventional(self) -> Verdict:
        plan = regression_plan(self.graph, self.treatment, self.mediators, self.outcome, precise=False)
        given = plan.covariates if plan else []
        formula = algorithm.randomly_mediated(
            self._unselected, self.treatment, self.mediators, self.outcome, given
        )
        reason = "the mediators' distribution under each treatment, and the controlled direct effect, are identified"
        strategy = "g-formula" if plan else "general formula"
        return Verdict(True, reason, f"{self.outcome}(x, G(x*))", strategy, formula, given if plan else None)

"""Whether each effect is identified, how, and if not, why."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from chirho_mediation.errors import GraphError, listing
from chirho_mediation.study.graph import algorithm
from chirho_mediation.study.graph.adjustment import Adjustment, FrontDoor, front_door, instruments
from chirho_mediation.study.graph.algorithm import Blocked
from chirho_mediation.study.graph.dag import SELECTION, Graph
from chirho_mediation.study.graph.expressions import At, Expression, P, product, total
from chirho_mediation.study.graph.regressions import regression_plan, sequential_plan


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


def _identified(
    of: str, formula: Expression, strategy: str, reason: str, adjust: Sequence[str] | None = None
) -> Verdict:
    return Verdict(identified=True, reason=reason, of=of, strategy=strategy, formula=formula, adjust=adjust)


def _symbols(letter: str, names: Sequence[str]) -> dict[str, str]:
    """Name the value of one variable x, for example, and those of several x1, x2 and so on."""
    if len(names) == 1:
        return {names[0]: letter}
    return {name: f"{letter}{number}" for number, name in enumerate(names, start=1)}


class Verdicts:
    """The verdicts on one graph, for one choice of roles. The effect with the key `te` is judged by `_te`."""

    def __init__(
        self, graph: Graph, treatments: Sequence[str], outcome: str, mediators: Sequence[str] = ()
    ) -> None:
        self.graph = graph
        self.treatments = treatments
        self.treatment = treatments[0]
        self.outcome = outcome
        self.mediators = graph.sorted(mediators)
        named = [*treatments, *mediators, outcome]
        if len(set(named)) < len(named):
            raise GraphError(f"a variable has two roles among {listing(named)}; give each one role")
        if mediators and len(treatments) > 1:
            raise GraphError("mediators cannot go with several treatments; name one treatment")
        for name in mediators:
            if name in graph.ancestors([self.treatment]) or name in graph.descendants([outcome]):
                raise GraphError(
                    f"in the graph, {name!r} causes the treatment or follows the outcome, so it is no mediator"
                )
        self.symbols = _symbols("x", treatments)
        self.adjustment = Adjustment(graph, treatments, outcome)

    def all(self) -> dict[str, Verdict]:
        keys = ["te", "ett"]
        if self.mediators:
            keys += ["cde", "natural", "interventional"]
        if len(self.mediators) > 1:
            keys.append("path")
        return {key: self.explained(key) for key in keys}

    def explained(self, key: str) -> Verdict:
        """The verdict, with what would change it."""
        verdict = self.verdict(key)
        if verdict.identified or (key == "ett" and len(self.treatments) > 1):
            return verdict
        graph = self.graph
        relevant = graph.ancestors([self.outcome, *self.treatments, *self.mediators, *graph.selected])
        unmeasured = [name for name in graph.dag if name in graph.latent and name in relevant]
        worth_measuring = []
        for name in unmeasured:
            measured = replace(graph, latent=graph.latent - {name})
            if Verdicts(measured, self.treatments, self.outcome, self.mediators).verdict(key).identified:
                worth_measuring.append(name.strip("<>"))
        verdict = replace(verdict, measure=worth_measuring)
        if key == "te" and len(self.treatments) == 1:
            return replace(verdict, instruments=instruments(graph, self.treatment, self.outcome))
        return verdict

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
    def _among_selected(self) -> Graph:
        """A graph for the selected people alone, in which selection has confounded all that led to it."""
        graph = self.graph
        if not graph.selected:
            return graph
        if SELECTION in self.adjustment.later:
            late = [name for name in graph.selected if name in self.adjustment.later]
            raise Blocked(
                f"the rows are selected on {listing(late)}, which is or follows {listing(self.treatments)}. How "
                "the treatment changes who is selected cannot be recovered from them, nor can any effect that "
                "averages over it"
            )
        dag = graph.dag.copy()
        dag.remove_node(SELECTION)
        dag.add_edges_from(("<being selected>", name) for name in graph.ancestors(graph.selected))
        return Graph(dag, graph.latent | {"<being selected>"})

    def _adjusted(
        self, symbols: Mapping[str, str], covariates: list[str], of: str, weight: Expression | None = None
    ) -> Verdict:
        """Average the outcome's regression over the covariates, by `weight` or else by their own distribution."""
        regression = At(P((self.outcome,), (*symbols, *covariates)), symbols)
        if not covariates:
            return _identified(of, regression, "adjustment", "no back door is open", covariates)
        formula = total(covariates, product([regression, weight or P(tuple(covariates))]))
        reason = f"adjusting for {listing(covariates)} closes every back door"
        return _identified(of, formula, "adjustment", reason, covariates)

    def _te(self) -> Verdict:
        of = f"{self.outcome}({', '.join(self.symbols.values())})"
        covariates = self.adjustment.smallest()
        if covariates is not None:
            return self._adjusted(self.symbols, covariates, of)
        if len(self.treatments) == 1:
            door = front_door(self.graph, self.treatment, self.outcome)
            if door is not None:
                return self._by_front_door(door, of)
        formula = algorithm.intervened(self._among_selected, self.symbols, [self.outcome])
        if len(self.treatments) > 1 and sequential_plan(self.graph, self.treatments, self.outcome):
            return _identified(
                of, formula, "sequential back door", "each treatment is unconfounded given its past"
            )
        return _identified(of, formula, "general formula", "no adjustment set exists, but this formula holds")

    def _by_front_door(self, door: FrontDoor, of: str) -> Verdict:
        x = self.treatment
        mediators = tuple(door.mediators)
        covariates = tuple(door.covariates)
        regression = P((self.outcome,), (x, *mediators, *covariates))
        factors: list[Expression] = [P(covariates)] if covariates else []
        factors.append(At(P(mediators, (x, *covariates)), {x: "x"}))
        factors.append(total([x], product([regression, P((x,), covariates)])))
        formula = total([*covariates, *mediators], product(factors))
        reason = f"all of the effect runs through {listing(mediators)}"
        return _identified(of, formula, "front door", reason, covariates)

    def _ett(self) -> Verdict:
        if len(self.treatments) > 1:
            raise Blocked("the effect on the treated is given for one treatment only")
        x = self.treatment
        of = f"{self.outcome}(x*) | {x}=x"
        covariates = self.adjustment.smallest()
        if covariates is not None and not self.adjustment.later.intersection(covariates):
            among_treated = At(P(tuple(covariates), (x,)), {x: "x"})
            return self._adjusted({x: "x*"}, covariates, of, among_treated)
        formula = algorithm.on_the_treated(self._among_selected, x, self.outcome)
        strategy = "front door" if front_door(self.graph, x, self.outcome) else "general formula"
        return _identified(
            of, formula, strategy, "no unmeasured cause ties the treatment to one of its children"
        )

    def _cde(self) -> Verdict:
        symbols = self.symbols | _symbols("m", self.mediators)
        of = f"{self.outcome}({', '.join(symbols.values())})"
        covariates = Adjustment(self.graph, list(symbols), self.outcome).smallest()
        if covariates is not None:
            return self._adjusted(symbols, covariates, of)
        formula = algorithm.intervened(self._among_selected, symbols, [self.outcome])
        reason = "the joint effect of the treatment and the mediators is identified"
        return _identified(of, formula, "general formula", reason)

    def _natural(self) -> Verdict:
        x = self.treatment
        y = self.outcome
        mediators = tuple(self.mediators)
        of = f"{y}(x, M(x*))"
        formula = algorithm.nested(self._among_selected, x, mediators, y, at_control=mediators)
        plan = regression_plan(self.graph, x, mediators, y, precise=False)
        if plan is None or plan.post_treatment:
            reason = "the total effect is identified, and no district recants"
            return _identified(of, formula, "edge g-formula", reason)
        covariates = tuple(plan.covariates)
        factors: list[Expression] = [
            At(P((y,), (x, *mediators, *covariates)), {x: "x"}),
            At(P(mediators, (x, *covariates)), {x: "x*"}),
        ]
        reason = "nothing confounds the treatment, the mediators and the outcome"
        if covariates:
            factors.append(P(covariates))
            reason = f"given {listing(covariates)}, {reason}"
        formula = total([*covariates, *mediators], product(factors))
        return _identified(of, formula, "adjustment", reason, covariates)

    def _path(self) -> Verdict:
        # Any of these may raise `Blocked`. The formula that is shown is the last, for the first mediator alone.
        for count in range(len(self.mediators), 0, -1):
            formula = algorithm.nested(
                self._among_selected, self.treatment, self.mediators, self.outcome, self.mediators[:count]
            )
        of = f"{self.outcome}, with x* on the paths through {self.mediators[0]} and x on the others"
        reason = "no district recants, whichever mediators' paths are switched"
        return _identified(of, formula, "edge g-formula", reason)

    def _interventional(self) -> Verdict:
        plan = regression_plan(self.graph, self.treatment, self.mediators, self.outcome, precise=False)
        covariates = plan.covariates if plan else []
        formula = algorithm.randomly_mediated(
            self._among_selected, self.treatment, self.mediators, self.outcome, covariates
        )
        of = f"{self.outcome}(x, G(x*))"
        reason = "the mediators' distribution under each treatment, and the controlled direct effect, are identified"
        if plan is None:
            return _identified(of, formula, "general formula", reason)
        return _identified(of, formula, "g-formula", reason, covariates)

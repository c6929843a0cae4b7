"""Taking the adjustment, the order and the equations of a mediation analysis from its graph."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import networkx as nx

from chirho_mediation.errors import GraphError, NotIdentified, listing
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.graph.dag import Graph
from chirho_mediation.study.graph.dagitty import read_graph
from chirho_mediation.study.graph.identification import describe
from chirho_mediation.study.graph.regressions import RegressionPlan, front_door_plan, regression_plan
from chirho_mediation.study.graph.verdicts import Verdicts
from chirho_mediation.study.options.assign_roles import among_columns, written_formulas
from chirho_mediation.study.options.options import FitOptions, Options
from chirho_mediation.tables.names import loose


def graph_for(
    options: FitOptions, named: Sequence[tuple[str, str]], feedback: Sequence[str] = ()
) -> tuple[Graph, list[str]]:
    """Return the graph with its variables spelt as the options spell them, and those that it must keep.

    Those are the ones that formulas name, and the ones that the graph marks as adjusted.
    """
    graph = read_graph(options.graph, feedback)
    in_formulas = [name for formula in written_formulas(options).values() for name in formula.columns]
    for name, equation in options.equations.items():
        if equation.zero:
            in_formulas += parse_formula(equation.zero, name).columns
    spelling: dict[str, str] = {}
    for role, name in (
        *named,
        ("the outcome", options.outcome),
        *(("a covariate", name) for name in options.covariates),
    ):
        spelling.setdefault(graph.find(name, role), name)
    extra = [spelling.setdefault(graph.find(name, "a term of a formula"), name) for name in in_formulas]
    moderator = getattr(options, "moderator", None)
    if moderator:
        extra.append(spelling.setdefault(graph.find(moderator, "the moderator"), moderator))
    # To pick rows by a variable is to adjust for it.
    in_graph = set(map(loose, graph.dag))
    for name in among_columns(options) if isinstance(options, Options) else ():
        if loose(name) in in_graph and loose(name) not in {loose(other) for _, other in named}:
            extra.append(spelling.setdefault(graph.find(name, "a column of among"), name))
    extra += [
        spelling.get(name, name) for name in graph.marked["adjusted"] if spelling.get(name) != options.outcome
    ]
    return replace(graph, dag=nx.relabel_nodes(graph.dag, spelling)), list(dict.fromkeys(extra))


def follow_graph(options: Options) -> tuple[Options, RegressionPlan]:
    named = [("the treatment", options.treatment), *(("a mediator", name) for name in options.mediators)]
    graph, in_formulas = graph_for(
        options, [*named, *(("post_treatment", name) for name in options.post_treatment)]
    )
    x = options.treatment
    y = options.outcome
    verdicts = Verdicts(graph, [x], y, options.mediators)
    later = graph.descendants([x])
    if y not in later:
        raise GraphError(f"in the graph, {x!r} has no path to {y!r}, so every effect is 0 by assumption")
    also = [name for name in in_formulas if name not in later and name not in options.mediators]
    asked = [*options.covariates, *also]
    # `usual` adjusts for what the graph alone would choose, and `plan` for what was asked too.
    usual = regression_plan(graph, x, options.mediators, y)
    if usual is None:
        usual = front_door_plan(graph, x, options.mediators, y)
        if usual is None:
            raise _refusal(verdicts)
        plan = front_door_plan(graph, x, options.mediators, y, asked)
        plan = plan if plan and set(asked) <= set(plan.covariates) else None
    elif options.covariates:
        plan = regression_plan(graph, x, options.mediators, y, list(dict.fromkeys(asked)))
    else:
        plan = regression_plan(graph, x, options.mediators, y, including=also) if also else usual
    if plan is None or plan.post_treatment != usual.post_treatment:
        raise conflict(verdicts, asked, usual.covariates)
    if not plan.post_treatment and not verdicts.verdict("natural").identified:
        raise _refusal(verdicts)
    if options.post_treatment and set(options.post_treatment) != set(plan.post_treatment):
        confounders = listing(plan.post_treatment) or "none"
        raise GraphError(
            f"post_treatment conflicts with the graph, in which such confounders are: {confounders}; leave it out"
        )
    not_in_plan = [
        name for name in in_formulas if name in later and name != x and name not in plan.predictors
    ]
    if not_in_plan:
        raise conflict(verdicts, not_in_plan, usual.covariates)
    if len(plan.mediators) > 1 and not plan.post_treatment and not verdicts.verdict("path").identified:
        plan = replace(plan, mediators_confounded=True)
    stated = [name for name in options.order if name in graph.dag]
    if any(graph.ancestors([name]).intersection(stated[n + 1 :]) for n, name in enumerate(stated)):
        raise GraphError("order conflicts with the graph, which gives the order itself; leave it out")
    followed = options.changed(
        covariates=plan.covariates,
        mediators=plan.mediators,
        post_treatment=plan.post_treatment,
        order=plan.order,
    )
    return followed, plan


def conflict(verdicts: Verdicts, covariates: Iterable[str], instead: Iterable[str]) -> GraphError:
    covariates = list(covariates)
    advice = {name: verdicts.adjustment.advice(name) for name in covariates}
    faults = [
        f"{name} must not be adjusted for, since {why}"
        for name, (use, why) in advice.items()
        if use == "must not"
    ]
    return GraphError(
        f"adjusting for {listing(covariates)} conflicts with the graph: "
        f"{'; '.join(faults) or 'that leaves a path open'}. "
        f"Leave covariates out, to adjust for {listing(instead) or 'nothing'}"
    )


def _refusal(verdicts: Verdicts) -> NotIdentified:
    natural = verdicts.explained("natural")
    only_interventional = not natural.identified and verdicts.verdict("interventional").identified
    key = "interventional" if only_interventional else "natural"
    verdict = verdicts.explained(key)
    if verdicts.verdict("te").identified:
        pointer = "`effect` gives the total effect."
    else:
        pointer = "The total effect is not identified either."
    if verdict.identified:
        return NotIdentified(
            f"regressions on parents would give wrong numbers in this graph, so mediate does not fit it. {pointer} "
            f"The split needs this formula.\n{describe(key, verdict)}"
        )
    return NotIdentified(
        f"the graph does not identify the split into direct and indirect effects. {pointer} To see how much a hidden "
        "confounder would matter, leave the graph out and run a sensitivity analysis with "
        f"rho=.\n{describe(key, verdict)}"
    )

"""`effect`: choosing how the graph lets a total effect be estimated."""

from dataclasses import replace
from typing import Any

from chirho_mediation.checks.independence import graph_notes
from chirho_mediation.errors import GraphError, NotIdentified, OptionError, listing
from chirho_mediation.formula.parse import parse_condition
from chirho_mediation.formula.terms import columns_of
from chirho_mediation.graph.adjustment import front_door, instruments
from chirho_mediation.graph.dag import Graph
from chirho_mediation.graph.identification import describe
from chirho_mediation.graph.regressions import RegressionPlan, sequential_plan
from chirho_mediation.graph.verdicts import Verdict, Verdicts
from chirho_mediation.results.total_effect import TotalEffect
from chirho_mediation.spec.from_graph import conflict, graph_for
from chirho_mediation.spec.other_options import EffectOptions
from chirho_mediation.tables.read import Source
from chirho_mediation.total.by_formula import by_formula
from chirho_mediation.total.by_instrument import by_instrument, first_stage_strength
from chirho_mediation.total.by_regression import by_regression


def effect(data: Source, **options: Any) -> TotalEffect:
    """Estimate the total effect, the mean of Y(1) - Y(0), and that mean among the treated.

    Parameters
    ----------
    data
        The path of a table, or a DataFrame.
    **options
        `treatment`, which may be a list for a plan over time, and `outcome`; then a `graph`, or the `covariates`
        to adjust for. docs/graphs.md lists the rest.

    Raises
    ------
    MediationError
        Among other causes, when the graph does not identify the effect.
    """
    asked = EffectOptions.checked(options)
    policy = list(
        columns_of(parse_condition(asked.policy)) if isinstance(asked.policy, str) else asked.policy or ()
    )
    if asked.graph is None and asked.instrument:
        verdict = Verdict(True, f"{asked.instrument} was named as one", strategy="instrument")
        return by_instrument(data, asked, asked.instrument, asked.covariates, verdict)
    if asked.graph is None:
        if len(asked.treatment) > 1:
            raise OptionError("a plan of several treatments needs a graph, to tell what comes between them")
        plan = RegressionPlan(list(dict.fromkeys([*asked.covariates, *policy])), [], [], {})
        return by_regression(data, asked, plan, Verdict(True, "no graph was given", strategy="adjustment"))

    named = [
        *(("the treatment", name) for name in asked.treatment),
        *(("part of the policy", name) for name in policy),
    ]
    named += [("the instrument", asked.instrument)] if asked.instrument else []
    feedback = (*asked.treatment, asked.outcome) if len(asked.treatment) == 1 else ()
    graph, in_formulas = graph_for(asked, named, feedback)
    verdicts = Verdicts(graph, asked.treatment, asked.outcome)
    verdict, later = verdicts.explained("te"), graph.descendants(asked.treatment)
    if asked.instrument or verdict.instruments:
        result = _by_instrument(
            data, asked, graph, [name for name in in_formulas if name != asked.treatment[0]]
        )
        return result.with_notes(graph_notes(data, asked, feedback))
    if not verdict.identified:
        raise NotIdentified(f"the graph does not identify the total effect.\n{describe('te', verdict)}")
    if later.intersection(policy):
        raise GraphError(
            "the policy reads a variable that follows the treatment; it can use only what is known before"
        )
    plan_found = _plan(verdicts, asked, [*policy, *(name for name in in_formulas if name not in later)])
    allowed = {
        *asked.treatment,
        *((*plan_found.covariates, *plan_found.mediators) if plan_found else in_formulas),
    }
    if plan_found and (strays := [name for name in in_formulas if name not in allowed]):
        raise conflict(verdicts, strays, plan_found.covariates)
    if plan_found and len(asked.treatment) > 1:
        verdict = replace(verdict, strategy="sequential back door")
    result = (
        by_regression(data, asked, plan_found, verdict) if plan_found else by_formula(data, asked, verdict)
    )
    return result.with_notes(graph_notes(data, asked))


def _by_instrument(data: Source, asked: EffectOptions, graph: Graph, also: list[str]) -> TotalEffect:
    """Of several that the graph offers, take the one that moves the treatment most clearly."""
    x, y, named = asked.treatment[0], asked.outcome, list(dict.fromkeys([*asked.covariates, *also]))
    offered = instruments(graph, x, y, named)
    if not (names := [name for name in offered if asked.instrument in (None, name)]):
        raise GraphError(
            f"in the graph, {asked.instrument or 'nothing'} is {'no' if asked.instrument else 'an'} instrument"
            f"{f' given {listing(named)}' * bool(named)}; it offers {listing(instruments(graph, x, y)) or 'none'}"
        )
    # The outcome's other causes make it more precise, where they keep it valid.
    causes = graph.sorted(graph.parents[y] - graph.descendants([x]))
    given = offered | instruments(graph, x, y, [*named, *causes]) if not asked.covariates else offered
    name = max(names, key=lambda z: first_stage_strength(data, asked, z, given[z])) if names[1:] else names[0]
    reason = f"the graph offers {name}" + f", the strongest of {listing(names)}" * bool(names[1:])
    return by_instrument(data, asked, name, given[name], Verdict(True, reason, strategy="instrument"))


def _plan(verdicts: Verdicts, asked: EffectOptions, also: list[str]) -> RegressionPlan | None:
    graph, x, y, adjustment = verdicts.graph, verdicts.treatment, verdicts.outcome, verdicts.adjustment
    named = list(dict.fromkeys([*asked.covariates, *also]))
    if len(asked.treatment) > 1:
        plan = sequential_plan(graph, asked.treatment, y)
    elif (usual := adjustment.most_precise()) is not None:
        covariates = named if asked.covariates else adjustment.most_precise(also)
        if covariates is None or not adjustment.holds(covariates):
            raise conflict(verdicts, named, usual)
        return RegressionPlan(covariates, [], [], {y: graph.needed(y, [*covariates, x])})
    elif door := front_door(graph, x, y, named):
        modelled = [*door.mediators, y]
        predictors = {
            name: graph.needed(name, [*door.covariates, x, *modelled[:i]]) for i, name in enumerate(modelled)
        }
        plan = RegressionPlan(door.covariates, [], door.mediators, predictors)
    else:
        plan = None
    if named and not (plan and set(named) <= set(plan.covariates)):
        raise conflict(verdicts, named, plan.covariates if plan else ())
    return plan

"""Choosing how a total effect is estimated, from its graph if there is one."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import GraphError, NotIdentified, OptionError, listing
from chirho_mediation.numerics.regressions import linear, with_constant
from chirho_mediation.study.formula.parse import parse_condition
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.study.graph.adjustment import front_door, instruments
from chirho_mediation.study.graph.dag import Graph
from chirho_mediation.study.graph.dagitty import read_graph
from chirho_mediation.study.graph.expressions import variables_of
from chirho_mediation.study.graph.identification import describe
from chirho_mediation.study.graph.notation import write
from chirho_mediation.study.graph.regressions import RegressionPlan, sequential_plan
from chirho_mediation.study.graph.verdicts import Verdict, Verdicts
from chirho_mediation.study.identification import Identification
from chirho_mediation.study.options.assign_roles import named_columns
from chirho_mediation.study.options.from_graph import conflict, graph_for
from chirho_mediation.study.options.options import TotalOptions
from chirho_mediation.study.options.other_options import EffectOptions
from chirho_mediation.study.rows import read_columns, read_present
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.read import Source


class Strategy(NamedTuple):
    estimator: str
    options: TotalOptions  # with the covariates, and any variables on the way to the outcome
    identification: Identification
    plan: RegressionPlan | None = None


def choose_strategy(data: Source, asked: EffectOptions) -> Strategy:
    policy = policy_columns(asked)
    if asked.outcome in policy:
        raise OptionError("the policy reads the outcome; it can use only what is known before the treatment")
    if asked.graph is not None:
        return _from_graph(data, asked, policy)
    if asked.instrument:
        return _by_instrument(
            asked, asked.instrument, asked.covariates, f"{asked.instrument} was named as one"
        )
    if len(asked.treatment) > 1:
        raise OptionError("a plan of several treatments needs a graph, to tell what comes between them")
    options = asked.starting_with(
        asked.treatment[0], covariates=list(dict.fromkeys([*asked.covariates, *policy]))
    )
    return Strategy("equations", options, Identification("adjustment", "no graph was given"))


def policy_columns(asked: EffectOptions) -> list[str]:
    if isinstance(asked.policy, str):
        return list(columns_of(parse_condition(asked.policy)))
    return list(asked.policy or ())


def feedback_of(asked: EffectOptions) -> tuple[str, ...]:
    """The variables that may cause each other, as price and quantity do. Only an instrument then helps."""
    return (*asked.treatment, asked.outcome) if len(asked.treatment) == 1 else ()


def _from_graph(data: Source, asked: EffectOptions, policy: list[str]) -> Strategy:
    named = [("the treatment", name) for name in asked.treatment]
    named += [("part of the policy", name) for name in policy]
    if asked.instrument:
        named.append(("the instrument", asked.instrument))
    graph, in_formulas = graph_for(asked, named, feedback_of(asked))
    verdicts = Verdicts(graph, asked.treatment, asked.outcome)
    verdict = verdicts.explained("te")
    if asked.instrument or verdict.instruments:
        others = [name for name in in_formulas if name != asked.treatment[0]]
        return _by_offered_instrument(data, asked, graph, others)
    if not verdict.identified:
        raise NotIdentified(f"the graph does not identify the total effect.\n{describe('te', verdict)}")
    later = graph.descendants(asked.treatment)
    if later.intersection(policy):
        raise GraphError(
            "the policy reads a variable that follows the treatment; it can use only what is known before"
        )

    plan = _plan(verdicts, asked, [*policy, *(name for name in in_formulas if name not in later)])
    identification = _identification(verdict)
    if plan is None:
        assert verdict.formula is not None
        first = asked.treatment[0]
        variables = dict.fromkeys([*asked.treatment, *sorted(variables_of(verdict.formula))])
        on_the_way = [name for name in variables if name not in (first, asked.outcome)]
        return Strategy("formula", asked.starting_with(first, mediators=on_the_way), identification)

    not_in_plan = [
        name for name in in_formulas if name not in (*asked.treatment, *plan.covariates, *plan.mediators)
    ]
    if not_in_plan:
        raise conflict(verdicts, not_in_plan, plan.covariates)
    if len(asked.treatment) > 1:
        identification = replace(identification, strategy="sequential back door")
    first = next(name for name in asked.treatment if name not in plan.mediators)
    options = asked.starting_with(first, covariates=plan.covariates, mediators=plan.mediators)
    return Strategy("equations", _with_graph_as_auxiliary(data, options), identification, plan)


def _identification(verdict: Verdict) -> Identification:
    return Identification(
        strategy=str(verdict.strategy),
        reason=verdict.reason,
        by_adjustment=verdict.adjust is not None or not verdict.formula,
        of=verdict.of,
        formula=write(verdict.formula) if verdict.formula else None,
        expression=verdict.formula,
        description=describe("te", verdict),
    )


def _plan(verdicts: Verdicts, asked: EffectOptions, also: list[str]) -> RegressionPlan | None:
    """Return the regressions that give the effect, if any do. They adjust for the variables in `also`."""
    graph = verdicts.graph
    treatment = verdicts.treatment
    outcome = verdicts.outcome
    named = list(dict.fromkeys([*asked.covariates, *also]))
    if len(asked.treatment) > 1:
        plan = sequential_plan(graph, asked.treatment, outcome)
    else:
        usual = verdicts.adjustment.most_precise()
        if usual is not None:
            covariates = named if asked.covariates else verdicts.adjustment.most_precise(also)
            if covariates is None or not verdicts.adjustment.holds(covariates):
                raise conflict(verdicts, named, usual)
            return RegressionPlan(
                covariates, [], [], {outcome: graph.needed(outcome, [*covariates, treatment])}
            )
        plan = _front_door_plan(graph, treatment, outcome, named)
    if named and not (plan and set(named) <= set(plan.covariates)):
        raise conflict(verdicts, named, plan.covariates if plan else ())
    return plan


def _front_door_plan(graph: Graph, treatment: str, outcome: str, named: list[str]) -> RegressionPlan | None:
    door = front_door(graph, treatment, outcome, named)
    if not door:
        return None
    modelled = [*door.mediators, outcome]
    predictors = {
        name: graph.needed(name, [*door.covariates, treatment, *modelled[:place]])
        for place, name in enumerate(modelled)
    }
    return RegressionPlan(door.covariates, [], door.mediators, predictors, front_door=True)


def _with_graph_as_auxiliary(data: Source, options: TotalOptions) -> TotalOptions:
    """The graph's other variables are not adjusted for, but they may explain gaps, as a mediator does dropout."""
    if options.missing == "drop":
        return options
    table = read_columns(data, named_columns(options), options)
    if table.observed(list(table.columns)).all():
        return options
    names, whole = read_present(data, read_graph(options.graph).order, named_columns(options), options)
    used = {column.title for column in table.columns.values()}
    others = (name for name in names if whole[name].title not in used and not whole[name].gaps.all())
    return options.changed(auxiliary=(*options.auxiliary, *others))


def _by_instrument(asked: EffectOptions, instrument: str, covariates: Sequence[str], reason: str) -> Strategy:
    options = asked.starting_with(asked.treatment[0], instrument=instrument, covariates=covariates)
    return Strategy("instrument", options, Identification("instrument", reason))


def _by_offered_instrument(data: Source, asked: EffectOptions, graph: Graph, also: list[str]) -> Strategy:
    """Of several that the graph offers, take the one that moves the treatment most clearly."""
    treatment = asked.treatment[0]
    named = list(dict.fromkeys([*asked.covariates, *also]))
    offered = instruments(graph, treatment, asked.outcome, named)
    names = [name for name in offered if asked.instrument in (None, name)]
    if not names:
        verdict = f"{asked.instrument} is no instrument" if asked.instrument else "nothing is an instrument"
        given = f" given {listing(named)}" if named else ""
        others = listing(instruments(graph, treatment, asked.outcome)) or "none"
        raise GraphError(f"in the graph, {verdict}{given}; it offers {others}")
    if not asked.covariates:  # the outcome's other causes make it more precise, where they keep it valid
        causes = graph.sorted(graph.parents[asked.outcome] - graph.descendants([treatment]))
        offered = offered | instruments(graph, treatment, asked.outcome, [*named, *causes])
    if len(names) == 1:
        return _by_instrument(asked, names[0], offered[names[0]], f"the graph offers {names[0]}")
    strongest = max(names, key=lambda name: _explained_share(data, asked, name, offered[name]))
    reason = f"the graph offers {strongest}, the strongest of {listing(names)}"
    return _by_instrument(asked, strongest, offered[strongest], reason)


def _explained_share(data: Source, asked: EffectOptions, instrument: str, covariates: Sequence[str]) -> float:
    """The share of the treatment's variance, beyond the covariates, that an instrument explains on complete rows."""
    names = [instrument, asked.treatment[0], *covariates]
    table = read_columns(data, [*names, *filter(None, [asked.imputation])], asked)
    rows = np.flatnonzero(table.observed(names))
    x = with_constant(coded(table, covariates, rows))
    both = np.column_stack([table[name].values[rows] for name in names[:2]])
    residuals = both - x @ linear(x, both, np.ones(len(rows)))
    offer, treatment = residuals.T
    return float((offer @ treatment) ** 2 / ((offer @ offer) * (treatment @ treatment) or 1))

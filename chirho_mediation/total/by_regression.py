"""Total effects from fitted equations."""

from dataclasses import replace

import numpy as np
import torch

from chirho_mediation.checks.clusters import cluster_notes
from chirho_mediation.checks.departures import departure_notes
from chirho_mediation.checks.overlap import overlap_notes
from chirho_mediation.checks.residuals import noise_notes
from chirho_mediation.checks.survival import hazard_notes
from chirho_mediation.errors import FormulaError, OptionError
from chirho_mediation.fitting import fit_model
from chirho_mediation.formula.parse import parse_condition
from chirho_mediation.formula.terms import columns_of
from chirho_mediation.graph.dagitty import read_graph
from chirho_mediation.graph.regressions import RegressionPlan
from chirho_mediation.graph.verdicts import Verdict
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.transforms import Values, evaluate, freeze
from chirho_mediation.notes import Note
from chirho_mediation.results.phrases import Phrases
from chirho_mediation.results.total_effect import TotalEffect
from chirho_mediation.spec.contrast import Arms, label_of, only_arms
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.other_options import EffectOptions
from chirho_mediation.spec.roles import named_columns
from chirho_mediation.spec.rows import read_columns, read_present
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.read import Source
from chirho_mediation.worlds.answer import Answer, by_key, caveat_notes, draws_notes
from chirho_mediation.worlds.estimands import sides, world_means
from chirho_mediation.worlds.estimate import as_risk, estimate
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.population import Population
from chirho_mediation.worlds.query import Outline, Query
from chirho_mediation.worlds.standardize import unit_of
from chirho_mediation.worlds.summary import Effect
from chirho_mediation.worlds.world import Estimand, FromColumn, Treatment, World, difference

POLICY = FromColumn("<policy>")


def by_regression(data: Source, asked: EffectOptions, plan: RegressionPlan, verdict: Verdict) -> TotalEffect:
    first = next(name for name in asked.treatment if name not in plan.mediators)
    options = asked.as_options(first).model_copy(
        update={"covariates": tuple(plan.covariates), "mediators": tuple(plan.mediators)}
    )
    options = _with_graph_as_auxiliary(data, options)

    def query_for(outline: Outline) -> tuple[dict[str, Arms], Query]:
        table = outline.table
        arms = {name: only_arms(table[name], asked.as_options(name)) for name in asked.treatment}
        held = (
            {name: table[name].label(getattr(arms[name], arm)) for name in arms if name != first}
            for arm in ("control", "treated")
        )
        if asked.policy is not None and arms[first].is_shift:
            raise OptionError("policy cannot go with a shift; name two values with control= and treated=")
        if asked.policy is not None:
            _treats(asked, table, {name: torch.from_numpy(table[name].values[:1]) for name in table.columns})
        return arms, Query(outline, options.model_copy(update={"controlled": tuple(filter(None, held))}))

    fit = fit_model(data, options, plan=plan, check=query_for)
    roles, table, (arms, query) = fit.roles, fit.table, query_for(Outline.of(fit))
    own, readouts = arms[first], query.readouts
    notes = [*fit.notes, *query.notes, *draws_notes(options.draws, options.level)]
    # At the front door, the outcome's equation keeps each row's own treatment, which stands for the hidden cause.
    through_door = verdict.strategy == "front door"

    def world(value: Treatment, arm: str) -> World:
        fixed = tuple((name, getattr(arms[name], arm)) for name in arms if name != first)
        return replace(
            World.under(
                value, roles.modelled, {roles.outcome: FromColumn(roles.treatment)} if through_door else {}
            ),
            fixed=fixed,
        )

    control, treated = map(world, sides(roles, own), ("control", "treated"))
    total = difference(Key("te"), "total effect", "Y(1) - Y(0)", treated, control)
    uncertain, by_row = options.average_over == "population", through_door or own.is_shift
    everyone, unit = Population(fit, uncertain, with_treatment=by_row), unit_of(fit, options, own)
    asks: list[tuple[list[Estimand], Population]] = [([total, *world_means(total)], everyone)]
    on_treated = replace(
        total, key=Key("ett"), title="effect on the treated", definition="Y(1) - Y(0), given treatment 1"
    )
    has_treated = len(arms) == 1 and not own.is_shift
    if has_treated and np.count_nonzero(table[first].values == own.treated) > 1:
        asks.append(
            (
                [on_treated],
                Population(fit, uncertain, among={first: own.treated}, with_treatment=through_door),
            )
        )
    elif has_treated and not roles.covariates:
        asks.append(([on_treated], Population(fit, uncertain, at={first: own.treated})))
    elif has_treated:
        notes.append(
            Note("no_ett", f"No rows have {first} = {own.treated:g}, so there is no effect on the treated.")
        )
    if asked.policy is not None:
        treats = _treats(asked, table, everyone.given)
        everyone.given[POLICY.name] = torch.full_like(everyone.given[first], own.treated).where(
            treats, own.control
        )
        rule = asked.policy if isinstance(asked.policy, str) else label_of(asked.policy)
        asks[0][0].append(
            difference(
                Key("te", "policy"),
                f"effect of treating those with {rule} rather than nobody",
                "Y(policy) - Y(0)",
                world(POLICY, "control"),
                control,
            )
        )

    found, means = list[Effect](), list[Effect]()
    for estimands, population in asks:
        for readout, effects, _ in estimate(
            fit, options, estimands, readouts, population, control, within_data=query.within_data, unit=unit
        ):
            found += (readout.tagged(effect) for effect in effects if effect.key.name != "mean")
            means += (
                readout.tagged(as_risk(e, readout, options.level, fit.posterior.effective))
                for e in effects
                if e.key.name == "mean"
            )

    def total_under(other: Fit) -> list[Effect]:
        people = Population(other, uncertain, with_treatment=by_row)
        parts = estimate(
            other, options, [total], readouts, people, control, within_data=query.within_data, unit=unit
        )
        return [readout.tagged(effects[0]) for readout, effects, _ in parts]

    notes += [
        *caveat_notes(found),
        *(overlap_notes(fit, [own]) if len(arms) == 1 else ()),
        *departure_notes(fit, found, total_under),
        *cluster_notes(fit),
        *hazard_notes(fit),
        *noise_notes(fit),
    ]
    answer = Answer(options.question(), (own,), tuple(readouts), by_key(found), tuple(notes), by_key(means))
    later = {name: each for name, each in arms.items() if name != first}
    phrases = replace(Phrases.of(fit, answer), roles=replace(roles, mediators=(), order=()), later=later)
    return TotalEffect(asked, phrases, verdict, fit.rows_read, replace(fit, notes=tuple(notes)))


def _with_graph_as_auxiliary(data: Source, options: Options) -> Options:
    """The graph's other variables are not adjusted for, but they may explain gaps, as a mediator does dropout."""
    if options.graph is None or options.missing == "drop":
        return options
    table = read_columns(data, named_columns(options), options)
    if table.observed(list(table.columns)).all():
        return options
    names, whole = read_present(data, read_graph(options.graph).order, named_columns(options), options)
    used = {column.title for column in table.columns.values()}
    others = (name for name in names if whole[name].title not in used and not whole[name].gaps.all())
    return options.model_copy(update={"auxiliary": (*options.auxiliary, *others)})


def _treats(asked: EffectOptions, table: Table, given: Values) -> torch.Tensor:
    """Mark the patterns of covariates that the policy treats."""
    if isinstance(asked.policy, str):
        condition = parse_condition(asked.policy, table.resolve)
        if text := [name for name in columns_of(condition) if table[name].kind == "text"]:
            raise FormulaError(
                f"a policy compares numbers, but {text[0]!r} is text; write it as {{{text[0]}: value}}"
            )
        observed = {name: torch.from_numpy(table[name].values) for name in columns_of(condition)}
        return evaluate(freeze(condition, observed), given) > 0
    wanted = [
        given[table.resolve(name)] == table[name].encode(value, "policy")
        for name, value in (asked.policy or {}).items()
    ]
    return torch.stack(wanted).all(0)

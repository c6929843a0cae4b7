"""Total effects from fitted equations."""

from dataclasses import replace

import numpy as np
import torch

from chirho_mediation.checks.overlap import overlap_notes
from chirho_mediation.checks.residuals import residual_notes
from chirho_mediation.errors import FormulaError, listing
from chirho_mediation.fitting import fit_model
from chirho_mediation.formula.parse import parse_condition
from chirho_mediation.formula.terms import columns_of
from chirho_mediation.graph.regressions import RegressionPlan
from chirho_mediation.graph.verdicts import Verdict
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.expressions import evaluate, freeze
from chirho_mediation.notes import Note
from chirho_mediation.results.total_effect import TotalEffect
from chirho_mediation.results.wording import scale_sentence
from chirho_mediation.spec.contrast import Arms, choose_arms
from chirho_mediation.spec.other_options import EffectOptions
from chirho_mediation.tables.read import Source
from chirho_mediation.worlds.answer import caveat_notes
from chirho_mediation.worlds.estimate import estimate
from chirho_mediation.worlds.population import Population
from chirho_mediation.worlds.readouts import choose_readouts
from chirho_mediation.worlds.scales import check_scale
from chirho_mediation.worlds.settings import Settings
from chirho_mediation.worlds.summary import Effect
from chirho_mediation.worlds.world import OBSERVED, POLICY, POLICY_COLUMN, Estimand, World, difference


def by_regression(data: Source, asked: EffectOptions, plan: RegressionPlan, verdict: Verdict) -> TotalEffect:
    first = next(name for name in asked.treatment if name not in plan.mediators)
    options = asked.as_options(first).model_copy(
        update={"covariates": tuple(plan.covariates), "mediators": tuple(plan.mediators)}
    )
    fit = fit_model(data, options, plan=plan)
    roles, table = fit.roles, fit.table
    arms = {name: choose_arms(table[name], asked.as_options(name)) for name in asked.treatment}
    own = arms[first]
    held = [
        {name: table[name].label(getattr(arms[name], arm)) for name in arms if name != first}
        for arm in ("control", "treated")
    ]
    notes = [
        *fit.notes,
        *Settings(fit, options.model_copy(update={"controlled": tuple(filter(None, held))})).notes,
    ]
    form = fit.model.forms[roles.outcome]
    readouts = check_scale(options.scale, form, choose_readouts(form, table[roles.outcome], options))
    # At the front door, the outcome's equation keeps each row's own treatment, which stands for the hidden cause.
    through_door = verdict.strategy == "front door"

    def world(value: float, arm: str) -> World:
        fixed = tuple((name, getattr(arms[name], arm)) for name in arms if name != first)
        return replace(
            World.under(value, roles.modelled, {roles.outcome: OBSERVED} if through_door else {}), fixed=fixed
        )

    control, treated = world(own.control, "control"), world(own.treated, "treated")
    total, uncertain = (
        difference("te", "total effect", "Y(1) - Y(0)", treated, control),
        options.average_over == "population",
    )
    everyone = Population(fit, uncertain, with_treatment=through_door)
    asks: list[tuple[list[Estimand], Population]] = [([total], everyone)]
    on_treated = replace(
        total, key="ett", title="effect on the treated", definition="Y(1) - Y(0), given treatment 1"
    )
    if len(arms) == 1 and np.count_nonzero(table[first].values == own.treated) > 1:
        asks.append(
            (
                [on_treated],
                Population(fit, uncertain, among={first: own.treated}, with_treatment=through_door),
            )
        )
    elif len(arms) == 1 and not roles.covariates:
        asks.append(([on_treated], Population(fit, uncertain, at={first: own.treated})))
    elif len(arms) == 1:
        notes.append(
            Note("no_ett", f"No rows have {first} = {own.treated:g}, so there is no effect on the treated.")
        )
    if asked.policy is not None:
        everyone.given[POLICY_COLUMN] = _policy(asked, fit, everyone, own)
        asks[0][0].append(
            difference(
                "te[policy]", "effect of the policy", "Y(policy) - Y(0)", world(POLICY, "control"), control
            )
        )

    found: list[Effect] = []
    for estimands, population in asks:
        for readout, effects, _ in estimate(fit, options, estimands, readouts, population, control):
            found += [effect.tagged(readout.tag) for effect in effects]
    sides = [
        listing(f"{name} = {table[name].label(getattr(arms[name], arm))}" for name in arms)
        for arm in ("treated", "control")
    ]
    heading = (
        f"Effect of {sides[0]} against {sides[1]} on {roles.outcome}. {scale_sentence(options, readouts)}"
    )
    notes += [
        *caveat_notes(found),
        *(overlap_notes(fit, own) if own.control != own.treated else ()),
        *residual_notes(fit),
    ]
    rows, by_key = (fit.rows_read, len(table)), {effect.key: effect for effect in found}
    return TotalEffect(
        heading, by_key, options.level, verdict, rows, tuple(notes), fit, own if len(arms) == 1 else None
    )


def _policy(asked: EffectOptions, fit: Fit, population: Population, arms: Arms) -> torch.Tensor:
    """The treatment that the policy gives each pattern of covariates."""
    table, given = fit.table, population.given
    if isinstance(asked.policy, str):
        condition = parse_condition(asked.policy, table.resolve)
        if text := [name for name in columns_of(condition) if table[name].kind == "text"]:
            raise FormulaError(
                f"a policy compares numbers, but {text[0]!r} is text; write it as {{{text[0]}: value}}"
            )
        observed = {name: torch.from_numpy(table[name].values) for name in columns_of(condition)}
        treats = evaluate(freeze(condition, observed), given) > 0
    else:
        wanted = [
            given[table.resolve(name)] == table[name].encode(value, "policy")
            for name, value in (asked.policy or {}).items()
        ]
        treats = torch.stack(wanted).all(0)
    return torch.full_like(given[fit.roles.treatment], arms.treated).where(treats, arms.control)

"""Effects if a variable is measured with error, given its reliability. It becomes a latent variable with one item."""

from collections.abc import Mapping
from dataclasses import replace
from math import sqrt

import numpy as np

from chirho_mediation.checks.sensitivity.named_mediator import named_mediator
from chirho_mediation.checks.sensitivity.unexplained import linear_residuals
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.query import Outline
from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.estimators.answer import split_under
from chirho_mediation.estimators.structural.assembly import Assembled, with_latent_causes
from chirho_mediation.estimators.structural.fitting import fit_assembled, reassembled, study_behind
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.equation import site_prefix
from chirho_mediation.model.families import Gaussian
from chirho_mediation.model.items import ItemPlan
from chirho_mediation.model.measurement import Item, with_items
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.numerics.regressions import sampled_rows
from chirho_mediation.study.question import Question
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table

# The error variance may be at most these shares of a variable's residual variance. Any more would leave the true
# variable almost no variation of its own.
MAX_ERROR_GIVEN_PREDICTORS = 0.9  # given the other columns but the outcome
MAX_ERROR_GIVEN_OUTCOME = 0.85  # given the outcome too
MAX_REGRESSION_ROWS = 20_000


def stated_reliabilities(outline: Outline, question: Question) -> dict[str, float]:
    """Return each variable concerned with its reliability, or refuse."""
    table = outline.table
    roles = outline.roles
    given = question.reliability
    if isinstance(given, dict):
        stated = {table.resolve(name): value for name, value in given.items()}
    else:
        stated = {named_mediator(outline, None, "as reliability={mediator: value}"): given or 1.0}
    for name in stated:
        if name not in roles.columns:
            raise OptionError(f"reliability names {name!r}; {suggestion(name, roles.columns, 'variables')}")
        if len(roles.latent.get(name, ())) > 1:
            raise OptionError(
                f"the items of {name!r} tell its reliability, so it cannot be stated; see loadings()"
            )
        kind = _not_gaussian(name, outline)
        if kind:
            raise OptionError(f"reliability is for gaussian variables, and {name!r} is {kind}")
    return stated


def _not_gaussian(name: str, outline: Outline) -> str:
    """Say what the variable is instead, or return "" if it can be taken as gaussian."""
    equations = outline.model.equations
    column = outline.table[name]
    if name in equations:
        return "" if equations[name].link == "identity" else equations[name].family_name
    by_level = any(f.levels and f.columns == (name,) for e in equations.values() for f in e.factors)
    by_arm = name == outline.roles.treatment and any(e.arms or e.point_masses for e in equations.values())
    return "taken by level" if by_level or by_arm or len(column.distinct) <= 2 else ""


def reliability_effects(fit: Fit, question: Question) -> list[Effect]:
    """There are none for a latent variable with one item, which was fitted with its reliability."""
    stated = stated_reliabilities(Outline.of(fit), question)
    of_measured = {name: value for name, value in stated.items() if name not in fit.roles.latent}
    if not of_measured:
        return []
    with_error = {name: value for name, value in of_measured.items() if value < 1}
    if with_error:
        assembled = reassembled(fit, study_behind(fit))
        fit = fit_assembled(with_measurement_error(assembled, with_error), fit.draws)
    tag = f"reliability={','.join(f'{value:g}' for value in stated.values())}"
    return [effect.tagged("reliability", tag) for effect in split_under(fit, question)]


def with_measurement_error(assembled: Assembled, reliabilities: Mapping[str, float]) -> Assembled:
    """Make each of these variables latent, with its column as its one item."""
    analysis, measured, data, model = assembled
    item_of = {name: site_prefix(name, measured.table.columns) + "measured" for name in reliabilities}

    def with_items_and_scores(table: Table) -> Table:
        for name, item in item_of.items():
            column = table[name]
            score = np.nan_to_num(column.values, nan=np.nanmean(column.values))
            table = table.with_column(replace(column, name=item)).with_column(replace(column, values=score))
        return table

    roles = replace(
        measured.roles, latent=measured.roles.latent | {name: (item,) for name, item in item_of.items()}
    )
    # What was filled of a variable is now part of its item.
    filled = {item_of.get(name, name): gaps for name, gaps in measured.filled.items()}
    study = replace(measured.with_tables(with_items_and_scores), roles=roles, filled=filled)
    plans: dict[str, list[ItemPlan]] = {name: [] for name in roles.latent}
    for name, reliability in reliabilities.items():
        plans[name] = [_item(measured.table, measured.roles, name, item_of[name], reliability)]

    data = Dataset.of(study.table, study.sampling, data.device)
    # The equations of latent causes read one another, so they are made again.
    kept = [node for node in model.nodes.values() if not node.equation.for_gaps or isinstance(node, Item)]
    with isolated():
        model = with_latent_causes(StructuralModel(roles.treatment, kept), roles, study.table, data)
        model = with_items(model, plans, study.table, data, analysis.stated)
    return Assembled(analysis, study, data, model)


def _item(table: Table, roles: Roles, name: str, item: str, reliability: float) -> ItemPlan:
    """Plan the one item that measures the variable, or refuse a reliability that the data rule out.

    Measurement error can only weaken a relation, so a strong one shows that there is little of it.
    """
    values = table[name].values
    variance = float(np.nanvar(values, ddof=1))
    rows = sampled_rows(table.observed(roles.columns), MAX_REGRESSION_ROWS)

    def share_left_by(names: list[str]) -> float:
        return float(np.var(linear_residuals(table, name, names, rows))) / variance

    others = [other for other in roles.columns if other != name]
    unexplained = share_left_by([other for other in others if other != roles.outcome])
    if 1 - reliability > MAX_ERROR_GIVEN_PREDICTORS * unexplained:
        raise OptionError(
            f"a reliability of {reliability:g} leaves {name!r} next to no true variation beyond its predictors, which "
            f"explain {1 - unexplained:.0%} of it; the reliability must be well above that share"
        )
    least_reliability = 1 - MAX_ERROR_GIVEN_OUTCOME * share_left_by(others)
    if reliability < least_reliability:
        raise OptionError(
            f"a reliability of {reliability:g} would make the true {name!r} all but fix the outcome; "
            f"these data allow {np.ceil(100 * least_reliability) / 100:g} or more"
        )
    true_sd = sqrt(variance * reliability)
    error_sd = sqrt(variance * (1 - reliability))
    return ItemPlan(item, Gaussian, "identity", float(np.nanmean(values)), true_sd, error_sd)

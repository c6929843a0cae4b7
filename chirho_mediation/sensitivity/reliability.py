"""Effects if a variable is measured with error, given its reliability. It becomes a latent variable with one item."""

from dataclasses import replace

import numpy as np

from chirho_mediation.assembly import Assembled, with_latent_causes
from chirho_mediation.classical import linear, some_rows, with_constant
from chirho_mediation.equations.items import ItemPlan, own_reliability
from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.families import Gaussian
from chirho_mediation.fitting import fit_assembled, study_behind
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.equation import site_prefix
from chirho_mediation.model.measurement import Item, with_items
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.sensitivity.refit import check_refit, named_mediator, split_under
from chirho_mediation.spec.options import Question
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table
from chirho_mediation.worlds.query import Outline
from chirho_mediation.worlds.summary import Effect

MAX_ERROR = 0.9  # of the variance that the other variables leave


def stated_reliabilities(outline: Outline, question: Question) -> dict[str, float]:
    """Return each variable concerned with its reliability, or refuse."""
    check_refit(outline, "reliability")
    table, roles, model, _ = outline
    if model.cluster_effects or set(model.given) - set(roles.covariates):
        raise OptionError("reliability cannot go with cluster effects or cluster means")
    given = question.reliability
    stated = (
        {table.resolve(name): value for name, value in given.items()}
        if isinstance(given, dict)
        else {named_mediator(outline, None, "as reliability={mediator: value}"): given or 1.0}
    )
    for name in stated:
        if name not in roles.columns:
            raise OptionError(f"reliability names {name!r}; {suggestion(name, roles.columns, 'variables')}")
        if len(roles.latent.get(name, ())) > 1:
            raise OptionError(
                f"the items of {name!r} tell its reliability, so it cannot be stated; see loadings()"
            )
        if kind := _not_gaussian(name, outline):
            raise OptionError(f"reliability is for gaussian variables, and {name!r} is {kind}")
    return stated


def _not_gaussian(name: str, outline: Outline) -> str:
    equations, column = outline.model.equations, outline.table[name]
    if name in equations:
        return "" if equations[name].link == "identity" else equations[name].family_name
    by_level = any(f.levels and f.columns == (name,) for e in equations.values() for f in e.factors)
    by_arm = name == outline.roles.treatment and any(e.arms or e.point_masses for e in equations.values())
    return "taken by level" * (by_level or by_arm or len(column.distinct) <= 2)


def reliability_effects(fit: Fit, question: Question) -> list[Effect]:
    """There are none for a latent variable with one item, at the reliability with which it was fitted."""
    stated = stated_reliabilities(Outline.of(fit), question)
    new = {
        name: value
        for name, value in stated.items()
        if name not in fit.roles.latent or value != own_reliability(name, fit.table, fit.roles, fit.options)
    }
    if not new:
        return []
    noisy = {name: value for name, value in new.items() if value < 1 or name in fit.roles.latent}
    return [
        effect.tagged("reliability", f"reliability={','.join(f'{value:g}' for value in stated.values())}")
        for effect in split_under(_corrected(fit, noisy) if noisy else fit, question)
    ]


def _corrected(fit: Fit, reliabilities: dict[str, float]) -> Fit:
    items = {
        name: fit.roles.latent.get(name, (site_prefix(name, fit.table.columns) + "measured",))
        for name in reliabilities
    }
    roles = replace(fit.roles, latent=fit.roles.latent | items)

    def measuring(table: Table) -> Table:
        for name in items.keys() - fit.roles.latent.keys():
            column = table[name]
            score = replace(column, values=np.nan_to_num(column.values, nan=np.nanmean(column.values)))
            table = table.with_column(replace(column, name=items[name][0])).with_column(score)
        return table

    study = replace(study_behind(fit), roles=roles)
    measured = study.table
    study = study.with_tables(measuring)
    first = study.table
    # What was filled of a variable is now part of its item.
    study = replace(study, filled={items.get(name, (name,))[0]: gaps for name, gaps in study.filled.items()})
    plans = {
        name: [_item(measured, fit.roles, name, first[items[name][0]].values, items[name][0], r)]
        for name, r in reliabilities.items()
    }
    with isolated():
        data = Dataset.of(first, fit.sampling, fit.device)
        # The equations of latent causes read one another, so they are made again.
        kept = [
            node for node in fit.model.nodes.values() if not node.equation.for_gaps or isinstance(node, Item)
        ]
        model = with_latent_causes(StructuralModel(roles.treatment, kept), roles, first, data)
        model = with_items(
            model, {name: plans.get(name, ()) for name in roles.latent}, first, data, fit.options
        )
        return fit_assembled(Assembled(study, data, model, earlier=fit.draws))


def _item(
    table: Table, roles: Roles, name: str, values: np.ndarray, item: str, reliability: float
) -> ItemPlan:
    """Error can only weaken a relation, so a strong one shows that there is little of it."""
    variance = float(np.nanvar(values, ddof=1))
    rows = some_rows(table.observed(roles.columns) & ~np.isnan(values), 20_000)

    def left_by(names: list[str]) -> float:
        x = with_constant(coded(table, names, rows))
        return float(np.var(values[rows] - x @ linear(x, values[rows], np.ones(len(rows))))) / variance

    others = [other for other in roles.columns if other != name]
    if 1 - reliability > MAX_ERROR * (left := left_by([other for other in others if other != roles.outcome])):
        raise OptionError(
            f"a reliability of {reliability:g} leaves {name!r} next to no true variation beyond its predictors, which "
            f"explain {1 - left:.0%} of it; the reliability must be well above that share"
        )
    if reliability < (least := 1 - 0.85 * left_by(others)):
        raise OptionError(
            f"a reliability of {reliability:g} would make the true {name!r} all but fix the outcome; "
            f"these data allow {np.ceil(100 * least) / 100:g} or more"
        )
    sds = np.sqrt(variance * np.array([reliability, max(1 - reliability, 1e-6)]))
    return ItemPlan(item, Gaussian, "identity", float(np.nanmean(values)), *sds.tolist())

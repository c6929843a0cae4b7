"""From an analysis to its structural model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import NamedTuple

from chirho_mediation.defaults.equations.cluster_means import treats_whole_clusters
from chirho_mediation.defaults.equations.latent_causes import latent_cause_plans
from chirho_mediation.defaults.filling.copies import COSTLY_COPIES, filled, left_open
from chirho_mediation.inference.devices import choose_device, tensor_work
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.build import build_equation, build_nodes
from chirho_mediation.model.cluster_effects import link_effects
from chirho_mediation.model.cluster_nodes import with_known_intercepts, with_moving_means
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.domains import check_domains
from chirho_mediation.model.equation_plan import EquationPlan, with_cluster_means
from chirho_mediation.model.items import item_plans
from chirho_mediation.model.measurement import with_items
from chirho_mediation.model.node import Node
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.study.clusters import Mean, means_of
from chirho_mediation.study.formula.terms import is_plain_mean
from chirho_mediation.study.imputations import restacked
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table


class Assembled(NamedTuple):
    """An analysis that is ready to fit."""

    analysis: Analysis
    study: Study  # its gaps are filled, and its tables also have the columns that the model computes
    data: Dataset  # of its first table
    model: StructuralModel


def assemble(analysis: Analysis) -> Assembled:
    """Fill the gaps, and turn the equations into nodes."""
    plans = analysis.equations
    roles = analysis.roles
    study = filled(analysis.study, analysis.settings, plans, coded_on=analysis.chosen_on)
    study = with_cluster_means(study, plans)
    work = tensor_work(plans, len(study.table), analysis.settings.draws)
    device = choose_device(analysis.settings.device, work)
    data = Dataset.of(study.table, study.sampling, device)
    means = cluster_means_in(plans, study.table)
    # A user's imputations may have levels that the first lacks.
    coded_on = restacked(study.tables) if study.imputation else study.table
    correlated = analysis.stated.cluster_effects == "correlated"
    if means and treats_whole_clusters(roles, study.table):
        plans = tuple(map(_with_intercepts_last, plans))
    nodes = _nodes(plans, roles, coded_on, data, means, correlated)
    study, nodes = with_cluster_columns(study, nodes, means)
    model = StructuralModel(roles.treatment, nodes, roles.cluster)
    model = with_latent_causes(model, roles, study.table, data)
    if roles.latent:
        model = with_items(model, item_plans(analysis, study.table), study.table, data, analysis.stated)
    return Assembled(analysis, study, data, model)


def _with_intercepts_last(plan: EquationPlan) -> EquationPlan:
    """A moving mean's slope takes the place of the correlation of two intercepts, given the effects before them.

    With the slopes first, what the intercepts share through those, as in a growth study, is not taken for that path.
    """
    varying = tuple(
        part._replace(terms=tuple(sorted(part.terms, key=lambda term: not term)))
        for part in plan.formula.varying
    )
    return replace(plan, formula=replace(plan.formula, varying=varying))


def assemble_module(analysis: Analysis) -> Assembled:
    """The same for the sites of a user's module."""
    roles = analysis.roles
    model = StructuralModel(roles.treatment, analysis.sites, roles.cluster)
    if model.is_network:
        study = filled(analysis.study, analysis.settings, max_copies=COSTLY_COPIES)
    else:
        # Only the module knows how its own variables go together, so its likelihood integrates their gaps out.
        study = filled(analysis.study, analysis.settings, unfilled=left_open(roles, model.nodes))
    data = Dataset.of(study.table, study.sampling, analysis.sites[0].shared.program.device)
    return Assembled(analysis, study, data, with_latent_causes(model, roles, study.table, data))


def cluster_means_in(plans: Sequence[EquationPlan], table: Table) -> list[Mean]:
    calls = dict.fromkeys(call for plan in plans for call in plan.formula.means if is_plain_mean(call))
    return list(dict.fromkeys(mean for call in calls for mean in means_of(call, table)))


def with_cluster_columns(study: Study, nodes: list[Node], means: Sequence[Mean]) -> tuple[Study, list[Node]]:
    """Add the nodes that cluster means call for in the worlds, and to each table the columns that those read."""
    roles = study.roles
    clusters = study.sampling.clusters
    if not means or clusters is None:
        return study, nodes
    complete = with_moving_means if treats_whole_clusters(roles, study.table) else with_known_intercepts

    def with_columns(table: Table) -> Table:
        _, columns = complete(nodes, means, roles, table, clusters)
        return reduce(Table.with_column, columns, table)

    completed_study = study.with_tables(with_columns)
    completed_nodes, _ = complete(nodes, means, roles, study.table, clusters)
    return completed_study, completed_nodes


def with_latent_causes(model: StructuralModel, roles: Roles, table: Table, data: Dataset) -> StructuralModel:
    """Give an equation to each latent treatment or covariate that lacks one."""
    factors = (factor for equation in model.equations.values() for factor in equation.factors)
    by_level = {
        factor.columns[0] for factor in factors if factor.levels and table[factor.columns[0]].kind == "number"
    }
    plans = latent_cause_plans(roles, by_level, model.nodes)
    if not plans:
        return model
    nodes = [*_nodes(plans, roles, table, data), *model.nodes.values()]
    return StructuralModel(model.treatment, nodes, model.cluster)


def _nodes(
    plans: Sequence[EquationPlan],
    roles: Roles,
    table: Table,
    data: Dataset,
    means: Sequence[Mean] = (),
    correlated: bool = True,
) -> list[Node]:
    """`correlated` says whether the cluster effects of different equations may go together."""
    equations = {plan.column: build_equation(plan, roles.treatment, table) for plan in plans}
    check_domains(equations, table)
    averaged_columns = {mean.name: mean.of for mean in means}
    linked, latents = link_effects(list(equations.values()), averaged_columns, roles.cluster, correlated)
    return build_nodes(plans, linked, latents, table, data)

"""From a study to its structural model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from types import MappingProxyType
from typing import NamedTuple

import torch

from chirho_mediation.equations.cluster_means import treats_whole_clusters
from chirho_mediation.equations.items import item_plans
from chirho_mediation.equations.latent_causes import latent_cause_plans
from chirho_mediation.equations.plan import EquationPlan, omission_notes, plan_equations
from chirho_mediation.equations.side_by_side import could_stand_side_by_side, suit_the_outcome
from chirho_mediation.families.gaussian import Gaussian
from chirho_mediation.filling.copies import COSTLY_COPIES, filled, for_choosing_terms, left_open, to_fill
from chirho_mediation.model.build import build_equation, build_nodes
from chirho_mediation.model.cluster_effects import link_effects
from chirho_mediation.model.cluster_nodes import with_known_intercepts, with_moving_means
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.domains import check_domains
from chirho_mediation.model.measurement import with_items
from chirho_mediation.model.node import Node, Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.nodes import module_nodes
from chirho_mediation.model.user.program import Program
from chirho_mediation.notes import Note
from chirho_mediation.selection.bands import with_bands
from chirho_mediation.selection.clusters import with_covariate_means
from chirho_mediation.selection.flexible import Selection
from chirho_mediation.selection.mediators import shape_matters
from chirho_mediation.spec.clusters import Mean, means_of, with_means
from chirho_mediation.spec.imputations import restacked
from chirho_mediation.spec.roles import Roles
from chirho_mediation.study import Study
from chirho_mediation.tables.column import Table


class Assembled(NamedTuple):
    study: Study  # its tables also have the columns that the model computes
    data: Dataset  # of its first table
    model: StructuralModel
    notes: Sequence[Note] = ()
    earlier: Parameters = MappingProxyType({})  # draws that say where a fit may start


def assemble(
    study: Study, device: torch.device, program: Program | None = None, point_masses: bool = True
) -> Assembled:
    """Without `point_masses`, each equation also describes the arms in which its variable has one value."""
    options = study.options
    if program:
        nodes, roles, notes = module_nodes(program, study.roles, study.table, options, device)
        model = StructuralModel(roles.treatment, nodes, roles.cluster)
        # Only the module knows how its own variables go together, so its likelihood integrates their gaps out.
        open_ = left_open(roles, () if model.is_network else model.nodes)
        study = filled(
            replace(study, roles=roles), open_=open_, most=COSTLY_COPIES if model.is_network else None
        )
        data = Dataset.of(study.table, study.sampling, device)
        return Assembled(study, data, with_latent_causes(model, roles, study.table, data), notes)
    first, plans, notes = planned(study)
    if not point_masses:
        plans = [replace(plan, point_masses=()) for plan in plans]
    roles = first.roles
    study = filled(replace(study, roles=roles), plans, coded_on=first.table)
    study = _with_means(study, plans)
    data = Dataset.of(study.table, study.sampling, device)
    means = means_in(plans, study.table)
    # A user's imputations may have levels that the first lacks.
    coded_on = restacked(study.tables) if options.imputation else study.table
    nodes = _nodes(plans, roles, coded_on, data, means, options.cluster_effects == "correlated")
    study, nodes = with_cluster_columns(study, nodes, means)
    model = with_latent_causes(
        StructuralModel(roles.treatment, nodes, roles.cluster), roles, study.table, data
    )
    if roles.latent:
        model = with_items(model, item_plans(study.table, roles, options), study.table, data, options)
    return Assembled(study, data, model, notes)


def means_in(plans: Sequence[EquationPlan], table: Table) -> list[Mean]:
    calls = dict.fromkeys(call for plan in plans for call in plan.formula.means)
    return list(dict.fromkeys(mean for call in calls for mean in means_of(call, table)))


def with_cluster_columns(study: Study, nodes: list[Node], means: Sequence[Mean]) -> tuple[Study, list[Node]]:
    """Add the nodes that cluster means call for in the worlds, and to each table the columns that those read."""
    roles, clusters = study.roles, study.sampling.clusters
    if not means or clusters is None:
        return study, nodes
    complete = with_moving_means if treats_whole_clusters(roles, study.table) else with_known_intercepts

    def with_columns(table: Table) -> Table:
        return reduce(Table.with_column, complete(nodes, means, roles, table, clusters)[1], table)

    return study.with_tables(with_columns), complete(nodes, means, roles, study.table, clusters)[0]


def planned(study: Study) -> tuple[Study, Sequence[EquationPlan], list[Note]]:
    """Choose the equations. Also return the study on which that was done."""
    study = for_choosing_terms(study)
    if could_stand_side_by_side(study.options, study.roles, study.table):
        roles = replace(study.roles, side_by_side=True)
        if suit_the_outcome(plan_equations(study.options, roles, study.table), roles):
            found = _planned(replace(study, roles=roles))
            if suit_the_outcome(found[1], roles):
                return found
    return _planned(replace(study, roles=replace(study.roles, side_by_side=False)))


def filled_for_learners(study: Study) -> Study:
    """An estimator with no equations has its gaps filled to suit the terms that default equations would take."""
    if not to_fill(study.table, study.roles, left_open(study.roles)):
        return study
    options = study.options.model_copy(update={"cluster": None})
    first, plans, _ = planned(replace(study, options=options, roles=replace(study.roles, cluster=None)))
    return filled(study, plans, coded_on=first.table, most=COSTLY_COPIES)


def _planned(study: Study) -> tuple[Study, Sequence[EquationPlan], list[Note]]:
    options, roles, sampling = study.options, study.roles, study.sampling
    plans: Sequence[EquationPlan] = plan_equations(options, roles, study.table)
    notes = [] if roles.predictors else omission_notes(options, plans, study.table)
    study = _with_means(study, plans)
    if not options.flexible:
        return study, plans, notes
    plans, reasons = with_covariate_means(plans, options, roles, study.table, sampling)
    table = (study := _with_means(study, plans)).table
    plans, added = Selection(plans, options, roles, table, sampling, reasons).choose()
    if roles.stand_ins:
        return study, plans, [*notes, *added]
    if roles.side_by_side:  # so many tables of residuals are worth their cost only where they matter
        plans = [
            replace(
                p,
                observed_noise=p.observed_noise
                and (p.family is not Gaussian or shape_matters(p.column, plans[-1:])),
            )
            for p in plans
        ]
    plans = with_bands(plans, roles.treatment, table, sampling)
    return study, plans, [*notes, *added]


def _with_means(study: Study, plans: Sequence[EquationPlan]) -> Study:
    calls = dict.fromkeys(call for plan in plans for call in plan.formula.means)
    return study.with_tables(
        lambda table: with_means(table, calls, study.sampling.clusters, list(study.gaps))
    )


def with_latent_causes(model: StructuralModel, roles: Roles, table: Table, data: Dataset) -> StructuralModel:
    """Give an equation to each latent treatment or covariate that lacks one."""
    factors = (factor for equation in model.equations.values() for factor in equation.factors)
    by_level = {
        factor.columns[0] for factor in factors if factor.levels and table[factor.columns[0]].kind == "number"
    }
    plans = latent_cause_plans(roles, by_level, model.nodes)
    if not plans:
        return model
    return StructuralModel(
        model.treatment, [*_nodes(plans, roles, table, data), *model.nodes.values()], model.cluster
    )


def _nodes(
    plans: Sequence[EquationPlan],
    roles: Roles,
    table: Table,
    data: Dataset,
    means: Sequence[Mean] = (),
    across: bool = True,
) -> list[Node]:
    equations = {plan.column: build_equation(plan, roles.treatment, table) for plan in plans}
    check_domains(equations, table)
    linked, latents = link_effects(
        list(equations.values()), {m.name: m.of for m in means}, roles.cluster, across
    )
    return build_nodes(plans, linked, latents, table, data)

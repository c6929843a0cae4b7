"""From a study to its structural model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from types import MappingProxyType
from typing import NamedTuple

import torch

from chirho_mediation.equations.cluster_means import treats_whole_clusters
from chirho_mediation.equations.for_gaps import gap_equations
from chirho_mediation.equations.items import item_plans
from chirho_mediation.equations.plan import EquationPlan, omission_notes, plan_equations
from chirho_mediation.equations.side_by_side import could_stand_side_by_side, suit_the_outcome
from chirho_mediation.families.gaussian import Gaussian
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
from chirho_mediation.model.user.site import SiteNode
from chirho_mediation.notes import Note
from chirho_mediation.selection.bands import with_bands
from chirho_mediation.selection.clusters import with_covariate_means
from chirho_mediation.selection.flexible import Selection
from chirho_mediation.selection.gaps import flexible_gap_plans, with_mixtures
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
    means: Sequence[Mean] = ()
    earlier: Parameters = MappingProxyType({})  # draws that say where a fit may start


def assemble(
    study: Study, device: torch.device, program: Program | None = None, point_masses: bool = True
) -> Assembled:
    """Without `point_masses`, each equation also describes the arms in which its variable has one value."""
    options, roles, means = study.options, study.roles, list[Mean]()
    if program:
        data = Dataset.of(study.table, study.sampling, device)
        nodes, roles, notes = module_nodes(program, roles, study.table, options, device)
        study = replace(study, roles=roles)
    else:
        study, plans, notes = planned(study)
        if not point_masses:
            plans = [replace(plan, point_masses=()) for plan in plans]
        data = Dataset.of(study.table, study.sampling, device)
        calls = dict.fromkeys(call for plan in plans for call in plan.formula.means)
        means = list(dict.fromkeys(mean for call in calls for mean in means_of(call, study.table)))
        nodes = _nodes(
            plans, roles, restacked(study.tables), data, means, options.cluster_effects == "correlated"
        )
    if means and study.sampling.clusters is not None:
        complete = with_moving_means if treats_whole_clusters(roles, study.table) else with_known_intercepts
        nodes, columns = complete(nodes, means, roles, study.table, study.sampling.clusters)
        study = study.with_tables(lambda table: reduce(Table.with_column, columns, table))
    model = StructuralModel(roles.treatment, nodes, roles.cluster)
    model = model if model.is_network else with_gap_nodes(model, roles, study.table, data, options.flexible)
    if roles.latent and not program:
        model = with_items(model, item_plans(study.table, roles, options), study.table, data, options)
    return Assembled(study, data, model, notes, means)


def planned(study: Study) -> tuple[Study, Sequence[EquationPlan], list[Note]]:
    if could_stand_side_by_side(study.options, study.roles, study.table):
        roles = replace(study.roles, side_by_side=True)
        if suit_the_outcome(plan_equations(study.options, roles, study.table), roles):
            found = _planned(replace(study, roles=roles))
            if suit_the_outcome(found[1], roles):
                return found
    return _planned(replace(study, roles=replace(study.roles, side_by_side=False)))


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
    normal = [table.resolve(name) for name, e in options.equations.items() if e.noise == "normal"]
    normal += roles.latent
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
    plans = with_bands(with_mixtures(plans, roles, table, sampling, normal), roles.treatment, table, sampling)
    return study, plans, [*notes, *added]


def _with_means(study: Study, plans: Sequence[EquationPlan]) -> Study:
    calls = dict.fromkeys(call for plan in plans for call in plan.formula.means)
    return study.with_tables(
        lambda table: with_means(table, calls, study.sampling.clusters, list(study.gaps))
    )


def with_gap_nodes(
    model: StructuralModel, roles: Roles, table: Table, data: Dataset, flexible: bool
) -> StructuralModel:
    """Add the nodes that only model gaps, where the model lacks them."""
    factors = [factor for equation in model.equations.values() for factor in equation.factors]
    by_level = {
        factor.columns[0] for factor in factors if factor.levels and table[factor.columns[0]].kind == "number"
    }
    made, own = [], [name for name, node in model.nodes.items() if isinstance(node, SiteNode)]
    for some in gap_equations(roles, table, [factor.expression for factor in factors], by_level, own):
        plans = [plan for plan in some if plan.column not in model.nodes]
        plans = flexible_gap_plans(plans, table, data.sampling) if flexible and plans else plans
        made.append(_nodes(plans, roles, table, data))
    before, after = made
    return (
        StructuralModel(model.treatment, [*before, *model.nodes.values(), *after], model.cluster)
        if before or after
        else model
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

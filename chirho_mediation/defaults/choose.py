"""Giving an analysis its equations."""

from collections.abc import Sequence
from dataclasses import replace

from chirho_mediation.defaults.equations.plan import omission_notes, plan_equations
from chirho_mediation.defaults.equations.side_by_side import could_stand_side_by_side, suit_the_outcome
from chirho_mediation.defaults.filling.copies import for_choosing_terms
from chirho_mediation.defaults.terms.bands import with_bands
from chirho_mediation.defaults.terms.cluster_terms import with_cluster_terms
from chirho_mediation.defaults.terms.flexible import Selection
from chirho_mediation.defaults.terms.mediators import shape_matters
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan, with_cluster_means
from chirho_mediation.model.families.gaussian import Gaussian
from chirho_mediation.study.study import Study


def with_equations(analysis: Analysis, averages: bool = True) -> Analysis:
    """Fill in what the user left out, and add the terms that the data call for.

    If the estimator `averages` over terms, some of them are optional.
    """
    complete = replace(analysis, study=for_choosing_terms(analysis))
    chosen = _side_by_side(complete, averages) or _chosen(complete.with_roles(side_by_side=False), averages)
    return replace(
        analysis.with_study(roles=chosen.roles),
        equations=chosen.equations,
        reasons=chosen.reasons,
        chosen_on=chosen.table,
        notes=chosen.notes,
    )


def _side_by_side(analysis: Analysis, averages: bool) -> Analysis | None:
    if not could_stand_side_by_side(analysis):
        return None
    analysis = analysis.with_roles(side_by_side=True)
    if not suit_the_outcome(plan_equations(analysis), analysis.roles):
        return None
    chosen = _chosen(analysis, averages)
    return chosen if suit_the_outcome(chosen.equations, chosen.roles) else None


def _chosen(analysis: Analysis, averages: bool) -> Analysis:
    """Its table gains the cluster means that the equations read."""
    plans = plan_equations(analysis)
    notes = (*analysis.notes, *omission_notes(analysis, plans))
    study = with_cluster_means(analysis.study, plans)
    if not analysis.stated.flexible:
        return replace(analysis, study=study, equations=plans, notes=notes)

    with_means, reasons = with_cluster_terms(replace(analysis, study=study, equations=plans))
    study = with_cluster_means(study, with_means)
    analysis = replace(analysis, study=study, equations=tuple(with_means))
    selection = Selection(analysis, averages)
    selection.choose()
    plans = tuple(selection.plans.values())
    if not study.roles.placeholders:
        plans = _with_noise_tables(plans, study)
    notes += tuple(selection.notes)
    return replace(analysis, equations=plans, reasons=(*reasons, *selection.reasons), notes=notes)


def _with_noise_tables(plans: Sequence[EquationPlan], study: Study) -> tuple[EquationPlan, ...]:
    if study.roles.side_by_side:  # so many tables of residuals are worth their cost only where they matter
        outcome = plans[-1:]
        plans = [
            plan
            if plan.family is not Gaussian or shape_matters(plan.column, outcome)
            else replace(plan, observed_noise=False)
            for plan in plans
        ]
    return tuple(with_bands(plans, study.roles.treatment, study.table, study.sampling))

"""The family and the noise of a gaussian mediator, where the data or the outcome's terms call for others."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from chirho_mediation.defaults.equations.plan import arms_can_differ
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.skew import log_origin
from chirho_mediation.model.analysis import Analysis, Restraint
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Categorical, Gaussian, HurdleGamma, LogNormal
from chirho_mediation.model.families.family import Family
from chirho_mediation.numerics.least_squares import by_normal_equations
from chirho_mediation.study.demands import Demands
from chirho_mediation.study.equation_options import EquationOptions
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.tables.column import Column, Table

MIN_SDS_APART = 1.5  # residual sds between the arms' means, beyond which the cross worlds extrapolate
MIN_SCALED_VALUES = 6  # a mediator with fewer distinct values takes neither a log scale nor an unproven curve
MIN_HURDLE_ZEROS = 0.25  # of the rows
MIN_HURDLE_AMOUNTS = 30  # distinct values


def curves_in(plan: EquationPlan, name: str) -> bool:
    return any(
        factor[0] not in ("column", "mean") and name in columns_of(factor) for factor in plan.formula.factors
    )


def shape_matters(name: str, plans: Iterable[EquationPlan]) -> bool:
    """A straight line needs only a mediator's mean. Anything else needs all of its distribution."""
    children = (plan for plan in plans if name in plan.parents)
    return any(child.family is not Gaussian or curves_in(child, name) for child in children)


def _family_may_change(plan: EquationPlan, analysis: Analysis) -> bool:
    is_open = plan.default_family and analysis.restraint < Restraint.OWN_SCALES
    return is_open and plan.family in (Gaussian, LogNormal) and not (plan.per_cluster or plan.point_masses)


def _has_a_scale(sample: Sample) -> bool:
    column = sample.whole[sample.plan.column]
    has_values_enough = not column.levels and len(column.distinct) >= MIN_SCALED_VALUES
    return has_values_enough and sample.is_usable and not sample.plan.point_masses


def can_take_levels(plan: EquationPlan, analysis: Analysis) -> bool:
    """A mediator enters by level only if it takes no other values in any world."""
    return plan.family.traits.has_levels or _family_may_change(plan, analysis)


def with_levels(plan: EquationPlan) -> EquationPlan:
    """Numbers that name kinds have no order."""
    if plan.family.traits.has_levels:
        return plan
    return replace(plan, family=Categorical, origin=0.0, variance_by_arm=False, observed_noise=False)


def _allows_family(demands: Demands, mediator: str, family: type[Family], origin: float) -> bool:
    """The family must produce every value that the question sets the mediator to."""
    least = demands.least_settings.get(mediator, np.inf) - origin
    return not demands.has_reliability and bool(family.supports(np.array([least]))[0])


def on_log_scale(sample: Sample, has_arms: bool, analysis: Analysis) -> EquationPlan | None:
    plan = sample.plan
    name = plan.column
    if not (_family_may_change(plan, analysis) and _has_a_scale(sample)):
        return None
    arm = sample.values.get(analysis.roles.treatment, np.zeros(sample.count))
    if not has_arms:
        arm = 1.0 * (arm > np.median(arm))
    _, x = sample.design(plan.formula)
    least_setting = analysis.demands.least_settings.get(name, np.inf)
    origin = log_origin(sample.values[name], x, arm, least_setting, max(len(analysis.roles.mediators), 1))
    if origin is None or origin >= analysis.table[name].distinct[0]:
        return None
    if not _allows_family(analysis.demands, name, LogNormal, origin):
        return None
    return replace(plan, family=LogNormal, origin=origin)


def with_hurdle(plan: EquationPlan, analysis: Analysis) -> EquationPlan | None:
    """A pile of zeros stays at 0 whatever the covariates are, which no shifted residuals can do."""
    column = analysis.table[plan.column]
    starts_at_zero = column.distinct[0] == 0 and len(column.distinct) > MIN_HURDLE_AMOUNTS
    is_amount = starts_at_zero and plan.family is Gaussian and _family_may_change(plan, analysis)
    if not is_amount or plan.formula.varying or np.mean(column.values[~column.gaps] == 0) < MIN_HURDLE_ZEROS:
        return None
    plan = replace(plan, family=HurdleGamma, variance_by_arm=False, observed_noise=False)
    return plan if _allows_family(analysis.demands, plan.column, HurdleGamma, 0.0) else None


def curve_origin(plan: EquationPlan, analysis: Analysis) -> float | None:
    """Return a value that a mediator stays above in every world, so that a curve can be in its logarithm."""
    traits = (with_hurdle(plan, analysis) or plan).family.traits
    if not traits.positive or plan.point_masses:
        return None
    if not (
        traits.zero_part or plan.family.supports(analysis.table[plan.column].distinct - plan.origin).all()
    ):
        return None  # the values are refused later, by name
    if traits.counts:
        return -1.0
    if traits.zero_part:
        # Zeros need an origin below them. It is rounded, so that it can be written in a formula.
        small_amount = np.quantile(analysis.table[plan.column].distinct, 0.1)
        return -float(f"{small_amount:.4g}")
    return plan.origin


def with_observed_noise(
    plan: EquationPlan, given: EquationOptions, treatment: Column, table: Table
) -> EquationPlan:
    """A curve that we chose must not rest on normal noise that nobody asked for."""
    if plan.family is not Gaussian or given.noise:
        return plan
    by_arm = not (given.variance or plan.point_masses) and treatment.name in plan.formula.columns
    by_arm = by_arm and arms_can_differ(plan.column, plan.formula, treatment, table)
    return replace(plan, observed_noise=True, variance_by_arm=plan.variance_by_arm or by_arm)


def arms_lie_apart(sample: Sample, treatment: str, dose: float | None) -> bool:
    """Whether the cross worlds are an extrapolation. `dose` is the largest contrast, unless there are arms."""
    plan = sample.plan
    if not (_has_a_scale(sample) and plan.family.traits.ordered and treatment in plan.formula.columns):
        return False
    design, x = sample.design(plan.formula)
    y = sample.values[plan.column]
    if plan.family is LogNormal:
        y = np.log(y - plan.origin)
    y = y - y.mean()

    # Code the treatment so that each slope is a difference between arms, or that over the largest contrast.
    arm = sample.values[treatment]
    contrasts = (arm - arm.mean())[None] / dose if dose else 1.0 * (arm == np.unique(arm)[1:, None])
    lacks_treatment = [
        all(treatment not in design.factors[factor].columns for factor, _, _ in product)
        for product in design.products
    ]
    regressors = np.vstack([contrasts, x[lacks_treatment]])
    slopes = by_normal_equations(regressors.T, y)
    widest_difference = np.ptp([0, *slopes[: len(contrasts)]])
    residual_sd = (y - slopes @ regressors).std()
    return bool(widest_difference > MIN_SDS_APART * residual_sd)

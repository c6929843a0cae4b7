"""Score tests of proportional hazards: whether a column's coefficient rises, falls or bends over the periods."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from chirho_mediation.defaults.terms.additions import Addition, by_level, written_factor
from chirho_mediation.defaults.terms.candidates import SIGNIFICANCE
from chirho_mediation.defaults.terms.columns import Columns
from chirho_mediation.defaults.terms.sample import Sample, of_rows
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.defaults.terms.working_model import Response, WorkingModel
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import FlexibleHazard
from chirho_mediation.study.formula.parse import parse_formula

MAX_TIME_VARYING = 4  # columns
MIN_EVENTS_A_TESTED_COLUMN = 5


def proportionality(sample: Sample) -> dict[str, float]:
    """Return a p-value for each column whose hazard ratio is constant, from a Poisson model of rows split by period."""
    plan = sample.plan
    times = sample.plan.times
    if not times or not sample.is_usable or not times.baseline.periods.any():
        return {}
    already_varying = list(times.time_varying.columns) if times.time_varying else []
    if times.arms:
        already_varying.append(times.roles.treatment)
    names = [
        name
        for name in plan.formula.row_level_columns
        if name not in already_varying and len(sample.whole[name].distinct) > 1
    ]
    rows = times.follow_up(sample.whole, sample.rows)
    x = sample.design(plan.formula)[1]
    edges = times.baseline.period_edges
    columns = Columns(sample.whole, sample.rows)
    levels = by_level(plan.formula)
    p_values = {name: list[float]() for name in names}
    for cause in range(1, len(times.causes) + 1):
        exposure = np.array([times.crude_hazard(rows, cause, span) for span in pairwise(edges)])
        # The split table has a line for each period in which a row is at risk.
        period, row = np.nonzero(exposure > 0)
        last_period = np.searchsorted(edges[1:-1], rows.time[row])
        events = 1.0 * ((rows.cause[row] == cause) & (last_period == period))

        # The model has a baseline for each later period and arm, and the effects that already vary with time.
        later = 1.0 * (period == np.arange(1, len(exposure))[:, None])
        in_arm = rows.arm(times.arms)[row] == np.arange(len(times.arms) or 1)[:, None]
        by_arm = (later[:, None] * in_arm).reshape(-1, len(row))
        varying = [
            columns(Addition((name,)), levels)[:, row] * in_period
            for name in already_varying
            for in_period in later
            if name in plan.formula.row_level_columns
        ]
        design = np.vstack([x[:, row], by_arm, *varying])
        if events.sum() >= MIN_EVENTS_A_TESTED_COLUMN * len(design):
            sampling = of_rows(sample.sampling, row)
            weights = sampling.weights_of(np.arange(len(row)))
            response = Response(events, "log", weights, offset=np.log(exposure[period, row]))
            model = WorkingModel(response, design, sampling)
            # Each column is tested by its products with a line and a parabola in the period.
            trend = np.array([period, period**2], dtype=float)[: len(later)]
            for name in names:
                group = (trend[:, None] * columns(Addition((name,)), levels)[:, row]).reshape(1, -1, len(row))
                p_values[name].append(model.test(group).p_value[0])
    # Bonferroni's correction for the causes.
    return {name: min(float(min(p)) * len(p), 1.0) for name, p in p_values.items() if p}


def time_varying_terms(names: Sequence[str], plan: EquationPlan) -> str:
    earlier = [plan.times.time_varying.text] if plan.times and plan.times.time_varying else []
    levels = by_level(plan.formula)
    return " + ".join([*earlier, *(written_factor(name, levels) for name in names)])


def with_time_varying(sample: Sample) -> tuple[EquationPlan, list[str]]:
    """Let the coefficients vary with time where the data say so. Also say why."""
    plan = sample.plan
    times = sample.plan.times
    if not times or plan.family is not FlexibleHazard or times.time_varying:
        return plan, []
    tests = proportionality(sample)
    roles = times.roles
    # Bonferroni's correction is made among the covariates, and apart from that among the mediators.
    mediator_count = len(roles.modelled) - 1 or 1
    significant = []
    for name, p_value in tests.items():
        family_size = len(roles.covariates) if name in roles.covariates else mediator_count
        if p_value * family_size < SIGNIFICANCE:
            significant.append(name)
    taken = sorted(significant, key=tests.__getitem__)[:MAX_TIME_VARYING]
    if not taken:
        return plan, []
    formula = parse_formula(time_varying_terms(taken, plan), plan.column, sample.whole.resolve)
    reasons = [f"a hazard ratio of {name} that varies with time ({p_words(tests[name])})" for name in taken]
    return replace(plan, times=replace(times, time_varying=formula)), reasons

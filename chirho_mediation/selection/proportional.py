"""Score tests of proportional hazards: whether a column's coefficient rises, falls or bends over the periods."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from chirho_mediation.families import FlexibleHazard
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import quote
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.selection.additions import Addition, Columns, by_level
from chirho_mediation.selection.sample import Sample, of_rows
from chirho_mediation.selection.search import p_words
from chirho_mediation.selection.working_model import Response, WorkingModel

USUAL = 0.05
MAX_VARYING = 4  # columns
EVENTS_A_COLUMN = 5


def proportionality(sample: Sample) -> dict[str, float]:
    """Return a p-value for each column whose hazard ratio is constant, from a Poisson model of rows split by period."""
    plan, times = sample.plan, sample.plan.times
    if not times or not sample.is_usable or not times.baseline.periods.any():
        return {}
    held = (
        *(times.time_varying.columns if times.time_varying else ()),
        *[times.roles.treatment] * bool(times.arms),
    )
    names = [
        name for name in plan.formula.own_columns if name not in held and len(sample.whole[name].distinct) > 1
    ]
    rows, x, edges = (
        times.follow_up(sample.whole, sample.rows),
        sample.design(plan.formula)[1],
        times.baseline.period_edges,
    )
    columns, levels, found = (
        Columns(sample.whole, sample.rows),
        by_level(plan.formula),
        {name: list[float]() for name in names},
    )
    for cause in range(1, len(times.causes) + 1):
        spent = np.array([times.crude_hazard(rows, cause, span) for span in pairwise(edges)])
        period, row = np.nonzero(spent > 0)
        events = 1.0 * ((rows.cause[row] == cause) & (np.searchsorted(edges[1:-1], rows.time[row]) == period))
        later = 1.0 * (period == np.arange(1, len(spent))[:, None])
        trend = np.array([period, period**2], dtype=float)[: len(later)]
        by_arm = (
            later[:, None] * (rows.arm(times.arms)[row] == np.arange(len(times.arms) or 1)[:, None])
        ).reshape(-1, len(row))
        varying = [
            columns(Addition((name,)), levels)[:, row] * own
            for name in held
            for own in later
            if name in plan.formula.own_columns
        ]
        design = np.vstack([x[:, row], by_arm, *varying])
        if events.sum() >= EVENTS_A_COLUMN * len(design):
            sampling = of_rows(sample.sampling, row)
            model = WorkingModel(
                Response(events, "log", sampling.weights_of(np.arange(len(row))), np.log(spent[period, row])),
                design,
                sampling,
            )
            for name in names:
                group = (trend[:, None] * columns(Addition((name,)), levels)[:, row]).reshape(1, -1, len(row))
                found[name].append(model.p_values(group)[0])
    return {name: min(float(min(own)) * len(own), 1.0) for name, own in found.items() if own}


def time_varying_terms(names: Sequence[str], plan: EquationPlan) -> str:
    earlier = [plan.times.time_varying.text] if plan.times and plan.times.time_varying else []
    return " + ".join(
        [*earlier, *(f"C({quote(n)})" if n in by_level(plan.formula) else quote(n) for n in names)]
    )


def with_time_varying(sample: Sample) -> tuple[EquationPlan, list[str]]:
    """Let the coefficients vary with time where the data say so. Also say why."""
    plan, times = sample.plan, sample.plan.times
    if not times or plan.family is not FlexibleHazard or times.time_varying:
        return plan, []
    tests, roles = proportionality(sample), times.roles
    among = {
        name: len(roles.covariates) if name in roles.covariates else len(roles.modelled) - 1 or 1
        for name in tests
    }
    taken = sorted((name for name in tests if tests[name] * among[name] < USUAL), key=tests.__getitem__)[
        :MAX_VARYING
    ]
    if not taken:
        return plan, []
    formula = parse_formula(time_varying_terms(taken, plan), plan.column, sample.whole.resolve)
    reasons = [f"a hazard ratio of {name} that varies with time ({p_words(tests[name])})" for name in taken]
    return replace(plan, times=replace(times, time_varying=formula)), reasons

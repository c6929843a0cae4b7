"""A fitted hazard beside the data: the curves of Kaplan and Meier or Aalen and Johansen, and tests."""

from collections.abc import Iterator
from itertools import pairwise

import numpy as np
import torch
from scipy.special import chdtrc

from chirho_mediation.checks.residuals import Finding
from chirho_mediation.defaults.terms.proportional import proportionality, time_varying_terms
from chirho_mediation.defaults.terms.sample import Sample, thinned
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.baseline import FollowUp
from chirho_mediation.model.regression import RegressionConditional
from chirho_mediation.notes import Note
from chirho_mediation.numerics.regressions import some_rows
from chirho_mediation.study.contrast import MAX_ARMS

FALSE_ALARMS = 0.005  # for each kind of test
SPANS = 5
MIN_EXPECTED = 5
MIN_GAP = 0.01  # of an arm's rows, between its observed and its expected events
MANY_ROWS, MAX_ROWS = 5000, 50_000
DRAWS = 200


def arms_of(fit: Fit) -> dict[str, np.ndarray]:
    """Return the rows with a time in each arm, or in each half of a dose."""
    treatment, seen = (
        fit.table[fit.roles.treatment],
        fit.table.observed([fit.roles.outcome, fit.roles.treatment]),
    )
    x = treatment.values
    if len(treatment.distinct) <= MAX_ARMS:
        marks = {f"{treatment.name} = {treatment.label(arm)}": x == arm for arm in treatment.distinct}
    else:
        marks = {f"low {treatment.name}": x <= np.nanmean(x), f"high {treatment.name}": x > np.nanmean(x)}
    return {name: some_rows(own & seen, MAX_ROWS) for name, own in marks.items() if (own & seen).any()}


def follow_up(fit: Fit, rows: np.ndarray) -> FollowUp:
    found, weights = (
        FollowUp.of(fit.table, fit.roles, fit.model.equations[fit.roles.outcome].causes, rows),
        fit.sampling.weights_of(rows),
    )
    return found._replace(weights=weights / weights.mean())


def at_risk(rows: FollowUp, times: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """A row is at risk after its entry, up to and at its own time."""

    def before(x: np.ndarray) -> np.ndarray:
        return np.r_[0, weights[np.argsort(x)].cumsum()][np.searchsorted(np.sort(x), times)]

    return before(np.where(rows.entry > 0, np.minimum(rows.entry, np.nextafter(rows.time, -1)), -1)) - before(
        rows.time
    )


def observed_curve(rows: FollowUp, cause: int | None, start: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Return the times of events from a start, and after each the survival, or the incidence of a cause, from 0."""
    rows = rows.take(rows.time > start) if start else rows
    times, place = np.unique(rows.time[rows.cause > 0], return_inverse=True)
    weights, risk = rows.weights[rows.cause > 0], at_risk(rows, times, rows.weights)
    survival = np.cumprod(1 - np.bincount(place, weights) / risk)
    if cause is None:
        return times, survival
    return times, np.cumsum(
        np.r_[1, survival[:-1]]
        * np.bincount(place, weights * (rows.cause[rows.cause > 0] == cause + 1))
        / risk
    )


def fitted_curve(fit: Fit, rows: np.ndarray, readouts: list[Readout]) -> np.ndarray:
    """Average each readout over some rows, with their own treatment and mediators.

    With few rows, the curve at the posterior mean lies below the mean of the curves, so some draws are averaged.
    """
    draws = (
        {site: x[:DRAWS] for site, x in fit.draws.items()} if len(rows) < MANY_ROWS else fit.posterior_mean
    )
    with isolated():
        given, weights = (
            fit.conditional(fit.roles.outcome, {site: x[:, None] for site, x in draws.items()}, rows),
            fit.sampling.weights_of(rows),
        )
        values = (each(given).mean(0).expand(len(rows)).cpu().numpy() for each in readouts)
        return np.array([np.average(x, weights=weights) for x in values])


def hazard_findings(fit: Fit, searched_too: bool = True) -> list[Finding]:
    name = fit.roles.outcome
    if name not in fit.model.regressions or not fit.model.equations[name].traits.survival:
        return []
    plan, is_flexible = fit.analysis.equations[-1], bool(fit.model.regressions[name].equation.baseline)
    findings = list(_fit_findings(fit)) if searched_too or not is_flexible else []
    if searched_too or not (plan.flexible and is_flexible):
        tests = proportionality(Sample(plan, *thinned(fit.table, fit.sampling)))
        failed = [column for column, p_value in tests.items() if p_value * len(tests) < FALSE_ALARMS]
        others = [column for column in failed if is_flexible or column != fit.roles.treatment]
        fix = ["leave family out"] * (not is_flexible) + [
            f"write time_varying: {time_varying_terms(others, plan)!r}"
        ] * bool(others)
        message = (
            f"The hazards of {name} are not proportional in {listing(failed)}. In its equation, "
            f"{' and '.join(fix)}."
        )
        findings += [
            Finding(
                name,
                "proportional_hazards",
                p_value,
                column in failed,
                message if column in failed else f"The hazard ratio of {column} varies with time.",
            )
            for column, p_value in tests.items()
        ]
    return findings


def hazard_notes(fit: Fit) -> list[Note]:
    return list(
        dict.fromkeys(Note(f.check, f.message) for f in hazard_findings(fit, searched_too=False) if f.fails)
    )


def _fit_findings(fit: Fit) -> Iterator[Finding]:
    """Hold each arm's events, in a few spans of time, against its fitted hazard."""
    equation = fit.model.regressions[fit.roles.outcome].equation
    fix = "" if equation.baseline else " Leave family out, for a flexible hazard."
    for arm, some in arms_of(fit).items():
        rows = follow_up(fit, some)
        if not rows.cause.any():
            continue
        ends = np.unique(np.quantile(rows.time[rows.cause > 0], np.arange(1, SPANS) / SPANS, method="lower"))
        expected, span = _expected(fit, some, [-np.inf, *ends, np.inf]), np.searchsorted(ends, rows.time)
        observed = (rows.cause == np.arange(1, len(expected) + 1)[:, None, None]) & (
            span == np.arange(len(ends) + 1)[:, None]
        )
        gaps, variance = (observed - expected) @ rows.weights, expected @ rows.weights**2
        enough = expected.sum(-1) >= MIN_EXPECTED
        p_value = float(chdtrc(max(enough.sum() - 1, 1), (gaps[enough] ** 2 / variance[enough]).sum()))
        gap = np.abs(gaps.cumsum(-1)).max() / len(some)
        message = (
            f"Where {arm}, the {equation.family_name} hazard of {equation.name} misses the observed "
            f"events by up to {gap:.1%} of the rows.{fix}"
        )
        yield Finding(
            equation.name, "hazard_fit", p_value, bool(p_value < FALSE_ALARMS and gap > MIN_GAP), message
        )


def _expected(fit: Fit, rows: np.ndarray, edges: list[float]) -> np.ndarray:
    """Return each row's cumulative hazard while it was at risk, [causes, spans, rows]."""
    with isolated():
        given = fit.conditional(fit.roles.outcome, fit.posterior_mean, rows)
        assert isinstance(given, RegressionConditional)
        time, baseline = given.values[fit.roles.outcome], given.equation.baseline
        had_event = time.new_tensor(follow_up(fit, rows).cause) > 0
        # A tied event came, on average, halfway through its step.
        start, end = (
            given.entry(time),
            ((time + baseline.earliest(time)) / 2).where(had_event, time) if baseline else time,
        )
        spans = [
            torch.stack(given.family.cause_hazards(end.clamp(*span)))
            - torch.stack(given.family.cause_hazards(start.clamp(*span).expand_as(end)))
            for span in pairwise(edges)
        ]
        return torch.stack(spans, 1).cpu().numpy()

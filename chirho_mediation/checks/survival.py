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
from chirho_mediation.numerics.regressions import sampled_rows
from chirho_mediation.study.contrast import MAX_ARMS

HAZARD_FALSE_ALARMS = 0.005  # for each kind of test
TIME_SPANS = 5  # with equal numbers of events, in which observed and expected events are compared
MIN_EXPECTED_EVENTS = 5  # in a span, for the chi-squared approximation to hold
MIN_EVENT_GAP = (
    0.01  # between an arm's observed and expected events, as a share of its rows. Less is harmless
)
MAX_ROWS_PER_ARM = 50_000  # a larger arm is sampled
CURVE_DRAWS = 200  # that a fitted curve averages over
POSTERIOR_MEAN_ROWS = 5000  # from this many rows, the curve at the posterior mean is as good as that average


def rows_by_arm(fit: Fit) -> dict[str, np.ndarray]:
    """Return the rows with a time in each arm, or in each half of a dose."""
    treatment = fit.table[fit.roles.treatment]
    seen = fit.table.observed([fit.roles.outcome, fit.roles.treatment])
    x = treatment.values
    if len(treatment.distinct) <= MAX_ARMS:
        marks = {f"{treatment.name} = {treatment.label(arm)}": x == arm for arm in treatment.distinct}
    else:
        marks = {f"low {treatment.name}": x <= np.nanmean(x), f"high {treatment.name}": x > np.nanmean(x)}
    return {
        name: sampled_rows(in_arm & seen, MAX_ROWS_PER_ARM)
        for name, in_arm in marks.items()
        if (in_arm & seen).any()
    }


def follow_up(fit: Fit, rows: np.ndarray) -> FollowUp:
    causes = fit.model.equations[fit.roles.outcome].causes
    weights = fit.sampling.weights_of(rows)
    return FollowUp.of(fit.table, fit.roles, causes, rows)._replace(weights=weights / weights.mean())


def at_risk(rows: FollowUp, times: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the weight of the risk set at each time. A row is at risk after its entry, up to and at its own time."""

    def weight_before(x: np.ndarray) -> np.ndarray:
        cumulative = np.r_[0, weights[np.argsort(x)].cumsum()]
        return cumulative[np.searchsorted(np.sort(x), times)]

    # Every row enters strictly before its own time, even if that is 0.
    entry = np.where(rows.entry > 0, np.minimum(rows.entry, np.nextafter(rows.time, -1)), -1)
    return weight_before(entry) - weight_before(rows.time)


def observed_curve(rows: FollowUp, cause: int | None, start: float = 0.0) -> tuple[np.ndarray, np.ndarray]:
    """Return the times of the events after `start`, and a curve's value at each.

    With no `cause` it is Kaplan and Meier's survival. Otherwise it is Aalen and Johansen's cumulative incidence of that
    cause, which is numbered from 0.
    """
    if start:
        rows = rows.take(rows.time > start)
    had_event = rows.cause > 0
    times, place = np.unique(rows.time[had_event], return_inverse=True)
    weights = rows.weights[had_event]
    risk_set = at_risk(rows, times, rows.weights)
    survival = np.cumprod(1 - np.bincount(place, weights) / risk_set)
    if cause is None:
        return times, survival
    survival_before = np.r_[1, survival[:-1]]
    events_of_cause = np.bincount(place, weights * (rows.cause[had_event] == cause + 1))
    return times, np.cumsum(survival_before * events_of_cause / risk_set)


def fitted_curve(fit: Fit, rows: np.ndarray, readouts: list[Readout]) -> np.ndarray:
    """Average each readout over some rows, with their own treatment and mediators.

    With few rows, the curve at the posterior mean lies below the mean of the curves, so some draws are averaged.
    """
    if len(rows) < POSTERIOR_MEAN_ROWS:
        parameters = {site: x[:CURVE_DRAWS, None] for site, x in fit.draws.items()}
    else:
        parameters = {site: x[:, None] for site, x in fit.posterior_mean.items()}
    weights = fit.sampling.weights_of(rows)
    with isolated():
        outcome = fit.conditional(fit.roles.outcome, parameters, rows)
        values = (readout(outcome).mean(0).expand(len(rows)).cpu().numpy() for readout in readouts)
        return np.array([np.average(x, weights=weights) for x in values])


def hazard_findings(fit: Fit, searched_too: bool = True) -> list[Finding]:
    """Test the hazard's fit and its proportionality.

    Without `searched_too`, what the model already adapted to the data is not tested: the shape of a flexible hazard,
    and its proportionality if the default search chose the terms.
    """
    name = fit.roles.outcome
    if name not in fit.model.regressions or not fit.model.equations[name].traits.survival:
        return []
    is_flexible = bool(fit.model.regressions[name].equation.baseline)
    is_searched = is_flexible and fit.analysis.equations[-1].flexible
    findings: list[Finding] = []
    if searched_too or not is_flexible:
        findings += _fit_findings(fit)
    if searched_too or not is_searched:
        findings += _proportionality_findings(fit, is_flexible)
    return findings


def hazard_notes(fit: Fit) -> list[Note]:
    failed = [finding for finding in hazard_findings(fit, searched_too=False) if finding.fails]
    return list(dict.fromkeys(Note(finding.check, finding.message) for finding in failed))


def _proportionality_findings(fit: Fit, is_flexible: bool) -> Iterator[Finding]:
    """Test whether each column's hazard ratio is constant in time, with Bonferroni's correction."""
    name = fit.roles.outcome
    plan = fit.analysis.equations[-1]
    p_values = proportionality(Sample(plan, *thinned(fit.table, fit.sampling)))
    failed = [column for column, p_value in p_values.items() if p_value * len(p_values) < HAZARD_FALSE_ALARMS]
    # Changing to a flexible hazard gives each arm its own baseline, so the treatment then needs no term.
    need_terms = [column for column in failed if is_flexible or column != fit.roles.treatment]
    fixes = []
    if not is_flexible:
        fixes.append("leave family out")
    if need_terms:
        fixes.append(f"write time_varying: {time_varying_terms(need_terms, plan)!r}")
    advice = f"The hazards of {name} are not proportional in {listing(failed)}. In its equation, {' and '.join(fixes)}."
    for column, p_value in p_values.items():
        fails = column in failed
        message = advice if fails else f"The hazard ratio of {column} varies with time."
        yield Finding(name, "proportional_hazards", p_value, fails, message)


def _fit_findings(fit: Fit) -> Iterator[Finding]:
    """Compare each arm's events, in a few spans of time, with those that its fitted hazard expects."""
    equation = fit.model.regressions[fit.roles.outcome].equation
    fix = "" if equation.baseline else " Leave family out, for a flexible hazard."
    for arm, rows in rows_by_arm(fit).items():
        data = follow_up(fit, rows)
        if not data.cause.any():
            continue
        event_times = data.time[data.cause > 0]
        cuts = np.unique(np.quantile(event_times, np.arange(1, TIME_SPANS) / TIME_SPANS, method="lower"))
        expected = _expected(fit, rows, [-np.inf, *cuts, np.inf])
        has_cause = data.cause == np.arange(1, len(expected) + 1)[:, None, None]
        ends_in_span = np.searchsorted(cuts, data.time) == np.arange(len(cuts) + 1)[:, None]
        observed = has_cause & ends_in_span  # [causes, spans, rows]

        excess_events = (observed - expected) @ data.weights
        variance = expected @ data.weights**2
        is_tested = expected.sum(-1) >= MIN_EXPECTED_EVENTS
        chi_squared = (excess_events[is_tested] ** 2 / variance[is_tested]).sum()
        p_value = float(chdtrc(max(is_tested.sum() - 1, 1), chi_squared))
        gap = np.abs(excess_events.cumsum(-1)).max() / len(rows)
        message = (
            f"Where {arm}, the {equation.family_name} hazard of {equation.name} misses the observed "
            f"events by up to {gap:.1%} of the rows.{fix}"
        )
        fails = bool(p_value < HAZARD_FALSE_ALARMS and gap > MIN_EVENT_GAP)
        yield Finding(equation.name, "hazard_fit", p_value, fails, message)


def _expected(fit: Fit, rows: np.ndarray, edges: list[float]) -> np.ndarray:
    """Return each row's cumulative hazard while it was at risk, [causes, spans, rows]."""
    with isolated():
        given = fit.conditional(fit.roles.outcome, fit.posterior_mean, rows)
        assert isinstance(given, RegressionConditional)
        time = given.values[fit.roles.outcome]
        baseline = given.equation.baseline
        start = given.entry(time)
        end = time
        if baseline:  # a tied event came, on average, halfway through its step
            had_event = time.new_tensor(follow_up(fit, rows).cause) > 0
            end = ((time + baseline.earliest(time)) / 2).where(had_event, time)
        spans = [
            torch.stack(given.family.cause_hazards(end.clamp(*span)))
            - torch.stack(given.family.cause_hazards(start.clamp(*span).expand_as(end)))
            for span in pairwise(edges)
        ]
        return torch.stack(spans, 1).cpu().numpy()

"""The cells, the fixed shape and the curves of a baseline hazard.

The shape is each arm's own crude hazard, so that a jump, a spike or a cure needs no knot in the right place. The curves
carry the uncertainty about it, and what adjusting for the other terms changes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chirho_mediation.model.families.contrasts import sum_to_zero
from chirho_mediation.model.families.hazard import Baseline
from chirho_mediation.study.events import cause_numbers
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table

MAX_CELLS = 40
EVENTS_A_CELL = 15
EVEN_CELLS = 8
MAX_KNOTS = 8
MIN_PERIODS = 3
MAX_PERIODS = 5
EVENTS_A_PERIOD = 100
MIN_DISTINCT_TIME_SHARE = 0.9  # distinct times of events, over events
PRIOR_EVENTS = 0.5  # in each cell
AMPLE = 5  # events
SPIKE = 0.02  # the share of the events that, coming at one time, get a cell of their own
MAX_SPIKES = 10


class FollowUp(NamedTuple):
    """Each array has an entry for each row."""

    entry: np.ndarray
    time: np.ndarray
    cause: np.ndarray  # from 1, and 0 if censored
    weights: np.ndarray
    treatment: np.ndarray

    @classmethod
    def of(cls, table: Table, roles: Roles, causes: Sequence[float], rows: np.ndarray) -> "FollowUp":
        time = table[roles.outcome].values[rows]
        entry = table[roles.entry].values[rows] if roles.entry else np.zeros(len(time))
        weights = table[roles.weights].values[rows] if roles.weights else np.ones(len(time))
        cause = (
            cause_numbers(table[roles.event].values[rows], causes)
            if roles.event
            else np.ones(len(time), dtype=int)
        )
        return cls(entry, time, cause, weights / weights.mean(), table[roles.treatment].values[rows])

    def take(self, rows: np.ndarray) -> "FollowUp":
        return FollowUp(*(x[rows] for x in self))

    def arm(self, arms: Sequence[float]) -> np.ndarray:
        return (self.treatment[:, None] >= np.array(arms[1:])).sum(1)

    def start(self, edges: np.ndarray, steps: np.ndarray) -> np.ndarray:
        """When each row comes to be at risk: early enough for its own event, and for any at time 0."""
        earliest = self.time - steps[np.searchsorted(edges[1:-1], self.time)] * (self.cause > 0)
        return np.where(self.entry > 0, np.minimum(self.entry, earliest), edges[0])


def plan_baseline(rows: FollowUp, causes: int, arms: Sequence[float]) -> Baseline:
    edges, steps = _cells(rows)
    cell = np.searchsorted(edges[1:-1], rows.time)
    arm = rows.arm(arms)
    cells = len(steps)
    count = len(arms) or 1
    # A tied event came, on average, halfway through its step.
    start = rows.start(edges, steps)
    end = rows.time - steps[cell] * (rows.cause > 0) / 2
    time_by_edge = [
        np.bincount(arm, rows.weights * (end.clip(max=t) - start.clip(max=t)), count) for t in edges
    ]
    at_risk = np.diff(time_by_edge, axis=0).T  # [arms, cells]
    place = (rows.cause * count + arm) * cells + cell
    events = np.bincount(place, rows.weights, (causes + 1) * count * cells).reshape(-1, count, cells)[1:]

    def shrunk(seen: np.ndarray, time: np.ndarray, towards: np.ndarray) -> np.ndarray:
        return (seen + PRIOR_EVENTS) / (time + PRIOR_EVENTS / towards)

    pooled = _pooled_rates(events.sum(1), at_risk.sum(0), edges, steps)[:, None]
    ratios = shrunk(events.sum(2, keepdims=True), (at_risk * pooled).sum(2, keepdims=True), np.ones(1))
    # Less each arm's mean ratio, so that the treatment's coefficient is its mean log hazard ratio.
    shape = shrunk(events, at_risk, pooled * ratios) / ratios
    number = np.clip(np.count_nonzero(rows.cause) // EVENTS_A_PERIOD, MIN_PERIODS, MAX_PERIODS)
    share = _progress(events.sum((0, 1)), pooled.sum((0, 1)) * np.diff(edges))
    periods = np.unique((number * share).astype(int).clip(max=number - 1), return_inverse=True)[1]
    curves = []
    for cause, (of_cause, rate) in enumerate(zip(events, pooled, strict=True), 1):
        events_an_arm = np.count_nonzero(rows.cause == cause) / count
        curves.append(_curves(of_cause.sum(0), rate[0] * np.diff(edges), events_an_arm))
    longest = max(map(len, curves))
    basis = np.array([np.pad(curve, ((0, longest - len(curve)), (0, 0))) for curve in curves])
    return Baseline(edges, steps, periods, np.log(shape), basis)


def _pooled_rates(
    events: np.ndarray, at_risk: np.ndarray, edges: np.ndarray, steps: np.ndarray
) -> np.ndarray:
    """Return [causes, cells]. A cell with few events leans on the nearest that have more, and are no spikes."""
    middles = (edges[1:] + edges[:-1]) / 2
    rates = []
    is_narrow = (steps == np.diff(edges)) & (steps < 0.1 * np.median(np.diff(edges)))
    for of_cause in events:
        ample = (of_cause >= AMPLE) & (at_risk > 0)
        usual = ample & ~is_narrow
        if usual.any():
            near = np.interp(middles, middles[usual], of_cause[usual] / at_risk[usual])
        else:
            near = (of_cause[~is_narrow].sum() + PRIOR_EVENTS) / at_risk.sum()
        prior = np.where(ample | (is_narrow & (of_cause > 0)), 0.0, PRIOR_EVENTS)
        rates.append((of_cause + prior) / (at_risk + prior / near))
    return np.array(rates)


def _cells(rows: FollowUp) -> tuple[np.ndarray, np.ndarray]:
    """Cells end at observed times: at each of a few tied ones, or else at even shares of the events and of time."""
    events = rows.time[rows.cause > 0]
    first = rows.entry.min()
    last = rows.time.max()
    distinct = np.unique(events)
    times = np.unique(rows.time)
    is_tied = 1 < len(distinct) < MIN_DISTINCT_TIME_SHARE * len(events)
    are_few = len(distinct) <= min(MAX_CELLS, len(events) / 3)
    ends = distinct
    if not are_few:
        by_events = np.clip(len(events) // EVENTS_A_CELL, MIN_PERIODS, MAX_CELLS - EVEN_CELLS)
        shares = np.linspace(0, 1, by_events + 1)[1:]
        even_times = np.linspace(first, last, EVEN_CELLS + 1)[1:-1]
        even = times[np.searchsorted(times, even_times).clip(max=len(times) - 1)]
        ends = np.r_[np.quantile(events, shares, method="lower"), even]
    resolution = float(np.quantile(np.diff(distinct), 0.1, method="lower")) if is_tied else 0.0
    narrow = resolution or 1e-6 * (last - first)
    counts = np.unique(events, return_counts=True)[1]
    # If the first event comes late, it would otherwise be spread over all the time before it.
    if not are_few and distinct[0] > (first + last) / 2:
        ends = np.r_[ends[ends > distinct[0]], distinct[0] - narrow]
    max_spikes = 0 if are_few else MAX_SPIKES  # few times have a cell each already
    tallest = np.argsort(-counts, kind="stable")[:max_spikes]
    spikes = distinct[tallest[counts[tallest] >= max(SPIKE * len(events), AMPLE)]]
    before = np.r_[first, distinct][np.searchsorted(distinct, spikes)]
    spike_starts = np.where(spikes - before < 1.5 * narrow, before, spikes - narrow)
    edges = np.unique(np.r_[first, ends, last, spikes, spike_starts])
    steps = np.diff(edges)
    if not are_few:
        steps = np.where(np.isin(edges[1:], spikes), steps, steps.clip(max=resolution))
    if distinct[0] <= first:  # events at the very start get a cell before it
        edges = np.r_[first - narrow, edges]
        steps = np.r_[edges[1] - edges[0], steps]
    return edges, steps


def _progress(events: np.ndarray, hazards: np.ndarray) -> np.ndarray:
    """Place each cell from 0 to 1, half by the events before it and half by the hazard, which late cells hold too."""
    mix = (events / events.sum() + hazards / hazards.sum()) / 2
    return np.cumsum(mix) - mix / 2


def _curves(events: np.ndarray, hazards: np.ndarray, events_an_arm: float) -> np.ndarray:
    """Broken lines that sum to 0 over their knots, which lie evenly along the follow-up."""
    max_knots = min(MAX_KNOTS, max(len(events), 2))
    knots = int(np.clip(round(np.sqrt(events_an_arm) / 2.5), 2, max_knots))
    place = _progress(events, hazards)
    hats = np.array(
        [np.interp(place, np.linspace(place[0], place[-1], knots), unit) for unit in np.eye(knots)]
    )
    return sum_to_zero(knots).T @ hats


def crude_hazard(
    baseline: Baseline, rows: FollowUp, arms: Sequence[float], cause: int, span: tuple[float, float]
) -> np.ndarray:
    """Return each row's cumulative hazard of a cause within a span of time, under the fixed shape alone."""
    areas = np.exp(baseline.log_shape[cause - 1]) * np.diff(baseline.edges)
    half_step = baseline.steps[np.searchsorted(baseline.edges[1:-1], rows.time)] * (rows.cause > 0) / 2
    ends = np.clip([rows.start(baseline.edges, baseline.steps), rows.time - half_step], *span)
    by_arm = []
    for arm_areas in areas:
        at_start, at_end = np.interp(ends, baseline.edges, np.r_[0, arm_areas.cumsum()])
        by_arm.append(at_end - at_start)
    return np.array(by_arm)[rows.arm(arms), np.arange(len(rows.time))]

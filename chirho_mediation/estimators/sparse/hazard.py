"""The baseline hazard of a sparse fit. The partial likelihood leaves it out, so it is drawn given the risks."""

from functools import partial

import numpy as np
from scipy.special import exprel, logsumexp, softmax

from chirho_mediation.model.baseline import PRIOR_EVENTS, FollowUp
from chirho_mediation.model.default_priors import BASELINE_SPREAD
from chirho_mediation.model.families.hazard import Baseline
from chirho_mediation.numerics.newton import Derivatives, Maximum, maximise

MAX_NEWTON_STEPS = 30
STEP_TOLERANCE = 1e-3  # in log hazards
MAX_STEP = 1.0
TIE_ROUNDS = 4  # of EM for when a tied event came. Each leaves a small share of the error


def draw_baseline(
    baseline: Baseline, rows: FollowUp, arm: np.ndarray, predictors: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """For each of the `predictors`, [draws, rows], draw what its rows lack and the curves' coefficients.

    They are [draws, rows] and [draws, arms x curves]. `arm` is each row's position among the baseline's arms.
    """
    shifts = np.empty_like(predictors)
    curves = []
    for number, log_shape in enumerate(baseline.log_shape[0]):
        in_arm = arm == number
        level, of_arm = _of_arm(baseline, log_shape, rows.take(in_arm), np.exp(predictors[:, in_arm]), rng)
        shifts[:, in_arm] = level[:, None]
        curves.append(of_arm)
    return shifts, np.hstack(curves)


def _of_arm(
    baseline: Baseline, log_shape: np.ndarray, rows: FollowUp, risks: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """From the relative `risks`, [draws, rows], to the log of the hazard's level, [draws], and its curves."""
    edges = baseline.edges
    basis = baseline.basis[0]  # [curves, cells]
    is_event = rows.cause > 0
    cell = np.searchsorted(edges[1:-1], rows.time)
    step = baseline.steps[cell] * is_event
    survived = (rows.time - step)[:, None].clip(edges[:-1], edges[1:])
    entered = rows.start(edges, baseline.steps)[:, None].clip(edges[:-1], edges[1:])
    surely_at_risk = risks @ (survived - entered).clip(min=0)  # [draws, cells]
    events = np.bincount(cell[is_event], minlength=len(log_shape))
    total = max(events.sum(), PRIOR_EVENTS)

    # A tied event came at some time in its step: halfway, or earlier where the hazard is high.
    is_tied = step > 0
    in_cell = cell[is_tied, None] == np.arange(len(log_shape))
    whole_steps = risks[:, is_tied] * step[is_tied]
    share_at_risk = np.full_like(whole_steps, 0.5)
    curves = np.zeros((len(risks), len(basis)))
    for _ in range(TIE_ROUNDS if is_tied.any() else 1):
        at_risk = surely_at_risk + (whole_steps * share_at_risk) @ in_cell
        log_exposure = log_shape + np.log(at_risk + 1e-300)
        mode = _mode(curves, basis, log_exposure, events)
        curves = mode.point
        level = np.log(total) - logsumexp(log_exposure + curves @ basis, 1)
        rates = np.exp(level[:, None] + log_shape + curves @ basis)
        in_step = (whole_steps * rates[:, cell[is_tied]]).clip(1e-6, 500)
        share_at_risk = (1 - 1 / exprel(in_step)) / in_step

    # The curves are nearly normal, and given them the level is gamma.
    root = np.linalg.cholesky(mode.derivatives.curvature)
    curves = curves + _solve(root.swapaxes(1, 2), rng.standard_normal(curves.shape))
    return np.log(rng.gamma(total, size=len(risks))) - logsumexp(log_exposure + curves @ basis, 1), curves


def _mode(start: np.ndarray, basis: np.ndarray, log_exposure: np.ndarray, events: np.ndarray) -> Maximum:
    """With the level integrated out, the events are multinomial over the cells. `start` is [draws, curves]."""
    return maximise(
        partial(_derivatives, basis=basis, log_exposure=log_exposure, events=events),
        start,
        max_steps=MAX_NEWTON_STEPS,
        has_converged=lambda step, _: np.abs(step).max() < STEP_TOLERANCE,
        control=lambda point, step: point + step / np.abs(step / MAX_STEP).max(1, keepdims=True).clip(min=1),
        solve=_solve,
    )


def _derivatives(
    curves: np.ndarray, basis: np.ndarray, log_exposure: np.ndarray, events: np.ndarray
) -> Derivatives:
    shares = softmax(log_exposure + curves @ basis, 1)  # [draws, cells]
    centred = basis - (shares @ basis.T)[..., None]  # [draws, curves, cells]
    curvature = events.sum() * (centred * shares[:, None]) @ centred.swapaxes(1, 2)
    precision = BASELINE_SPREAD**-2
    return Derivatives(centred @ events - precision * curves, curvature + precision * np.eye(len(basis)))


def _solve(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    return np.linalg.solve(matrices, vectors[..., None])[..., 0]

"""Shrinking a logit's covariates, where they are many for its rarer outcome.

Under a weak prior such a model all but separates, and every coefficient comes out too large. The covariates get a
common scale, chosen by the marginal likelihood. Shrinking a confounder would bring its bias back, so the directions
that predict the treatment and the mediators are left alone.
"""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

import numpy as np
from scipy.linalg import orth

from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.least_squares import RANK_TOLERANCE
from chirho_mediation.model.prior import Prior
from chirho_mediation.numerics.newton import Derivatives, Maximum, TrustRegion, maximise
from chirho_mediation.numerics.regressions import logistic_derivatives

MIN_COLUMNS = 8
MIN_EVENTS_AN_UNSHRUNK_COLUMN = 10
SHRINKAGE_SCALES = np.geomspace(2.0, 0.04, 9)  # log odds for one sd
PROBIT_TO_LOGIT = 1.7
MAX_SHRINKAGE_STEPS = 20
SHRINKAGE_TRUST_RADIUS = 4.0  # in any row's log odds
SHRINKAGE_STEP_TOLERANCE = 1e-3  # likewise


def shrunk_prior(
    prior: Prior, equation: FormulaEquation, covariates: Collection[str], data: Dataset
) -> Prior:
    design = equation.design
    patterns, values = data.complete(equation)
    counts = patterns.counts
    read = [
        {name for f, _, _ in product for name in design.factors[f].columns} for product in design.products
    ]
    is_covariate = np.array([bool(names) and names <= set(covariates) for names in read])
    y = equation.position(values[equation.name]).cpu().numpy()
    rarer_outcome = min(counts @ y, counts @ (1 - y))
    if (
        is_covariate.sum() < MIN_COLUMNS
        or rarer_outcome >= MIN_EVENTS_AN_UNSHRUNK_COLUMN * is_covariate.sum()
    ):
        return prior
    x = equation.matrix(values).cpu().numpy() * (PROBIT_TO_LOGIT if equation.link == "probit" else 1)
    is_cause = np.array([len(names) == 1 for names in read]) & ~is_covariate
    penalty = _penalty(x, counts, is_covariate, is_cause)
    whitener = np.linalg.inv(prior.scale)
    weak_precision = whitener.T @ whitener
    coefficients = prior.mean
    chosen_precision = weak_precision
    highest_evidence = -np.inf
    for scale in SHRINKAGE_SCALES:
        precision = weak_precision + penalty / scale**2
        mode = _mode(x, y, counts, precision, prior.mean, start=coefficients)
        coefficients = mode.point
        deviation = coefficients - prior.mean
        log_likelihood = -counts @ np.logaddexp(0, (1 - 2 * y) * (x @ coefficients))
        log_determinants = np.linalg.slogdet(precision)[1] - np.linalg.slogdet(mode.derivatives.curvature)[1]
        # This is Laplace's approximation to the log marginal likelihood.
        evidence = log_likelihood - deviation @ precision @ deviation / 2 + log_determinants / 2
        if evidence > highest_evidence:
            highest_evidence = evidence
            chosen_precision = precision
    return replace(prior, scale=np.linalg.cholesky(np.linalg.inv(chosen_precision)))


def _penalty(x: np.ndarray, counts: np.ndarray, is_covariate: np.ndarray, is_cause: np.ndarray) -> np.ndarray:
    """Return the precision, [width, width], of a unit prior on the covariates' directions that predict no cause."""
    centred = (x - counts @ x / counts.sum()) * np.sqrt(counts / counts.sum())[:, None]
    basis = orth(centred[:, is_covariate], RANK_TOLERANCE)
    penalised = basis.T @ centred * is_covariate
    if is_cause.any():
        spared = orth(basis.T @ centred[:, is_cause], RANK_TOLERANCE)
        penalised = penalised - spared @ (spared.T @ penalised)
    return penalised.T @ penalised


def _mode(
    x: np.ndarray,
    y: np.ndarray,
    counts: np.ndarray,
    precision: np.ndarray,
    mean: np.ndarray,
    start: np.ndarray,
) -> Maximum[Derivatives]:
    """Fit the logit under a normal prior with this mean and precision."""

    def step_length(step: np.ndarray) -> float:
        return np.abs(x @ step).max()

    return maximise(
        partial(logistic_derivatives, x=x, y=y, weights=counts, prior_precision=precision, prior_mean=mean),
        start,
        max_steps=MAX_SHRINKAGE_STEPS,
        has_converged=lambda step, _: step_length(step) < SHRINKAGE_STEP_TOLERANCE,
        control=TrustRegion(step_length, SHRINKAGE_TRUST_RADIUS),
    )

"""Quick quasi-likelihood fits that stand in for an equation while its terms are chosen.

Matrices here are [columns, rows].
"""

from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

import numpy as np
from scipy import sparse
from scipy.special import expit, log_expit, log_ndtr, ndtr

from chirho_mediation.model.shrinkage import PROBIT_TO_LOGIT
from chirho_mediation.numerics.least_squares import NEGLIGIBLE, by_normal_equations, orthonormal
from chirho_mediation.numerics.newton import Backtracking, Derivatives, StepControl, TrustRegion, maximise
from chirho_mediation.numerics.score_test import ScoreTest, joint_test, uncorrelated_test
from chirho_mediation.study.sampling import Sampling

MAX_IRLS_STEPS = 40
MAX_HALVINGS = 20 * MAX_IRLS_STEPS  # in a whole fit
IRLS_TOLERANCE = 0.02  # the length of the last step, in standard errors
INTERCEPT_STEPS = 4
INTERCEPT_TRUST_RADIUS = 2.0  # on the scale of the link


@dataclass(frozen=True, eq=False)
class Response:
    """Each array has an entry for each row. Rows with a weight of 0 do not count."""

    y: np.ndarray
    link: Literal["identity", "logit", "probit", "log", "hazard"]
    weights: np.ndarray
    offset: np.ndarray | float = 0.0  # for a hazard, the log of each row's time, whose coefficient is fitted
    # Under a log link, the variance's parts in the mean and its square.
    dispersion: tuple[float, float] = (1.0, 0.0)
    is_binary: bool = False  # the mean fixes the variance, so the model's own can be trusted
    intercepts: np.ndarray | float = 0.0  # of the rows' clusters, under a link

    def room(self, columns: int) -> int:
        """How wide a term can be beside so many columns: half of the rows that they leave, or of the rarer outcome."""
        y = self.y[self.weights > 0]
        events = np.inf
        if self.is_binary:
            events = min(y.sum(), (1 - y).sum())
        elif self.link == "hazard":
            events = y.sum()
        return int(max(min(len(y) - columns, events), 0) / 2)

    def take(self, rows: np.ndarray) -> "Response":
        offset = self.offset[rows] if isinstance(self.offset, np.ndarray) else self.offset
        return replace(self, y=self.y[rows], weights=self.weights[rows], offset=offset)

    def among(self, rows: np.ndarray) -> "Response":
        return replace(self, weights=self.weights * rows)


class WorkingModel:
    def __init__(self, response: Response, x: np.ndarray, sampling: Sampling) -> None:
        if response.link == "identity":
            self.root_weights = np.sqrt(response.weights)
            self.basis = orthonormal(x * self.root_weights)
            y = (response.y - response.offset) * self.root_weights
            if sampling.weights is None and np.ptp(x, axis=1).min() == 0:
                y = y - y.mean()  # the intercept would take this out anyway, but with a loss of digits
            self.residuals = y - (self.basis @ y) @ self.basis
        else:
            self.root_weights, self.residuals = _reweighted(response, orthonormal(x))
            self.basis = orthonormal(x * self.root_weights)
        leverage = np.einsum("pn,pn->n", self.basis, self.basis).clip(max=0.9)
        trusted = response.is_binary and sampling.weights is None
        self.noise = np.ones(1) if trusted else np.abs(self.residuals) / np.sqrt(1 - leverage)
        self.scores = self.residuals * self.root_weights
        self.room = response.room(len(self.basis))
        self.sampling_weights = sampling.weights_of(np.arange(len(self.scores)))
        self.groupings = list(sampling.groupings.values())
        if not self.groupings and sampling.clusters is not None:
            self.groupings = [sampling.clusters]

    def between(self, index: np.ndarray) -> float:
        """The variance of a random intercept, by moments."""

        def over_pairs(values: np.ndarray) -> float:
            """Sum the products of every two rows that share a group."""
            return np.square(np.bincount(index, values)).sum() - values @ values

        weight_products = over_pairs(np.square(self.root_weights))
        return max(over_pairs(self.scores) / (weight_products or 1), 0.0)

    def test(self, groups: np.ndarray, are_fine: bool = False) -> ScoreTest:
        """Score-test groups of columns, [groups, columns, rows], each against the model as it stands.

        Columns that `are_fine` can single out a row that the model all but rules out, so no residual counts over 2.
        """
        z = groups * self.root_weights
        sums_of_squares = np.einsum("gkn,gkn->g", z, z) + 1e-300
        flat = z.reshape(-1, z.shape[-1])
        flat -= flat @ self.basis.T @ self.basis  # in place, so z is now what the model leaves of the columns
        scaled = z * (np.maximum(self.noise, np.abs(self.residuals) / 2) if are_fine else self.noise)
        covariance = scaled @ scaled.swapaxes(1, 2)
        observed_variance = np.zeros(len(z))
        for index in self.groupings:
            sums = _by_cluster(flat * self.root_weights, index).reshape(*z.shape[:2], -1)
            covariance += self.between(index) * sums @ sums.swapaxes(1, 2)
            cluster_scores = _by_cluster(flat * self.residuals, index).reshape(sums.shape)
            observed_variance = np.maximum(observed_variance, cluster_scores.var(-1).sum(-1) * sums.shape[-1])
        # Slopes that vary make the clusters' scores vary more than intercepts do (Rao and Scott's correction).
        design_effect = observed_variance / (np.einsum("gkk->g", covariance) + 1e-300)
        return joint_test(
            z @ self.residuals,
            covariance * design_effect.clip(min=1)[:, None, None],
            information=z @ z.swapaxes(1, 2),
            negligible=NEGLIGIBLE * sums_of_squares,
            ridge=1e-12 * np.mean(np.square(self.noise)) + 1e-300,
        )

    def cell_test(self, cells: np.ndarray, spanned: int = 1) -> ScoreTest:
        """Test that the residuals' mean is 0 in every cell, for each way to number the rows' cells, [ways, rows].

        The model is known to span so many of the cells' contrasts. That it explains part of the others is not allowed
        for, which errs on the safe side.
        """
        ways = len(cells)
        count = cells.max() + 1

        def totals(values: np.ndarray) -> np.ndarray:
            return np.concatenate([np.bincount(numbers, values, count) for numbers in cells])

        expected_squares = np.square(self.root_weights) * self.sampling_weights
        squares = np.square(self.scores)
        expected = totals(expected_squares) * (squares.sum() / (expected_squares.sum() + 1e-300))
        variances = np.maximum(expected, totals(squares))
        for index in self.groupings:
            numbers = (cells + count * np.arange(ways)[:, None]).ravel()
            by_cluster = sparse.csr_array(
                (np.tile(self.scores, ways), (numbers, np.tile(index, ways))), (ways * count, index.max() + 1)
            )
            variances = np.maximum(variances, by_cluster.power(2).sum(1))
        test = uncorrelated_test(
            *(x.reshape(ways, count) for x in (totals(self.scores), variances, expected > 0))
        )
        return ScoreTest(test.statistic, (test.degrees_of_freedom - spanned).clip(min=0))


def _by_cluster(values: np.ndarray, index: np.ndarray) -> np.ndarray:
    """Sum [any, rows] to [any, clusters]."""
    return np.array([np.bincount(index, row) for row in values])


def with_intercepts(response: Response, x: np.ndarray, sampling: Sampling, index: np.ndarray) -> WorkingModel:
    """Fit shrunken intercepts too. Without them a link flattens the slopes of the clusters at its ends."""
    model = WorkingModel(response, x, sampling)
    intercepts = np.zeros(index.max() + 1)
    variance = model.between(index)
    if response.link == "identity" or not variance:
        return model
    # Each round takes a Newton step in every intercept, an EM step in their variance, and then refits the rest.
    for _ in range(INTERCEPT_STEPS):
        information = np.bincount(index, np.square(model.root_weights))
        posterior_variances = 1 / (information + 1 / variance)
        gradient = np.bincount(index, model.root_weights * model.residuals) - intercepts / variance
        intercepts += (posterior_variances * gradient).clip(-INTERCEPT_TRUST_RADIUS, INTERCEPT_TRUST_RADIUS)
        variance = float(np.mean(np.square(intercepts) + posterior_variances))
        model = WorkingModel(replace(response, intercepts=intercepts[index]), x, sampling)
    return model


@dataclass(frozen=True, eq=False)
class _RowDerivatives(Derivatives):
    """With each row's part in them, as a function of its linear predictor."""

    weights: np.ndarray
    scores: np.ndarray


def _reweighted(response: Response, basis: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Fit by iteratively reweighted least squares. Return the root of each row's weight, and its Pearson residual.

    Points and steps are the rows' linear predictors, eta.
    """
    x = np.vstack([basis, response.offset]) if response.link == "hazard" else basis

    def has_converged(step: np.ndarray, at: _RowDerivatives) -> bool:
        dispersion = np.mean(at.scores**2) / at.weights.mean()
        return np.sqrt(np.square(step) @ at.weights) < IRLS_TOLERANCE * np.sqrt(dispersion)

    control: StepControl
    if response.link in ("log", "hazard"):
        # A step may move the log means by 1 on average, and raise any one of them by 6.
        control = TrustRegion(lambda step: max(np.sqrt(np.mean(step**2)), step.max() / 6))
    else:  # a long tail may rightly move far, so only the likelihood can say what is too far
        control = Backtracking(partial(_log_likelihood, response), divisor=2, max_trials=MAX_HALVINGS)
    fit = maximise(
        partial(_derivatives, response, x),
        response.offset + _intercept(response) * (basis.sum(1) @ basis),
        max_steps=MAX_IRLS_STEPS,
        has_converged=has_converged,
        control=control,
        solve=lambda curvature, gradient: np.linalg.solve(curvature, gradient) @ x,
    )
    # The derivatives are from before the last step, so the residuals follow it to first order.
    root_weights = np.sqrt(fit.derivatives.weights)
    last_step = fit.point - fit.previous
    return root_weights, fit.derivatives.scores / (root_weights + 1e-300) - last_step * root_weights


def _intercept(response: Response) -> float:
    """About that of a model with no other column."""
    mean = np.average(response.y, weights=response.weights).clip(1e-6, None)
    if response.link in ("logit", "probit"):
        log_odds = np.log(mean / max(1 - mean, 1e-6))
        return log_odds / PROBIT_TO_LOGIT if response.link == "probit" else log_odds
    exposure = np.exp(response.offset + 0 * response.y)
    return np.log(mean / np.average(exposure, weights=response.weights))


def _derivatives(response: Response, x: np.ndarray, eta: np.ndarray) -> _RowDerivatives:
    """Those of the quasi-likelihood in the coefficients of x, at linear predictors eta."""
    mean, slope, variance = _moments(response, eta + response.intercepts)
    weights = response.weights * slope**2 / variance
    scores = response.weights * slope * (response.y - mean) / variance
    gradient = x @ scores
    curvature = x * weights @ x.T
    # A Weibull's shape multiplies log time, and adds its own log for each event.
    if response.link == "hazard":
        shape = by_normal_equations(x.T, eta)[-1].clip(min=0.02)
        events = response.weights @ response.y
        gradient[-1] += events / shape
        curvature[-1, -1] += events / shape**2
    ridge = 1e-12 * weights.mean() * np.eye(len(x))
    return _RowDerivatives(gradient, curvature + ridge, weights, scores)


def _log_likelihood(response: Response, eta: np.ndarray) -> float:
    eta = eta + response.intercepts
    log_chance = log_expit if response.link == "logit" else log_ndtr
    if response.is_binary:
        return response.weights @ log_chance(eta * (2 * response.y - 1))
    return response.weights @ (response.y * log_chance(eta) + (1 - response.y) * log_chance(-eta))


def _moments(response: Response, eta: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mean, its slope in eta, and the variance up to a factor."""
    if response.link in ("log", "hazard"):
        mean = np.exp(eta.clip(-200, 200))
        return mean, mean, mean * (response.dispersion[0] + response.dispersion[1] * mean)
    if response.link == "logit":
        mean = expit(eta.clip(-36, 36))
        variance = mean * (1 - mean)
        return mean, variance, variance
    eta = eta.clip(-8, 8)
    return ndtr(eta), np.exp(-0.5 * eta**2) / np.sqrt(2 * np.pi), ndtr(eta) * ndtr(-eta)

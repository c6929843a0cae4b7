"""Estimating how the noises of parallel mediators go together."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from scipy.optimize import minimize_scalar

from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.joint_noise import Range, log_dependence, parallel_nodes
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.regression import Regression
from chirho_mediation.numerics.regressions import sampled_rows

MAX_CORRELATION_ROWS = 20_000
MIN_CORRELATION_ROWS = 10
MAX_POLYCHORIC = 0.98  # a correlation that is estimated from ranges
MIN_EIGENVALUE = 1e-6  # so that the matrix stays positive definite


def with_correlated_noise(fit: Fit) -> Fit:
    """Give parallel mediators the correlations of their noises at the posterior mean."""
    equations = {name: node.equation for name, node in fit.model.regressions.items()}
    names = [name for name in parallel_nodes(fit.model) if _can_correlate(fit, name)]
    # Each mediator holds its row of the lower triangle.
    correlations = {}
    if len(names) > 1:
        rows = sampled_rows(fit.table_of(0).observed(names), MAX_CORRELATION_ROWS)
        if len(rows) >= MIN_CORRELATION_ROWS:
            matrix = _correlations(fit, names, rows)
            for number, name in enumerate(names):
                correlations[name] = (*matrix[number, :number].tolist(), 1.0)
    changed = [
        Regression(replace(equation, correlations=correlations.get(name, ())), fit.model.nodes[name].priors)
        for name, equation in equations.items()
        if equation.correlations != correlations.get(name, ())
    ]
    return replace(fit, model=fit.model.with_nodes(*changed)) if changed else fit


def noise_range(fit: Fit, name: str, parameters: Parameters, rows: np.ndarray) -> Range:
    """Where a variable's values put its noise, by its family and not by a table of its own residuals."""
    equation = fit.model.equations[name]
    parameters = {site: x for site, x in parameters.items() if site != equation.site("residuals")}
    conditional = fit.conditional(name, parameters, rows)
    low, high = torch.broadcast_tensors(*conditional.noise_range(conditional.values[name]))
    return low, None if equation.traits.continuous else high


def _can_correlate(fit: Fit, name: str) -> bool:
    """Side by side, the mediators that are not normal are those whose dependence the outcome does not feel."""
    equation = fit.model.equations[name]
    if equation.point_masses or equation.per_cluster:
        return False
    return equation.traits.normal if fit.roles.side_by_side else equation.traits.ordered


def _correlations(fit: Fit, names: list[str], rows: np.ndarray) -> np.ndarray:
    ranges = [noise_range(fit, name, fit.posterior_mean, rows) for name in names]
    weights = fit.sampling.weights_of(rows)
    exact = [number for number, (_, high) in enumerate(ranges) if high is None]
    matrix = np.eye(len(names))
    if len(exact) > 1:
        noises = torch.stack([ranges[number][0].ravel() for number in exact]).cpu().numpy()
        matrix[np.ix_(exact, exact)] = _as_correlations(np.cov(noises, aweights=weights))
    if len(exact) < len(names):
        for first, second in combinations(range(len(names)), 2):
            if first not in exact or second not in exact:
                pair = sorted((ranges[first], ranges[second]), key=lambda ends: ends[1] is not None)
                matrix[first, second] = matrix[second, first] = _likeliest(pair, weights)
    variances, directions = np.linalg.eigh(matrix)
    return _as_correlations(directions * variances.clip(min=MIN_EIGENVALUE) @ directions.T)


def _likeliest(pair: list[Range], weights: np.ndarray) -> float:
    """The polychoric or polyserial correlation. A continuous noise must come first, which makes it exact."""

    def loss(rho: float) -> float:
        _, dependence = log_dependence(pair, pair[0][0].new_tensor([[1, rho], [rho, 1]]))
        return -float(dependence.ravel().cpu().numpy() @ weights)

    return float(minimize_scalar(loss, bounds=(-MAX_POLYCHORIC, MAX_POLYCHORIC), options={"xatol": 1e-3}).x)


def _as_correlations(covariance: np.ndarray) -> np.ndarray:
    sds = np.sqrt(np.diag(covariance))
    return covariance / np.outer(sds, sds)

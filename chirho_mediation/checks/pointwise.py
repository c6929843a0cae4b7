"""Each row's log-likelihood, and leave-one-out comparison of two fits."""

import warnings

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.importance import MAX_PARETO_K
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.noise_correlations import noise_range
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.joint_noise import log_dependence

MIN_LOO_DRAWS = 25  # Pareto smoothing fits the largest fifth of the weights, and needs five


def complete_rows(fit: Fit) -> np.ndarray:
    return np.flatnonzero(fit.table.observed(fit.roles.columns))


def log_likelihood(fit: Fit, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return [draws, rows] for each equation, given each cluster's likeliest effects if it has any.

    A mediator is also given the earlier ones whose noises go with its own.
    """
    by_equation = {}
    budget = 4 * chunk_size(fit.device)
    with isolated():
        parameters = {site: x[:, None] for site, x in fit.draws.items()}
        for name, equation in fit.model.equations.items():
            parts = []
            for chunk in slices(len(rows), budget // (len(fit.posterior) * equation.width)):
                conditional = fit.conditional(name, parameters, rows[chunk])
                parts.append(conditional.log_prob(conditional.values[name]).cpu())
            by_equation[name] = torch.cat(parts, -1).numpy()
        correlated = fit.model.correlated
        if correlated:
            correlations = torch.as_tensor(fit.model.correlations, device=fit.device)
            for chunk in slices(len(rows), budget // (len(fit.posterior) * len(correlated))):
                ranges = [noise_range(fit, name, parameters, rows[chunk]) for name in correlated]
                for name, dependence in zip(correlated, log_dependence(ranges, correlations), strict=True):
                    by_equation[name][:, chunk] += dependence.cpu().numpy()
    return by_equation


def compare_fits(first: Fit, second: Fit) -> pd.DataFrame:
    """Compare the expected log predictive density (elpd) of each equation that both fits have, and of them all."""
    shared = [name for name in first.model.equations if name in second.model.equations]
    if not all(len(complete_rows(fit)) for fit in (first, second)):
        raise DataError(
            "compare predicts the rows that are complete, and none is; leave out the columns with most gaps"
        )
    if not _have_same_baseline(first, second):
        raise OptionError(
            "a flexible hazard takes its shape from all rows, which leaving one out would not charge for, so it is "
            "compared only with one of the same arms and times; check() tests a Weibull's fit"
        )
    if min(len(first.posterior), len(second.posterior)) < MIN_LOO_DRAWS:
        raise OptionError(f"comparing fits takes at least {MIN_LOO_DRAWS} draws of each; raise draws")
    places = np.intersect1d(*(fit.table.places[complete_rows(fit)] for fit in (first, second)))
    rows = [np.searchsorted(fit.table.places, places) for fit in (first, second)]
    if (
        not shared
        or not len(places)
        or first.study.rows_read != second.study.rows_read
        or not all(_are_comparable(first, second, name, rows) for name in shared)
    ):
        raise OptionError(
            f"the fits must model the same values of the same rows; they share {listing(shared) or 'no equation'}"
        )
    scores = np.zeros((2, len(shared), len(places)))
    doubtful = np.zeros(scores.shape, dtype=bool)
    for number, fit in enumerate((first, second)):
        for chunk in slices(len(places), 2000):
            pointwise = log_likelihood(fit, rows[number][chunk])
            for position, name in enumerate(shared):
                elpd, is_doubtful = _leave_one_out(pointwise[name].T)
                scores[number, position, chunk] = elpd
                doubtful[number, position, chunk] = is_doubtful
        # A correlation is estimated from all rows, so it owes Akaike's penalty of 1. The draws of the two sds already
        # move the slope between the noises by rho squared of that.
        for place, name in enumerate(fit.model.correlated):
            if name in shared:
                penalty = np.sum(1 - fit.model.correlations[place, :place] ** 2)
                scores[number, shared.index(name)] -= penalty / len(complete_rows(fit))
    scores = np.append(scores, scores.sum(1, keepdims=True), 1)
    doubtful = np.append(doubtful, doubtful.max(1, keepdims=True), 1)
    gain = scores[0] - scores[1]
    figures = {
        "elpd": scores[0].sum(-1),
        "elpd_other": scores[1].sum(-1),
        "difference": gain.sum(-1),
        "se": gain.std(-1) * np.sqrt(len(places)),
        "doubtful_rows": doubtful.any(0).sum(-1),
    }
    return pd.DataFrame(figures, pd.Index([*shared, "all"], name="equation"))


def _have_same_baseline(first: Fit, second: Fit) -> bool:
    """Whether neither outcome has a flexible baseline hazard, or both have one of the same shape."""
    a, b = (getattr(fit.model.equations[fit.roles.outcome], "baseline", None) for fit in (first, second))
    if a and b:
        return np.array_equal(a.log_shape, b.log_shape)
    return not (a or b)


def _are_comparable(first: Fit, second: Fit, name: str, rows: list[np.ndarray]) -> bool:
    """Whether the two likelihoods of a variable can be compared. `rows` has each fit's numbers for the same rows."""
    a = first.table[name].values[rows[0]]
    b = second.table[name].values[rows[1]]
    if first.table[name].levels or second.table[name].levels:  # the same levels, in whatever order
        return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))
    continuous = {fit.model.equations[name].traits.continuous for fit in (first, second)}
    # A density stands in for a probability only where values lie a unit apart.
    return np.array_equal(a, b) and (len(continuous) == 1 or not (a % 1).any())


def _leave_one_out(pointwise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Do Pareto-smoothed importance sampling on log-likelihoods, [rows, draws].

    Return each row's log predictive density, and whether its Pareto k is too large to trust that, both [rows].
    """
    from arviz_stats.base import array_stats

    with warnings.catch_warnings(action="ignore"):
        log_weights, pareto_k = array_stats.psislw(pointwise, axis=-1)  # it negates what it is given
    return logsumexp(log_weights + pointwise, axis=-1), pareto_k > MAX_PARETO_K

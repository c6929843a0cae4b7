"""Each row's log-likelihood, and leave-one-out comparison of two fits."""

import warnings

import numpy as np
import pandas as pd
import torch
from scipy.special import logsumexp

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.noise_correlations import noise_range
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.joint_noise import log_dependence

MAX_PARETO_K = 0.7
MIN_DRAWS = 25  # Pareto smoothing fits the largest fifth of the weights, and needs five


def complete_rows(fit: Fit) -> np.ndarray:
    return np.flatnonzero(fit.table.observed(fit.roles.columns))


def log_likelihood(fit: Fit, rows: np.ndarray) -> dict[str, np.ndarray]:
    """Return [draws, rows] for each equation, given each cluster's likeliest effects if it has any.

    A mediator is also given the earlier ones whose noises go with its own.
    """
    found = {}
    with isolated():
        parameters = {site: x[:, None] for site, x in fit.draws.items()}
        for name, equation in fit.model.equations.items():
            chunks = slices(len(rows), 4 * chunk_size(fit.device) // (len(fit.posterior) * equation.width))
            conditionals = (fit.conditional(name, parameters, rows[some]) for some in chunks)
            found[name] = torch.cat(
                [each.log_prob(each.values[name]).cpu() for each in conditionals], -1
            ).numpy()
        if names := fit.model.correlated:
            correlations = torch.as_tensor(fit.model.correlations, device=fit.device)
            for some in slices(len(rows), 4 * chunk_size(fit.device) // (len(fit.posterior) * len(names))):
                ranges = [noise_range(fit, name, parameters, rows[some]) for name in names]
                for name, dependence in zip(names, log_dependence(ranges, correlations), strict=True):
                    found[name][:, some] += dependence.cpu().numpy()
    return found


def compare_fits(first: Fit, second: Fit) -> pd.DataFrame:
    shared = [name for name in first.model.equations if name in second.model.equations]
    if not all(len(complete_rows(fit)) for fit in (first, second)):
        raise DataError(
            "compare predicts the rows that are complete, and none is; leave out the columns with most gaps"
        )
    shapes = [getattr(fit.model.equations[fit.roles.outcome], "baseline", None) for fit in (first, second)]
    if any(shapes) and not (
        shapes[0] and shapes[1] and np.array_equal(shapes[0].log_shape, shapes[1].log_shape)
    ):
        raise OptionError(
            "a flexible hazard takes its shape from all rows, which leaving one out would not charge for, so it is "
            "compared only with one of the same arms and times; check() tests a Weibull's fit"
        )
    if min(len(first.posterior), len(second.posterior)) < MIN_DRAWS:
        raise OptionError(f"comparing fits takes at least {MIN_DRAWS} draws of each; raise draws")
    places = np.intersect1d(*(fit.table.places[complete_rows(fit)] for fit in (first, second)))
    rows = [np.searchsorted(fit.table.places, places) for fit in (first, second)]
    if (
        not shared
        or not len(places)
        or first.study.rows_read != second.study.rows_read
        or not all(_alike(first, second, name, rows) for name in shared)
    ):
        raise OptionError(
            f"the fits must model the same values of the same rows; they share {listing(shared) or 'no equation'}"
        )
    scores = np.zeros((2, len(shared), len(places)))
    doubtful = np.zeros(scores.shape, dtype=bool)
    for number, fit in enumerate((first, second)):
        for some in slices(len(places), 2000):
            pointwise = log_likelihood(fit, rows[number][some])
            for position, name in enumerate(shared):
                scores[number, position, some], doubtful[number, position, some] = _left_out(
                    pointwise[name].T
                )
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


def _alike(first: Fit, second: Fit, name: str, rows: list[np.ndarray]) -> bool:
    a, b = (fit.table[name].values[some] for fit, some in zip((first, second), rows, strict=True))
    if first.table[name].levels or second.table[name].levels:  # the same levels, in whatever order
        return len(set(zip(a, b, strict=True))) == len(set(a)) == len(set(b))
    continuous = {fit.model.equations[name].traits.continuous for fit in (first, second)}
    # A density stands in for a probability only where values lie a unit apart.
    return np.array_equal(a, b) and (len(continuous) == 1 or not (a % 1).any())


def _left_out(pointwise: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pareto-smoothed importance sampling on [rows, draws]: each row's predictive log-density, and whether to
    doubt it.
    """
    from arviz_stats.base import array_stats

    with warnings.catch_warnings(action="ignore"):
        log_weights, shape = array_stats.psislw(pointwise, axis=-1)  # it negates what it is given
    return logsumexp(log_weights + pointwise, axis=-1), shape > MAX_PARETO_K

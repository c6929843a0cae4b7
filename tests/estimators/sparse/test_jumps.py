"""The reversible-jump sampler and its likelihoods, against sums over draws from the prior and against a peer."""

from itertools import islice
from math import comb

import numpy as np
import pytest
from scipy.special import log_expit, log_ndtr, softmax
from statsmodels.duration.hazard_regression import PHReg

from chirho_mediation.estimators.sparse.jumps import JumpSampler
from chirho_mediation.estimators.sparse.likelihoods import Cox, Logit, Probit


@pytest.mark.parametrize(("likelihood", "log_link"), [(Probit, log_ndtr), (Logit, log_expit)])
def test_a_chain_has_the_exact_posterior(likelihood, log_link):
    """Four correlated candidates have three slots, and the fifth its own. The first all but separates the outcome."""
    rng = np.random.default_rng(0)
    rows = 14
    x = rng.normal(size=(5, rows)) + rng.normal(size=rows)
    x = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True)
    y = 1.0 * (x[0] + 0.2 * rng.normal(size=rows) > 0)
    odds = np.array([0.5, 2, 1, 0.5])
    sampler = JumpSampler(x, np.ones((1, rows)) / np.sqrt(rows), likelihood(y), odds)
    sampled = np.zeros((4000, 5))
    for slopes, state in zip(sampled, islice(sampler.chain(rng), 100, None), strict=False):
        slopes[state.members] = state.slopes

    count = 400_000
    unit = likelihood.noise_sd
    is_in = rng.random((count, 5)) < 0.5
    size = is_in[:, :4].sum(1)
    of_size = np.array([0.9**k / comb(4, k) for k in range(4)] + [1e-300])
    log_prior = np.log(of_size[size]) + is_in @ np.log([*odds, 5])
    slab_sds = 0.25 * unit * np.sqrt(3 / rng.chisquare(3, count))
    log_prior[(slab_sds < 0.25 * unit) | (slab_sds > 0.7 * unit)] = -np.inf
    slopes = is_in * slab_sds[:, None] * rng.normal(size=(count, 5))
    predictors = slopes @ x + 2.5 * unit * rng.normal(size=(count, 1))
    weights = softmax(log_prior + log_link((2 * y - 1) * predictors).sum(1))

    np.testing.assert_allclose((sampled != 0).mean(0), weights @ is_in, atol=0.035)
    np.testing.assert_allclose(np.tanh(sampled / unit).mean(0), weights @ np.tanh(slopes / unit), atol=0.03)


def test_the_partial_likelihood_is_efron_s_with_strata_and_late_entry():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(80, 2))
    stratum = rng.integers(0, 2, 80)
    start = rng.integers(0, 3, 80) - 0.5
    time = np.ceil(start + rng.exponential(3, 80))
    is_event = rng.random(80) < 0.7
    for number in (0, 1):  # so that the term for each stratum's level is 0
        x[stratum == number] -= x[is_event & (stratum == number)].mean(0)
    slopes = np.array([0.7, -0.4])
    peer = PHReg(time + 1, x, is_event, entry=start + 1, strata=stratum, ties="efron")

    expansion = Cox(start, time, is_event, stratum)(x @ slopes)
    assert expansion.value == pytest.approx(peer.loglike(slopes))
    np.testing.assert_allclose(expansion.gradient @ x, peer.score(slopes))

import numpy as np
import pytest
from arviz_stats.base import array_stats
from scipy.signal import lfilter

from chirho_mediation.inference.convergence import convergence


def chains(correlation, iterations, starts=None):
    """Autoregressions with a standard normal limit, [4 superchains, 16 chains, iterations]."""
    rng = np.random.default_rng(0)
    first = rng.normal(size=(4, 16, 1)) if starts is None else np.reshape(starts, (4, 1, 1)).repeat(16, 1)
    noise = rng.normal(size=(4, 16, iterations)) * np.sqrt(1 - correlation**2)
    return lfilter([1], [1, -correlation], noise, zi=correlation * first)[0]


@pytest.mark.parametrize("correlation", [-0.3, 0.0, 0.7])
def test_the_figures_agree_with_arviz_and_with_the_autocorrelation_time(correlation):
    draws = chains(correlation, 200)
    r_hat, ess = convergence(np.exp(draws))
    flat = np.exp(draws).reshape(64, -1)
    assert r_hat == pytest.approx(array_stats.rhat_nested(flat, np.arange(64) // 16), abs=1e-4)
    assert ess == pytest.approx(array_stats.ess(flat), rel=0.1)
    assert ess == pytest.approx(draws.size * (1 - correlation) / (1 + correlation), rel=0.2)


def test_short_chains_pass_only_once_they_have_forgotten_their_starts():
    starts = [-2.0, -0.5, 0.5, 2.0]
    assert convergence(chains(0.3, 30, starts)[..., 10:]).r_hat < 1.01
    assert convergence(chains(0.95, 30, starts)[..., 10:]).r_hat > 1.05


def test_superchains_that_differ_only_in_spread_fail():
    assert convergence(chains(0.0, 30) * np.reshape([1, 1, 1, 3], (4, 1, 1))).r_hat > 1.05


def test_chains_that_never_move_are_worth_next_to_nothing():
    r_hat, ess = convergence(chains(1.0, 30, [-2.0, -0.5, 0.5, 2.0]))
    assert r_hat > 2
    assert ess < 100

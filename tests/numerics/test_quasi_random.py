import numpy as np
import pytest
from scipy import stats

from chirho_mediation.numerics.quasi_random import (
    SobolNormal,
    antithetic,
    power_of_two,
    sobol_grid,
    with_unit_covariance,
    with_unit_variance,
)


@pytest.mark.parametrize(("positive", "distribution"), [(False, stats.norm), (True, stats.halfnorm)])
def test_each_quantile_bin_gets_one_point(positive, distribution):
    noise = SobolNormal(3, 0).draw(256, positive=positive)
    bins = np.sort((256 * distribution.cdf(noise)).astype(int), axis=0)
    assert (bins == np.arange(256)[:, None]).all()


def test_a_lognormal_mean_is_far_more_exact_than_from_independent_draws():
    means = [np.exp(0.3 * SobolNormal(2, seed).draw(1024).sum(1)).mean() for seed in range(20)]
    truth = stats.lognorm(0.3 * np.sqrt(2))
    assert np.sqrt(np.mean((means - truth.mean()) ** 2)) < 0.1 * truth.std() / np.sqrt(1024)


def test_draws_go_on_along_one_sequence_in_powers_of_two():
    whole = SobolNormal(2, 0).draw(16)
    sequence = SobolNormal(2, 0)
    np.testing.assert_array_equal(sequence.draw(5), whole[:5])
    np.testing.assert_array_equal(sequence.draw(8), whole[8:])
    assert [power_of_two(x) for x in (0.3, 1, 5, 8)] == [1, 1, 8, 8]


def test_the_grid_is_even_and_in_order():
    points = sobol_grid(2, 16)
    np.testing.assert_array_equal(points[:, 0], np.arange(16) / 16)
    np.testing.assert_array_equal(np.sort(points[:, 1]), np.arange(16) / 16)


def test_moments_are_made_exact():
    noise = np.random.default_rng(0).normal(size=(20, 3))
    np.testing.assert_allclose(antithetic(with_unit_variance(noise)).var(0), 1)
    evened = antithetic(with_unit_covariance(noise))
    np.testing.assert_allclose(np.cov(evened.T, bias=True), np.eye(3), atol=1e-12)
    np.testing.assert_allclose(stats.skew(evened), 0, atol=1e-12)

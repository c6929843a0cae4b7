import numpy as np
import pytest
import statsmodels.api as sm
import torch
from scipy import stats
from scipy.special import expit
from statsmodels.stats.diagnostic import het_breuschpagan

from chirho_mediation.inference.sandwich import _koenker
from chirho_mediation.numerics.score_test import joint_test, separate_tests, uncorrelated_test


def test_a_joint_test_is_that_of_statsmodels_whatever_redundant_columns_it_gets():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(400), rng.normal(size=400)]
    added = rng.normal(size=(400, 2))
    y = rng.binomial(1, expit(x[:, 1] + 0.3 * added[:, 0]))
    null = sm.GLM(y, x, sm.families.Binomial()).fit(tol=1e-12)
    statistic, p_value, *_ = null.score_test(exog_extra=added)
    weights = null.mu * (1 - null.mu)
    columns = np.c_[added, added.sum(1), x[:, 1]]
    columns = np.column_stack([sm.WLS(column, x, weights).fit().resid for column in columns.T])
    information = columns.T * weights @ columns
    test = joint_test(columns.T @ (y - null.mu), information, information, negligible=1e-9)
    assert test.degrees_of_freedom == 2
    assert test.statistic == pytest.approx(np.ravel(statistic)[0])
    assert test.p_value == pytest.approx(np.ravel(p_value)[0])


def test_a_batch_uses_each_covariance_and_threshold():
    scores = np.array([[2.0, 3.0]] * 3)
    covariance = np.array([np.diag([4.0, 1.0])] * 3)
    information = np.array([np.diag([1.0, 10.0])] * 3)
    test = joint_test(scores, covariance, information, negligible=np.array([0.1, 5, 50]))
    np.testing.assert_allclose(test.p_value, [stats.chi2.sf(10, 2), stats.chi2.sf(9, 1), 1])


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_arrays_and_tensors_agree_with_scipy_far_into_the_tail(kind):
    z = np.array([0.1, -2.0, 8.0, 30.0, 1.0])
    variances = np.array([4.0, 4.0, 4.0, 4.0, 0.0])
    arguments = [kind(x) for x in (2 * z, variances, variances > 0)]
    np.testing.assert_allclose(separate_tests(*arguments).p_value, [*2 * stats.norm.sf(abs(z[:4])), 1])
    np.testing.assert_allclose(uncorrelated_test(*arguments).p_value, stats.chi2.sf(z[:4] @ z[:4], 4))


def test_koenker_s_test_is_that_of_statsmodels():
    rng = np.random.default_rng(0)
    drivers = rng.normal(size=(2, 300))
    residuals = np.exp(0.1 * drivers[0]) * rng.normal(size=300)
    expected = het_breuschpagan(residuals, sm.add_constant(drivers.T))[1]
    first, second = torch.tensor(drivers)
    counts = torch.ones_like(first)
    p_value = _koenker(torch.tensor(residuals**2), [first, second, first + second], [counts > 0], counts)
    assert p_value.item() == pytest.approx(expected)

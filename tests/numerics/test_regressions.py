import subprocess
import sys

import numpy as np
import statsmodels.api as sm
from scipy.special import expit
from sklearn.linear_model import LogisticRegression

from chirho_mediation.numerics.regressions import linear, logistic, sampled_rows, with_constant


def binary():
    rng = np.random.default_rng(0)
    x = with_constant(rng.normal(size=(300, 2)))
    return x, 1.0 * rng.binomial(1, expit(x @ [1, -0.5, 0.3])), rng.exponential(size=300)


def test_weighted_regressions_agree_with_statsmodels():
    x, y, weights = binary()
    np.testing.assert_allclose(linear(x, y, weights), sm.WLS(y, x, weights).fit().params)
    peer = sm.GLM(y, x, sm.families.Binomial(), var_weights=weights).fit()
    np.testing.assert_allclose(logistic(x, y, weights), peer.params, atol=1e-7)


def test_a_ridge_is_scikit_learn_s_penalty():
    x, y, weights = binary()
    peer = LogisticRegression(C=1 / 5, fit_intercept=False, tol=1e-10).fit(x, y, sample_weight=weights)
    np.testing.assert_allclose(logistic(x, y, weights, ridge=5.0), peer.coef_[0], atol=1e-6)


def test_separated_outcomes_and_repeated_columns_give_finite_coefficients():
    x, _, weights = binary()
    y = x[:, 0] > 0
    x = np.c_[x, x[:, 0]]
    np.testing.assert_array_equal(x @ logistic(x, 1.0 * y, weights) > 0, y)


def test_some_rows_are_marked_distinct_and_always_the_same():
    marked = np.arange(100) % 2 == 0
    np.testing.assert_array_equal(sampled_rows(marked, 50), np.arange(0, 100, 2))
    rows = sampled_rows(marked, 20)
    assert len(set(rows)) == marked[rows].sum() == 20
    np.testing.assert_array_equal(rows, sampled_rows(marked, 20))


def test_the_routines_for_arrays_load_without_torch():
    names = "least_squares, newton, quasi_random, regressions, score_test"
    code = f"import sys; from chirho_mediation.numerics import {names}; sys.exit('torch' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)

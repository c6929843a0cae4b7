import numpy as np
import pytest
import statsmodels.api as sm
import torch

from chirho_mediation.numerics.least_squares import by_normal_equations, least_squares, orthonormal
from chirho_mediation.numerics.tensor_least_squares import orthonormal_basis, weighted_least_squares


@pytest.fixture
def rows():
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(80), rng.normal(size=(80, 2))]
    return x, x @ [1, 2, 3] + rng.normal(size=80), rng.exponential(size=80)


def test_both_solvers_agree_with_statsmodels(rows):
    x, y, weights = rows
    np.testing.assert_allclose(least_squares(x, y), sm.OLS(y, x).fit().params)
    np.testing.assert_allclose(by_normal_equations(x, y), sm.OLS(y, x).fit().params)
    np.testing.assert_allclose(by_normal_equations(x, y, weights), sm.WLS(y, x, weights).fit().params)


@pytest.mark.parametrize("solver", [least_squares, by_normal_equations])
def test_near_copies_of_a_column_share_its_coefficient(rows, solver):
    x, y, noise = rows
    constant, first, last = sm.OLS(y, x).fit().params
    coefficients = solver(np.c_[x, x[:, -1] + 1e-11 * noise], y, tolerance=1e-9)
    np.testing.assert_allclose(coefficients, [constant, first, last / 2, last / 2])


def test_a_stack_equals_a_loop():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4, 20, 3))
    x[0, :, 1] = 0
    y = rng.normal(size=(4, 20, 2))
    np.testing.assert_allclose(least_squares(x, y), list(map(least_squares, x, y)), atol=1e-12)


def test_an_orthonormal_basis_has_the_design_s_rank_in_any_units(rows):
    x, y, _ = rows
    basis = orthonormal((np.c_[x, x[:, 1] - x[:, 2], np.zeros(80)] * [1e-8, 1, 1e8, 1, 1]).T)
    np.testing.assert_allclose(basis @ basis.T, np.eye(3), atol=1e-12)
    np.testing.assert_allclose(basis @ y @ basis, sm.OLS(y, x).fit().fittedvalues)


def test_tensors_with_weights_for_each_analysis_agree_with_statsmodels(rows):
    x, y, weights = rows
    by_analysis = np.array([weights, weights[::-1]])
    coefficients, factors = weighted_least_squares(*map(torch.tensor, (x.T, y[None], by_analysis)))
    for number in range(2):
        peer = sm.WLS(y, x, by_analysis[number]).fit()
        np.testing.assert_allclose(coefficients[number, 0], peer.params)
        np.testing.assert_allclose(torch.cholesky_inverse(factors[number]), peer.normalized_cov_params)


def test_a_singular_tensor_design_still_gives_the_fitted_values(rows):
    x, y, weights = rows
    expected = sm.WLS(y, x, weights).fit().fittedvalues
    design, y, weights = map(torch.tensor, (np.c_[x, x[:, 1], np.zeros(80)].T, y, weights))
    coefficients, _ = weighted_least_squares(design, y[None], weights)
    basis = orthonormal_basis(design, weights)
    np.testing.assert_allclose(coefficients[0] @ design, expected, atol=1e-8)
    np.testing.assert_allclose(basis @ (weights * y) @ basis, expected, atol=1e-8)

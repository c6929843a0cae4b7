import numpy as np
import torch
from scipy import stats

from chirho_mediation.inference.likelihood.target import Normal
from chirho_mediation.inference.skewed_normal import SkewedNormal


def fitted_to(points):
    normal = Normal(torch.zeros(1, 2).double(), torch.eye(2).double()[None])
    return SkewedNormal.of(normal).refitted(torch.tensor(points)[None])


def log_gamma_and_normal(count):
    z = np.random.default_rng(0).multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], count)
    return np.column_stack([np.log(stats.gamma.ppf(stats.norm.cdf(z[:, 0]), 1.5)), 50 + 3 * z[:, 1]])


def test_it_makes_skewed_points_nearly_standard_normal():
    points = log_gamma_and_normal(20_000)
    frame = fitted_to(points)
    z = frame.whitened(torch.tensor(points)[None])
    assert stats.skew(points[:, 0]) < -0.8
    assert np.abs(stats.skew(z[0])).max() < 0.25
    np.testing.assert_allclose(z[0].T.cov(), np.eye(2), atol=0.06)
    np.testing.assert_allclose(frame(z)[0][0], points, atol=1e-9)


def test_its_derivatives_are_those_of_the_map():
    frame = fitted_to(log_gamma_and_normal(2000))._replace(root=torch.eye(2).double()[None])
    z = torch.linspace(-3, 3, 14).double().view(1, 7, 2).requires_grad_()
    points, slopes, bends = frame(z)
    (first,) = torch.autograd.grad(points.sum(), z, create_graph=True)
    torch.testing.assert_close(first, frame.spread * slopes)
    torch.testing.assert_close(torch.autograd.grad(first.sum(), z)[0], frame.spread * bends)

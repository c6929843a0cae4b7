import numpy as np
import pytest
import torch
from scipy.linalg import sqrtm

from chirho_mediation.numerics.curvature import (
    CENTRAL,
    FORWARD,
    map_eigenvalues,
    second_differences,
    second_offsets,
)


def normal(*shape, seed=0):
    return torch.tensor(np.random.default_rng(seed).normal(size=shape))


def log_likelihood(slopes):
    return torch.nn.functional.logsigmoid(slopes @ normal(4, 30)).sum(-1)


@pytest.mark.parametrize(("differences", "error"), [(FORWARD, 1e-3), (CENTRAL, 1e-6)])
def test_slopes_and_curvature_along_any_directions_agree_with_autograd(differences, error):
    centres = normal(5, 4, seed=1)
    directions = normal(3, 4, seed=2) / 2
    points = (centres[:, None] + differences.offsets(directions)).requires_grad_()
    values = log_likelihood(points)
    (gradients,) = torch.autograd.grad(values.sum(), points)
    hessians = torch.stack([torch.autograd.functional.hessian(log_likelihood, x) for x in centres])
    slopes = torch.stack([torch.autograd.functional.jacobian(log_likelihood, x) for x in centres])
    curvature = differences.curvature(gradients @ directions.T)
    torch.testing.assert_close(curvature, -directions @ hessians @ directions.T, atol=error, rtol=0)
    torch.testing.assert_close(differences.slopes(values, axis=1), slopes @ directions.T, atol=error, rtol=0)
    assert torch.equal(curvature, curvature.mT)


def test_second_differences_give_a_logit_s_scores_and_weights():
    log_odds = normal(50)
    counts = normal(50, seed=1).abs()
    values = torch.nn.functional.logsigmoid(log_odds + second_offsets(log_odds.new_ones(1)))
    (scores,), (weights,) = second_differences(values, counts, axis=0)
    chance = log_odds.sigmoid()
    torch.testing.assert_close(scores, counts * (1 - chance), atol=1e-6, rtol=0)
    torch.testing.assert_close(weights, counts * chance * (1 - chance), atol=1e-6, rtol=0)


def test_mapped_eigenvalues_give_scipy_s_matrix_root():
    matrices = normal(2, 3, 9) @ normal(2, 3, 9).mT
    np.testing.assert_allclose(map_eigenvalues(matrices, torch.sqrt), [sqrtm(x) for x in matrices.numpy()])


@pytest.mark.parametrize("differences", [FORWARD, CENTRAL])
def test_differences_stay_on_their_device_and_read_nothing_back(differences):
    """Tensors on the meta device have no values to read."""
    offsets = differences.offsets(torch.eye(3, device="meta"))
    assert differences.curvature(offsets).device.type == "meta"

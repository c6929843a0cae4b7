"""The fast forms of the normal and logistic probabilities, against SciPy's."""

import numpy as np
import pytest
import torch
from scipy import integrate, stats

from chirho_mediation.model.families.bivariate import GivenRange
from chirho_mediation.model.families.links import LATENTS
from chirho_mediation.model.families.normal import ENDLESS, normal_score

LOW = np.array([-ENDLESS, -ENDLESS, -45.0, -9.0, -0.5, 0.0, 1.0, 8.0, 29.0, 60.0, 3.0])
HIGH = np.array([-50.0, 0.3, -44.9, -8.0, 0.5, 1e-4, 2.5, 8.1, 29.5, 61.0, ENDLESS])
PEERS = {"probit": stats.norm, "logit": stats.logistic}


@pytest.mark.parametrize("link", PEERS)
def test_intervals_and_their_slopes_hold_far_into_both_tails(link):
    peer = PEERS[link]
    near = np.maximum(LOW, -HIGH)
    far = np.maximum(HIGH, -LOW)
    expected = peer.logsf(near) + np.log(-np.expm1(peer.logsf(far) - peer.logsf(near)))
    ends = torch.tensor(np.array([LOW, HIGH]), requires_grad=True)
    ours = LATENTS[link].log_between(*ends)
    is_usual = near < 30
    np.testing.assert_allclose(ours.detach()[is_usual], expected[is_usual], rtol=1e-10)
    np.testing.assert_allclose(ours.detach(), expected, atol=2e-3)
    slopes = np.exp(peer.logpdf([LOW, HIGH]) - expected) * [[-1], [1]]
    np.testing.assert_allclose(torch.autograd.grad(ours.sum(), ends)[0], slopes, rtol=2e-3, atol=1e-12)

    x = torch.tensor(HIGH, requires_grad=True)
    below = LATENTS[link].log_cdf(x)
    np.testing.assert_allclose(below.detach(), peer.logcdf(HIGH), rtol=1e-6, atol=1e-15)
    slopes = np.exp(peer.logpdf(HIGH) - peer.logcdf(HIGH))
    np.testing.assert_allclose(torch.autograd.grad(below.sum(), x)[0], slopes, rtol=2e-3, atol=1e-12)


@pytest.mark.parametrize(
    "to_normal", [LATENTS["logit"].to_normal, lambda x: normal_score(x.sigmoid(), (-x).sigmoid())]
)
def test_normal_scores_keep_their_tails_and_their_slope_at_the_median(to_normal):
    values = np.array([-200.0, -3.0, 0.0, 0.7, 90.0])
    x = torch.tensor(values, requires_grad=True)
    expected = np.sign(values) * stats.norm.isf(stats.logistic.sf(np.abs(values)))
    z = to_normal(x)
    np.testing.assert_allclose(z.detach(), expected, atol=1e-12)
    slopes = stats.logistic.pdf(values) / stats.norm.pdf(expected)
    np.testing.assert_allclose(torch.autograd.grad(z.sum(), x)[0], slopes, rtol=1e-9)


def test_the_table_of_normal_scores():
    x = np.random.default_rng(0).uniform(-36, 36, (2, 5000))
    expected = np.sign(x) * stats.norm.isf(stats.logistic.sf(np.abs(x)))
    roughly = LATENTS["logit"].to_normal_roughly
    np.testing.assert_allclose(roughly(torch.tensor(x).T), expected.T, atol=1e-6)
    low, gap, high = roughly(torch.tensor([-1e12, np.nan, 50.0], dtype=torch.float64))
    assert low < -8 < 8 < high
    assert gap.isnan()


@pytest.mark.parametrize("rho", [-0.97, -0.3, 0.0, 0.7])
def test_a_chance_given_a_range_or_a_point(rho):
    thresholds = np.array([-2.5, -0.4, 1.0, 3.0])

    def given_point(z):
        return stats.norm.sf((thresholds - rho * z) / np.sqrt(1 - rho**2))

    for low, high in [(-ENDLESS, -1.0), (-0.5, 0.8), (2.0, 2.2), (3.5, ENDLESS), (1.2, 1.2)]:
        expected = given_point(low)
        if high > low:
            joint, _ = integrate.quad_vec(
                lambda z: given_point(z) * stats.norm.pdf(z), max(low, -12), min(high, 12)
            )
            expected = joint / (stats.norm.cdf(high) - stats.norm.cdf(low))
        given = GivenRange(*torch.tensor([low, high, rho], dtype=torch.float64), abs(rho))
        np.testing.assert_allclose(given.above(torch.tensor(thresholds)), expected, atol=1e-4)

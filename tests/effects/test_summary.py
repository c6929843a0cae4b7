import numpy as np
import pytest
import torch

from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.summary import Precision, summarised
from chirho_mediation.effects.world import Estimand

NAMED = Estimand(Key("te"), "total effect", "", {})


def summary_of(draws, is_ratio=False):
    return summarised(NAMED, torch.from_numpy(draws), Precision.of_one(0.95, 400), is_ratio=is_ratio)


@pytest.mark.parametrize("is_ratio", [False, True])
def test_draws_that_are_mostly_no_effect_have_exactly_that_as_their_interval(is_ratio):
    draws = np.zeros((50, 400))
    draws[:, :3] = np.random.default_rng(0).normal(size=(50, 3))
    summary = summary_of(np.exp(draws) if is_ratio else draws, is_ratio)
    for name in ("lower", "median", "upper"):
        assert summary.figure(name).tolist() == [1 if is_ratio else 0] * 50


def test_a_far_mean_or_a_far_draw_costs_the_interval_no_precision():
    draws = np.random.default_rng(0).normal(size=(2, 400))
    draws[0] += 1e9
    draws[1, 0] = 1e12
    summary = summary_of(draws)
    np.testing.assert_allclose(summary.figure("lower"), np.quantile(draws, 0.025, axis=1), rtol=0, atol=1e-5)
    np.testing.assert_allclose(summary.figure("sd"), draws.std(1, ddof=1))

"""Each step of the fit does work that the others do not, and all of them take an axis of analyses."""

import numpy as np
import pandas as pd
import pytest
import torch

from chirho_mediation.inference import posterior, svi
from chirho_mediation.inference.hmc import run_hmc
from chirho_mediation.inference.importance import resample
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.likelihood.target import Normal
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.stack import Stack
from tests.fitting import built
from tests.studies import assert_agree, linear, mediate, mixed


@pytest.fixture(autouse=True)
def as_in_a_fit():
    with isolated():
        yield


def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="module")
def skewed():
    """A logistic regression on few events, with its posterior's mean and sd from a grid."""
    x = np.arange(40) % 2
    data = pd.DataFrame({"x": x, "m": np.sin(np.arange(40)), "y": np.isin(np.arange(40), [1, 3, 5, 7, 9])})
    _, (_, target), _ = built(data, equations={"y": "x"})
    laplace = find_mode(target)
    points = laplace(torch.cartesian_prod(*[torch.linspace(-9, 9, 181).double()] * 2))[0]
    weights = target.log_prob(points[None])[0].softmax(0)
    mean = weights @ points
    return target, laplace, mean, (weights @ (points - mean).square()).sqrt()


def test_svi_moves_the_guide_from_the_mode_to_the_mean(skewed):
    target, laplace, mean, sd = skewed
    (guide,) = svi.fit_guides([target], [laplace], rng())
    assert ((laplace.mean - mean) / sd).abs().max() > 0.25
    assert ((guide.mean - mean) / sd).abs().max() < 0.06


def test_the_draws_come_from_the_guide_that_svi_fitted(monkeypatch):
    """From a start that is 3 sds off, the check passes only if SVI has done its work."""

    def off_the_mode(target, earlier):
        mode = find_mode(target, earlier)
        return Normal(mode(torch.full_like(mode.mean, 3.0)[:, None])[:, 0], 2 * mode.scale)

    expected = mediate(mixed(300), inference="svi")
    monkeypatch.setattr(posterior, "find_mode", off_the_mode)
    assert_agree(mediate(mixed(300), inference="svi"), expected)


def test_the_check_corrects_a_guide_that_is_near_and_fails_one_that_is_not(skewed):
    target, laplace, mean, sd = skewed
    points, (found,) = resample(target, laplace, 8000, rng())
    assert found.passed
    assert found.resampled
    assert ((points[0].mean(0) - mean) / sd).abs().max() < 0.08
    assert (
        not resample(target, Normal(laplace.mean + 3 * sd, laplace.scale / 3), 8000, rng())
        .diagnostics[0]
        .passed
    )


def test_minibatches_reach_the_guide_that_all_rows_give():
    _, (_, target), _ = built(mixed(2000), covariates=["z"])
    mode = find_mode(target)
    start = Normal(mode(torch.full_like(mode.mean, 2.0)[:, None])[:, 0], 1.5 * mode.scale)
    batches = [target.likelihood.minibatch(number, 4) for number in range(4)]
    densities = torch.stack([target.log_prob(mode.mean[:, None], batch) for batch in batches])
    assert densities.std() > 1
    torch.testing.assert_close(densities.mean(0), target.log_prob(mode.mean[:, None]))
    (whole,), guide = svi.fit_guides([target], [start], rng()), svi.Guide(target, start, rng())
    assert svi.train([guide], 300, minibatches=4, rate=0.1)
    in_parts = guide.normal()[0]
    sd = whole.scale.norm(dim=-1)
    assert ((in_parts.mean - whole.mean) / sd).abs().max() < 0.15
    torch.testing.assert_close(in_parts.scale.norm(dim=-1), sd, rtol=0.1, atol=0)


@pytest.mark.parametrize("sampler", [resample, run_hmc])
@pytest.mark.parametrize("node", [0, 1], ids=["from sufficient statistics", "by row"])
def test_analyses_on_one_axis_equal_those_fitted_alone(sampler, node):
    model, (first, _), _ = built(mixed(200), equations={"m": "x", "y": "x + m"})
    studies = [mixed(200, seed).assign(m=lambda d, seed=seed: d.m + seed * d.x) for seed in range(3)]

    def sampled(some):
        arrays = {name: np.stack([study[name].to_numpy(float) for study in some])[:, None] for name in "xmy"}
        rows = Dataset({name: x[0, 0] for name, x in arrays.items()}, first.data.sampling, first.data.device)
        if len(some) > 1:
            columns = {name: torch.from_numpy(x) for name, x in arrays.items()}
            rows = Stack(columns, {}, torch.ones(1, 1, 200).double(), first.data.sampling)
        target = factorise(model, rows, 0)[node]
        (guide,) = svi.fit_guides([target], [find_mode(target)], rng())
        points, diagnostics = sampler(target, guide, 2000, rng())
        assert [found.passed for found in diagnostics] == [True] * len(some)
        return points

    together, alone = sampled(studies), torch.cat([sampled([study]) for study in studies])
    assert ((alone[0] - alone[2]).mean(0) / alone[0].std(0)).abs().max() > 1
    assert ((together - alone).mean(1) / alone.std(1)).abs().max() < 0.2
    torch.testing.assert_close(together.std(1), alone.std(1), rtol=0.15, atol=0)


def method(result):
    return result.to_dict()["inference"]["method"]


def test_the_result_says_which_method_made_the_draws(monkeypatch):
    weighted = mediate(linear(100).assign(w=1 + np.arange(100) % 3), weights="w")
    found = [mediate(linear(100)), mediate(linear(100), inference="mcmc"), weighted]
    assert list(map(method, found)) == ["svi", "mcmc", "bootstrap"]
    assert "SVI" not in str(weighted)
    monkeypatch.setattr(svi.Guide, "loss", lambda self, batch: self.shift.sum() * torch.nan)
    without_svi = mediate(linear(100))
    assert method(without_svi) == "laplace"
    assert "Laplace" in str(without_svi)
    assert "SVI" not in str(without_svi)

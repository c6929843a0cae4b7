"""Torch's lazy device computes real values and refuses CPU tensors, so it proves placement without a GPU."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
import torch._lazy.ts_backend
from pyro.nn import PyroModule, PyroSample
from scipy.stats import norm

import chirho_mediation as cm
from benchmarks.hidden import latent_mediator, network
from chirho_mediation import fitting
from chirho_mediation.batches import running, tasks
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.user.program import Program
from tests.batches.test_batch import FIXED, genes
from tests.studies import assert_agree, assert_recovers, mediate, mixed

OPTIONS = {"mediators": ["m", "k"], "covariates": ["z", "g"], "draws": 200}


@pytest.fixture(scope="module")
def lazy():
    torch._lazy.ts_backend.init()
    return torch.device("lazy")


def test_every_tensor_stays_on_the_device(monkeypatch, lazy):
    options = OPTIONS | {"via": False, "draws": 50}  # the lazy device compiles every operation
    expected = mediate(mixed(80), **options, device="cpu")
    monkeypatch.setattr(fitting, "choose_device", lambda *_: lazy)
    result = mediate(mixed(80), **options)
    assert result.to_dict()["inference"]["device"].startswith("lazy")
    assert_agree(expected, result)


def test_a_stacked_batch_stays_on_the_device(monkeypatch, lazy):
    options = {"vary": {"mediators": "gene_*"}, **FIXED, "draws": 100, "flexible": False}
    expected = cm.batch(genes(3), **options)
    monkeypatch.setattr(tasks, "choose_device", lambda *_: lazy)
    monkeypatch.setattr(running, "run_alone", None)
    pd.testing.assert_frame_equal(cm.batch(genes(3), **options), expected, rtol=1e-4)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_a_batch_on_cuda_agrees_with_the_cpu():
    tables = [
        cm.batch(genes(), vary={"mediators": "gene_*"}, **FIXED, device=device) for device in ("cpu", "cuda")
    ]
    pd.testing.assert_frame_equal(*tables, rtol=1e-3)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_gaps_clusters_and_rho_on_cuda_agree_with_the_cpu():
    data = mixed(600).assign(m=lambda d: d.m.where(d.index % 7 > 0), school=lambda d: d.index % 30)
    for options in ({"cluster": "school"}, {"rho": [0.3]}):
        assert_agree(
            *(mediate(data, covariates=["z"], device=device, **options) for device in ("cpu", "cuda"))
        )


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("inference", ["svi", "mcmc"])
def test_cuda_agrees_with_the_cpu(inference):
    results = [
        mediate(mixed(3000), **OPTIONS, inference=inference, device=device) for device in ("cpu", "cuda")
    ]
    assert results[1].to_dict()["inference"]["device"].startswith("cuda")
    assert_agree(*results)


def test_a_module_with_priors_and_constants_built_on_the_cpu(lazy):
    class Mixed(PyroModule):
        def __init__(self):
            super().__init__()
            self.slopes, self.scale = (
                PyroSample(dist.Normal(torch.zeros(2), 1.0).to_event(1)),
                torch.ones(1) + 1,
            )
            self.register_buffer("shift", torch.ones(1))

        def forward(self):
            x = pyro.sample("x", dist.Bernoulli(0.5))
            pyro.sample("y", dist.Normal(self.slopes[0] + self.shift + torch.ones(1) * x, self.scale[0]))

    program, x = Program(Mixed()), torch.arange(3.0).double()
    values = {"slopes": torch.tensor([0.5, 1.0]).double(), "x": x}
    program.move(lazy)
    values = {name: value.to(lazy) for name, value in values.items()}
    with isolated(), program.running():
        found = (
            program.at_site("y", {}, values, lambda d: d.log_prob(values["x"])),
            program.log_prior("slopes", values),
        )
    assert {each.device.type for each in found} == {"lazy"}
    assert found[0].cpu().tolist() == pytest.approx([norm.logpdf(1.5, scale=2)] * 3)
    assert found[1].item() == pytest.approx(norm.logpdf([0.5, 1]).sum())


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("built_on", ["cpu", "cuda"])
def test_modules_and_latent_variables_on_cuda(built_on):
    data, options = network(np.random.default_rng(0), 4000)
    result = cm.mediate(data, **options | {"model": options["model"].to(built_on)}, device="cuda")
    assert_recovers(result, {"pnde": 0.3, "tnie": 0.2})
    data, options = latent_mediator(np.random.default_rng(0))
    assert_agree(*(cm.mediate(data, **options, device=device) for device in ("cpu", "cuda")))

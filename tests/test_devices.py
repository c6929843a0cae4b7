"""Placement is proved without a GPU, on a stand-in that computes real values and refuses the host's tensors."""

import pickle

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
from benchmarks import stand_in
from benchmarks.cohorts import Cohort
from benchmarks.hidden import compliers, latent_mediator, network
from benchmarks.stand_in import DEVICE, on_stand_in
from chirho_mediation.api.batches import batch, running
from chirho_mediation.inference.devices import GPU_WORK
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model import chunks
from chirho_mediation.model.user.program import Program
from chirho_mediation.numerics import curvature
from tests.api.batches.test_batch import FIXED, genes
from tests.studies import ROLES, assert_agree, assert_recovers, linear, mediate, mixed

OPTIONS = {"mediators": ["m", "k"], "covariates": ["z", "g"], "draws": 200}


@pytest.fixture(scope="module")
def lazy():
    torch._lazy.ts_backend.init()
    return torch.device("lazy")


def varied():
    data, rng = mixed(240), np.random.default_rng(1)
    more = pd.DataFrame(rng.normal(size=(240, 5)) + np.c_[data.x]).add_prefix("n")
    return data.join(more).assign(
        holed=data.m.where(data.index % 7 > 0),
        school=data.index % 20,
        region=data.index % 4,
        w=1 + data.index % 3,
        count=rng.poisson(np.exp(0.3 * data.m)) * (data.index % 4 > 0),
        cost=rng.gamma(2, np.exp(0.3 * data.m)),
        grade=pd.qcut(data.m + rng.normal(size=240), 4, labels=False),
        score=data.m + data.x + rng.normal(size=240),
    )


def of_family(outcome, family):
    return {"outcome": outcome, "equations": {outcome: {"family": family}}}


FEATURES = {
    "levels": {"mediators": ["m", "k"], "covariates": ["z", "g"]},
    "ordered": {"mediators": ["m", "k"], "ordered": True, "controlled": {"m": 0}},
    "side by side": {"mediators": "n*", "outcome": "score"},
    "gaps": {"mediators": "holed"},
    "gaps in a covariate": {"mediators": "n0", "covariates": "holed"},
    "clusters": {"cluster": "school", "outcome": "score"},
    "binary clusters": {"cluster": "school"},
    "survey": {"cluster": "school", "strata": "region", "weights": "w"},
    "post_treatment": {"post_treatment": "k"},
    "rho": {"rho": [0.3], "outcome": "score"},
    "reliability": {"reliability": 0.9, "outcome": "score"},
    "moderator": {"moderator": "z", "scale": "ratio"},
    "shift": {"treatment": "z", "outcome": "score", "standardize": True},
    "disparity": {"disparity": True, "post_treatment": "n0"},
    "mcmc": {"inference": "mcmc", "outcome": "score"},
    "counts": of_family("count", "negative_binomial"),
    "gamma": of_family("cost", "gamma"),
    "ordinal": of_family("grade", "ordinal"),
}
STUDIES = {
    name: lambda rng, options=options: (varied(), ROLES | options) for name, options in FEATURES.items()
}
STUDIES |= {"survival": Cohort("crossing", 400).study, "latent": latent_mediator, "compliers": compliers}


@pytest.fixture
def few_matrices(monkeypatch):
    """Lower the device's limit for `eigh`, so that a small study's rows, clusters or analyses pass it."""
    monkeypatch.setattr(stand_in, "EIGH_LIMIT", 16)
    monkeypatch.setattr(curvature, "MAX_EIGH_MATRICES", 16)


@pytest.mark.usefixtures("few_matrices")
@pytest.mark.parametrize("feature", STUDIES)
def test_every_feature_runs_on_the_device(feature):
    data, options = STUDIES[feature](np.random.default_rng(0))
    expected = cm.mediate(data, **options, draws=400)
    with on_stand_in(counts=False):
        result = cm.mediate(data, **options, draws=400)
        assert result.details()
    assert result.to_dict()["inference"]["device"] == str(DEVICE)
    assert_agree(expected, result, list(expected.effects.index[:3]))


def test_what_follows_a_fit_runs_on_the_device(tmp_path):
    with on_stand_in(counts=False):
        result = mediate(
            varied(), outcome="score", covariates=["z"], cluster="school", flexible=False, draws=50
        )
        tables = [result.individual_effects("counterfactual"), result.effects_by_cluster(), result.paths()]
        assert result.check().findings
        result.save(tmp_path / "fit")
    assert all(table.notna().all().all() for table in tables)
    assert_agree(result, cm.load(tmp_path / "fit").query())


def test_the_stand_in_refuses_what_a_gpu_would():
    with on_stand_in() as device:
        there = torch.ones(3, device=DEVICE) * 2
        for fault in (lambda: there + torch.ones(3), there.numpy, lambda: torch.ones(3)[there > 1]):
            with pytest.raises((RuntimeError, TypeError), match="device"):
                fault()
        assert (there.cpu() + torch.ones(3)).numpy().sum() == 9
    assert device.waits == 1


def test_the_stand_in_has_a_gpu_s_limits():
    with on_stand_in(0.01):
        with pytest.raises(RuntimeError, match="40,000 matrices"):
            torch.linalg.eigh(torch.ones(200, 200, 2, 2, device=DEVICE))
        for _ in range(3):  # what is freed can be used again
            torch.ones(2_000_000, device=DEVICE)
        with pytest.raises(torch.OutOfMemoryError):
            torch.ones(3_000_000, device=DEVICE)


@pytest.mark.parametrize(
    ("call", "least_kernels", "waits"),
    [
        (lambda x: x[0].mT, 0, 0),
        (lambda x: torch.autograd.grad(x.requires_grad_().sin().sum(), x), 4, 0),
        (torch.linalg.cholesky_ex, 1, 0),
        (torch.linalg.cholesky, 1, 1),
        (lambda x: x[x > 0], 2, 1),
        (lambda x: x[[0, 2]], 2, 1),
        (torch.linalg.qr, 50, 0),
    ],
    ids=["view", "backward", "no status", "status", "mask", "host's index", "qr"],
)
def test_the_stand_in_counts_what_a_call_hides(call, least_kernels, waits):
    with on_stand_in() as device:
        x = torch.eye(2, device=DEVICE).repeat(50, 1, 1)
        before = device.kernels
        call(x)
    assert least_kernels <= device.kernels - before <= 2 * least_kernels
    assert device.waits == waits


@pytest.mark.parametrize("size", [1, 2])
def test_a_matrix_for_each_of_very_many_rows_is_decomposed(size):
    roots = np.random.default_rng(0).normal(size=(2, 20_000, size, size))
    matrices = roots @ roots.mT
    with on_stand_in():
        squares = curvature.map_eigenvalues(torch.tensor(matrices, device=DEVICE), torch.square).cpu()
    np.testing.assert_allclose(squares, matrices @ matrices, atol=1e-10)


@pytest.mark.parametrize("options", [{}, {"weights": "w"}, {"by": "site", "vary": {}, "mediators": "gene_2"}])
def test_default_stacks_run_on_the_device(options):
    data = genes(12, 1200).assign(w=1 + np.arange(1200) % 2, site=np.arange(1200) % 4)
    data["gene_2"] = data.gene_2.where(data.index % 41 > 0)
    options = {"vary": {"mediators": "gene_*"}, **FIXED, "draws": 200} | options
    with on_stand_in(counts=False):
        table = cm.batch(data, **options).query("effect == 'tnie'")
    expected = cm.batch(data, **options).query("effect == 'tnie'")
    assert ((table["mean"] - expected["mean"]).abs() < 0.3 * expected.sd).all()


@pytest.mark.usefixtures("few_matrices")
@pytest.mark.parametrize("is_binary", [False, True])
def test_a_screen_needs_no_more_kernels_or_transfers_for_more_candidates(is_binary):
    counts = []
    for candidates in (80, 640):
        data = genes(candidates, 200).assign(
            y=lambda d: d.x + d.z + np.random.default_rng(1).normal(size=200)
        )
        data = data.assign(y=data.y > 0.5, gene_1=data.gene_1.where(data.index > 3)) if is_binary else data
        options = {
            "vary": {"mediators": "gene_*"},
            **FIXED,
            "draws": 100,
            "intervals": "model",
            "flexible": False,
        }
        with on_stand_in(80) as device:
            table = cm.batch(data, **options)
        counts.append((device.kernels, device.waits))
    (kernels, transfers), (more_kernels, more_transfers) = counts
    assert more_kernels < 1.5 * kernels < 30_000, counts
    assert more_transfers < 1.5 * transfers < 2_000, counts
    ours, on_cpu = (each.query("effect == 'tnie'") for each in (table, cm.batch(data, **options)))
    assert ((ours["mean"] - on_cpu["mean"]).abs() < 0.3 * on_cpu["sd"]).all()
    np.testing.assert_allclose(ours.p_value, on_cpu.p_value, rtol=1e-3)


def known_model():
    x = pyro.sample("x", dist.Bernoulli(0.5))
    pyro.sample("y", dist.Normal(pyro.sample("m", dist.Normal(0.4 * x, 1.0)), 1.0))


@pytest.mark.parametrize("truth", ["fit", "model"])
def test_studies_are_generated_on_the_device_and_stay_there(truth):
    data = linear(3000, a=0.4, b=1, direct=0)
    model = mediate(data, draws=100) if truth == "fit" else known_model
    shift = np.diff(data.groupby("x").m.mean())[0] if truth == "fit" else 0.4
    kernels = []
    for studies in (100, 800):
        with on_stand_in() as device:
            table = cm.power(
                model, rows=200, studies=studies, **ROLES, draws=200, interaction=False, flexible=False
            )
        kernels.append(device.kernels)
    assert device.bytes_moved < 8 * 800 * 200  # less than one column
    assert kernels[1] < 1.5 * kernels[0]
    expected = norm.sf(1.96 - shift / 2 * np.sqrt(200))
    assert table.set_index("effect").power["tnie"] == pytest.approx(expected, abs=0.06)


def test_auto_goes_by_the_tensor_work():
    data = linear(2000).assign(ill=lambda d: d.y > 0)
    works = {
        "a normal fit": lambda: mediate(data, flexible=False, draws=100),
        "a logit on as many rows": lambda: mediate(data, outcome="ill", flexible=False, draws=100),
        "a few studies": lambda: cm.power(known_model, rows=50, studies=8, **ROLES, draws=50),
        "many studies": lambda: cm.power(known_model, rows=50, studies=80, **ROLES, draws=50, flexible=False),
        "only tests": lambda: cm.batch(genes(100, 100), vary={"mediators": "gene_*"}, **FIXED, posteriors=0),
        "posteriors": lambda: cm.batch(genes(100, 100), vary={"mediators": "gene_*"}, **FIXED, draws=100),
    }
    on_device = []
    for name, work in works.items():
        with on_stand_in(gpu_work=GPU_WORK // 500) as device:
            work()
        if device.kernels:
            on_device.append(name)
    assert on_device == ["a logit on as many rows", "many studies", "posteriors"]


@pytest.mark.parametrize(
    "options", [{"vary": {"mediators": "gene_*"}}, {"by": "site", "mediators": "gene_2"}]
)
def test_a_client_without_a_gpu_uses_its_cluster_s(options, monkeypatch):
    def on_a_worker_with_a_gpu(work, *_):
        for item in work:
            received = pickle.loads(pickle.dumps(item))
            with on_stand_in() as device:
                results = list(running.run_here([received]))
            kernels.append(device.kernels)
            yield from results

    kernels = []
    monkeypatch.setattr(batch, "run_on_cluster", on_a_worker_with_a_gpu)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    data = genes(12, 800).assign(site=np.arange(800) % 4)
    table = cm.batch(data, **options, **FIXED, draws=100, flexible=False, device="cuda", scheduler="unused")
    assert table.error.isna().all()
    assert sum(kernels) > 1000
    with pytest.raises(cm.OptionError, match="device cannot be"):
        cm.batch(data, **options, **FIXED, device="gpu", scheduler="unused")


def test_chunks_are_sized_by_the_memory_that_is_free(monkeypatch):
    sizes = []
    for unclaimed, reserved, allocated in ((17, 0, 0), (2.5, 0, 0), (1, 20, 4)):  # gigabytes, of 80
        monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _, n=unclaimed: (int(n * 2**30), 80 * 2**30))
        monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _, n=reserved: n * 2**30)
        monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _, n=allocated: n * 2**30)
        with isolated():
            sizes.append(
                np.array(
                    [chunks.chunk_size(torch.device("cuda")), chunks.stack_size(torch.device("cuda"), 1)]
                )
            )
    assert (sizes[0] == 8 * sizes[1]).all()
    assert (sizes[0] == sizes[2]).all()


def test_a_screen_fits_in_a_small_device_without_running_out():
    with on_stand_in(2**-4) as device:
        table = cm.batch(genes(400, 300), vary={"mediators": "gene_*"}, **FIXED, draws=400, flexible=False)
    assert table.error.isna().all()
    assert device.memory / 20 < device.peak < device.memory / 2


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

import logging
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR

import chirho_mediation as cm
from chirho_mediation.api import answering
from chirho_mediation.inference.isolation import _numpy_threads
from chirho_mediation.inference.svi import Learner, train
from chirho_mediation.numerics.tensor_least_squares import rough_dtype
from tests.studies import ROLES, linear, mediate


def process_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tobytes(),  # noqa: NPY002
        torch.get_rng_state().tolist(),
        dict(pyro.get_param_store()),
        pyro.settings.get(),
        torch.get_default_dtype(),
        torch.get_num_threads(),
        torch.is_grad_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.distributions.Distribution._validate_args,
        dict(os.environ),
        list(warnings.filters),
        [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        logging.getLogger("pytorch_lightning").level,
        threading.active_count(),
    )


def test_a_fit_changes_no_global_state():
    mediate(linear(50))  # imports are not the fit's doing
    before = process_state()
    mediate(linear(50), inference="mcmc")
    assert process_state() == before


@pytest.mark.parametrize("checks", ["with_model_checks", "with_question_checks"])
def test_the_checks_too_leave_numpys_threads_asleep(checks, monkeypatch):
    unwatched = getattr(answering, checks)
    threads = []

    def watched(*arguments):
        threads.append({pool["num_threads"] for pool in _numpy_threads().info()})
        return unwatched(*arguments)

    monkeypatch.setattr(answering, checks, watched)
    with _numpy_threads().limit(limits=2):
        mediate(linear(50)).query(controlled={"m": 0})
    assert threads
    assert set().union(*threads) <= {1}


def test_a_fresh_process_under_slurm_prints_nothing_and_leaves_no_files_or_variables(tmp_path):
    linear(50).to_csv(tmp_path / "d.csv", index=False)
    program = (
        "import os; before = set(os.environ.items()); import chirho_mediation as cm;"
        "options = dict(treatment='x', mediators='m', outcome='y');"
        "cm.mediate('d.csv', **options); cm.batch('d.csv', vary={'estimator': ['multiply_robust']}, **options);"
        "print(*before ^ set(os.environ.items()), end='')"
    )
    # This process has loaded the libraries, and with them their variables.
    environment = {
        name: os.environ[name] for name in ("PATH", "PYTHONPATH", "HOME", "SYSTEMROOT") if name in os.environ
    }
    environment |= {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job", "WORLD_SIZE": "4"}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert os.listdir(tmp_path) == ["d.csv"]


class Parabola(Learner):
    """Its loss is least at 1. Its rows claim to be on a device."""

    def __init__(self, device):
        super().__init__()
        self.target = SimpleNamespace(likelihood=None, data=SimpleNamespace(device=torch.device(device)))
        self.point = torch.nn.Parameter(torch.zeros(()))

    def loss(self, batch):
        return (self.point - 1).square()


@pytest.fixture
def unstarted_gpu(monkeypatch):
    """Torch reports a GPU, and the calls that would start it, switch to it or empty its cache fail."""

    def fail(*_, **__):
        pytest.fail("CUDA was touched")

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_stream", fail)
    for name in ("_lazy_init", "set_device", "empty_cache", "is_current_stream_capturing"):
        monkeypatch.setattr(torch.cuda, name, fail)


@pytest.fixture
def cut_precision():
    torch.backends.fp32_precision = "tf32"
    yield
    torch.backends.fp32_precision = "none"


@pytest.mark.usefixtures("unstarted_gpu")
def test_work_on_the_cpu_does_not_start_cuda():
    result = mediate(linear(50), draws=100)
    assert result.to_dict()["inference"]["device"] == "cpu"
    assert len(cm.power(result, rows=50, studies=4))


@pytest.mark.usefixtures("unstarted_gpu", "cut_precision")
@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("rate", [None, 0.2], ids=["L-BFGS", "Adam"])
def test_lightning_sets_no_gpu_up_and_so_takes_any_fp32_precision(device, rate):
    guide = Parabola(device)
    assert train([guide], 100, rate=rate)
    assert guide.point.item() == pytest.approx(1, abs=0.05)


def test_no_product_is_cut_to_tf32(request):
    data = linear(200).assign(**{f"g{n}": lambda d, n=n: d.m + np.sin(d.index * (n + 1)) for n in range(12)})
    options = ROLES | {"draws": 100, "flexible": False, "vary": {"mediators": "g*"}}
    del options["mediators"]
    expected = cm.batch(data, **options)
    assert rough_dtype(torch.device("cuda")) == torch.float32
    request.getfixturevalue("cut_precision")
    assert rough_dtype(torch.device("cuda")) == rough_dtype(torch.device("cpu")) == torch.float64
    figures = ["mean", "sd", "p_value"]
    np.testing.assert_allclose(cm.batch(data, **options)[figures], expected[figures], rtol=1e-3)


def test_the_caller_s_modes_and_handlers_do_not_matter():
    expected = mediate(linear(50)).draws
    with torch.inference_mode(), pyro.poutine.trace() as outer:
        assert mediate(linear(50)).draws.equals(expected)
    assert list(outer.trace.nodes) == []


@pytest.fixture
def fit_with_signal(monkeypatch):
    """Fit under a handler for a signal, which arrives while Lightning runs the optimiser."""
    step, before = torch.optim.LBFGS.step, {}

    def fit(number, handler):
        def signalled(*args, **kwargs):
            signal.raise_signal(number)
            return step(*args, **kwargs)

        before[number] = signal.signal(number, handler)
        monkeypatch.setattr(torch.optim.LBFGS, "step", signalled)
        return mediate(linear(50))

    yield fit
    for number, handler in before.items():
        signal.signal(number, handler)


def test_ctrl_c_stays_a_keyboard_interrupt(fit_with_signal):
    with pytest.raises(KeyboardInterrupt):
        fit_with_signal(signal.SIGINT, signal.default_int_handler)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_sigterm_kills_a_process_that_has_no_handler():
    program = (
        "import signal, torch; from tests.studies import linear, mediate;"
        "torch.optim.LBFGS.step = lambda *_, **__: (signal.raise_signal(signal.SIGTERM), print('survived'));"
        "mediate(linear(50))"
    )
    done = subprocess.run([sys.executable, "-c", program], capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (-signal.SIGTERM, b"", b"")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
class TestTheCallersHandler:
    def test_runs_and_the_fit_goes_on(self, fit_with_signal, number):
        expected, received = mediate(linear(50)).draws, []

        def handler(number, _):
            received.append(number)

        assert fit_with_signal(number, handler).draws.equals(expected)
        assert received == [number]
        assert signal.getsignal(number) is handler

    def test_may_exit_with_its_own_status(self, fit_with_signal, number):
        with pytest.raises((SystemExit, KeyboardInterrupt)) as ended:
            fit_with_signal(number, lambda *_: sys.exit(7))
        assert (ended.type, ended.value.args) == (SystemExit, (7,))

    def test_may_install_another(self, fit_with_signal, number):
        fit_with_signal(number, lambda *_: signal.signal(number, signal.SIG_IGN))
        assert signal.getsignal(number) is signal.SIG_IGN


class Lines(pyro.nn.PyroModule):
    def __init__(self):
        super().__init__()
        self.slopes = torch.nn.Parameter(torch.ones(2))

    def forward(self):
        x = pyro.sample("x", dist.Bernoulli(0.5))
        m = pyro.sample("m", dist.Normal(self.slopes[0] * x, 1.0))
        pyro.sample("y", dist.Normal(self.slopes[1] * m, 1.0))


SIMULATIONS = {
    "module": lambda: mediate(linear(50, direct=0), model=Lines(), draws=100),
    "decompose": lambda: cm.decompose(Lines(), **ROLES),
    "power of a model": lambda: cm.power(Lines(), rows=50, studies=2, draws=100, **ROLES),
    "power of a fit": lambda: cm.power(mediate(linear(50), draws=100), rows=50, studies=2),
}


@pytest.mark.parametrize("name", SIMULATIONS)
def test_no_generator_is_reseeded_or_advanced(monkeypatch, name):
    """A CPU generator stands in for a GPU's, behind the functions by which torch reaches it."""
    gpu = torch.Generator().manual_seed(123)
    monkeypatch.setattr(torch.cuda, "default_generators", (gpu,))
    monkeypatch.setattr(torch.cuda, "manual_seed_all", gpu.manual_seed)
    monkeypatch.setattr(torch.cuda, "get_rng_state", lambda device: gpu.get_state())
    monkeypatch.setattr(torch.cuda, "set_rng_state", lambda state, device: gpu.set_state(state))
    before = gpu.get_state(), torch.get_rng_state()
    SIMULATIONS[name]()
    assert gpu.get_state().equal(before[0])
    assert torch.get_rng_state().equal(before[1])


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_power_on_cuda_follows_its_own_seed_and_keeps_the_caller_s():
    pilot, tables = mediate(linear(200, a=0.4), device="cuda"), []
    with torch.random.fork_rng(devices=[0]):
        for seed in (1, 2):
            torch.cuda.manual_seed(seed)
            before = torch.cuda.get_rng_state()
            tables.append(cm.power(pilot, rows=100, studies=50))
            assert torch.cuda.get_rng_state().equal(before)
    assert tables[0].equals(tables[1])


def test_threads_that_fit_at_once_each_get_their_own_answer():
    studies = [linear(200, seed=seed, a=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(mediate, studies))
    for study, result in zip(studies, together, strict=True):
        np.testing.assert_allclose(result.draws, mediate(study).draws, rtol=1e-6)


def test_an_interruption_while_a_plate_is_entered_spoils_no_later_fit(monkeypatch):
    allocate = _DIM_ALLOCATOR.allocate

    def interrupted(name, dim):
        allocate(name, dim)
        raise KeyboardInterrupt

    expected = mediate(linear()).effects
    with monkeypatch.context() as patch:
        patch.setattr(_DIM_ALLOCATOR, "allocate", interrupted)
        with pytest.raises((KeyboardInterrupt, SystemExit)):
            mediate(linear())
    assert mediate(linear()).effects.equals(expected)

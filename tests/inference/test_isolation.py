import logging
import os
import random
import signal
import subprocess
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyro
import pytest
import torch

from chirho_mediation.inference import svi
from tests.studies import linear, mediate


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


def test_a_fresh_process_under_slurm_prints_nothing_and_leaves_no_files(tmp_path):
    linear(50).to_csv(tmp_path / "d.csv", index=False)
    program = "import chirho_mediation as cm; cm.mediate('d.csv', treatment='x', mediators='m', outcome='y')"
    environment = os.environ | {"SLURM_NTASKS": "4", "SLURM_JOB_NAME": "job"}
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=environment, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")
    assert os.listdir(tmp_path) == ["d.csv"]


def test_the_caller_s_modes_and_handlers_do_not_matter():
    expected = mediate(linear(50)).draws
    with torch.inference_mode(), pyro.poutine.trace() as outer:
        assert mediate(linear(50)).draws.equals(expected)
    assert list(outer.trace.nodes) == []


def test_ctrl_c_stays_a_keyboard_interrupt(monkeypatch):
    def interrupt(self):
        raise KeyboardInterrupt

    handler = signal.getsignal(signal.SIGINT)
    monkeypatch.setattr(svi.Guide, "loss", interrupt)
    with pytest.raises(KeyboardInterrupt):
        mediate(linear(50))
    assert signal.getsignal(signal.SIGINT) is handler


def test_threads_that_fit_at_once_each_get_their_own_answer():
    studies = [linear(200, seed=seed, a=seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(mediate, studies))
    for study, result in zip(studies, together, strict=True):
        np.testing.assert_allclose(result.draws, mediate(study).draws, rtol=1e-6)

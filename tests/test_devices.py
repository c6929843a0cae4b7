"""Torch's lazy device computes real values and refuses CPU tensors, so it proves placement without a GPU."""

import pytest
import torch
import torch._lazy.ts_backend

from chirho_mediation import fitting
from tests.studies import assert_agree, mediate, mixed

OPTIONS = {"mediators": ["m", "k"], "covariates": ["z", "g"], "draws": 200}


@pytest.fixture(scope="module")
def lazy():
    torch._lazy.ts_backend.init()
    return torch.device("lazy")


def test_every_tensor_stays_on_the_device(monkeypatch, lazy):
    expected = mediate(mixed(150), **OPTIONS, device="cpu")
    monkeypatch.setattr(fitting, "choose_device", lambda *_: lazy)
    result = mediate(mixed(150), **OPTIONS)
    assert result.to_dict()["inference"]["device"].startswith("lazy")
    assert_agree(expected, result)


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("inference", ["svi", "mcmc"])
def test_cuda_agrees_with_the_cpu(inference):
    results = [
        mediate(mixed(3000), **OPTIONS, inference=inference, device=device) for device in ("cpu", "cuda")
    ]
    assert results[1].to_dict()["inference"]["device"].startswith("cuda")
    assert_agree(*results)

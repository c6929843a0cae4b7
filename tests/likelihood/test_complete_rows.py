import numpy as np
import pyro
import pytest
import torch

from chirho_mediation.model import chunks
from chirho_mediation.model.regression import RegressionObservations
from tests.fitting import built
from tests.studies import mixed


def particles(block, count):
    return block.start + 0.2 * torch.tensor(np.random.default_rng(0).normal(size=(count, len(block.start))))


@pytest.mark.parametrize("chunk", [2**18, 64])
@pytest.mark.parametrize("covariates", [["z", "g"], []])
def test_fused_vectorised_likelihood_equals_looped_observed_sites(monkeypatch, chunk, covariates):
    monkeypatch.setattr(chunks, "chunk_size", lambda device: chunk)
    model, blocks, values = built(mixed(120), mediators=["k", "m"], covariates=covariates)
    for block in blocks:
        theta = particles(block, 3).requires_grad_()
        fused = block.likelihood(block.by_site(theta))
        plain = []
        for one in theta:
            observed = pyro.condition(model, data=block.by_site(one) | {n: values[n] for n in model.forms})
            site = pyro.poutine.trace(observed).get_trace(values).nodes[block.columns[0]]
            plain.append(site["fn"].log_prob(site["value"]).sum())
        torch.testing.assert_close(fused, torch.stack(plain))
        torch.testing.assert_close(
            *(torch.autograd.grad(total, theta)[0] for total in (fused.sum(), sum(plain)))
        )


def test_leading_axes_are_separate_analyses():
    blocks = [built(mixed(80, seed))[1][1] for seed in range(3)]
    singles = [block.complete[0].terms[0].observations for block in blocks]
    stacked = (torch.stack([getattr(single, part) for single in singles]) for part in ("matrix", "y"))
    theta = torch.stack([particles(block, 5) for block in blocks])
    expected = torch.stack(
        [single.log_prob(one, slice(None)) for single, one in zip(singles, theta, strict=True)]
    )
    torch.testing.assert_close(
        RegressionObservations(singles[0].form, *stacked).log_prob(theta, slice(None)), expected
    )

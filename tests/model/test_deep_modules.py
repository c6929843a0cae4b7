"""A user's module with latent sites, unusual mediators or networks."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule
from scipy.special import expit

import chirho_mediation as cm
from benchmarks.hidden import Network, network
from tests.model.test_user_module import joined
from tests.studies import assert_recovers, flat, linear, mediate

TRUTH = {"te": 0.5, "pnde": 0.3, "tnie": 0.2}


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


class WithProxies(PyroModule):
    def __init__(self, prior):
        super().__init__()
        self.prior, (self.arm, self.first, self.second) = prior, (torch.nn.Linear(n, 1) for n in (1, 2, 3))

    def forward(self):
        u = pyro.sample("u", self.prior)
        pyro.sample("proxy", dist.Normal(u, 0.5))
        x = pyro.sample("x", dist.Bernoulli(logits=self.arm(u[..., None])[..., 0]))
        m = pyro.sample("m", dist.Normal(self.first(joined(x, u))[..., 0], 1.0))
        pyro.sample("y", dist.Normal(self.second(joined(x, u, m))[..., 0], 1.0))


@pytest.mark.parametrize(
    "prior", [dist.Normal(0.0, 1.0), dist.LogNormal(0.0, 0.5), dist.Bernoulli(0.4)], ids=str
)
def test_a_hidden_confounder_with_a_proxy(prior, tmp_path):
    rng, u = np.random.default_rng(0), prior.sample([1500]).double().numpy()
    x = rng.binomial(1, expit(u - u.mean()))
    m = 0.5 * x + u + rng.normal(size=1500)
    data = pd.DataFrame(
        {"x": x, "m": m, "y": 0.3 * x + 0.4 * m + 2 * u + rng.normal(size=1500), "proxy": rng.normal(u, 0.5)}
    )
    result = mediate(data, model=WithProxies(prior), latent={"u": []}, draws=200)
    assert_recovers(result, TRUTH)
    assert mediate(data, covariates=["proxy"], draws=100).effects.loc["te", "lower"] > 0.5
    assert "Given u, nothing confounds" in flat(result.details())
    result.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(
        cm.load(tmp_path / "fit", model=WithProxies(prior)).query().effects, result.effects
    )
    with pytest.raises(cm.DataError, match=r"say so with latent=\{'u': \[\]\}"):
        mediate(data, model=WithProxies(prior))


class Measured(PyroModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(1, 1), torch.nn.Linear(2, 1)

    def forward(self):
        x = pyro.sample("x", dist.Bernoulli(0.5))
        pyro.sample("unread", dist.Normal(0.0, 1.0))
        m = pyro.sample("m", dist.Normal(self.first(x[..., None])[..., 0], 1.0))
        pyro.sample("y", dist.Normal(self.second(joined(x, m))[..., 0], 1.0))
        pyro.sample("count", dist.Poisson((1 + 0.5 * m).exp()))


def test_a_latent_mediator_with_a_count_as_its_item():
    data, rng = linear(2000, a=0.5, b=0.4, direct=0.3), np.random.default_rng(1)
    data = data.assign(count=rng.poisson(np.exp(1 + 0.5 * data.pop("m"))), unread=rng.normal(size=2000))
    result = mediate(data, model=Measured(), latent={"m": []}, draws=200)
    assert_recovers(result, TRUTH)
    assert "With no covariates" in flat(result.details())


def mixture(loc):
    return dist.MixtureSameFamily(
        dist.Categorical(joined(0.7 + 0 * loc, 0.3 + 0 * loc)), dist.Normal(joined(loc - 1, 2 * loc + 1), 0.6)
    )


MEDIATORS = {
    "zero-inflated": lambda loc: dist.ZeroInflatedPoisson(loc.exp(), gate_logits=-loc),
    "zero-inflated, overdispersed": lambda loc: dist.ZeroInflatedNegativeBinomial(
        torch.tensor(3.0), logits=loc - 1, gate=torch.tensor(0.3)
    ),
    "mixture": mixture,
    "sampled only": lambda loc: dist.Gumbel(loc, 1.0),
}


class Unusual(PyroModule):
    def __init__(self, mediator):
        super().__init__()
        self.mediator, self.a, self.b = (
            mediator,
            *(torch.nn.Parameter(torch.tensor(x)) for x in ([0.2, 0.6], [-1, 0.4, 0.5])),
        )

    def forward(self):
        x = pyro.sample("x", dist.Bernoulli(0.5))
        m = pyro.sample("m", self.mediator(self.a[0] + self.a[1] * x))
        pyro.sample("y", dist.Bernoulli(logits=self.b[0] + self.b[1] * x + self.b[2] * m))


@pytest.mark.parametrize("kind", MEDIATORS)
def test_a_mediator_of_any_distribution(kind):
    mediator, x = MEDIATORS[kind], torch.arange(2000) % 2
    m = mediator(0.2 + 0.6 * x).sample()
    data = pd.DataFrame({"x": x, "m": m, "y": torch.bernoulli((-1 + 0.4 * x + 0.5 * m).sigmoid())})
    worlds = [
        (-0.6 + 0.5 * mediator(torch.full([400_000], loc)).sample()).sigmoid().mean().item()
        for loc in (0.2, 0.8)
    ]
    assert_recovers(mediate(data, model=Unusual(mediator), draws=100), {"tnie": worlds[1] - worlds[0]})
    known = cm.decompose(Unusual(mediator), treatment="x", mediators=["m"], outcome="y").effects
    assert known.loc["tnie", "mean"] == pytest.approx(worlds[1] - worlds[0], abs=0.004)


@pytest.mark.parametrize("units", [4, 400])
def test_a_network_is_corrected_whatever_its_size(units, tmp_path):
    data, options = network(np.random.default_rng(0), 4000, units)
    result = cm.mediate(data.assign(y=data.y.mask(data.index % 10 == 0)), **options, draws=200)
    assert_recovers(result, TRUTH)
    assert "corrected on the other half" in " ".join(str(result).split())
    result.save(tmp_path / "fit")
    again = cm.load(tmp_path / "fit", model=Network(units))
    pd.testing.assert_frame_equal(again.query().effects, result.effects)
    assert again.e_values().loc["tnie", "e_value"] > 1.3
    with pytest.raises(cm.OptionError, match="cannot go with a network"):
        again.individual_effects()
    if units == 4:
        assert "multiply robust" in again.report(tmp_path, refit=False).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"controlled": [{"m": 0}]}, "controlled cannot go with a network"),
        ({"among": "treated"}, "among cannot go with a network"),
        ({"inference": "mcmc"}, "too many for its posterior to be checked"),
        ({"intervals": "model"}, "cannot go with a network"),
    ],
)
def test_what_a_network_cannot_answer(options, message):
    data, usual = network(np.random.default_rng(0), 200)
    with pytest.raises(cm.OptionError, match=message):
        cm.mediate(data, **usual | options)


def test_an_error_shows_its_cause_and_its_line():
    with pytest.raises(cm.OptionError, match=r"KeyError: 'scale', at line \d+ in <lambda> .*scale.*\)$"):
        mediate(linear(50), model=Unusual(lambda loc: dist.Normal(loc, {}["scale"])))

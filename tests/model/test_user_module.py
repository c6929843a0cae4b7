import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroParam, PyroSample

import chirho_mediation as cm
from tests.studies import NATURAL, assert_recovers, linear, mediate

ROLES = {"treatment": "intervention", "mediators": ["deviant_peers", "substance_use"], "outcome": "disorder"}
STUDY = "data/family_intervention.csv"


@pytest.fixture(autouse=True)
def seeded_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        yield


def joined(*columns):
    return torch.stack(torch.broadcast_tensors(*columns), dim=-1)


class Family(PyroModule):
    """Linear layers and a site for each column, with no direct arrow."""

    def __init__(self):
        super().__init__()
        self.arm, self.peers, self.use, self.ill = (torch.nn.Linear(size, 1) for size in (2, 3, 3, 4))

    def forward(self):
        gender = pyro.sample("gender", dist.Bernoulli(0.5))
        conflict = pyro.sample("conflict", dist.LogNormal(0.0, 1.0))
        arm = pyro.sample("intervention", dist.Bernoulli(logits=self.arm(joined(gender, conflict))[..., 0]))
        peers = pyro.sample(
            "deviant_peers", dist.Bernoulli(logits=self.peers(joined(gender, conflict, arm))[..., 0])
        )
        use = pyro.sample(
            "substance_use", dist.Bernoulli(logits=self.use(joined(gender, conflict, arm))[..., 0])
        )
        pyro.sample("disorder", dist.Bernoulli(logits=self.ill(joined(gender, conflict, peers, use))[..., 0]))


@pytest.mark.parametrize(("missing", "tolerance"), [("drop", 0.15), ("model", 0.4)])
def test_a_module_agrees_with_the_same_formulas(missing, tolerance):
    """A module's gaps are integrated out under its own equations, and those of formulas are filled more freely."""
    equations = dict.fromkeys(ROLES["mediators"], "intervention + gender + conflict")
    equations["disorder"] = "deviant_peers + substance_use + gender + conflict"
    expected = cm.mediate(STUDY, **ROLES, equations=equations, missing=missing).effects
    module = Family()
    before = [parameter.clone() for parameter in module.parameters()]
    effects = cm.mediate(STUDY, **ROLES, model=module, missing=missing).effects
    for key in ("te", "via[deviant_peers]", "via[substance_use]"):
        assert effects.loc[key, "mean"] == pytest.approx(
            expected.loc[key, "mean"], abs=tolerance * expected.loc[key, "sd"]
        )
        assert effects.loc[key, "sd"] == pytest.approx(expected.loc[key, "sd"], rel=0.1)
    assert effects.loc["pnde", "sd"] == 0
    assert all(map(torch.equal, before, module.parameters()))
    assert not pyro.get_param_store().keys()


class Line(PyroModule):
    def __init__(self, noise=dist.Normal, names="xmy", reads=1.0):
        super().__init__()
        self.a, self.b = (
            torch.nn.Parameter(torch.zeros(2)),
            PyroSample(dist.Normal(0.0, 1e7).expand([3]).to_event(1)),
        )
        self.sd = PyroParam(torch.ones(2), constraint=dist.constraints.positive)
        self.noise, self.names, self.reads = noise, names, reads

    def forward(self):
        x = self.reads * pyro.sample(self.names[0], dist.Bernoulli(0.5))
        m = pyro.sample(self.names[1], self.noise(self.a[0] + self.a[1] * x, self.sd[0]))
        pyro.sample(self.names[2], dist.Normal(self.b[0] + self.b[1] * x + self.b[2] * m, self.sd[1]))


@pytest.mark.parametrize("units", [1, 1e4])
def test_plain_sampled_and_constrained_parameters_in_any_units(units):
    data = linear(300).assign(m=lambda d: units * d.m + 5 * units, y=lambda d: units * d.y)
    expected = mediate(data, equations={"m": "x", "y": "x + m"}).effects.loc[NATURAL]
    effects = mediate(data, model=Line()).effects.loc[NATURAL]
    np.testing.assert_allclose((effects["mean"] - expected["mean"]) / expected["sd"], 0, atol=0.1)
    np.testing.assert_allclose(effects["sd"], expected["sd"], rtol=0.1)


def test_a_bayesian_layer_in_single_precision():
    class Layered(PyroModule):
        def __init__(self):
            super().__init__()
            self.first, self.last = torch.nn.Linear(1, 1), PyroModule[torch.nn.Linear](2, 1)
            self.last.weight = PyroSample(dist.Normal(0.0, 10.0).expand([1, 2]).to_event(2))

        def forward(self):
            x = pyro.sample("x", dist.Bernoulli(0.5)).float()
            m = pyro.sample("m", dist.Normal(self.first(x[..., None])[..., 0], 1.0))
            pyro.sample("y", dist.Normal(self.last(joined(x, m))[..., 0], 1.0))

    assert_recovers(mediate(linear(200), model=Layered(), draws=100), {"pnde": 7, "tnie": 6})


def test_gaps_in_a_heavy_tailed_mediator():
    data = linear(500, a=1, b=1, direct=1)
    data.loc[::5, "m"] = np.nan
    model = Line(lambda loc, scale: dist.StudentT(torch.tensor(30.0), loc, scale))
    assert_recovers(mediate(data, model=model, draws=200), {"pnde": 1, "tnie": 1})


def test_a_module_that_cannot_be_vectorised():
    def branching(loc, scale):
        return dist.Normal(loc, scale if scale.item() > 0 else -scale)

    assert_recovers(mediate(linear(200), model=Line(branching), draws=100), {"pnde": 7, "tnie": 6})


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (lambda: Line(names=["x", "mm", "y"]), {}, "site 'mm' matches no column"),
        (lambda: Line(reads=0.0), {}, "no path to the outcome"),
        (Line, {"covariates": ["z"]}, "no sample site 'z'"),
        (
            lambda: Line(names=["x", "z", "y"]),
            {"mediators": ["y"], "outcome": "z"},
            "comes after the outcome",
        ),
        (lambda: Line(dist.LogNormal), {}, "cannot produce -.* on row"),
        (Line, {"equations": {"m": "x"}}, "equations cannot go with your own model"),
        (
            lambda: Line(lambda loc, _: dist.Normal(loc, pyro.param("s", torch.ones(())))),
            {},
            "keeps s in pyro.param",
        ),
        (lambda: Line(lambda loc, sd: dist.Normal(loc - loc.mean(), sd)), {}, "depends on other rows"),
        (lambda: Line, {}, "must be an instance"),
        (lambda: torch.nn.Linear(1, 1), {}, "must take no arguments"),
    ],
)
def test_refusals(model, options, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(linear(60).assign(z=lambda d: np.sin(d.index)), model=model(), **options)


def test_a_saved_module_fit_opens_only_with_the_same_module(tmp_path):
    result = mediate(linear(100), model=Line(), draws=100)
    result.save(tmp_path / "fit")
    question = {"controlled": [{"m": 1}]}
    pd.testing.assert_frame_equal(
        cm.load(tmp_path / "fit", model=Line()).query(**question).draws, result.query(**question).draws
    )
    for other, message in (
        (None, "pass an instance"),
        (Line(reads=2.0), "not the module"),
        (Family(), "not the module"),
    ):
        with pytest.raises(cm.StorageError, match=message):
            cm.load(tmp_path / "fit", model=other)


class Confounded(PyroModule):
    def __init__(self, through):
        super().__init__()
        self.first, self.second, self.through = torch.nn.Linear(2, 1), torch.nn.Linear(3, 1), through

    def forward(self):
        z, x = self.through(pyro.sample("z", dist.Normal(0.0, 1.0))), pyro.sample("x", dist.Bernoulli(0.5))
        m = pyro.sample("m", dist.Normal(self.first(joined(z, x))[..., 0], 1.0))
        pyro.sample("y", dist.Normal(self.second(joined(z, x, m))[..., 0], 1.0))


@pytest.mark.parametrize(
    ("z", "through"),
    [
        (np.arange(1200) % 2, lambda z: z),
        (np.arange(1200) % 12 == 7, lambda z: z),
        (np.arange(1200) < 600, lambda z: z),
        (np.arange(1200) % 10, lambda z: (z > 8).double()),
    ],
    ids=["alternating", "every twelfth", "sorted", "past a threshold"],
)
def test_a_module_keeps_its_confounder_in_any_row_order(z, through):
    rng, cause = np.random.default_rng(0), through(torch.tensor(z).double()).numpy()
    x = rng.binomial(1, 0.3 + 0.5 * cause)
    m, y = 4 * cause + x + rng.normal(size=1200), 4 * cause + 0.6 * x + rng.normal(size=1200)
    result = mediate(
        pd.DataFrame({"z": 1.0 * z, "x": x, "m": m, "y": y}), model=Confounded(through), draws=300
    )
    assert_recovers(result, {"tnie": 0, "pnde": 0.6})


class Hierarchical(PyroModule):
    def __init__(self):
        super().__init__()
        self.spread = PyroSample(dist.LogNormal(0.0, 1.0))
        self.slopes = PyroSample(lambda self: dist.Normal(0.0, self.spread).expand([2]).to_event(1))

    def forward(self):
        x = pyro.sample("x", dist.Bernoulli(0.5))
        m = pyro.sample("m", dist.Normal(self.slopes[0] * x, 1.0))
        pyro.sample("y", dist.Normal(self.slopes[1] * m, 1.0))


def test_the_fitted_model_draws_a_pyro_sample_from_its_prior():
    result = mediate(linear(100), model=Hierarchical(), draws=50)
    assert pyro.poutine.trace(result.model).get_trace(result.data).log_prob_sum().isfinite()
    prior = pyro.infer.Predictive(result.model, num_samples=500, parallel=True)(result.data)
    assert prior["model.slopes"].shape == (500, 1, 2)
    assert prior["model.spread"].log().std() == pytest.approx(1, abs=0.1)
    assert (prior["model.slopes"] / prior["model.spread"]).std() == pytest.approx(1, abs=0.1)
    assert pyro.infer.Predictive(result.model, result.parameters)(result.data)["y"].numel() == 50 * 100

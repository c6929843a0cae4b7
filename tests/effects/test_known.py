import pyro
import pyro.distributions as dist
import pytest
import torch

import chirho_mediation as cm

ROLES = {"treatment": "X", "mediators": ["M"], "outcome": "Y"}


def effects(model, **options):
    return cm.decompose(model, **ROLES | options).effects["mean"].to_dict()


def holds(found, truth, tolerance=1e-9):
    assert {key: found[key] for key in truth} == pytest.approx(truth, abs=tolerance)


def threshold():
    x = pyro.sample("X", dist.Bernoulli(0.5))
    m = pyro.deterministic("M", 2 * x)
    pyro.deterministic("Y", (7 * x + 3 * m > 10).float())


def test_threshold():
    found = effects(threshold, controlled=[{"M": 0}, {"M": 2}])
    holds(found, {"te": 1, "pnde": 0, "pnie": 0, "tnie": 1, "cde[M=0]": 0, "cde[M=2]": 1, "int_med": 1})
    holds(effects(threshold, control=1, treated=0), {"pnie": -1})


def test_catalyst():
    def model():
        x = pyro.sample("X", dist.Bernoulli(0.5))
        pyro.deterministic("Y", x * pyro.deterministic("M", x))

    holds(
        effects(model), {"te": 1, "pnde": 0, "pnie": 0, "proportion_mediated": 1, "proportion_explained": 0}
    )
    assert "known parameters" in " ".join(str(cm.decompose(model, **ROLES)).split())


def test_squared_mediator_with_an_unmeasured_cause():
    def model():
        u, x = pyro.sample("U", dist.Normal(0.0, 1.0)), pyro.sample("X", dist.Bernoulli(0.5))
        m = pyro.sample("M", dist.Normal(torch.stack([x, u], -1).sum(-1), 1.0))
        pyro.sample("Y", dist.Normal(m**2 + u * x, 1.0))

    holds(effects(model), {"tnie": 1, "pnde": 0}, 1e-3)


def test_a_draw_is_not_the_person_s_own_value():
    def model():
        x = pyro.sample("X", dist.Bernoulli(0.5))
        between = pyro.deterministic("L", x + pyro.sample("e", dist.Normal(0.0, 1.0)))
        pyro.deterministic("Y", x * between * pyro.sample("M", dist.Normal(between, 1.0)))

    holds(
        effects(model, post_treatment=["L"]),
        {"interventional_pnde": 0, "interventional_tnie": 1, "te": 2},
        5e-3,
    )
    holds(effects(model), {"pnde": 1, "tnie": 1}, 5e-3)


def test_holding_is_not_conditioning():
    def model():
        hidden, x = pyro.sample("L", dist.Normal(0.0, 1.0)), pyro.sample("X", dist.Bernoulli(0.5))
        pyro.deterministic("M", x + hidden)
        pyro.deterministic("Y", hidden)

    holds(effects(model, controlled=[{"M": 0}]), {"cde[M=0]": 0, "te": 0})


@pytest.mark.parametrize(
    "make",
    [
        lambda s: dist.Poisson(s),
        lambda s: dist.GammaPoisson(2.0, 1 / s),
        lambda s: dist.NegativeBinomial(3.0, probs=s / 4),
        lambda s: dist.Gamma(2.0, s),
        lambda s: dist.Exponential(s),
        lambda s: dist.Weibull(s, 2.0),
        lambda s: dist.LogNormal(s, 0.3),
        lambda s: dist.Beta(s, 2.0),
        lambda s: dist.Binomial(5, s / 4),
        lambda s: dist.Bernoulli(s / 4),
        lambda s: dist.Uniform(0.0, s),
        lambda s: dist.HalfNormal(s),
        lambda s: dist.Laplace(s, s),
        lambda s: dist.Logistic(s, s),
        lambda s: dist.StudentT(8.0, s, s),
    ],
)
def test_shared_noise_reproduces_each_distribution(make):
    def model():
        pyro.deterministic("Y", pyro.sample("M", make(1 + pyro.sample("X", dist.Bernoulli(0.5)))) ** 2)

    low, high = (make(torch.tensor(s)) for s in (1.0, 2.0))
    expected = high.variance + high.mean**2 - low.variance - low.mean**2
    assert effects(model)["tnie"] == pytest.approx(expected.item(), rel=0.01)


def test_a_categorical_mediator_may_index():
    def model():
        x = pyro.sample("X", dist.Bernoulli(0.5))
        m = pyro.sample("M", dist.Categorical(torch.tensor([[0.5, 0.3, 0.2], [0.1, 0.1, 0.8]])[x.long()]))
        pyro.sample("Y", dist.Normal(torch.tensor([0.0, 5.0, 1.0])[m], 1.0))

    holds(effects(model), {"tnie": 1.3 - 1.7}, 0.01)


def test_a_misspelt_site_is_refused():
    with pytest.raises(cm.OptionError, match="no site 'm'; did you mean 'M'"):
        effects(threshold, mediators=["m"])

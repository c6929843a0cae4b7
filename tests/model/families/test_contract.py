"""What every family must do. A new family adds one entry to `CASES`."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit, logit, softmax

import chirho_mediation as cm
from chirho_mediation.model.families import Gamma
from chirho_mediation.model.families.contrasts import sum_to_zero
from chirho_mediation.model.families.family import FAMILIES
from tests.studies import assert_recovers, mediate


class Levels:
    def __init__(self, chances):
        self.chances = chances

    def logpmf(self, y):
        return np.log(self.chances[np.arange(len(y)), y.astype(int)])

    def rvs(self, random_state):
        return (random_state.random((len(self.chances), 1)) > self.chances.cumsum(1)).sum(1)

    def mean(self):
        return self.chances @ np.arange(self.chances.shape[1])


class Zeros:
    """Three rows in ten are extra zeros."""

    def __init__(self, otherwise):
        self.otherwise = otherwise

    def logpmf(self, y):
        if hasattr(self.otherwise.dist, "pmf"):
            return np.log(0.3 * (y == 0) + 0.7 * self.otherwise.pmf(y))
        return np.where(y == 0, np.log(0.3), np.log(0.7) + self.otherwise.logpdf(y))

    def rvs(self, random_state):
        y = self.otherwise.rvs(random_state=random_state)
        return y * (random_state.random(len(y)) > 0.3)

    def mean(self):
        return 0.7 * self.otherwise.mean()


def cumulative(cdf):
    return lambda eta: Levels(np.diff(cdf(np.array([-np.inf, -1, 0, 1, np.inf]) - eta[:, None])))


# (family, link): its levels, its other parameters, and scipy's distribution for a linear predictor
CASES = {
    ("gaussian", "identity"): (0, {"sd": 0.7}, lambda eta: stats.norm(eta, 0.7)),
    ("bernoulli", "logit"): (2, {}, lambda eta: stats.bernoulli(expit(eta))),
    ("bernoulli", "probit"): (2, {}, lambda eta: stats.bernoulli(stats.norm.cdf(eta))),
    ("categorical", "logit"): (3, {}, lambda eta: Levels(softmax(np.outer(eta, sum_to_zero(3).sum(1)), 1))),
    ("ordinal", "logit"): (4, {"gap": [1, 1]}, cumulative(expit)),
    ("ordinal", "probit"): (4, {"gap": [1, 1]}, cumulative(stats.norm.cdf)),
    ("poisson", "log"): (0, {}, lambda eta: stats.poisson(np.exp(eta))),
    ("negative_binomial", "log"): (
        0,
        {"dispersion": 0.5},
        lambda eta: stats.nbinom(2, 2 / (2 + np.exp(eta))),
    ),
    ("lognormal", "log"): (0, {"sd": 0.5}, lambda eta: stats.lognorm(0.5, scale=np.exp(eta))),
    ("gamma", "log"): (0, {"shape": 2}, lambda eta: stats.gamma(2, scale=np.exp(eta) / 2)),
    ("beta", "logit"): (0, {"precision": 12}, lambda eta: stats.beta(12 * expit(eta), 12 * expit(-eta))),
    ("weibull", "log"): (0, {"shape": 1.5}, lambda eta: stats.weibull_min(1.5, scale=np.exp(eta))),
}
CASES["binomial", "logit"] = 0, {"trials": 12}, lambda eta: stats.binom(12, expit(eta))
for name in ("zero_inflated_poisson", "zero_inflated_negative_binomial", "hurdle_gamma", "hurdle_lognormal"):
    _, others, peer = CASES[name.removeprefix("zero_inflated_").removeprefix("hurdle_"), "log"]
    CASES[name, "log"] = 0, others | {"zero": logit(0.3)}, lambda eta, peer=peer: Zeros(peer(eta))
each_case = pytest.mark.parametrize("case", CASES, ids="-".join)


def equation_for(case):
    """A binomial's trials are in a column n."""
    return {"family": case[0], "link": case[1]} | ({"trials": "n"} if case[0] == "binomial" else {})


def drawn(case, eta):
    (name, link), (levels, others, peer) = case, CASES[case]
    y = peer(eta).rvs(random_state=np.random.default_rng(1)).astype(float)
    kind, predictor = FAMILIES[name], torch.tensor(eta)
    family = kind(
        eta=predictor if kind.traits.ordered else predictor[:, None].expand(-1, levels - 1),
        link=link,
        **{name: predictor.new_tensor([value]) for name, value in others.items()},
    )
    return family, peer(eta), torch.tensor(y)


def test_every_family_and_link_has_a_case():
    """The flexible hazard has no peer in SciPy, and tests of its own."""
    every = {(name, link) for name, kind in FAMILIES.items() for link in kind.links}
    assert set(CASES) == every - {("flexible_hazard", "log")}


@each_case
def test_density_and_mean_match_scipy(case):
    family, peer, y = drawn(case, np.linspace(-3, 4, 200))
    expected = (peer.logpdf if family.traits.continuous else peer.logpmf)(y.numpy())
    np.testing.assert_allclose(family.log_prob(y), expected, atol=1e-6)
    for level in range(CASES[case][0] if family.traits.has_levels else 0):
        chances = family.log_prob(torch.full_like(y, level)).exp()
        np.testing.assert_allclose(family.probability(level), chances, atol=1e-12)
    by_level = (level * family.probability(level) for level in range(CASES[case][0]))
    np.testing.assert_allclose(
        sum(by_level) if family.traits.has_levels else family.mean, peer.mean(), rtol=1e-6
    )


@each_case
def test_noise_to_value_and_back(case):
    rng = np.random.default_rng(0)
    family, _, y = drawn(case, rng.uniform(-2, 6 if case[1] == "log" else 2, 5000))
    shape = 5000 if family.traits.ordered else (5000, CASES[case][0])
    noise = family.recover_noise(y, torch.tensor(rng.normal(size=shape)))
    torch.testing.assert_close(family.value(noise), y)
    assert stats.kstest(noise.flatten(), "norm").pvalue > 0.001


@each_case
def test_only_families_of_times_can_be_censored(case):
    family, peer, y = drawn(case, np.linspace(-1, 2, 200))
    event = torch.arange(200) % 2
    if not family.traits.survival:
        with pytest.raises(TypeError, match="cannot be censored"):
            family.log_prob_censored(y, event)
        return
    np.testing.assert_allclose(
        family.log_prob_censored(y, event), np.where(event, peer.logpdf(y), peer.logsf(y))
    )
    np.testing.assert_allclose(family.cumulative_hazard(y), -peer.logsf(y))


@pytest.mark.parametrize("shape", [0.05, 0.5, 3, 500])
def test_gamma_quantiles_in_the_tails(shape):
    z = torch.linspace(-5, 5, 41).double()
    ours = Gamma(eta=z.new_tensor([shape]).log(), shape=z.new_tensor([shape])).value(z)
    np.testing.assert_allclose(ours, stats.gamma.ppf(stats.norm.cdf(z), shape), rtol=1e-4)


def test_tabulated_gamma_quantiles():
    shape, z = torch.tensor([[0.3], [4.0]]).double(), torch.linspace(-4, 5, 40_000).double()
    expected = stats.gamma.ppf(stats.norm.cdf(z), shape)
    np.testing.assert_allclose(Gamma(eta=shape.log(), shape=shape).value(z), expected, rtol=3e-4)


def simulate(case, eta, rng):
    return CASES[case][2](eta).rvs(random_state=rng).astype(float)


@each_case
def test_recovers_effects_as_mediator(case):
    def world(outer, inner, z, rng):
        m = simulate(case, 0.8 * inner + 0.3 * z, rng)
        return m, expit(
            -1
            + 0.5 * outer
            + (1.5 * (m == 2) if case[0] == "categorical" else 0.6 * m / (4 if case[0] == "binomial" else 1))
        )

    rng = np.random.default_rng(0)
    x, z = rng.integers(0, 2, 4000), rng.normal(size=4000)
    m, chance = world(x, x, z, rng)
    data = pd.DataFrame({"x": x, "z": z, "m": m, "y": rng.binomial(1, chance), "n": 12})
    many = rng.normal(size=300_000)
    means = [world(a, b, many, np.random.default_rng(2))[1].mean() for a, b in [(0, 0), (1, 0), (1, 1)]]
    result = mediate(data, covariates=["z"], equations={"m": equation_for(case)}, draws=300)
    assert_recovers(result, {"pnde": means[1] - means[0], "tnie": means[2] - means[1]})


@each_case
def test_recovers_effects_as_outcome(case):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 4000)
    m = 0.8 * x + rng.normal(size=4000)
    data = pd.DataFrame({"x": x, "m": m, "y": simulate(case, 0.4 * x + 0.5 * m, rng), "n": 12})
    top = CASES[case][0] - 1 if CASES[case][0] > 2 else None
    noise, means = stats.norm.ppf((np.arange(4000) + 0.5) / 4000), []
    for a, b in [(0, 0), (1, 0), (1, 1)]:
        peer = CASES[case][2](0.4 * a + 0.5 * (0.8 * b + noise))
        means.append((peer.mean() if top is None else peer.chances[:, top]).mean())
    equations = {"y": equation_for(case)}
    result = mediate(data, equations=equations, outcome_level=top, draws=300)
    assert_recovers(result, {"pnde": means[1] - means[0], "tnie": means[2] - means[1]})


@pytest.mark.parametrize(
    ("family", "value"),
    [
        ("poisson", 1.5),
        ("negative_binomial", -1),
        ("gamma", 0),
        ("lognormal", -2),
        ("weibull", 0),
        ("beta", 1),
    ],
)
def test_a_value_outside_the_support_names_its_row_and_column(family, value):
    data = pd.DataFrame({"x": [0, 1] * 10, "m": np.arange(20.0) % 7 + 1, "y": np.sin(np.arange(20))})
    data["m"] /= 8 if family == "beta" else 1
    data.loc[11, "m"] = value
    with pytest.raises(cm.DataError, match=f"'m' is {value} on row 12"):
        mediate(data, equations={"m": {"family": family}})

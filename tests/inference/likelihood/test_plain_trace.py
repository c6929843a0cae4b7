"""Each fast likelihood against Pyro's own trace of the model, with no handler of ours."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy.special import expit

from chirho_mediation.inference.likelihood.by_row import RowLikelihood
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.likelihood.sufficient import CorrelatedNormalLikelihood, NormalLikelihood
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.model import chunks
from chirho_mediation.model.correlated import Correlated
from tests.fitting import built
from tests.model.families.test_contract import CASES, equation_for, simulate
from tests.studies import linear, mixed

GRID = torch.linspace(-8, 8, 321, dtype=torch.float64)


def near_the_mode(target, count=4):
    mode = find_mode(target)
    return mode(torch.tensor(np.random.default_rng(0).normal(size=(count, mode.mean.shape[-1]))))


def traced(target, parameters, values):
    """Return the log prior, and each node's log-density by row."""
    observed = {name: x for name, x in values.items() if name in target.nodes or name.endswith(".noise")}
    given = {name: x for name, x in values.items() if name not in observed or name == "x"}
    trace = pyro.poutine.trace(pyro.condition(target.model, data=parameters | observed)).get_trace(
        given, target.nodes
    )
    trace.compute_log_prob()
    prior = sum(trace.nodes[site]["log_prob"].sum() for site in parameters)
    return prior, {name: trace.nodes[name]["log_prob"] for name in target.nodes}


def by_point(target, points, log_likelihood):
    """`log_likelihood` takes a function from values to the nodes' log-densities."""
    totals = []
    for point in points[0]:
        parameters, log_jacobian = target.constrain(point)
        priors = []

        def densities(values, parameters=parameters, priors=priors):
            prior, by_node = traced(target, parameters, values)
            priors.append(prior)
            return by_node

        totals.append(log_likelihood(densities) + priors[0] + log_jacobian)
    return torch.stack(totals)[None]


def assert_equals_the_trace(target, values, weights=1.0):
    points = near_the_mode(target).requires_grad_()
    plain = by_point(target, points, lambda densities: (weights * sum(densities(values).values())).sum())
    density, gradient = target.with_gradient(points)
    torch.testing.assert_close(density, plain)
    torch.testing.assert_close(gradient, torch.autograd.grad(plain.sum(), points)[0], atol=1e-5, rtol=1e-6)


def assert_changes_like_the_integral(target, log_likelihood, tolerance):
    """An integral is right up to a constant, which no posterior depends on."""
    points = near_the_mode(target, 6)
    expected = by_point(target, points, log_likelihood).diff()
    assert expected.abs().max() > 10 * tolerance
    remainder, found = target.likelihood.remainder, target.log_prob(points)
    found += remainder(target.constrain(points)[0]) if remainder else 0
    torch.testing.assert_close(found.diff(), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_every_family(case):
    data = mixed(150).assign(n=12)
    data["m"] = simulate(case, 0.8 * data.x.values + 0.3 * data.z.values, np.random.default_rng(7))
    equations = {"m": equation_for(case)}
    _, (target, _), values = built(data, covariates=["z", "g"], equations=equations)
    assert isinstance(
        target.likelihood, NormalLikelihood if case[0] in ("gaussian", "lognormal") else RowLikelihood
    )
    assert_equals_the_trace(target, values)


@pytest.mark.parametrize(
    "equations",
    [
        {},
        {"m": {"variance": "by_arm"}, "y": {"formula": "x * m + offset(z)"}},
        {"m": {"formula": "x + offset(2 * z)", "variance": "by_arm"}},
        {"visits": {"family": "poisson", "exposure": "years"}},
        {"years": {"family": "lognormal", "formula": "x + offset(z)"}},
    ],
    ids=str,
)
@pytest.mark.parametrize("chunk", [2**18, 64])
def test_offsets_arms_and_chunks(monkeypatch, equations, chunk):
    monkeypatch.setattr(chunks, "chunk_size", lambda device: chunk)
    rng = np.random.default_rng(1)
    data = mixed(120).assign(years=rng.uniform(1, 3, 120), visits=rng.poisson(3, 120))
    _, targets, values = built(
        data,
        mediators=list(dict.fromkeys(["k", "m", *equations.keys() - {"y"}])),
        covariates=["z"],
        equations=equations,
    )
    for target in targets:
        assert_equals_the_trace(target, values)


def test_equal_rows_and_weights():
    rng = np.random.default_rng(1)
    data = mixed(200).assign(w=rng.choice([0.5, 1, 3], 200), m=lambda d: d.m.round())
    _, targets, values = built(data, mediators=["k", "m"], weights="w")
    assert len(targets[0].complete[0].patterns) == 6
    for target in targets:
        assert_equals_the_trace(target, values, torch.tensor(target.data.sampling.weights))


@pytest.mark.parametrize("family", ["weibull", "flexible_hazard"])
def test_censored_times_and_an_arm_without_the_mediator(family):
    data, rng = linear(150), np.random.default_rng(1)
    data = data.assign(m=data.x * np.exp(data.m / 4), y=rng.weibull(1.5, 150), died=rng.integers(0, 2, 150))
    model, targets, values = built(
        data, equations={"y": {"formula": "x + m", "event": "died", "family": family}}, horizon=1
    )
    assert model.equations["m"].point_masses
    for target in targets:
        assert_equals_the_trace(target, values)


def test_correlated_noise_from_sufficient_statistics():
    model, (first, _), values = built(linear(120).assign(z=mixed(120).z), covariates=["z"])
    rhos = np.array([-0.6, 0.4])

    def target_at(rho):
        return factorise(
            model.with_nodes(Correlated(model.nodes["y"], model.nodes["m"], rho)), first.data, 0
        )[0]

    together = target_at(rhos)
    assert any(isinstance(part, CorrelatedNormalLikelihood) for part in together.likelihood.parts)
    points = near_the_mode(together)
    for number, rho in enumerate(rhos):
        alone = target_at(rho[None])
        assert_equals_the_trace(alone, values)
        torch.testing.assert_close(together.log_prob(points)[number], alone.log_prob(points[number, None])[0])


@pytest.mark.parametrize(("family", "varying"), [("gaussian", "1"), ("bernoulli", "1"), ("poisson", "1 + m")])
def test_cluster_effects(family, varying):
    rng, school = np.random.default_rng(0), np.repeat(np.arange(25), 6)
    x, m = rng.integers(0, 2, 150), rng.normal(size=150)
    eta = 0.5 * x + (0.3 + 0.2 * rng.normal(size=25)[school]) * m + 0.8 * rng.normal(size=25)[school]
    y = simulate(next(case for case in CASES if case[0] == family), eta, rng)
    equations = {"m": "x", "y": {"family": family, "formula": f"x + m + ({varying} | school)"}}
    model, targets, values = built(
        pd.DataFrame({"x": x, "m": m, "y": y, "school": school}), equations=equations
    )
    effects = model.nodes["y|school"].equation.effects
    grid = torch.cartesian_prod(*[GRID[::4]] * effects).view(-1, 1, effects)

    def integral(densities):
        given = {name: x for name, x in values.items() if name != "school"}
        by_row = densities(given | {"y|school.noise": grid})["y"]
        return (by_row.view(-1, 25, 6).sum(-1) - 0.5 * grid.square().sum(-1)).logsumexp(0).sum()

    assert_changes_like_the_integral(targets[-1], integral, 0.15 if effects > 1 else 0.05)


@pytest.mark.parametrize(
    ("binary", "rho"), [((), 0), (("y",), 0), (("m", "y"), 0), ((), 0.5), (("y",), 0.5)], ids=str
)
def test_cluster_effects_that_are_correlated_across_equations(binary, rho):
    rng, school = np.random.default_rng(0), np.repeat(np.arange(25), 6)
    x, trait = rng.integers(0, 2, 150), rng.normal(size=25)[school]
    m = 0.5 * x + trait + rng.normal(size=150)
    data = pd.DataFrame({"x": x, "m": m, "y": 0.4 * m + trait + rng.normal(size=150), "school": school})
    data[list(binary)] = 1.0 * (data[list(binary)] > 0)
    model, (target,), values = built(data, equations={"m": "x + (1 | school)", "y": "x + m + (1 | school)"})
    if rho:
        correlated = Correlated(model.nodes["y"], model.nodes["m"], np.array([rho]))
        (target,) = factorise(model.with_nodes(correlated), target.data, 0)
    grid = torch.cartesian_prod(GRID[::4], GRID[::4]).view(-1, 1, 2)

    def integral(densities):
        by_node = densities({n: x for n, x in values.items() if n != "school"} | {"m+y|school.noise": grid})
        by_school = (by_node["m"] + by_node["y"]).view(-1, 25, 6).sum(-1)
        return (by_school - 0.5 * grid.square().sum(-1)).logsumexp(0).sum()

    assert_changes_like_the_integral(target, integral, 0.15 if binary else 1e-3)


def integrated_over(name, points, values, gaps):
    """Sum each row that lacks a variable over its possible values."""

    def integral(densities):
        whole = sum(densities({n: x[~gaps] for n, x in values.items()}).values())
        holed = sum(densities({n: x[gaps] for n, x in values.items()} | {name: points[:, None]}).values())
        return whole.sum() + holed.logsumexp(0).sum()

    return integral


class Mediated(pyro.nn.PyroModule):
    def __init__(self, name):
        super().__init__()
        self.name = name
        self.slopes = torch.nn.Parameter(torch.full((5,), 0.1))

    def forward(self):
        a, b, c, d, e = self.slopes
        x = pyro.sample("x", pyro.distributions.Bernoulli(0.5))
        family = (
            pyro.distributions.Normal(a + b * x, 1.0)
            if self.name == "m"
            else pyro.distributions.Bernoulli(logits=a + b * x)
        )
        mediator = pyro.sample(self.name, family)
        pyro.sample("y", pyro.distributions.Bernoulli(logits=c + d * x + e * mediator))


@pytest.mark.parametrize(("name", "tolerance"), [("drives", 1e-6), ("m", 0.15)])
def test_gaps_in_a_module_s_variable(name, tolerance):
    data = mixed(200).assign(drives=lambda d: 1 * (d.k == "car"))
    gaps = np.random.default_rng(1).random(200) < 0.6 * expit(data.y.values - 1)
    _, (target,), values = built(
        data.assign(**{name: data[name].mask(gaps)}), Mediated(name), mediators=[name]
    )
    points = GRID if name == "m" else torch.arange(2.0).double()
    assert_changes_like_the_integral(
        target, integrated_over(name, points, values, torch.tensor(gaps)), tolerance
    )


def test_a_latent_mediator():
    data, errors = linear(150, a=1, b=0.5, direct=1), np.random.default_rng(2).normal(size=(3, 150))
    items = {f"i{number}": data.m + 0.5 * error for number, error in enumerate(errors)}
    _, (target,), values = built(data.drop(columns="m").assign(**items), latent={"m": list(items)})
    values = values | {"m": GRID[:, None]}
    assert_changes_like_the_integral(
        target, lambda densities: sum(densities(values).values()).logsumexp(0).sum(), 0.1
    )

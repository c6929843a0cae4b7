from contextlib import nullcontext

import numpy as np
import pyro
import pytest
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.indexed.ops import IndexSet, gather
from chirho.interventional.handlers import do

from chirho_mediation.effects import counterfactual
from chirho_mediation.effects.engine import Worlds
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.world import World
from tests.fitting import built, fitted
from tests.studies import linear, mediate, mixed

PAIRS = [(0, 0), (1, 1), (1, 0), (0, 1)]


def nested_by_plain_do(model, parameters, given, noise):
    """Y(a, M(b)) with one `do` for the treatment and one for each mediator, as ChiRho's docs would write it."""
    zero, one = torch.tensor([0.0, 1.0], dtype=torch.float64)
    mediators = list(model.equations)[:-1]
    with MultiWorldCounterfactual(first_available_dim=-2), pyro.condition(data=parameters | noise):
        with do(actions={"x": (zero, one)}):
            natural = model(given)
        means = []
        for a, b in PAIRS:
            held = {name: gather(natural[name], IndexSet(x={b + 1})) for name in mediators}
            with do(actions={"x": (zero, one)} | held), pyro.poutine.trace() as run:
                model(given)
            world = IndexSet(x={a + 1}, **{name: {1} for name in mediators})
            means.append(gather(run.trace.nodes["y"]["fn"].mean, world).flatten())
    return torch.stack(means)


def one_axis(model, batch_dims=0):
    worlds = [World.under(b, model.equations, {"y": a}) for a, b in PAIRS]
    return Worlds(model, worlds, [Readout("")], torch.zeros((), dtype=torch.float64), batch_dims)


def test_one_axis_equals_plain_nested_do_row_by_row():
    data = mixed(60)
    fit = fitted(
        data.assign(m2=data.m + np.sin(data.index)), mediators=["m", "m2"], covariates=["z"], draws=20
    )
    parameters = {site: draws[:1] for site, draws in fit.draws.items()}
    given = {name: torch.tensor(fit.table[name].values) for name in ("x", "z")}
    noise = torch.tensor(np.random.default_rng(0).normal(size=(1, 60, 2)))
    by_site = {"m.noise": noise[0, :, :1], "m2.noise": noise[0, :, 1:]}
    expected = nested_by_plain_do(fit.model, parameters, given, by_site)
    torch.testing.assert_close(one_axis(fit.model)(parameters, given, noise)[:, 0], expected)


@pytest.mark.parametrize("outcome", ["binary", "linear"])
def test_sums_and_means_equal_plain_sampling(outcome):
    data = mixed(300)
    data = data.assign(
        b=data.m > 0.5, y=data.y if outcome == "binary" else data.y + data.m + (data.k == "car")
    )
    fit = fitted(data, mediators=["k", "b"], draws=20)
    parameters = {site: draws[:1] for site, draws in fit.draws.items()}
    people = {"x": torch.zeros(100_000, dtype=torch.float64)}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        expected = nested_by_plain_do(fit.model, parameters, people, {}).mean(1)
    exact = one_axis(fit.model)(parameters, {"x": people["x"][:1]}, torch.zeros(1, 1, 0, dtype=torch.float64))
    torch.testing.assert_close(exact.flatten(), expected, atol=0.01, rtol=0)


def test_leading_axes_are_separate_analyses():
    fit = fitted(mixed(80), mediators=["m", "k"], covariates=["z"], draws=20)
    parameters = {site: draws.unflatten(0, (4, 5)) for site, draws in fit.draws.items()}
    rng = np.random.default_rng(0)
    given = {"x": torch.zeros(4, 7, dtype=torch.float64), "z": torch.tensor(rng.normal(size=(4, 7)))}
    noise = torch.tensor(rng.normal(size=(2, 7, 1)))
    together = one_axis(fit.model, batch_dims=1)(parameters, given, noise)
    for i in range(4):
        alone = one_axis(fit.model)(
            {s: t[i] for s, t in parameters.items()}, {n: v[i] for n, v in given.items()}, noise
        )
        torch.testing.assert_close(together[:, i], alone)


@pytest.mark.parametrize(
    ("formula", "sampled"),
    [("x * m + x * m2", []), ("m + I(m2**2)", ["m", "m2"]), ("I(m**2) + m2", ["m"]), ("m * m2", ["m"])],
)
def test_only_linear_mediators_are_replaced_by_their_means(formula, sampled):
    data = mixed(60)
    model, *_ = built(
        data.assign(m2=data.m * data.z, y=data.z),
        mediators=["m", "m2"],
        equations={"m2": "x + m", "y": formula},
    )
    assert [name for _, name in one_axis(model).plan.sampled] == sampled


def test_without_chirho_s_handler_there_are_no_worlds(monkeypatch):
    fit = fitted(mixed(80), draws=20)
    arguments = fit.draws, {"x": torch.zeros(1).double()}, torch.ones(1, 1, 1).double()
    assert len(one_axis(fit.model)(*arguments)[:, 0, 0].unique()) == 4
    monkeypatch.setattr(counterfactual, "do", lambda actions: nullcontext())
    assert len(one_axis(fit.model)(*arguments)[:, 0, 0].unique()) == 1


@pytest.mark.parametrize(
    ("equations", "whole", "absent"),
    [({"y": "x"}, "pnde", "tnie"), ({"m": "1"}, "pnde", "tnie"), ({"y": "m"}, "tnie", "pnde")],
)
def test_each_arm_keeps_its_axis_where_the_other_is_never_split(equations, whole, absent):
    draws = mediate(linear(), equations=equations, draws=50).draws
    np.testing.assert_array_equal(draws[absent], 0)
    np.testing.assert_allclose(draws[whole], draws["te"])
    assert np.abs(draws["te"]).min() > 0

"""The model that users get is a Pyro program, on which Pyro's and ChiRho's own recipes work."""

import numpy as np
import pyro
import pytest
import torch
from chirho.counterfactual.handlers import MultiWorldCounterfactual
from chirho.indexed.ops import IndexSet, gather
from chirho.interventional.handlers import do
from chirho.observational.handlers import condition
from scipy import stats

from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.user.program import seeded
from tests.fitting import built, fitted
from tests.studies import linear, mediate, mixed


def posterior_mean(result):
    return pyro.condition(data={site: draws.mean(0) for site, draws in result.parameters.items()})


def test_the_fit_differentiates_the_model_that_is_returned(monkeypatch):
    differentiated, forward = set(), StructuralModel.forward

    def spied(model, *arguments, **keywords):
        if torch.is_grad_enabled():
            differentiated.add(model)
        return forward(model, *arguments, **keywords)

    monkeypatch.setattr(StructuralModel, "forward", spied)
    assert {fitted(mixed(100), draws=50).model} == differentiated


def test_sites_have_the_documented_names():
    result = mediate(
        mixed(200).assign(school=np.arange(200) % 10), cluster="school", flexible=False, draws=50
    )
    with seeded(0):
        sites = set(pyro.poutine.trace(result.model).get_trace(result.data).nodes)
    assert set(result.parameters) == {
        "m.coefficients", "m.sd", "m.residuals", "y.coefficients", "m+y|school.sd", "m+y|school.correlation",
    }  # fmt: skip
    assert sites >= {*result.parameters, "x", "m", "y", "x->m", "x->y", "m+y|school"}


def test_a_column_may_have_the_name_of_a_site():
    data = mixed(200)
    expected = mediate(data, mediators=["m", "k"], covariates=["z"], draws=100)
    result = mediate(
        data.rename(columns={"k": "m.sd", "z": "y.noise"}),
        mediators=["m", "m.sd"],
        covariates=["y.noise"],
        draws=100,
    )
    np.testing.assert_allclose(result.draws["tnie"], expected.draws["tnie"])


def test_chirho_s_recipe_keeps_each_person_s_noise():
    data = linear(200)
    result = mediate(data, equations={"m": "x", "y": "x + m"})
    observed = {name: torch.tensor(data[name].to_numpy()) for name in "my"}
    with seeded(0), MultiWorldCounterfactual(-2), do(actions={"x": 1 - result.data["x"]}):
        with condition(data=observed), posterior_mean(result):
            y = result.model(result.data)["y"]
        factual, switched = (gather(y, IndexSet(x={world})).flatten() for world in (0, 1))
    np.testing.assert_allclose(factual, data.y)
    np.testing.assert_allclose(
        switched - factual, result.effects.loc["te", "mean"] * (1 - 2 * data.x), atol=0.02
    )


def test_stock_chirho_on_the_edges_gives_the_natural_effects():
    result = mediate(mixed(400), covariates=["z"], average_over="sample")
    people = {name: x.repeat(500) for name, x in result.data.items()}
    arms = tuple(torch.tensor([0.0, 1.0], dtype=torch.float64))
    with (
        seeded(0),
        MultiWorldCounterfactual(-2),
        do(actions={"x->m": arms, "x->y": arms}),
        posterior_mean(result),
    ):
        y = result.model(people)["y"]
        risk = {
            (a, b): gather(y, IndexSet(**{"x->y": {a + 1}, "x->m": {b + 1}})).mean()
            for a in (0, 1)
            for b in (0, 1)
        }
    effects = result.effects["mean"]
    assert risk[1, 0] - risk[0, 0] == pytest.approx(effects["pnde"], abs=0.005)
    assert risk[1, 1] - risk[1, 0] == pytest.approx(effects["tnie"], abs=0.005)


def test_a_cluster_s_rows_share_its_effect():
    data = linear(120).assign(school=np.arange(120) % 12)
    model, _, values = built(data, equations={"m": "x + (1 | school)"})
    with seeded(0):
        effects = model({"x": values["x"], "school": values["school"]})["m|school"].view(10, 12)
    assert (effects == effects[0]).all()
    assert len(effects[0].unique()) == 12


def test_the_mean_of_observed_noise_is_the_mean_of_its_values():
    data = linear(300)
    data["m"] = data.x + np.random.default_rng(1).lognormal(0, 1, 300)
    fit = fitted(data, draws=50)
    conditional = fit.model.nodes["m"](
        {s: x[:, None] for s, x in fit.draws.items()}, {"x": torch.ones(1).double()}
    )
    values = conditional.value(torch.tensor(stats.norm.ppf((np.arange(40_000) + 0.5) / 40_000))[:, None])
    assert stats.skew(values[0]) > 1.5
    torch.testing.assert_close(conditional.mean[:, 0], values.mean(-1), atol=1e-3, rtol=0)


def test_an_additive_outcome_leaves_no_remainder():
    data = mixed(400)
    data["y"] = data.m + (data.k == "car") + np.random.default_rng(1).normal(size=400)
    effects = mediate(data, mediators=["m", "k"], equations={"y": "x + m + k"}).effects
    assert effects.loc["via_remainder", "sd"] < 0.05 * effects.loc["tnie", "sd"]


def test_our_model_works_under_chirho_s_handlers():
    result = mediate(linear(500))
    with seeded(0), pyro.plate("draws", 1000, dim=-2), pyro.condition(data=result.parameters):
        means = [
            do(result.model, {"x": torch.tensor(arm).double()})(result.data)["y"].mean() for arm in (0, 1)
        ]
    assert means[1] - means[0] == pytest.approx(result.effects.loc["te", "mean"], abs=0.03)


@pytest.mark.parametrize("one", [1, 1.0, torch.tensor(1.0), torch.tensor(1)], ids=repr)
def test_handlers_take_numbers_of_any_type(one):
    data = linear(100)
    result = mediate(data, draws=50)

    def outcomes(one, dtype):
        given = {name: x.to(dtype) for name, x in result.data.items()}
        seen = {"m": torch.tensor(data.m.to_numpy()).float().to(dtype)}
        with seeded(0), posterior_mean(result):
            set_ = do(result.model, {"x": one, "m": one})(given)["y"]
            held = pyro.condition(result.model, {"m": one})(given)["y"]
            with MultiWorldCounterfactual(-2), do(actions={"x->y": (one, one)}), condition(data=seen):
                return set_, held, result.model(given)["y"]

    expected = outcomes(torch.ones((), dtype=torch.float64), torch.float64)
    torch.testing.assert_close(outcomes(one, torch.float32), expected)

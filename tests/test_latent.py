"""Latent variables, against brute-force integrals and simulations with known effects."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit, logsumexp

import chirho_mediation as cm
from benchmarks.hidden import items, latent_confounder, latent_mediator
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.mode import find_mode
from tests.fitting import assembled
from tests.studies import ROLES, assert_agree, assert_recovers, linear, mediate, supplement

TRUTH = {"te": 0.5, "pnde": 0.3, "tnie": 0.2}
NOISE = np.random.default_rng(9).normal(size=(2, 400_000))


def rng(seed=0):
    return np.random.default_rng(seed)


def two_latents(rows, binary=False, ordinal=False):
    """The treatment and the mediator are both latent."""
    random = rng(1)
    x = random.normal(size=rows)
    m = 0.5 * x + random.normal(size=rows)
    y = 0.3 * x + 0.6 * m + 0.3 * x * m + (random.logistic if binary else random.normal)(size=rows)
    data = pd.DataFrame(
        {"y": (y > 0) * 1 if binary else y, **items("x", x, random, 0.1), **items("m", m, random)}
    )
    equations = {"m": "x", "y": "x * m"}
    if ordinal:
        data[["m0", "m1", "m2"]] = np.digitize(data[["m0", "m1", "m2"]], [2, 3, 4])
        equations |= {name: {"family": "ordinal"} for name in ("m0", "m1", "m2")}
    latent = {name: [f"{name}{n}" for n in range(3)] for name in "xm"}
    return data, ROLES | {"latent": latent, "control": 0, "treated": 1, "equations": equations}


@pytest.mark.parametrize(
    ("kinds", "formula", "tolerance"),
    [
        ({}, "x + m", 1e-6),
        ({}, "x * m", 0.02),
        ({"binary": True}, "x * m", 0.02),
        ({"binary": True, "ordinal": True}, "x + m", 0.05),
    ],
    ids=["linear", "product", "binary", "ordinal"],
)
def test_the_integral_is_that_of_a_fine_grid(kinds, formula, tolerance):
    data, options = two_latents(150, **kinds)
    *_, rows, model = assembled(data, **options | {"equations": options["equations"] | {"y": formula}})
    with isolated():
        (target,) = factorise(model, rows, 0)
        near = find_mode(target)(
            torch.tensor(rng().normal(size=(3, sum(p.size for p in target.priors.values()))))
        )
        parameters = target.constrain(near)[0]
        ours = target.likelihood(parameters)[0]
        grids = {n: np.linspace(-6, 6, 70) * rows.values[n].std() + rows.values[n].mean() for n in "xm"}
        values = dict(rows.columns(data.columns))
        values |= {
            "x": torch.tensor(grids["x"]).view(-1, 1, 1, 1),
            "m": torch.tensor(grids["m"]).view(-1, 1, 1),
        }
        each = {site: x[0, :, None] for site, x in parameters.items()}
        joint = sum(node.log_prob(each, values).nan_to_num(0.0) for node in model.nodes.values())
    cell = np.log(np.prod([np.diff(grid)[0] for grid in grids.values()]))
    expected = (logsumexp(joint.numpy(), (0, 1)) + cell).sum(-1)
    np.testing.assert_allclose(ours - ours[0], expected - expected[0], atol=10 * tolerance)
    np.testing.assert_allclose(ours, expected, atol=30 * tolerance)


@pytest.fixture(scope="module")
def fitted():
    data, options = latent_mediator(rng(), 4000)
    return data, options, cm.mediate(data, **options, draws=400)


def test_a_mediator_with_gaps_and_a_reversed_item(fitted):
    data, _, result = fitted
    assert_recovers(result, TRUTH)
    scores = data.assign(m=(data.m0 + data.m1 - data.m2) / 3)
    assert mediate(scores, draws=200).effects.loc["tnie", "upper"] < 0.2


def test_loadings_and_reliability(fitted):
    found, variance = fitted[2].loadings().set_index(["kind", "item"]), 1 + 0.25**2
    expected = {
        ("loading", "m2"): -0.8,
        ("standardised loading", "m0"): np.sqrt(variance / (1 + variance)),
        ("reliability", ""): 2.5**2 * variance / (2.5**2 * variance + 3),
        ("sd", ""): np.sqrt(variance),
    }
    for key, value in expected.items():
        assert found.loc[key, "mean"] == pytest.approx(value, abs=3 * found.loc[key, "sd"]), key
        assert found.loc[key, "sd"] < 0.05
    assert "m, on the scale of m0: reliability 0.6" in str(fitted[2])


def test_a_confounder_with_gaps_in_what_it_causes():
    data, options = latent_confounder(rng(), 2500)
    data = data.assign(
        m=data.m.mask(rng(1).random(2500) < 0.3 * expit(data.y)),
        w=np.where(data.index % 20, data.index % 2, np.nan),
    )
    assert_recovers(
        cm.mediate(data, **options | {"covariates": ["u", "w"]}, draws=300, flexible=False), TRUTH
    )
    assert mediate(data, covariates=["u0"], draws=200).effects.loc["tnie", "lower"] > 0.2


def test_an_outcome():
    data = linear(3000, a=0.5, b=0.4, direct=0.3)
    measured = items("y", data.pop("y").to_numpy(), rng())
    assert_recovers(mediate(data.assign(**measured), latent={"y": list(measured)}, draws=300), TRUTH)


@pytest.mark.parametrize("ordinal", [False, True])
def test_a_latent_product_and_a_binary_outcome(ordinal):
    data, options = two_latents(1200 if ordinal else 2500, binary=True, ordinal=ordinal)
    # The first item of x has an intercept of 3.
    worlds = [
        expit(0.3 * a + (0.6 + 0.3 * a) * (0.5 * b + NOISE[0])).mean() for a, b in ((0, 0), (1, 0), (1, 1))
    ]
    result = cm.mediate(data, **options | {"control": 3, "treated": 4}, draws=200)
    assert_recovers(result, {"te": worlds[2] - worlds[0], "tnie": worlds[2] - worlds[1]})


@pytest.mark.parametrize("noisy", ["x", "m", "z", "y"])
def test_a_reliability_for_any_role(noisy):
    random = rng(2)
    z = random.normal(size=4000)
    x = 0.7 * z + random.normal(size=4000)
    m = 0.5 * x + 0.6 * z + random.normal(size=4000)
    data = pd.DataFrame({"z": z, "x": x, "m": m, "y": 0.3 * x + 0.4 * m + 0.6 * z + random.normal(size=4000)})
    data[noisy] += data[noisy].std() * 0.5 * random.normal(size=4000)
    options = {
        "covariates": ["z"],
        "control": 0,
        "treated": 1,
        "equations": {"m": "x + z", "y": "x + m + z"},
        "draws": 300,
    }
    result = mediate(data, **options, reliability={noisy: 0.8})
    assert_recovers(result, {f"{key}[reliability=0.8]": value for key, value in TRUTH.items()})
    plain = result.effects.loc[list(TRUTH)]
    assert (np.abs(plain["mean"] - list(TRUTH.values())) > 3 * plain["sd"]).any() or noisy == "y"
    one_item = mediate(
        data.rename(columns={noisy: "item"}), **options, latent={noisy: ["item"]}, reliability={noisy: 0.8}
    )
    corrected = result.effects.loc["tnie[reliability=0.8]"]
    assert one_item.effects.loc["tnie", "mean"] == pytest.approx(corrected["mean"], abs=0.3 * corrected["sd"])


def test_units_and_the_order_of_items_do_not_matter():
    data, options = latent_mediator(rng(), 600)
    options |= {"flexible": False}
    other = cm.mediate(data.assign(m1=1e4 - 500 * data.m1), **options | {"latent": {"m": ["m1", "m2", "m0"]}})
    assert_agree(cm.mediate(data, **options), other, mcses=5)


def test_it_is_a_result_like_any_other(tmp_path):
    data, options = latent_confounder(rng(), 400)
    data["u2"] = pd.cut(data.u2, [-9, 2.5, 3.5, 9], labels=["low", "mid", "high"]).astype(str)
    options |= {"equations": {"u2": {"family": "ordinal", "levels": ["low", "mid", "high"]}}, "draws": 100}
    result = cm.mediate(data.assign(w=1 + data.index % 3), **options, weights="w")
    result.save(tmp_path / "fit")
    again = cm.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(again.query().effects, result.effects)
    assert str(again) == str(result)
    assert again.check().passed
    assert "standardised loading" in supplement(again, tmp_path)
    assert {"u0", "u1", "u2"} <= {text.get_text() for text in again.plot("diagram").axes[0].texts}
    with pytest.raises(cm.OptionError, match="cannot go with latent"):
        again.baron_kenny()


def test_rho_for_a_latent_mediator():
    random = rng(3)
    x, (e, other) = random.binomial(1, 0.5, 1500), random.normal(size=(2, 1500))
    measured = items("m", x + e, random)
    data = pd.DataFrame({"x": x, "y": 0.4 * (x + e) + 0.4 * e + np.sqrt(0.84) * other, **measured})
    result = mediate(
        data, latent={"m": list(measured)}, equations={"m": "x", "y": "x + m"}, rho=[0.4], draws=100
    )
    assert_recovers(result, {"tnie[rho=0.4]": 0.4, "tnie": 0.8})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"latent": {"m": ["m0"]}}, "not identified: one item"),
        ({"latent": {"m": []}}, "gives 'm' no items"),
        ({"latent": {"m": ["a", "m0", "m1"]}}, "list 'm0' first"),
        ({"latent": {"m": ["a", "b"]}}, "show no correlation"),
        ({"latent": {"m": ["a", "near_a"]}}, "both must correlate with another variable"),
        ({"latent": {"m": ["m0", "m1", "copy"]}}, "are copies"),
        ({"latent": {"m": ["m0", "m1", "y"]}}, "both the outcome and an item"),
        ({"latent": {"m": ["m0", "m1"], "k": ["m2", "a"]}}, "latent names 'k'"),
        ({"latent": {"m": ["m0", "m1", "words"]}}, "state their order"),
        ({"equations": {"m": {"family": "gamma"}}}, "is latent, so it is gaussian"),
        ({"equations": {"m1": "x"}}, "is an item"),
        ({"cluster": "g"}, "latent cannot go with cluster effects"),
        ({"reliability": 0.8}, "tell its reliability"),
        ({"estimator": "multiply_robust"}, "latent cannot go with"),
    ],
)
def test_refusals(changes, message):
    data, options = latent_mediator(rng(), 400)
    a, b, c = rng(4).normal(size=(3, 400))
    data = data.assign(
        a=a,
        b=b,
        near_a=a + c,
        copy=2 * data.m0,
        g=data.index % 20,
        words=np.array(["p", "q", "r"])[data.index % 3],
    )
    with pytest.raises(cm.MediationError, match=message):
        cm.mediate(data, **options | changes)


def test_a_curve_in_a_variable_measured_with_error():
    noise = np.random.default_rng(0).normal(size=(4, 1500))
    m = 0.5 * noise[0] + noise[1]
    data = pd.DataFrame({"x": noise[0] + 0.5 * noise[2], "m": m, "y": 0.6 * m + noise[3]})
    result = mediate(data, control=0, treated=1, reliability={"x": 0.8}, draws=200)
    corrected = result.effects.filter(like="tnie[reliability", axis=0).iloc[0]
    assert corrected["mean"] == pytest.approx(0.3, abs=3 * corrected["sd"])

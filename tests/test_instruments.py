"""Compliers and instruments, against simulations, two-stage least squares and a linear programme."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import linprog
from scipy.special import expit
from scipy.stats import norm
from statsmodels.api import OLS

import chirho_mediation as cm
from benchmarks.hidden import compliers
from chirho_mediation.estimators.total.bounds import balke_pearl
from tests.studies import assert_recovers, codes, flat, mediate

TRUTH = {"te": 0.5, "pnde": 0.3, "tnie": 0.2}
EFFECT = {"treatment": "x", "outcome": "y"}


def rng(seed=0):
    return np.random.default_rng(seed)


def test_a_curve_that_negative_weights_leave_undetermined_stays_near_the_data():
    """In this study, kappa's regression is nearly singular in the tails of z."""
    data, options = compliers(rng([73, 161]))
    effects = cm.mediate(data, **options).effects
    for key, truth in TRUTH.items():
        assert -5 < effects.lower[key] < truth < effects.upper[key] < 5


@pytest.mark.parametrize("always", [0, 0.15], ids=["one-sided", "two-sided"])
def test_compliers_with_skewed_noise(always):
    data, options = compliers(rng(), 30_000, always)
    assert_recovers(cm.mediate(data, **options, draws=300), TRUTH)
    assert mediate(data, covariates=["z"], draws=100).effects.loc["te", "lower"] > 0.7


def test_the_total_effect_is_wald_s_ratio():
    data, options = compliers(rng(1), 1500)
    data["offer"] = np.where(data.offer, "letter", "none")  # the offer sorts first
    result = cm.mediate(data, **options | {"covariates": []}, flexible=False)
    arms = data.groupby("offer")[["x", "y"]].mean().diff().iloc[1]
    left = data.y - arms.y / arms.x * data.x
    error = np.sqrt((left.groupby(data.offer).var() / data.groupby("offer").size()).sum()) / abs(arms.x)
    assert result.effects.loc["te", "mean"] == pytest.approx(arms.y / arms.x, abs=0.1 * error)
    assert result.effects.loc["te", "sd"] == pytest.approx(error, rel=0.1)
    assert result.effects.loc["compliers", "mean"] == pytest.approx(abs(arms.x), abs=1e-3)
    assert "Nobody defies offer" in flat(result.details())


def test_a_binary_outcome_with_gaps_weights_and_clusters(tmp_path):
    random = rng(2)
    offer, kind = random.binomial(1, 0.5, 20_000), random.choice(3, 20_000, p=[0.3, 0.6, 0.1])
    x = np.choose(kind, [0, offer, 1])
    m = random.binomial(1, expit(-0.5 + 1.5 * x + kind - 1))
    y = random.binomial(1, expit(-1 + 0.5 * x + 1.2 * m + kind - 1))
    data = pd.DataFrame(
        {"offer": offer, "x": x, "m": np.where(random.random(20_000) < 0.1, np.nan, m), "y": y}
    )
    data = data.assign(w=random.uniform(1, 2, 20_000), g=data.index % 200)
    none, direct, both = (
        expit(-0.5 + 1.5 * b) * expit(0.2 + 0.5 * a) + expit(0.5 - 1.5 * b) * expit(-1 + 0.5 * a)
        for a, b in ((0, 0), (1, 0), (1, 1))
    )
    result = mediate(data, instrument="offer", weights="w", cluster="g", draws=300)
    assert_recovers(result, {"pnde": direct - none, "tnie": both - direct, "compliers": 0.6})
    result.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(cm.load(tmp_path / "fit").query().effects, result.effects)
    assert "compliers" in result.report(tmp_path, refit=False).read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"instrument": "coin"}, "too weak to find the compliers"),
        ({"instrument": "dose"}, "two values each"),
        ({"covariates": ["z", "offer"]}, "both a covariate and the instrument"),
        ({"graph": "offer -> x -> m -> y"}, "instrument cannot go with graph"),
        ({"inference": "mcmc"}, "come from a bootstrap"),
    ],
)
def test_refusals(changes, message):
    data, options = compliers(rng(), 500)
    with pytest.raises(cm.MediationError, match=message):
        cm.mediate(data.assign(coin=data.index % 2, dose=data.offer + data.z), **options | changes)


def confounded(rows, strength, seed=0):
    z, c, u, e = rng(seed).normal(size=(4, rows))
    z = z + 0.5 * c
    x = strength * z + 0.5 * c + u + 0.5 * e
    return pd.DataFrame({"z": z, "c": c, "x": x, "y": 0.5 * x + c + u})


def test_the_interval_is_anderson_and_rubin_s():
    data = confounded(300, 0.2)
    options = EFFECT | {
        "instrument": "z",
        "covariates": ["c"],
        "control": 0,
        "treated": 1,
        "flexible": False,
        "draws": 8000,
    }
    found = cm.effect(data, **options, intervals="model").effects.loc["te"]
    x = np.column_stack([data.z, data.c, np.ones(300)])
    first, second = (OLS(data[name].to_numpy(), x).fit().params[0] for name in "xy")
    assert found["median"] == pytest.approx(second / first, abs=0.01)
    ends = [OLS((data.y - end * data.x).to_numpy(), x).fit().tvalues[0] for end in (found.lower, found.upper)]
    np.testing.assert_allclose(ends, [1.96, -1.96], atol=0.12)


def test_a_weak_instrument_keeps_its_intervals_honest():
    options = EFFECT | {
        "instrument": "z",
        "covariates": ["c"],
        "control": 0,
        "treated": 1,
        "flexible": False,
        "draws": 400,
    }
    results = [cm.effect(confounded(200, 0.08, seed), **options) for seed in range(60)]
    found = pd.DataFrame([result.effects.loc["te"] for result in results])
    assert ((found.lower < 0.5) & (found.upper > 0.5)).mean() >= 0.87
    assert np.mean(["weak_instrument" in codes(result) for result in results]) > 0.9
    endless = results[np.argmax(np.isinf(found.lower.astype(float)))]
    assert "no ends" in str(endless)
    assert endless.to_dict()["effects"]["te"]["lower"] is None


def test_the_graph_offers_the_instrument_and_its_covariates():
    data = confounded(3000, 0.6).assign(feeble=lambda d: 0.05 * d.x + rng(5).normal(size=3000))
    data["z"] += data.c**2
    data["y"] += data.c**2
    result = cm.effect(
        data, **EFFECT, graph="feeble -> x; c -> {z x y}; z -> x -> y; x <-> y", control=0, treated=2
    )
    assert_recovers(result, {"te": 1.0}, sds=3.5)
    assert result.to_dict()["identification"] | {"formula": None} == {
        "strategy": "instrument",
        "formula": None,
        "adjust": ["c"],
    }
    with pytest.raises(cm.GraphError, match="z is no instrument"):
        cm.effect(data, **EFFECT, graph="z -> {x y}; x -> y; x <-> y", instrument="z", control=0, treated=1)


def test_two_variables_that_cause_each_other():
    income, wage, first, second = rng().normal(size=(4, 4000))
    price = (0.5 * (0.7 * income + first) + wage + second) / 1.4
    data = pd.DataFrame(
        {"p": price, "q": -0.8 * price + 0.7 * income + first, "income": income, "wage": wage}
    )
    graph, doses = "income -> q; wage -> p; p -> q; q -> p", {"control": 0, "treated": 1}
    assert_recovers(cm.effect(data, treatment="p", outcome="q", graph=graph, **doses), {"te": -0.8})
    assert_recovers(cm.effect(data, treatment="q", outcome="p", graph=graph, **doses), {"te": 0.5})
    with pytest.raises(cm.NotIdentified):
        cm.effect(data, treatment="p", outcome="q", graph="income -> q; p -> q; q -> p", **doses)
    with pytest.raises(cm.GraphError, match="has a cycle"):
        cm.effect(data, treatment="p", outcome="q", graph="wage -> p -> q -> income -> p", **doses)


@pytest.mark.parametrize("formula", ["x + x^2 + c", "x * c", "c"])
def test_only_a_straight_line_in_the_treatment(formula):
    with pytest.raises(cm.FormulaError, match="as a straight line"):
        cm.effect(
            confounded(200, 1), **EFFECT, instrument="z", equations={"y": formula}, control=0, treated=1
        )


def test_the_bounds_solve_the_linear_programme():
    kinds = list(
        product(product((0, 1), repeat=2), repeat=2)
    )  # the treatment by offer, and the outcome by treatment
    cells = (
        np.array(
            [[takes[z] == x and has[x] == y for takes, has in kinds] for z, x, y in product((0, 1), repeat=3)]
        )
        * 1.0
    )
    gains = np.array([has[1] - has[0] for _, has in kinds])
    for shares in rng().dirichlet(np.full(16, 0.2), 60):
        expected = [sign * linprog(sign * gains, A_eq=cells, b_eq=cells @ shares).fun for sign in (1, -1)]
        np.testing.assert_allclose(balke_pearl((cells @ shares).reshape(2, 2, 2)), expected, atol=1e-7)


def test_binary_variables_get_bounds_and_a_test_of_the_instrument():
    offer, u = rng().binomial(1, 0.5, 8000), rng(1).normal(size=8000)
    x = (2 * offer + u > 1) * 1
    data = pd.DataFrame({"offer": offer, "x": x, "y": (0.8 * x + u + rng(2).normal(size=8000) > 0) * 1})
    result = cm.effect(data, **EFFECT, instrument="offer")
    low, high = result.effects.loc[["bound[lower]", "bound[upper]"], "mean"]
    assert low < norm.cdf(0.8 / np.sqrt(2)) - 0.5 < high < low + 0.33
    assert "invalid_instrument" not in codes(result)
    direct = data.assign(x=(0.3 * offer + u > 1) * 1, y=offer ^ (data.index % 10 == 0))
    assert "invalid_instrument" in codes(cm.effect(direct, **EFFECT, instrument="offer"))


def test_an_offer_whose_chance_is_not_additive_in_the_covariates():
    random = rng(3)
    a, b = random.binomial(1, 0.5, (2, 20_000))
    offer, kind = (
        random.binomial(1, np.where(a == b, 0.7, 0.3)),
        random.choice(3, 20_000, p=[0.25, 0.6, 0.15]),
    )
    x = np.choose(kind, [0, offer, 1])
    m = 0.4 * x + kind + (a == b) + random.normal(size=20_000)
    y = 0.3 * x + 0.5 * m + kind + 2 * (a == b) + random.normal(size=20_000)
    data = pd.DataFrame({"offer": offer, "x": x, "a": a, "b": b, "m": m, "y": y})
    assert_recovers(mediate(data, instrument="offer", covariates=["a", "b"], draws=200), TRUTH)


def test_gaps_that_go_with_the_offer():
    data, options = compliers(random := rng(4), 20_000, 0.15)
    data.loc[random.random(20_000) < np.where(data.x != data.offer, 0.4, 0.05), ["m", "y"]] = np.nan
    result = cm.mediate(data, **options, draws=200)
    assert_recovers(result, TRUTH)
    assert result.effects.loc["te", "sd"] < 0.06


@pytest.mark.parametrize("covariates", [[], ["z"]], ids=["alone", "adjusted"])
@pytest.mark.parametrize(
    "design", ["no control takes it", "all who are offered take it", "a dose", "three offers"]
)
def test_an_arm_in_which_the_treatment_is_constant(design, covariates):
    draw = rng(3)
    hidden, z, noise = draw.normal(size=(3, 1500))
    offer = draw.integers(0, 3 if design == "three offers" else 2, 1500)
    x = {
        "no control takes it": offer * (hidden < 0.8),
        "all who are offered take it": np.maximum(offer, hidden > 0.8),
        "a dose": offer * np.exp(0.4 * hidden),
        "three offers": 1 * (offer > 0) * (hidden < 0.6 * offer),
    }[design]
    y = x + hidden + 0.5 * z + noise
    data = pd.DataFrame({"offer": offer, "x": x, "y": y, "z": z})
    row = cm.effect(data, **EFFECT, instrument="offer", covariates=covariates, flexible=False).effects.loc[
        "te"
    ]
    instruments, regressors = (
        np.column_stack([first, data[covariates], np.ones(1500)]) for first in (offer, x)
    )
    two_stages = np.linalg.solve(instruments.T @ regressors, instruments.T @ y)[0]
    assert row["median"] == pytest.approx(two_stages, abs=0.2 * row["sd"])
    assert row["sd"] < 0.15


def test_one_sided_compliance_with_gaps_in_the_treatment():
    draw = rng(4)
    hidden, noise = draw.normal(size=(2, 2000))
    offer = np.arange(2000) % 2
    x = offer * (hidden < 1.0)
    data = pd.DataFrame(
        {"offer": offer, "x": np.where(draw.random(2000) < 0.1, np.nan, x), "y": x + hidden + noise}
    )
    assert_recovers(cm.effect(data, **EFFECT, instrument="offer", draws=300), {"te": 1})


def test_an_instrument_that_everyone_follows_is_refused():
    data = pd.DataFrame({"offer": np.arange(100) % 2, "x": np.arange(100) % 2, "y": rng().normal(size=100)})
    with pytest.raises(cm.DataError, match="everyone complies"):
        cm.effect(data, **EFFECT, instrument="offer")

"""Families that read more than one linear predictor: a zero part, or trials."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import assert_recovers, linear, mediate


def visits(rows=3000):
    """The treatment works only by letting people come at all."""
    rng = np.random.default_rng(0)
    x, z = rng.integers(0, 2, rows), rng.normal(size=rows)
    m = rng.poisson(np.exp(1 + 0.3 * z)) * (rng.random(rows) > expit(0.5 - 1.2 * x))
    return pd.DataFrame({"x": x, "z": z, "m": m, "y": 0.3 * x + 0.4 * m + rng.normal(size=rows)})


ZERO = {"m": {"family": "zero_inflated_poisson", "formula": "z", "zero": "x"}}
TRUTH = {"pnde": 0.3, "tnie": 0.4 * np.exp(1.045) * (expit(0.7) - expit(-0.5))}


def test_the_zero_part_has_its_own_formula_and_coefficients(tmp_path):
    data = visits()
    result = mediate(data, equations=ZERO)
    assert_recovers(result, TRUTH)
    peer = sm.ZeroInflatedPoisson(data.m, sm.add_constant(data.z), sm.add_constant(data.x)).fit(disp=0)
    ours = (
        result.coefficients()
        .query("equation == 'm'")
        .set_index("parameter")
        .loc[["zero/Intercept", "zero/x", "Intercept", "z"]]
    )
    np.testing.assert_allclose((ours["mean"].to_numpy() - peer.params) / peer.bse, 0, atol=0.12)
    np.testing.assert_allclose(ours["sd"], peer.bse, rtol=0.1)
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query().draws.equals(result.draws)
    pinned = mediate(data, equations=ZERO, priors={"m": {"zero/x": [0, 1e-4]}})
    assert abs(pinned.effects.loc["tnie", "mean"]) < 1e-3


@pytest.mark.parametrize("family", ["zero_inflated_poisson", "hurdle_gamma"])
def test_with_gaps_rho_and_each_person_s_counterfactual(family):
    data = visits(1200)
    equations = {"m": ZERO["m"] | {"family": family}}
    result = mediate(
        data.assign(m=data.m.mask(data.index % 10 == 0)), equations=equations, rho=[0.2], draws=200
    )
    assert_recovers(result, TRUTH, sds=3.5)
    assert result.effects.loc["tnie[rho=0.2]", "mean"] < 0.85 * result.effects.loc["tnie", "mean"]
    own = result.individual_effects("counterfactual")
    np.testing.assert_allclose(np.where(data.x, own.y_treated, own.y_control), data.y, atol=1e-6)
    assert (own.tnie > -1e-9).mean() > 0.99


def test_a_binomial_s_effects_are_on_the_count():
    rng, data = np.random.default_rng(1), linear(3000, a=1)
    data["n"] = rng.integers(0, 20, 3000)
    data["y"] = rng.binomial(data.n, expit(0.5 * data.x - 0.5))
    result = mediate(data, equations={"y": {"family": "binomial", "trials": "n"}})
    assert result.to_dict()["equations"]["y"]["formula"] == "x + m + x:m"
    assert_recovers(result, {"te": data.n.mean() * (0.5 - expit(-0.5))})
    assert_recovers(result.query(at={"n": 1}), {"te": 0.5 - expit(-0.5)})


def test_fixed_trials_choose_the_terms_that_a_column_of_them_does():
    rng, data = np.random.default_rng(1), linear(600, a=1)
    data["y"] = rng.binomial(5, expit(0.5 * data.m**2 - 1))
    fixed, column = (
        mediate(
            data.assign(n=5), equations={"y": {"family": "binomial", "trials": trials}}, draws=100
        ).to_dict()
        for trials in (5, "n")
    )
    assert fixed["equations"]["y"]["formula"] == column["equations"]["y"]["formula"] != "x * m"


def test_a_fixed_number_of_trials(tmp_path):
    rng = np.random.default_rng(1)
    x = rng.binomial(1, 0.5, 600)
    m = rng.binomial(4, 0.25 + 0.25 * x)
    data = pd.DataFrame({"x": x, "m": m, "y": 2 * m + rng.normal(size=600)})
    result = mediate(data, equations={"m": {"family": "binomial", "trials": 4}}, draws=200)
    assert_recovers(result, {"tnie": 2, "pnde": 0})
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query(level=0.9).draws.equals(result.query(level=0.9).draws)
    assert cm.power(result, rows=300, studies=4).set_index("effect").power["tnie"] == 1


@pytest.mark.parametrize(
    ("equation", "options", "message"),
    [
        ({"family": "binomial", "trials": 2}, {}, "'y' is 3 on row 4, which is more than its 2 trials"),
        ({"family": "binomial", "trials": 0}, {}, "trials' cannot be 0"),
        ({"family": "poisson", "trials": 3}, {}, "trials is for the binomial"),
        ({"family": "binomial"}, {}, "needs trials"),
        ({"family": "binomial", "trials": "few"}, {}, "no fewer than 'y', but 'few' is 1 on row 3"),
        ({"family": "binomial", "trials": "m"}, {}, "no other role"),
        ({"family": "binomial", "trials": "n"}, {"rho": [0.2]}, "rho cannot go with"),
        ({"family": "poisson", "trials": "n"}, {}, "trials is for the binomial"),
        ({"family": "poisson", "zero": "x"}, {}, "zero is for a family with a zero part"),
        ({"family": "hurdle_gamma", "zero": "x + offset(n)"}, {}, "no offset"),
        ({"family": "lognormal", "origin": -1}, {}, "origin is for lognormal mediators"),
    ],
)
def test_refusals(equation, options, message):
    data = linear(60).assign(y=np.arange(60) % 4, n=5 + np.arange(60) % 7, few=1)
    with pytest.raises(cm.MediationError, match=message):
        mediate(data, equations={"y": equation}, **options)

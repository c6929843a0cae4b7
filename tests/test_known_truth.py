import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit
from scipy.stats import norm

import chirho_mediation as cm
from tests.studies import assert_recovers, codes, linear, mediate


def test_linear_model_matches_truth_and_least_squares():
    data = linear(2000)
    result = mediate(data, interaction=False, flexible=False, draws=4000)
    assert_recovers(result, {"te": 13, "pnde": 7, "tnde": 7, "tnie": 6, "pnie": 6})
    a, b = smf.ols("m ~ x", data).fit(), smf.ols("y ~ x + m", data).fit()
    sobel = np.hypot(a.params.x * b.bse.m, b.params.m * a.bse.x)
    effects = result.effects
    assert effects.loc["tnie", "mean"] == pytest.approx(a.params.x * b.params.m, abs=0.05 * sobel)
    assert effects.loc["tnie", "sd"] == pytest.approx(sobel, rel=0.05)
    assert effects.loc["pnde", "sd"] == pytest.approx(b.bse.x, rel=0.05)
    assert effects.loc["proportion_mediated", "median"] == pytest.approx(6 / 13, abs=0.02)
    assert effects["meaningful"].all()


@pytest.mark.parametrize(
    "formula", ["x + m + I(m**2)", "x + m + m^2", "x + poly(m, 2)", "x + m + I(center(m)^2)"]
)
def test_squared_mediator(formula):
    data = linear(3000, a=1, b=0, direct=0)
    result = mediate(data.assign(y=data.y + data.m**2), equations={"y": formula})
    assert_recovers(result, {"tnie": 1, "pnde": 0})


def test_transforms_are_recomputed_in_every_world():
    data = linear(4000, a=0.5, b=0, direct=0)
    result = mediate(data.assign(y=data.y + np.exp(data.m)), equations={"y": "x + exp(m)"})
    assert_recovers(result, {"tnie": np.exp(1.0) - np.exp(0.5)})


def test_opposing_paths_are_recovered_and_the_proportion_is_marked():
    result = mediate(linear(4000, a=1, b=-2.3, direct=2.7))
    assert_recovers(result, {"pnde": 2.7, "tnie": -2.3})
    assert result.effects.loc["te", "lower"] > 0
    assert result.effects.loc["proportion_mediated", "median"] < -1
    assert not result.effects.loc["proportion_mediated", "meaningful"]
    assert "opposite signs" in " ".join(str(result).split())


def test_proportion_is_marked_when_the_total_may_be_zero():
    result = mediate(linear(200, a=0, b=1, direct=0))
    assert any("total effect may be 0" in note.message for note in result.notes)
    assert result.to_dict()["effects"]["proportion_mediated"]["mean"] is None


def test_an_effect_through_one_of_two_mediators():
    data = linear(3000, a=1, b=2, direct=0)
    data["idle"] = 1.5 * data.x + np.random.default_rng(1).normal(size=len(data))
    assert_recovers(mediate(data, mediators=["idle", "m"]), {"tnie": 2, "pnde": 0})
    assert_recovers(mediate(data, mediators=["idle"]), {"tnie": 0, "pnde": 2})


def test_probit_outcome_matches_its_closed_form():
    data = linear(6000, a=0.7, b=0.8, direct=0.3)
    result = mediate(data.assign(y=data.y > 0.5), equations={"y": {"link": "probit"}})

    def mean(a, b):
        return norm.cdf((0.3 * a + 0.8 * 0.7 * b - 0.5) / np.hypot(1, 0.8))

    assert_recovers(result, {"pnde": mean(1, 0) - mean(0, 0), "tnie": mean(1, 1) - mean(1, 0)})


def test_continuous_treatment_with_interaction():
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    m = x + rng.normal(size=3000)
    data = pd.DataFrame({"x": x, "m": m, "y": x * m + rng.normal(size=3000)})
    result = mediate(data, control=-1, treated=2)
    assert_recovers(result, {"te": 3, "pnde": -3, "tnie": 6, "pnie": -3, "tnde": 6})
    assert "extrapolation" not in codes(result)
    assert "extrapolation" in codes(result.query(treated=9))


def test_berkeley_equals_the_mediation_formula_on_the_counts():
    data = pd.read_csv("data/berkeley.csv")
    roles = {"treatment": "gender", "treated": "Female", "mediators": "department", "outcome": "admitted"}
    share = pd.crosstab(data.department, data.gender, normalize="columns")
    rate = data.pivot_table("admitted", "department", "gender")
    truth = {
        "pnde": share.Male @ (rate.Female - rate.Male),
        "tnie": (share.Female - share.Male) @ rate.Female,
    }
    assert_recovers(cm.mediate(data, **roles, interaction=True), truth, sds=0.2)
    assert_recovers(cm.mediate(data, **roles), truth, sds=0.6)  # the default shrinks the product a little


def test_categorical_outcome_gets_an_effect_on_each_level():
    rng = np.random.default_rng(0)
    x = rng.binomial(1, 0.5, 5000)
    m = rng.binomial(1, expit(2 * x - 1))
    chances = np.array([[0.6, 0.3, 0.1], [0.2, 0.3, 0.5]])
    y = np.array(["a", "b", "c"])[(rng.random(5000)[:, None] > chances[m].cumsum(1)[:, :2]).sum(1)]
    result = mediate(pd.DataFrame({"x": x, "m": m, "y": y}))
    moved = expit(1) - expit(-1)
    assert_recovers(result, {"tnie[y=a]": -0.4 * moved, "tnie[y=b]": 0, "tnie[y=c]": 0.4 * moved})
    assert_recovers(result.query(outcome_level="c"), {"tnie": 0.4 * moved})


@pytest.mark.parametrize("rows", [300, 6000])
def test_population_adds_the_uncertainty_of_the_covariates_mean(rows):
    data = linear(rows, a=1, b=1, direct=0)
    data["z"] = np.random.default_rng(5).normal(size=rows)
    data["y"] += 5 * data.x * data.z
    population = mediate(data, equations={"y": "x * z + m"}, draws=4000)
    sample = population.query(average_over="sample")
    added = population.effects.loc["pnde", "sd"] ** 2 - sample.effects.loc["pnde", "sd"] ** 2
    assert added == pytest.approx(25 * data.z.var() / rows, rel=0.15)


def test_highly_correlated_confounders_are_not_shrunk():
    rng = np.random.default_rng(0)
    start, length = rng.normal(2000, 30, 4000), rng.normal(size=4000)
    x = rng.binomial(1, expit(2 * length))
    m = x + rng.normal(size=4000)
    y = rng.binomial(1, expit(2 * length + 0.5 * m))
    data = pd.DataFrame({"x": x, "m": m, "y": y, "start": start, "end": start + length, "length": length})
    hidden, plain = (
        mediate(data, covariates=names).effects for names in (["start", "end"], ["start", "length"])
    )
    assert hidden.loc["pnde", "mean"] == pytest.approx(
        plain.loc["pnde", "mean"], abs=0.1 * plain.loc["pnde", "sd"]
    )


def test_an_effect_that_needs_an_empty_cell_is_marked():
    data = linear(600)
    data["m"] = data.x * (data.m > 2)  # only the treated can comply
    meaningful = mediate(data).effects["meaningful"]
    assert meaningful[["te", "pnde", "tnie"]].all()
    assert not meaningful[["pnie", "tnde"]].any()


def test_a_long_tailed_confounder_is_fully_adjusted_for():
    rng = np.random.default_rng(0)
    z = np.exp(3 * rng.normal(size=1000))
    x = rng.binomial(1, z / (1 + z))
    data = pd.DataFrame({"x": x, "z": z, "m": x + rng.normal(size=1000), "y": rng.binomial(1, expit(z - 2))})
    total = mediate(data, covariates=["z"]).effects.loc["te"]
    assert abs(total["mean"]) < 2 * total["sd"] < 0.08


def test_arms_coded_as_numbers_are_not_forced_onto_a_line():
    rng = np.random.default_rng(0)
    x = rng.integers(1, 4, 1500)
    m = 2.0 * (x == 2) + rng.normal(size=1500)
    data = pd.DataFrame({"x": x, "m": m, "y": m + rng.normal(size=1500)})
    means = data.groupby("x")[["m", "y"]].mean()
    shift, total = means.loc[2] - means.loc[1]
    indirect = shift * smf.ols("y ~ m", data[x == 2]).fit().params.m
    assert_recovers(
        mediate(data, control=1, treated=2, flexible=False),
        {"tnie": indirect, "pnde": total - indirect},
        sds=0.2,
    )

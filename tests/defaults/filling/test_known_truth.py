import numpy as np
import pandas as pd
import pytest
import torch
from scipy import optimize, stats
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.defaults.equations.plan import plan_equations
from chirho_mediation.defaults.filling.copies import filled
from chirho_mediation.study.options.options import Options
from data.scripts.family_intervention import true_effects
from tests.studies import ROLES, assert_agree, assert_recovers, codes, flat, linear, mediate, mixed


def hide(values, chance, rng):
    return values.where(rng.random(len(values)) >= chance)


def test_the_default_recovers_the_truth_where_dropping_does_not():
    rng = np.random.default_rng(0)
    z, g = rng.normal(size=4000), rng.choice(["a", "b", "c"], 4000)
    x = rng.binomial(1, expit(0.5 * z))
    m = x + 0.5 * z + (g == "b") + rng.normal(size=4000)
    y = 0.5 * x + m + 0.5 * z - (g == "c") + rng.normal(size=4000)
    data = pd.DataFrame({"x": x, "m": m, "y": y, "z": z, "g": g})
    data = data.assign(
        m=hide(data.m, expit(2 * (y - 2.0)), rng),
        z=hide(data.z, 0.1, rng),
        g=hide(data.g, 0.1 + 0.1 * x, rng),
    )
    assert 0.27 < data.m.isna().mean() < 0.35
    result = mediate(data, covariates=["z", "g"])
    assert_recovers(result, {"te": 1.5, "pnde": 0.5, "tnie": 1})
    assert result.to_dict()["rows"]["used"] == 4000
    assert "missing at random" in flat(result.details())
    dropped = mediate(data, covariates=["z", "g"], missing="drop").effects.loc["te"]
    assert dropped["mean"] < 1.5 - 4 * dropped["sd"]


@pytest.mark.parametrize("slope", [0.5, 6.0])
def test_matches_full_information_maximum_likelihood(slope):
    data, rng = linear(1500, a=1, b=slope, direct=1), np.random.default_rng(1)
    data["m"] = hide(data.m, expit(stats.zscore(data.y) - 0.3), rng)
    x, m, y, seen = data.x.values, data.m.fillna(0).values, data.y.values, data.m.notna().values

    def loss(p):
        mean, sd_m, sd_y = p[0] + p[1] * x, np.exp(p[5]), np.exp(p[6])
        whole = stats.norm.logpdf(m, mean, sd_m) + stats.norm.logpdf(y, p[2] + p[3] * x + p[4] * m, sd_y)
        part = stats.norm.logpdf(y, p[2] + p[3] * x + p[4] * mean, np.hypot(sd_y, p[4] * sd_m))
        return -np.where(seen, whole, part).sum()

    from statsmodels.tools.numdiff import approx_hess

    best = optimize.minimize(loss, [0, 1, 0, 1, slope, 0, 0]).x
    covariance = np.linalg.inv(approx_hess(best, loss, 1e-4))
    effects = mediate(data, equations={"m": "x", "y": "x + m"}, draws=4000).effects
    for key, value, gradient in (
        ("pnde", best[3], np.eye(7)[3]),
        ("tnie", best[1] * best[4], [0, best[4], 0, 0, best[1], 0, 0]),
    ):
        error = np.sqrt(gradient @ covariance @ gradient)
        assert effects.loc[key, "mean"] == pytest.approx(value, abs=0.6 * error)
        # The filling assumes less than normal noise, which costs precision when half of the mediator is missing.
        assert 0.95 < effects.loc[key, "sd"] / error < 1.35


def test_gaps_under_a_square_and_a_product():
    data, rng = linear(3000, a=1, b=0, direct=0), np.random.default_rng(1)
    data["z"] = rng.lognormal(0, 0.5, 3000)
    data["y"] += data.m**2 + 2 * data.x * np.log(data.z) + data.x * data.z
    data = data.assign(m=hide(data.m, expit(data.y - 4), rng), z=hide(data.z, 0.4 * expit(data.y - 3), rng))
    result = mediate(data, equations={"m": "x", "y": "x * (z + log(z)) + m + m^2"})
    assert_recovers(result, {"tnie": 1, "pnde": np.exp(0.125)})


def test_gaps_in_the_treatment_and_in_counts():
    rng = np.random.default_rng(0)
    x = rng.binomial(1, 0.5, 3000)
    m = rng.poisson(2 + 2 * x)
    data = pd.DataFrame({"x": x, "m": m, "y": x + 0.5 * m + rng.normal(size=3000)})
    data = data.assign(
        x=hide(data.x, 0.5 * expit(data.y - 2), rng), m=hide(data.m, 0.5 * expit(2 - data.y), rng)
    )
    assert_recovers(mediate(data, equations={"m": {"family": "poisson"}}), {"pnde": 1, "tnie": 1})


def test_an_auxiliary_column_removes_the_bias_that_it_explains():
    data, rng = linear(4000, a=1, b=1, direct=1), np.random.default_rng(1)
    data["proxy"] = data.y + rng.normal(size=4000)
    data["y"] = hide(data.y, data.x * expit(2 * (data.proxy - 2)), rng)
    assert_recovers(mediate(data, auxiliary=["proxy"]), {"te": 2, "pnde": 1})
    without = mediate(data).effects.loc["te"]
    assert without["mean"] < 2 - 4 * without["sd"]
    with pytest.raises(cm.OptionError, match="cannot go with missing='drop'"):
        mediate(data, auxiliary=["proxy"], missing="drop")


def test_effects_average_over_rows_that_lack_the_outcome():
    data, rng = linear(3000, a=1, b=1, direct=0), np.random.default_rng(1)
    data["z"] = rng.binomial(1, 0.5, 3000)
    data["y"] = hide(data.y + 4 * data.x * data.z, 0.7 * data.z, rng)
    assert_recovers(mediate(data, equations={"y": "x * z + m"}), {"pnde": 2})


def test_the_shipped_study_with_two_binary_mediators():
    roles = {
        "treatment": "intervention",
        "mediators": ["deviant_peers", "substance_use"],
        "outcome": "disorder",
    }
    result = cm.mediate("data/family_intervention.csv", **roles, covariates=["gender", "conflict"])
    assert_recovers(result, {key: true_effects()[key] for key in ("te", "pnde", "tnie")})
    assert "gaps_modelled" in codes(result)


def test_redundant_covariates_with_gaps_and_rescaling():
    data, rng = mixed(400), np.random.default_rng(1)
    data = data.assign(z=hide(data.z, 0.2, rng), m=hide(data.m, 0.2, rng))
    expected = mediate(data, covariates=["z"])
    assert_agree(expected, mediate(data.assign(z=1e6 * data.z + 1e8, m=-1e-3 * data.m), covariates=["z"]))
    # One more covariate lowers the odds of each one's terms, so here the terms are held fixed.
    straight = mediate(data, covariates=["z"], flexible=False)
    assert_agree(straight, mediate(data.assign(twice=2 * data.z), covariates=["z", "twice"], flexible=False))


def test_a_saved_fit_with_gaps_answers_the_same(tmp_path):
    data = mixed(300)
    result = mediate(data.assign(z=hide(data.z, 0.2, np.random.default_rng(1))), covariates=["z"])
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query(among="treated").draws.equals(result.query(among="treated").draws)
    assert not torch.isnan(result.data["z"]).any()


def test_rows_that_lack_several_kinds_of_value_at_once():
    data, rng = mixed(500), np.random.default_rng(1)
    options = {"mediators": ["m", "k"], "covariates": ["z", "g"], "via": False, "draws": 200}
    full = mediate(data, **options).effects.loc["tnie"]
    lost = rng.random(500) < 0.1
    holed = mediate(data.assign(**{name: data[name].mask(lost) for name in ("m", "k", "z", "g")}), **options)
    assert holed.effects.loc["tnie", "mean"] == pytest.approx(full["mean"], abs=0.8 * full["sd"])


def _paired_error(data, holed, **options):
    """How far gaps move the indirect effect, as a share of it."""
    whole, with_gaps = (mediate(d, draws=200, **options).effects.loc["tnie", "mean"] for d in (data, holed))
    return with_gaps / whole - 1


def test_gaps_in_pairs_do_not_weaken_the_indirect_effect():
    rng = np.random.default_rng(0)
    pair = np.arange(8_000) // 2
    x = rng.integers(2, size=len(pair))
    m = 3 * x + rng.normal(size=len(pair))[pair] + rng.normal(size=len(pair))
    y = 0.3 * x + 0.5 * m + rng.normal(size=len(pair))[pair] + rng.normal(size=len(pair))
    data = pd.DataFrame({"x": x, "m": m, "y": y, "pair": pair})
    holed = data.assign(m=hide(data.m, expit(stats.zscore(y) - 0.4), rng))
    error = _paired_error(data, holed, cluster="pair", equations={"y": "x + m + (1 | pair)"})
    assert abs(error) < 0.09


def test_gaps_do_not_weaken_a_strong_effect_on_the_hazard():
    rng = np.random.default_rng(0)
    data = linear(20_000, a=1.5, b=0, direct=0)
    time = rng.exponential(np.exp(1 - 0.8 * data.m))
    end = rng.exponential(2, len(data))
    data = data.assign(y=np.minimum(time, end), died=1 * (time < end))
    holed = data.assign(m=hide(data.m, 0.2 + 0.4 * data.died, rng))
    equations = {"m": "x", "y": {"formula": "x + m", "event": "died"}}
    assert abs(_paired_error(data, holed, equations=equations, horizon=1)) < 0.045


def test_a_total_effect_learns_who_dropped_out_from_a_mediator_in_its_graph():
    data = linear(5000, a=1, b=1, direct=0)
    data["y"] = hide(data.y, data.x * expit(3 * (data.m - 1)), np.random.default_rng(0))
    total = cm.effect(data, treatment="x", outcome="y", graph="x -> m -> y; x -> y; m -> absent").effects.loc[
        "te"
    ]
    assert abs(total["mean"] - 1) < 4 * total["sd"] < 0.3


def test_variables_that_few_rows_have_together_are_refused():
    data = linear(300)
    data.loc[154:, "m"] = np.nan
    data.loc[:149, "y"] = np.nan
    with pytest.raises(cm.DataError, match="'m' and 'y' are seen together in only 4 of 300 rows"):
        mediate(data)


def test_filled_values_keep_the_covariance_of_a_path_s_two_slopes():
    rng = np.random.default_rng(0)
    first = rng.normal(0, 0.35, (8000, 1))
    x = rng.permuted(np.tile([0, 1], (8000, 6)), axis=1)
    m = (0.5 + first) * x + rng.normal(size=x.shape)
    y = (0.4 + first) * m + rng.normal(0, 0.35, (8000, 1)) * x + rng.normal(size=x.shape)
    data = pd.DataFrame({"x": x.ravel(), "m": m.ravel(), "y": y.ravel(), "g": np.arange(x.size) // 12})
    data["m"] = hide(data.m, 0.4, rng)
    options = Options.checked(ROLES | {"cluster": "g", "equations": {"y": "x + m + (1 + x + m | g)"}})
    analysis = before_equations(data, options)
    copies = filled(analysis.study, analysis.settings, plan_equations(analysis), max_copies=10).tables

    def covariance(m):
        centred = x - 0.5
        a = (centred * m).sum(1) / 3
        left = m - m.mean(1, keepdims=True) - a[:, None] * centred
        return np.cov(a, (left * y).sum(1) / (left * left).sum(1))[0, 1]

    kept = np.mean([covariance(copy["m"].values.reshape(x.shape)) for copy in copies]) / covariance(m)
    assert kept == pytest.approx(1, abs=0.17)

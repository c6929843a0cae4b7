import json

import numpy as np
import pandas as pd
import pytest
from arviz_stats import loo
from scipy import stats
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.api.cli.main import main
from tests.studies import CLASSIC, assert_recovers, codes, linear, mediate, mixed

CHEAP = {"curvature", "interaction", "overdispersion", "unequal_variance", "dependent_mediators"}
WRITTEN = {"m": "x", "y": "x + m"}


def noise(seed=1, rows=600):
    return np.random.default_rng(seed).normal(size=rows)


@pytest.mark.parametrize(
    ("code", "change", "options"),
    [
        ("curvature", lambda d: d.assign(y=d.y + 0.3 * d.m**2), {}),
        ("curvature", lambda d: d.assign(y=d.m**2 + 1.5 * noise() > 1.5), {}),
        ("interaction", lambda d: d.assign(y=d.y + 0.6 * d.x * d.m), {"interaction": False}),
        ("unequal_variance", lambda d: d.assign(y=d.y + 1.5 * d.x * noise()), {"equations": WRITTEN}),
        (
            "overdispersion",
            lambda d: d.assign(y=np.random.default_rng(1).negative_binomial(2, 0.4, 600)),
            {"equations": {"y": {"family": "poisson"}}},
        ),
        (
            "dependent_mediators",
            lambda d: d.assign(n=0.3 * d.m + noise()),
            {"mediators": ["m", "n"], "graph": "x -> {m n y}; m -> y; n -> y"},
        ),
    ],
)
def test_each_cheap_check_fires_on_its_fault(code, change, options):
    assert code in codes(
        mediate(change(linear(600, a=0.5, b=0.5, direct=0.5)), **options, **CLASSIC, draws=100)
    )


def test_checks_stay_quiet_on_well_specified_data():
    alarms = 0
    for seed in range(25):
        data, rng = mixed(300, seed), np.random.default_rng([seed, 1])
        data["n"] = rng.poisson(np.exp(0.3 * data.x + 0.3 * data.z))
        equations = {
            "m": "x + z + g",
            "k": "x + m + z",
            "n": {"family": "poisson", "formula": "x + z"},
            "y": "x + m + k + z",
        }
        result = mediate(data, mediators=["m", "k", "n"], equations=equations, via=False, draws=100)
        alarms += bool(codes(result) & CHEAP) or not result.check().passed
    assert alarms <= 3  # of some 40 checks in each study, which raise an alarm in about 4% of them


def skewed(rows):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, rows)
    m = rng.lognormal(0.5 * x - 0.3, 0.9)
    return pd.DataFrame({"x": x, "m": m, "y": rng.binomial(1, expit(0.4 * x + m - 1))})


def test_the_predictive_check_sees_skewness_that_normal_noise_lacks(tmp_path, capsys):
    mediate(skewed(800), equations=WRITTEN, draws=200).write(tmp_path)
    assert main(["check", str(tmp_path), "--json"]) == 0
    failed = [check["check"] for check in json.loads(capsys.readouterr().out)["checks"] if check["fails"]]
    assert "predictive skewness" in failed
    assert "predictive skewness" not in set(
        mediate(skewed(800), draws=200).check().table.query("fails").check
    )


def test_default_noise_follows_the_residuals_and_written_noise_stays_normal():
    z = stats.norm.ppf((np.arange(20_000) + 0.5) / 20_000)
    truth = np.diff([expit(np.exp(0.5 * arm - 0.3 + 0.9 * z) - 0.6).mean() for arm in (0, 1)])[0]
    data = skewed(40_000)
    assert_recovers(mediate(data), {"tnie": truth})
    assert_recovers(
        mediate(data, equations={"m": {"formula": "x", "variance": "by_arm", "noise": "observed"}}),
        {"tnie": truth},
    )
    written = mediate(data, equations={"m": "x"}).effects.loc["tnie"]
    assert written["mean"] > truth + 4 * written["sd"]


def test_default_variances_differ_by_arm_as_in_welch_s_test():
    data = linear(1500, b=0, direct=1)
    data = data[(data.x == 0) | (data.index < 250)]
    data = data.assign(y=data.y + 3 * data.x * noise(rows=len(data)))
    welch = np.sqrt((data.groupby("x").y.var() / data.groupby("x").size()).sum())
    assert mediate(data).effects.loc["te", "sd"] == pytest.approx(welch, rel=0.08)


def test_leave_one_out_matches_the_closed_form_and_prefers_the_right_model():
    data = linear(300, a=1)
    data["y"] += data.m**2
    straight, curved = (
        mediate(data, equations={"m": "x", "y": formula}) for formula in ("x + m", "x + m + m^2")
    )
    table = curved.compare(straight)
    assert table.loc["y", "difference"] > 4 * table.loc["y", "se"]
    exact = 0.0
    for row in data.itertuples():
        rest = data.drop(row.Index)
        own, pooled = rest.m[rest.x == row.x], (rest.m - rest.groupby("x").m.transform("mean")).std(ddof=2)
        exact += stats.t.logpdf(row.m, len(rest) - 2, own.mean(), pooled * np.sqrt(1 + 1 / len(own)))
    assert table.loc["m", "elpd"] == pytest.approx(exact, abs=0.4)
    tree = curved.to_arviz()
    assert tree.posterior["effects"].sel(effect="tnie").mean() == pytest.approx(
        curved.effects.loc["tnie", "mean"]
    )
    assert tree.posterior["parameters"].sel(parameter="y: m^2").mean() == pytest.approx(1, abs=0.15)
    assert loo(tree, var_name="log_p(m)").elpd == pytest.approx(exact, abs=0.4)
    with pytest.raises(cm.OptionError, match="same values of the same rows"):
        curved.compare(mediate(linear(300, seed=1)))


def test_baron_and_kenny_in_a_subpopulation():
    data = linear(400).assign(adult=np.arange(400) % 4 > 0)
    table = mediate(data, among={"adult": True}, **CLASSIC, draws=200).baron_kenny()
    assert table.baron_kenny["total"] == pytest.approx(data[data.adult].groupby("x").y.mean().diff()[1])

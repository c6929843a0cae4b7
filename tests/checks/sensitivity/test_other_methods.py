import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from tests.studies import assert_recovers, codes, linear, mediate, mixed


def test_reliability_undoes_the_shrinking_of_the_indirect_effect():
    data = linear(5000, a=1, b=1, direct=0.5)
    noisy = data.assign(m=data.m + np.random.default_rng(1).normal(0, np.sqrt(1.25 * 0.25), 5000))
    result = mediate(noisy, reliability=0.8, draws=300)
    assert_recovers(result, {"tnie[reliability=0.8]": 1, "pnde[reliability=0.8]": 0.5})
    assert result.effects.loc["pnde", "lower"] > 0.55
    exact = result.query(reliability={"m": 1}).draws
    assert (exact["tnie[reliability=1]"] == exact["tnie"]).all()


def test_a_reliability_that_the_data_rule_out_is_refused():
    with pytest.raises(cm.OptionError, match="these data allow 0.9"):
        mediate(linear(300), reliability=0.8)


def test_e_values_solve_the_bounding_factor():
    result = mediate(mixed(1500), mediators=["k", "m"], covariates=["z"])
    row = result.e_values().loc["tnie"]
    assert row.ratio == pytest.approx(result.query(scale="ratio").effects.loc["tnie", "median"], abs=0.002)
    for strength, ratio in ((row.e_value, row.ratio), (row.e_value_interval, row.lower)):
        assert strength**2 / (2 * strength - 1) == pytest.approx(ratio)


def test_front_door_returns_to_the_truth_at_the_true_arrow():
    rng = np.random.default_rng(0)
    u, *e = rng.normal(size=(4, 20_000))
    x = u + e[0]
    m = 0.8 * x + 0.4 * u + e[1]
    data = pd.DataFrame({"x": x, "m": m, "y": 1.5 * m + 2 * u + e[2]})
    result = cm.effect(data, treatment="x", outcome="y", graph="x -> m -> y; x <-> y", control=0, treated=1)
    plain, true = result.front_door_sensitivity([0, np.sqrt(0.08 / 1.08)], np.sqrt(0.5)).itertuples()
    assert plain.median == pytest.approx(result.effects.loc["te", "mean"], abs=0.01)
    assert true.lower < 1.2 < true.upper < plain.lower
    in_sds = result.query(standardize=True)
    expected = in_sds.effects.loc["te", "mean"]
    assert in_sds.front_door_sensitivity([0])["median"].item() == pytest.approx(expected, abs=0.01)


def test_reliability_under_a_curve_does_not_move_with_the_seed():
    data = linear(300, a=1, b=1, direct=0)
    data["y"] += 2 * np.sin(2 * data.m)
    options = {"equations": {"y": "x + rcs(m, 5)", "m": {"noise": "observed"}}, "reliability": 0.9}
    totals = [mediate(data, **options, seed=seed).effects.loc["te[reliability=0.9]"] for seed in range(5)]
    totals = pd.DataFrame(totals)
    assert totals["mean"].std() < 0.1 * totals["sd"].mean()


@pytest.mark.parametrize("equations", [{}, {"y": "x * m"}])
def test_the_robustness_table_equals_separate_fits(equations):
    data = linear(200)
    data.loc[::5, "m"] = np.nan
    options = {"equations": equations, "missing": "drop", "draws": 100}
    table = mediate(data, **options).robustness().set_index(["variant", "effect"])["mean"].dropna()
    plain = {"equations": {"y": "x + m"}} if equations else {"interaction": False}
    for variant, change in {
        "without interaction": plain,
        "all rows": {"missing": "model"},
        "wider priors": {"prior_scale": 3},
    }.items():
        assert table[variant, "tnie"] == pytest.approx(
            mediate(data, **options | change).effects.loc["tnie", "mean"]
        )


def test_robustness_leaves_out_a_curve_that_is_only_averaged_over():
    data = linear(200, a=0.5)
    data["x"] = data["x"] + np.random.default_rng(1).normal(size=200)
    result = mediate(data, draws=100)
    assert "terms_added" not in codes(result)
    table = result.robustness().set_index(["variant", "effect"])["mean"]
    straight = mediate(data, flexible=False, draws=100)
    assert table["straight lines", "tnie"] == pytest.approx(straight.effects.loc["tnie", "mean"])

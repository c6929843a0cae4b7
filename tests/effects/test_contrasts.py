"""Shifts, standardised effects, several arms, disparities, paths and the worlds' means."""

import re

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import assert_recovers, codes, linear, mediate

BENT = {"m": "x + I(x^2) + z", "y": "x * m + z"}


def dose(rows=4000):
    rng = np.random.default_rng(0)
    z = rng.normal(size=rows)
    x = 2 + z + rng.normal(size=rows)
    m = 0.25 * x**2 + z + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "z": z, "m": m, "y": x + (0.5 + 0.1 * x) * m + z + rng.normal(size=rows)})


@pytest.mark.parametrize("shift", [None, -0.5])
def test_a_shift_moves_each_row_s_own_dose(shift):
    data, step = dose(), shift or 1
    result = mediate(data, equations=BENT, shift=shift, average_over="sample")
    x, moved = data.x, data.x + step
    gain = 0.25 * (moved**2 - x**2)
    indirect = (0.5 + 0.1 * moved) * gain
    truth = {
        "tnie": indirect.mean(),
        "pnie": ((0.5 + 0.1 * x) * gain).mean(),
        "pnde": step * (1 + 0.1 * data.m.mean()),
    }
    assert_recovers(result, truth, sds=3.5)
    assert result.means["mean"].iloc[0] == pytest.approx(data.y.mean(), abs=0.05)
    assert np.corrcoef(result.individual_effects().tnie, indirect)[0, 1] > 0.99
    assert result.to_dict()["treatment"]["shift"] == step
    assert result.query(control=1, treated=2).to_dict()["treatment"]["treated"] == "2"


def test_a_shift_with_drawn_mediators_and_in_effect():
    data = dose().assign(l=lambda d: d.x + np.random.default_rng(1).normal(size=4000))
    natural, drawn = (mediate(data, equations=BENT, **more).effects for more in ({}, {"post_treatment": "l"}))
    assert drawn["mean"]["interventional_tnie"] == pytest.approx(
        natural["mean"]["tnie"], abs=natural.sd["tnie"]
    )
    total = cm.effect(data, treatment="x", outcome="y", covariates="z")
    assert_recovers(total, {"te": natural["mean"]["te"]})


def test_a_scale_of_a_few_points_needs_a_shift_to_be_named():
    data = dose().assign(x=lambda d: d.x.round().clip(0, 4))
    with pytest.raises(cm.OptionError, match="control=.*shift=1"):
        mediate(data)
    result = mediate(data, equations={"m": "x", "y": "x + m"}, shift=1)
    assert_recovers(result, {"te": np.polyfit(data.x, data.y, 1)[0]}, sds=0.3)
    assert "extrapolation" in codes(result.query(shift=3)) - codes(result)


def test_standardised_effects_are_those_of_z_scores():
    data, equations = dose(500) * [10, 1, 3, 0.01], {"m": "x + z", "y": "x + m + z"}
    scores = (data - data.mean()) / data.std()
    expected = mediate(scores, equations=equations).effects.loc[["te", "pnde", "tnie"], "mean"]
    for contrast in ({}, {"shift": 3}, {"control": 10, "treated": 30}):
        result = mediate(data, equations=equations, standardize=True, **contrast)
        assert_recovers(result, dict(expected), sds=0.15)
    assert result.paths().coefficients[1][1] == pytest.approx(
        smf.ols("y ~ x + m + z", scores).fit().params.m, abs=0.005
    )
    arms = linear()
    assert mediate(arms, standardize=True).effects["mean"].te == pytest.approx(
        mediate(arms).effects["mean"].te / arms.y.std()
    )


def test_several_arms_have_one_summary():
    data = linear(900).assign(x=lambda d: np.where(d.x, np.resize(["low", "high"], 900), "placebo"))
    result = mediate(data, control="placebo")
    assert_recovers(result, {"tnie[x=low]": 6, "tnie[x=high]": 6})
    assert (
        len(re.findall(r"^  x = (low|high) .*\).*\).*\)$", str(result), re.MULTILINE)) == 4
    )  # effects, and means


def serial(rows=600):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, rows)
    a = x + rng.normal(size=rows)
    b = 0.5 * x + 0.7 * a + rng.normal(size=rows)
    return pd.DataFrame(
        {"x": x, "a": a, "b": b, "y": 0.3 * x + 0.4 * a + (0.6 + 0.2 * x) * b + rng.normal(size=rows)}
    )


def test_paths_are_products_of_coefficients():
    equations = {"a": "x", "b": "x + a", "y": "x + a + b"}
    result = mediate(serial(), mediators=["a", "b"], equations=equations, ordered=True)
    a, b, y = (smf.ols(f"{name} ~ {formula}", serial()).fit().params for name, formula in equations.items())
    table = result.paths().set_index("path")
    assert list(table.index) == ["x -> y", "x -> a -> y", "x -> b -> y", "x -> a -> b -> y"]
    assert table.coefficients["x -> a -> b -> y"] == pytest.approx([a.x, b.a, y.b], abs=0.005)
    assert table["mean"]["x -> a -> b -> y"] == pytest.approx(a.x * b.a * y.b, abs=0.005)
    draws = result.draws
    np.testing.assert_allclose(draws["via[a vs b]"], draws["via[a]"] - draws["via[b]"], atol=1e-9)
    np.testing.assert_allclose(draws["path[a vs b]"], draws["path[a]"] - draws["path[b]"], atol=1e-9)


def test_paths_add_up_under_an_interaction_and_are_refused_for_a_curve():
    result = mediate(serial(), mediators=["a", "b"], flexible=False)
    means = result.paths()["mean"]
    assert [means[0], means[1:].sum()] == pytest.approx(
        list(result.effects["mean"][["pnde", "tnie"]]), abs=1e-3
    )
    with pytest.raises(cm.OptionError, match="linear equations, and that of 'y'"):
        mediate(serial(), mediators="a", equations={"y": "x + a + I(a^2)"}).paths()


def groups(rows=8000):
    rng = np.random.default_rng(0)
    race, age = rng.integers(0, 2, rows), rng.normal(size=rows)
    wealth = -race + rng.normal(size=rows)
    school = -0.5 * race + wealth + age + rng.normal(size=rows)
    pay = -0.4 * race + wealth + school * (1 + 0.5 * wealth) + age + rng.normal(size=rows)
    return pd.DataFrame({"race": race, "age": age, "wealth": wealth, "school": school, "pay": pay})


GAP = {"treatment": "race", "mediators": "school", "outcome": "pay", "covariates": "age", "disparity": True}


def test_a_disparity_is_split_into_what_would_close_and_what_would_remain():
    result = cm.mediate(
        groups(), **GAP, post_treatment="wealth", equations={"pay": "race + wealth * school + age"}
    )
    # Drawn from the other group, schooling has a mean of 0 and no longer goes with one's own wealth.
    own, equalised, other = -0.4 - 1 - 1.5 + 0.5 * 2.5, -0.4 - 1, 0.5
    truth = {
        "disparity": own - other,
        "disparity_reduction": own - equalised,
        "disparity_remaining": equalised - other,
    }
    assert_recovers(result, truth)
    assert list(result.effects.index) == [
        "disparity",
        "disparity_remaining",
        "disparity_reduction",
        "proportion_reduced",
    ]
    assert list(result.means["mean"]) == pytest.approx([other, equalised, own], abs=0.12)


def test_nothing_treats_the_group_as_assigned(tmp_path):
    result = cm.mediate(groups(600), **GAP, draws=200)
    pages = [
        result.report(tmp_path).read_text(),
        (tmp_path / "supplement.html").read_text().partition("Reproducibility")[0],
    ]
    text = " ".join(
        [
            str(result),
            result.details(),
            *(re.sub(r'src="[^"]*"', "", page) for page in pages),
            (tmp_path / "figures/diagram.svg").read_text(),
        ]
    )
    assert (
        re.findall(
            r"(?i)treat\w*|assign\w*|randomi\w*|\barms?\b|effects? of race|direct effect|total effect", text
        )
        == []
    )
    with pytest.raises(cm.OptionError, match="disparity"):
        result.individual_effects()


def test_the_three_risks_lie_behind_the_effects():
    data = linear(2000, a=1)
    data["y"] = np.random.default_rng(1).random(2000) < expit(data.m + data.x - 2)
    result = mediate(data, scale="ratio")
    none, direct, both = result.means["median"]
    assert [none, both] == pytest.approx(list(data.groupby("x").y.mean()), abs=0.01)
    assert [direct / none, both / direct] == pytest.approx(
        list(result.effects["median"][["pnde", "tnie"]]), rel=0.02
    )
    assert not any(key.startswith("mean") for key in result.effects.index)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shift": 1, "control": 0}, "cannot go with control"),
        ({"shift": 1}, "needs a treatment that is a quantity"),
        ({"shift": 0}, "changes nothing"),
        ({"standardize": True, "scale": "ratio"}, "standardize cannot go with"),
        ({"standardize": True, "outcome": "ill"}, "needs effects on a mean"),
        ({"disparity": True, "controlled": {"m": 0}}, "controlled cannot go with disparity"),
        ({"disparity": True, "treatment": "m", "mediators": "x"}, "control= and treated="),
        ({"labels": {"il": "illness"}}, "did you mean 'ill'"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(cm.OptionError, match=message):
        mediate(linear(100).assign(ill=lambda d: d.y > 5), **options)


def test_effect_compares_every_arm_with_the_control():
    data = linear(300).assign(x=np.resize(["a", "b", "c"], 300))
    data["y"] += data.x.map({"a": 0, "b": 3, "c": -2})
    effects = cm.effect(data, treatment="x", outcome="y", control="a").effects
    means = data.groupby("x").y.mean()
    for arm in "bc":
        total = effects.loc[f"te[x={arm}]"]
        assert total["mean"] == pytest.approx(means[arm] - means["a"], abs=0.25 * total["sd"])

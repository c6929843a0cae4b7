"""Two ways to ask the same thing get the same answer."""

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from chirho_mediation.study.options.config import read_config
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.patterns import with_matches
from tests.studies import ROLES, codes, linear, mediate

FAST = {"draws": 200, "flexible": False}


def study(rows=400):
    rng = np.random.default_rng(1)
    return linear(rows, a=0.6, b=0.5, direct=0.4).assign(c=rng.normal(size=rows), w=rng.normal(size=rows))


def doses(rows):
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 1, rows)
    m = x + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "m": m, "y": 20 * x + m + rng.normal(size=rows)})


def test_the_check_and_the_summary_of_a_total_effect_agree_with_its_notes():
    data = study().eval("y = y + c ** 2")
    data["x"] = 1 * (data.c**2 + data.w > 1)
    result = cm.effect(data, treatment="x", outcome="y", covariates=["c", "w"], equations={"y": "x + c"})
    assert "curvature" in codes(result)
    assert not result.check().passed
    assert "Adjusted for c." in " ".join(result.details().split())


def test_overlap_is_judged_on_the_contrasts_that_were_asked_for():
    data = study(600)
    data.loc[(data.c > 1) | (data.index < 30), "x"] = 2
    options = {"covariates": ["c"], "control": 0, **FAST}
    both = mediate(data, treated=[1, 2], **options)
    assert "poor_overlap" in codes(both)
    legend = [text.get_text() for text in both.plot("overlap").axes[0].get_legend().get_texts()]
    assert f"extrapolated ({both.overlap().extrapolated.mean():.0%})" in legend
    first = both.query(treated=1)
    assert "poor_overlap" not in codes(first)
    assert "poor_overlap" in codes(first.query(treated=2))


def test_each_group_has_its_own_doses():
    data = doses(1000).assign(site=np.arange(1000) % 5)
    data.loc[data.site == 3, "x"] *= 10
    options = {"treated": "all", "control": 0, **FAST}
    table = cm.batch(data, by="site", **ROLES, **options)
    assert list(table.effect[table.group.astype(str) == "3"]) == list(
        mediate(data[data.site == 3], **options).effects.index
    )


def test_simulated_studies_share_their_doses():
    result = mediate(doses(300), treated="all", control=0, interaction=False, **FAST)
    table = cm.power(result, rows=[100], studies=3)
    assert table.power[table.effect.str.startswith("te[")].tolist() == [1] * 9


def test_e_values_take_the_weighted_sd():
    data = study()
    result = mediate(data.assign(w=np.where((data.y - 0.3).abs() < 0.7, 8, 1)), weights="w", **FAST)
    in_sds = result.query(standardize=True).effects.loc["tnie", "median"]
    assert result.e_values().loc["tnie", "ratio"] == pytest.approx(np.exp(0.91 * in_sds), rel=0.01)


def test_an_instrument_may_be_assigned_by_a_cluster_with_a_name():
    rng, school = np.random.default_rng(0), np.arange(600) % 30
    x = 1 * (rng.random(600) < 0.2 + 0.6 * (school % 2))
    data = pd.DataFrame({"school": school, "z": school % 2, "x": x, "y": x + rng.normal(size=600)})
    numbered, named = (
        cm.effect(each, treatment="x", outcome="y", instrument="z", cluster="school").effects["mean"].iloc[0]
        for each in (data, data.assign(school=[f"s{number:02}" for number in school]))
    )
    assert named == pytest.approx(numbered, abs=0.05)


def test_a_screen_takes_a_controlled_effect_and_survives_its_refusal():
    data = study(200).assign(**{f"g{n}": np.random.default_rng(n + 5).normal(size=200) for n in range(5)})
    options = {"treatment": "x", "outcome": "y", "vary": {"mediators": "g*"}, **FAST}
    assert cm.batch(data, controlled={"g*": 0}, **options).effect.str.startswith("cde").sum() == 5
    assert cm.batch(data, controlled={"c": 0}, **options).error.notna().all()


@pytest.mark.parametrize("term", ["rcs(m, 4)", "bs(m)", "I(m > 0.1234567)"])
def test_robustness_takes_out_any_product(term):
    table = mediate(study(), equations={"y": f"x * {term}"}, **FAST).robustness()
    ours = table.query("variant == 'without interaction' and effect == 'tnie'")["mean"].item()
    direct = mediate(study(), equations={"y": f"x + {term}"}, **FAST).effects.loc["tnie"]
    assert ours == pytest.approx(direct["mean"], abs=0.1 * direct["sd"])


def test_a_table_that_is_cut_says_so():
    data = study(1200).assign(x=np.arange(1200) % 5, g=np.array(list("abcd"))[np.arange(1200) % 4])
    assert "more, in the full table" in str(mediate(data, control=0, covariates=["g"], subgroups="g", **FAST))


@pytest.mark.parametrize("order", [1, -1])
def test_a_column_s_own_equation_goes_before_a_pattern_s(order):
    equations = dict([("m1", {"family": "gamma"}), ("m*", {"family": "gaussian"})][::order])
    options = Options.checked(ROLES | {"mediators": "m*", "equations": equations})
    found = with_matches(study().assign(m1=1.0), options).equations
    assert (found["m1"].family, found["m"].family) == ("gamma", "gaussian")


def test_mediators_may_be_a_slice_of_the_columns():
    assert Options.checked(ROLES | {"mediators": study().columns[3:]}).mediators == ("c", "w")


def test_varied_graphs_are_found_from_the_config_s_folder(tmp_path):
    (tmp_path / "batch.yaml").write_text("data: study.csv\nvary: {graph: [first.dag, x -> y]}")
    assert read_config(tmp_path / "batch.yaml")[1]["vary"]["graph"] == [tmp_path / "first.dag", "x -> y"]


def test_priors_hold_beside_a_latent_variable():
    data, rng = study(), np.random.default_rng(2)
    items = pd.DataFrame(data.m.to_numpy()[:, None] + 0.6 * rng.normal(size=(400, 3))).add_prefix("i")
    data, options = data.drop(columns="m").join(items), {"latent": {"m": list(items)}, **FAST}
    stated = mediate(data, priors={"y": {"sd": [3, 0.01]}}, **options).coefficients().query("equation == 'y'")
    assert stated["mean"][stated.parameter.str.startswith("sd")].tolist() == pytest.approx([3, 3], abs=0.05)
    usual, wide = (mediate(data, prior_scale=scale, **options).model.nodes for scale in (1, 2))
    for name, node in usual.items():
        for site, prior in node.priors.items():
            np.testing.assert_allclose(wide[name].priors[site].scale, 2 * prior.scale, rtol=0.01, atol=1e-9)


def test_an_exposure_counts_once():
    data = study().eval("y = y.abs() // 1").assign(w=1 + np.arange(400) % 3)
    equation = {"family": "poisson", "formula": "x + m + offset(log(w))", "exposure": "w"}
    with pytest.raises(cm.OptionError, match="as its exposure and in an offset"):
        mediate(data, equations={"y": equation})


def test_a_mediator_with_an_origin_may_be_constant_in_one_arm():
    data = study().eval("m = x * (2 + exp(m / 2))")
    options = {"covariates": "c", "equations": {"m": {"family": "lognormal", "origin": 1}}, **FAST}
    whole, holed = (mediate(each, **options).effects for each in (data, data.assign(c=data.c.iloc[20:])))
    assert holed.loc["te", "mean"] == pytest.approx(whole.loc["te", "mean"], abs=0.03)


@pytest.mark.parametrize("over", ["population", "sample"])
def test_the_only_indirect_path_has_the_indirect_effect_s_interval(over):
    data = study().eval("m = x * (0.3 + 2 * c) + 0.3 * w").eval("y = m + x + 0.1 * y")
    result = mediate(data, equations={"m": "x * c", "y": "x + m + c"}, covariates="c", average_over=over)
    assert result.paths().sd.iloc[1] == pytest.approx(result.effects.loc["tnie", "sd"], rel=0.05)

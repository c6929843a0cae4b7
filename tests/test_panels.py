"""Clustered designs whose defaults need more than an intercept: growth, lags, sizes, pairs and surveys."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import chirho_mediation as cm
from benchmarks import panels
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.varying_slopes import SlopeTests
from chirho_mediation.study.lags import as_lag, earliest_rows
from tests.defaults.terms.test_flexible import formulas, worst_error
from tests.fitting import resolved
from tests.studies import assert_agree, assert_recovers, codes, flat, mediate

GROWTH = {"m": "x + wave + (1 + wave | person)", "y": "x + m + wave + (1 + wave | person)"}


TRUTH = {"te": 0.5, "pnde": 0.3, "tnie": 0.2}


def growth(seed, people=300):
    return panels.growth(np.random.default_rng(seed), people)[0]


@pytest.mark.parametrize("is_regular", [True, False], ids=["waves", "own times"])
def test_a_covariate_s_slope_may_vary_by_cluster(is_regular):
    data = growth(0, people=1000)
    if not is_regular:
        data["wave"] += np.random.default_rng(1).uniform(0, 0.01, len(data))
    result = mediate(data, covariates="wave", cluster="person", draws=300)
    assert all("wave | person)" in formula for formula in formulas(result).values())
    assert ("mean(m)" in formulas(result)["y"]) != is_regular
    assert_recovers(result, {"te": 0.5, "tnie" if is_regular else "via[m]": 0.2})
    assert worst_error(result, {"tnie": 0.2}) < 3


@pytest.mark.parametrize("seed", range(2))
def test_true_growth_formulas_raise_no_alarm(seed):
    result = mediate(growth(seed), equations=GROWTH, draws=200)
    assert not codes(result) & {"interaction", "curvature", "varying_slopes", "within_between"}


def test_a_formula_without_the_varying_slope_is_told():
    result = mediate(growth(0), equations={"m": "x + wave", "y": "x + m + wave"}, cluster="person", draws=100)
    assert any("the slope of wave" in note.message for note in result.notes if note.code == "varying_slopes")


def test_last_wave_s_values_take_no_cluster_means(tmp_path):
    data = panels.short_panel(np.random.default_rng(0), 5000)[0].sample(frac=1, random_state=0)
    result = mediate(data, covariates="before_*", cluster="person", draws=300)
    assert "first(before_m) + first(before_y)" in formulas(result)["y"]
    assert "mean(" not in formulas(result)["y"]
    assert_recovers(result, TRUTH)
    lags = "before_m + before_y + mean(x) + mean(before_m) + mean(before_y)"
    with_means = {"m": f"x + {lags}", "y": f"x + m + mean(m) + {lags}"}
    assert worst_error(mediate(data, equations=with_means, cluster="person", draws=300), TRUTH) > 3.5
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query().draws.equals(result.draws)


@pytest.mark.parametrize("design", ["weights", "strata"])
def test_lags_in_a_weighted_panel_need_written_formulas(design):
    data, options = panels.short_panel(np.random.default_rng(0), 300)
    data["survey"] = 1 + data.person % 2
    with pytest.raises(cm.OptionError, match="hidden traits of each person"):
        cm.mediate(data, **options, **{design: "survey"})
    written = {"m": "x + before_m + before_y", "y": "x + m + before_m + before_y"}
    result = cm.mediate(data, **options, **{design: "survey"}, equations=written, draws=100)
    assert "No hidden trait of any person confounds" in flat(result.details())


def test_lags_as_a_shift_leaves_them_with_gaps_and_fewer_digits():
    data, options = panels.short_panel(np.random.default_rng(0), 2500, waves=4)
    is_first = data.index < 2500
    expected = cm.mediate(data[~is_first], **options, draws=300)
    for name in options["covariates"]:
        data[name] = data[name].mask(is_first).round(3)
    result = cm.mediate(data, **options, draws=300)
    assert formulas(result) == formulas(expected)
    assert_agree(expected, result)
    assert_recovers(result, TRUTH)
    assert "2,500 rows lack last wave's value" in flat(result)
    assert "last wave's values (before_m and before_y) rule out cluster means" in flat(result)


@pytest.mark.parametrize("waves", [2, 3, 8])
def test_a_lag_may_be_centred_or_standardised(waves, tmp_path):
    data, options = panels.short_panel(np.random.default_rng(0), 600, waves)
    expected = cm.mediate(data, **options, draws=300)
    data["before_m"] -= data["before_m"].mean()
    data["before_y"] = stats.zscore(data["before_y"]).round(3)
    result = cm.mediate(data.sample(frac=1, random_state=0), **options, draws=300)
    assert "first(before_m) + first(before_y)" in formulas(result)["y"]
    assert_agree(expected, result)
    if waves == 2:
        assert "first-wave values" in flat(result.report(tmp_path, refit=False).read_text())


@pytest.mark.parametrize("units", [(0, 1), (-2.5, 10)], ids=["as measured", "in other units"])
@pytest.mark.parametrize("coarse", [False, True], ids=["measured", "yes or no"])
def test_the_first_wave_is_found_by_the_values(coarse, units):
    rng = np.random.default_rng(0)
    history = rng.normal(size=(400, 1)) + rng.normal(size=(400, 5))
    alike = history[:, 1:] + 0.5 * rng.normal(size=(400, 4))
    if coarse:
        history = 1 * (history > 0.5)
        alike = 1 * (alike > 0.5)
    origin, unit = units
    columns = {
        "y": history[:, 1:],
        "before": origin + unit * history[:, :-1],
        "alike": origin + unit * alike,
        "wave": np.tile(range(4), (400, 1)),
    }
    data = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
    data = data.assign(person=data.index // 4, x=rng.integers(0, 2, 1600), m=rng.normal(size=1600))
    data = data if coarse else data.sample(frac=1, random_state=0)
    study = resolved(data, covariates=["before", "alike"], cluster="person", flexible=False).study
    where = (study.table, study.roles, study.sampling.clusters)
    assert as_lag("before", *where).source == "y"
    assert as_lag("alike", *where) is None
    earliest = data[earliest_rows("before", *where)].sort_values("person")
    # A few values are near enough to another row's to pass for it, rounded.
    assert np.mean(earliest.before == origin + unit * history[:, 0]) > 0.98


def test_slopes_that_go_with_size_are_averaged_over_the_rows():
    rng = np.random.default_rng(0)
    sizes = rng.integers(3, 40, 200)
    site = np.repeat(np.arange(200), sizes)
    x = rng.integers(0, 2, len(site))
    path = (1.6 - sizes / 25)[site]
    m = path * x + rng.normal(size=200)[site] + rng.normal(size=len(x))
    data = pd.DataFrame({"site": site, "x": x, "m": m, "y": 0.5 * m + rng.normal(size=len(x))})
    result = mediate(data, cluster="site", draws=400)
    assert "x:size()" in formulas(result)["m"]
    row = result.effects.loc["tnie"]
    assert row["mean"] == pytest.approx(0.5 * path.mean(), abs=2.5 * row["sd"])
    assert 0.5 * (1.6 - sizes / 25).mean() > row["mean"] + 3 * row["sd"]
    assert "averages over the rows, so a larger cluster counts for more" in flat(result)
    pasted = mediate(data, cluster="site", equations=formulas(result), draws=400).effects.loc["tnie"]
    assert pasted["mean"] == pytest.approx(row["mean"], abs=row["sd"])
    assert any("cluster size" in text.get_text() for text in result.plot("diagram").axes[0].texts)

    by_cluster = mediate(data.assign(share=1 / sizes[site]), cluster="site", weights="share", draws=400)
    assert_recovers(by_cluster, {"tnie": 0.5 * (1.6 - sizes / 25).mean()})
    assert "a cluster counts by the sum of its weights" in flat(by_cluster)


def test_a_paired_experiment_is_about_as_sharp_as_the_paired_t():
    ratios = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        person = np.repeat(np.arange(25), 2)
        x = np.tile([0, 1], 25)
        m = 0.7 * x + 0.7 * rng.normal(size=25)[person] + 0.7 * rng.normal(size=50)
        y = 0.2 * x + 0.5 * m + rng.normal(size=25)[person] + 0.5 * rng.normal(size=50)
        row = mediate(pd.DataFrame({"person": person, "x": x, "m": m, "y": y}), cluster="person").effects.loc[
            "te"
        ]
        exact = stats.ttest_rel(y[1::2], y[::2]).confidence_interval()
        ratios.append((row.upper - row.lower) / (exact.high - exact.low))
    assert 0.95 < np.mean(ratios) < 1.12


@pytest.mark.parametrize(
    "design", [{"weights": "w"}, {"strata": "stratum"}, {"weights": "w", "strata": "stratum"}], ids=str
)
def test_weights_and_strata_keep_the_comparison_within_clusters(design):
    rng = np.random.default_rng(0)
    unit = np.repeat(np.arange(120), 12)
    trait = rng.normal(size=120)[unit]
    x = 1 * (trait + rng.normal(size=len(unit)) > 0)
    m = 0.5 * x + trait + rng.normal(size=len(x))
    y = 0.3 * x + 0.6 * m - 2 * trait + rng.normal(size=len(x))
    numbered = unit % 3 if "strata" in design else unit
    data = pd.DataFrame({"x": x, "m": m, "y": y, "stratum": unit // 3, "unit": numbered, "w": 1.0 + unit % 2})
    result = mediate(data, cluster="unit", **design)
    assert_recovers(result, {"te": 0.6, "pnde": 0.3, "tnie": 0.3})
    assert "come from comparisons within clusters" in flat(result)
    assert result.query(controlled={"m": 0}).to_dict()["rows"]["clusters"] == 120


def test_a_survey_cell_with_few_events_keeps_its_mean_and_its_linearised_variance():
    rng = np.random.default_rng(0)
    data = pd.DataFrame({"x": np.repeat([0, 1], [900, 300]), "w": rng.uniform(1, 3, 1200)})
    data["y"] = 1 * np.append(np.arange(900) < 200, np.arange(300) < 3)
    treated = data[data.x == 1]
    risk = np.average(treated.y, weights=treated.w)
    error = np.linalg.norm(treated.w * (treated.y - risk)) / treated.w.sum()
    result = cm.effect(data, treatment="x", outcome="y", weights="w", draws=8000)
    row = result.means.iloc[-1]
    assert row["mean"] == pytest.approx(risk, rel=0.12)
    assert row["sd"] == pytest.approx(error, rel=0.2)


@pytest.mark.parametrize("slope_sd", [0, 0.5])
def test_a_weighted_diary_is_told_of_slopes_that_vary(slope_sd):
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(80), 20)
    slope = 0.5 + slope_sd * rng.normal(size=80)[person]
    x = rng.integers(0, 2, 1600)
    m = slope * x + rng.normal(size=1600)
    data = pd.DataFrame({"x": x, "m": m, "y": slope * m + rng.normal(size=1600), "person": person})
    result = mediate(data.assign(w=rng.lognormal(size=1600)), cluster="person", weights="w", draws=100)
    assert ("varying_slopes" in codes(result)) == (slope_sd > 0)


def test_a_few_large_clusters_show_that_their_slopes_differ_among_many_small_ones():
    sizes = np.append(np.full(12, 150), np.full(400, 4))
    site = np.repeat(np.arange(len(sizes)), sizes)
    x = np.arange(len(site)) % 2

    def tested(sd, seed):
        rng = np.random.default_rng(seed)
        m = sd * rng.normal(size=len(sizes))[site] * x + rng.normal(size=len(x))
        data = pd.DataFrame({"site": site, "x": x, "m": m, "y": rng.normal(size=len(x))})
        analysis = resolved(data, cluster="site", flexible=False)
        sample = Sample(analysis.equations[0], analysis.table, analysis.study.sampling)
        return next(SlopeTests(sample, [])(["x"]))

    # Under one slope for all, the variance of the estimate is too small by 1 + sd^2 x the mean information.
    information = sizes / 4
    design_effect = 1 + 0.25**2 * np.average(information, weights=information)
    assert np.mean([tested(0.25, seed).f_ratio for seed in range(40)]) == pytest.approx(
        design_effect, rel=0.25
    )
    assert stats.kstest([tested(0, seed).p_value for seed in range(80)], "uniform").pvalue > 0.001

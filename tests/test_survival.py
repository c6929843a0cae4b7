"""Times to events, against known curves and statsmodels' estimators."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import norm
from statsmodels.duration.hazard_regression import PHReg
from statsmodels.duration.survfunc import CumIncidenceRight, SurvfuncRight

import chirho_mediation as cm
from benchmarks.cohorts import SHAPES, TIMES, Cohort
from chirho_mediation.checks.survival import observed_curve
from chirho_mediation.model.baseline import FollowUp
from tests.studies import assert_agree, assert_recovers, codes, mediate, supplement

KEYS = ["te", "pnde", "tnie"]
WORLDS = {"Y(0, M(0))": (0, 0), "Y(1, M(0))": (1, 0), "Y(1, M(1))": (1, 1)}
PLAIN = {"flexible": False, "draws": 200}


def study(cohort, seed=1, **options):
    data, usual = cohort.study(np.random.default_rng(seed))
    return data, usual | {"draws": 200} | options


def fitted(cohort, **options):
    data, options = study(cohort, **options)
    return cm.mediate(data, **options)


def assert_true(result, cohort, tag=""):
    found = result.effects.loc[[key + tag for key in KEYS]]
    assert (np.abs(found["mean"] - cohort.truth()) < 3.5 * found["sd"]).all(), (found, cohort.truth())
    assert found["sd"].max() < 0.03


def with_equation(options, **more):
    return options | {"equations": {"y": options["equations"]["y"] | more}}


@pytest.mark.parametrize("shape", SHAPES)
def test_any_shape_at_several_horizons(shape):
    cohort = Cohort(shape, 6000)
    result = fitted(cohort, horizon=[0.5, 2, 4])
    for horizon in (0.5, 2, 4):
        assert_true(result, replace(cohort, horizon=horizon), f"[horizon={horizon}]")
    lived = [np.trapezoid(cohort.curves(1, b)[0][:401], TIMES[:401]) for b in (0, 1)]
    assert_recovers(result, {"tnie[rmst][horizon=4]": lived[1] - lived[0]}, sds=3.5)
    assert not codes(result) & {"hazard_fit", "proportional_hazards"}


@pytest.mark.parametrize(
    "cohort",
    [
        Cohort("crossing", 6000, rival=0.15),
        Cohort("constant", 6000, fades=True),
        Cohort("constant", 8000, late_entry=True),
        Cohort("constant", 6000, step=1),
        Cohort("late", 6000, rival=0.15, step=0.25, late_entry=True),
    ],
    ids=["competing", "fading", "entry", "ties", "all"],
)
def test_designs(cohort):
    result = fitted(cohort)
    assert_true(result, cohort)
    assert ("a hazard ratio of m that varies" in " ".join(str(result).split())) or not cohort.fades


def test_risks_and_ratios():
    cohort = Cohort("late", 6000)
    result = fitted(cohort)
    risks = {name: 1 - cohort.curves(*world)[0][300] for name, world in WORLDS.items()}
    assert_recovers(
        SimpleNamespace(effects=result.means),
        {f"risk[{name}]": risk for name, risk in risks.items()},
        sds=3.5,
    )
    none, direct, both = risks.values()
    assert_recovers(
        result.query(outcome_level=1, scale="ratio"), {"pnde": direct / none, "tnie": both / direct}, 3.5
    )
    hazards = np.log1p(-np.array([none, direct, both]))
    expected = {"pnde": hazards[1] / hazards[0], "tnie": hazards[2] / hazards[1]}
    assert_recovers(result.query(scale="hazard_ratio"), expected, sds=3.5)


def test_the_causes_and_survival_add_up():
    result = fitted(Cohort("crossing", rival=0.15))
    parts = [result.query(outcome_level=level).effects.loc[KEYS, "mean"] for level in (1, 2, None)]
    np.testing.assert_allclose(sum(parts), 0, atol=1e-3)


def test_coefficients_are_cox_s():
    data, options = study(Cohort("crossing", 3000, late_entry=True), intervals="model", draws=1000)
    result = cm.mediate(data, **with_equation(options, formula="x + m + z"))
    peer = PHReg(data.y, data[["m", "z"]], data.event, entry=data.entry, strata=data.x).fit()
    ours = result.coefficients().set_index(["equation", "parameter"]).loc["y"].loc[["m", "z"]]
    np.testing.assert_allclose(ours["mean"], peer.params, atol=0.25 * peer.bse.min())
    np.testing.assert_allclose(ours["sd"], peer.bse, rtol=0.1)


@pytest.mark.parametrize("step", [0, 0.5])
def test_without_covariates_the_total_effect_is_kaplan_and_meier_s(step):
    data, options = study(Cohort("cure", 2000, step=step), covariates=[], draws=1000)
    result = cm.mediate(data, **with_equation(options, formula="x"))
    curves = [SurvfuncRight(rows.y, rows.event) for _, rows in data.groupby("x")]
    at = [np.searchsorted(curve.surv_times, 3, "right") - 1 for curve in curves]
    (first, second), errors = (
        [getattr(c, name)[i] for c, i in zip(curves, at, strict=True)]
        for name in ("surv_prob", "surv_prob_se")
    )
    assert result.effects.loc["te", "mean"] == pytest.approx(second - first, abs=0.3 * np.hypot(*errors))
    assert result.effects.loc["te", "sd"] == pytest.approx(np.hypot(*errors), rel=0.12)


def test_observed_curves():
    data, _ = study(Cohort("constant", 300, rival=0.1, step=0.25))
    rows = FollowUp(np.zeros(300), *(np.asarray(x) for x in (data.y, data.event, np.ones(300), data.x)))
    np.testing.assert_allclose(observed_curve(rows, None)[1], SurvfuncRight(data.y, data.event > 0).surv_prob)
    peer, (times, ours) = CumIncidenceRight(data.y, data.event), observed_curve(rows, 1)
    np.testing.assert_allclose(ours, peer.cinc[1][np.isin(peer.times, times)])


def test_times_of_zero():
    data, options = study(Cohort("constant", 2000, step=0.25))
    # Counting whole quarters from 0 only renames the times.
    result = cm.mediate(data.assign(y=4 * data.y - 1), **options | {"horizon": 11})
    assert (data.y == 0.25).sum() > 100
    assert_agree(cm.mediate(data, **options), result, KEYS)


def test_the_unit_of_time_does_not_matter():
    data, options = study(Cohort("crossing", 500))
    for equation in ({}, {"family": "weibull"}):
        asked = with_equation(options, **equation)
        years, seconds = (
            cm.mediate(data.assign(y=data.y * unit), **asked | {"horizon": 3 * unit}) for unit in (1, 3e7)
        )
        assert_agree(years, seconds, KEYS)


@pytest.mark.parametrize(
    ("coding", "censored"),
    [
        ({0: 1, 1: 2}, 1),
        ({0: "alive", 1: "dead"}, "alive"),
        ({0: "Censored", 1: "relapse"}, ()),
        ({0: 1, 1: 0}, 1),
    ],
)
def test_events_in_any_coding(coding, censored):
    data, options = study(Cohort("constant", 300), **PLAIN)
    result = cm.mediate(
        data.assign(event=data.event.map(coding)), **with_equation(options, censored=censored)
    )
    pd.testing.assert_frame_equal(result.effects, cm.mediate(data, **options).effects)


@pytest.mark.parametrize(
    ("change", "equation", "asked", "message"),
    [
        (lambda d: d.assign(event=d.event + 1), {}, {}, "name the one that marks a censored time"),
        (lambda d: d.assign(event=d.event.map({0: "alive", 1: "dead"})), {}, {}, "with censored"),
        (lambda d: d.rename(columns={"event": "CNSR"}), {"event": "CNSR"}, {}, "with censored"),
        (lambda d: d.rename(columns={"event": "is_alive"}), {"event": "is_alive"}, {}, "with censored"),
        (lambda d: d.assign(event=d.event.where(d.event == 1)), {}, {}, "If those are censored, write 0"),
        (
            lambda d: d.assign(at=d.x * np.minimum(d.y, 0.5) * 0.9),
            {"entry": "at"},
            {"horizon": 0.01},
            "only from 0.2",
        ),
        (lambda d: d.assign(y=d.y - 1), {}, {}, "cannot be negative"),
        (lambda d: d.assign(start=1.0), {"entry": "start"}, {}, "comes after the time"),
        (lambda d: d[(d.x == 0) | (d.y < 2)], {}, {}, "follow-up, which ends at 1.9.* where x = 1"),
        (lambda d: d, {}, {"horizon": [1, 9]}, "horizon=9 lies outside"),
        (lambda d: d, {}, {"horizon": None}, "name it with horizon="),
        (lambda d: d, {}, {"outcome_level": 0}, "is not an event"),
        (
            lambda d: d.assign(event=d.event * (1 + d.index % 2)),
            {"family": "weibull"},
            {},
            "competing events",
        ),
        (lambda d: d, {"family": "gamma"}, {}, "event is for an outcome that is a time"),
        (lambda d: d, {"formula": "x + m", "time_varying": "z"}, {}, "time_varying takes plain terms"),
    ],
)
def test_refusals(change, equation, asked, message):
    data, options = study(Cohort("constant", 300), **PLAIN)
    with pytest.raises(cm.MediationError, match=message):
        cm.mediate(change(data), **with_equation(options, **equation) | asked)


def test_checks_find_a_weibull_or_a_constant_hazard_ratio_that_does_not_fit():
    data, options = study(Cohort("crossing", 3000))
    assert {"hazard_fit", "proportional_hazards"} <= codes(
        cm.mediate(data, **with_equation(options, family="weibull"))
    )
    data, options = study(Cohort("constant", 3000))
    assert cm.mediate(data, **with_equation(options, family="weibull")).check().passed
    data, options = study(Cohort("constant", 3000, fades=True))
    assert "write time_varying: 'm" in str(
        cm.mediate(data, **with_equation(options, formula="x + m + z")).check()
    )
    assert cm.mediate(data, **with_equation(options, formula="x + m + z", time_varying="m")).check().passed


def exponential(rng, log_rate):
    time, end = rng.exponential(4 / np.exp(log_rate)), rng.uniform(1, 6, len(log_rate))
    return {"y": np.minimum(time, end), "event": (time < end) * 1}


def surviving(log_rate):
    return np.exp(-0.5 * np.exp(log_rate)).mean()


EVENT = {"equations": {"y": {"event": "event"}}, "horizon": 2, "draws": 200}
NOISE = np.random.default_rng(9).normal(size=(3, 400_000))


def test_two_mediators_or_a_confounder_that_the_treatment_moves():
    rng = np.random.default_rng(0)
    x = rng.binomial(1, 0.5, 5000)
    first = 0.7 * x + rng.normal(size=5000)
    m = 0.5 * x + 0.5 * first + rng.normal(size=5000)
    data = pd.DataFrame({"x": x, "l": first, "m": m, **exponential(rng, -0.3 * x + 0.3 * first + 0.4 * m)})

    def world(of_l, of_m, other):
        return surviving(-0.3 + 0.3 * (0.7 * of_l + NOISE[0]) + 0.4 * (0.85 * of_m + 0.5 * other + NOISE[1]))

    both = mediate(data, **EVENT, mediators=["l", "m"])
    assert_recovers(both, {"tnie": world(1, 1, NOISE[0]) - world(0, 0, NOISE[0])}, sds=3.5)
    drawn = mediate(data, **EVENT, post_treatment=["l"])
    assert_recovers(drawn, {"interventional_tnie": world(1, 1, NOISE[2]) - world(1, 0, NOISE[2])}, sds=3.5)


def test_gaps_that_go_with_the_event():
    cohort = Cohort("crossing", 4000)
    data, options = study(cohort)
    chance = np.random.default_rng(2).random((3, 4000))
    data["m"] = data.m.mask(chance[0] < 0.7 * expit(4 - 4 * data.y) * data.event)
    data["z"], data["event"] = data.z.mask(chance[1] < 0.1), data.event.mask(chance[2] < 0.02)
    assert_true(cm.mediate(data, **options), cohort)
    dropped = cm.mediate(data, **options, missing="drop").means.loc["risk[Y(1, M(1))]"]
    assert 1 - cohort.curves(1, 1)[0][300] > dropped["mean"] + 3.5 * dropped["sd"]


def test_weights_undo_a_case_cohort_sample():
    cohort = Cohort("constant", 20_000, horizon=1)
    data, options = study(cohort, weights="w")
    data["w"] = np.where((data.event == 1) & (data.y < 1), 2, 6)
    assert_true(cm.mediate(data[np.random.default_rng(2).random(20_000) < 1 / data.w], **options), cohort)


def test_clusters_share_a_frailty():
    rng, g = np.random.default_rng(0), np.repeat(np.arange(200), 15)
    x, trait = rng.binomial(1, 0.5, 3000), 0.7 * rng.normal(size=200)[g]
    m = 0.8 * x + trait + rng.normal(size=3000)
    data = pd.DataFrame({"x": x, "m": m, "g": g, **exponential(rng, 0.3 * m + trait)})
    worlds = [surviving(0.3 * (0.8 * b + NOISE[0]) + 1.3 * 0.7 * NOISE[1]) for b in (0, 1)]
    assert_recovers(mediate(data, **EVENT, cluster="g"), {"tnie": worlds[1] - worlds[0]}, sds=3.5)
    naive = mediate(data, **EVENT).effects.loc["tnie"]
    assert naive["mean"] < worlds[1] - worlds[0] - 3.5 * naive["sd"]


def test_rho_undoes_a_hidden_confounder():
    rng = np.random.default_rng(0)
    x, (e, other) = rng.binomial(1, 0.5, 3000), rng.normal(size=(2, 3000))
    m = 0.8 * x + e
    time = -norm.logsf(0.4 * e + np.sqrt(0.84) * other) * 4 / np.exp(0.5 * m)
    data = pd.DataFrame({"x": x, "m": m, "y": time.clip(max=5), "event": (time < 5) * 1})
    needed = -norm.logsf(0.4 * NOISE[0] + np.sqrt(0.84) * NOISE[1])
    worlds = [(needed > 0.5 * np.exp(0.5 * (0.8 * b + NOISE[0]))).mean() for b in (0, 1)]
    result = mediate(data, **EVENT, flexible=False, rho=[0.4])
    assert_recovers(result, {"tnie[rho=0.4]": worlds[1] - worlds[0]}, sds=3.5)
    assert result.effects.loc["tnie", "lower"] > worlds[1] - worlds[0]


def test_it_is_a_result_like_any_other(tmp_path):
    data, options = study(Cohort("late", 600, rival=0.1, fades=True, late_entry=True), horizon=[1, 3])
    options = with_equation(options, time_varying="m") | {"draws": 200}
    result = cm.mediate(data, **options)
    result.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(cm.load(tmp_path / "fit").query().effects, result.effects)
    batch = cm.batch(data.assign(site="a"), by="site", **options).set_index("effect")
    assert batch.loc["te[horizon=3]", "mean"] == pytest.approx(
        result.effects.loc["te[horizon=3]", "mean"], abs=0.01
    )
    ratio = result.query(scale="ratio").effects.loc["tnie[horizon=3]", "median"]
    assert result.e_values().loc["tnie[horizon=3]", "e_value"] == pytest.approx(
        ratio + np.sqrt(ratio * (ratio - 1)), rel=0.02
    )
    page = supplement(result, tmp_path)
    assert f"{(data.event == 2).sum()} ({(data.event == 2).mean():.0%})" in page
    assert "follow-up in y, total" in page
    assert "y, mean" not in page


def test_plots_show_the_effects_and_the_rows_at_risk():
    data, options = study(Cohort("crossing", 600), horizon=4)
    result = cm.mediate(data, **options)
    lines = result.plot("curves").axes[0].lines
    for line, risk in zip(lines, result.means["mean"][:3], strict=True):
        assert np.interp(4, *line.get_data()) == pytest.approx(1 - risk, abs=0.01)
    total = result.plot("time").axes[0].lines
    assert any(
        np.interp(4, *line.get_data()) == pytest.approx(result.effects.loc["te", "mean"], abs=0.01)
        for line in total
    )
    table = result.plot("kaplan_meier").axes[1]
    for text in table.texts:
        time, arm = text.get_position()
        assert text.get_text() == str((data.y[data.x == arm] >= time).sum())
    assert len(table.texts) >= 8
    with pytest.raises(cm.OptionError, match="needs a time to an event"):
        mediate(data, draws=100).plot("curves")


def test_one_early_entry_changes_nothing():
    def risk(early):
        rng = np.random.default_rng(2)
        x, entry = rng.binomial(1, 0.5, 4000), rng.normal(55, 8, 4000).clip(min=40)
        entry[0] = early
        m = 0.5 * x + rng.normal(size=4000)
        time = (
            np.log(np.exp(0.09 * entry) + rng.exponential(size=4000) * 0.09 / 1e-4) / 0.09
        )  # Gompertz's law
        data = pd.DataFrame(
            {"x": x, "m": m, "y": np.minimum(time, entry + 15), "event": time < entry + 15, "in": entry}
        )
        return mediate(data, equations={"y": {"event": "event", "entry": "in"}}, horizon=60, draws=200)

    for result in (risk(40), risk(18)):
        assert_recovers(
            SimpleNamespace(effects=result.means),
            {"risk[Y(0, M(0))]": -np.expm1(-1e-4 / 0.09 * (np.exp(5.4) - np.exp(3.6)))},
        )
        assert "surviving from 40 to y = 60" in str(result)


@pytest.mark.parametrize("rival", [0, 0.15])
def test_a_spike_of_events_keeps_its_place(rival):
    data, options = study(
        Cohort("constant", 4000, rival=rival), covariates=[], horizon=[2.9, 3, 4], outcome_level=1
    )
    found = (data.x == 1) & (data.y > 3) & (np.random.default_rng(0).random(4000) < 0.5)
    data.loc[found, ["y", "event"]] = 3, 1
    result = cm.mediate(data, **with_equation(options, formula="x"))
    with np.errstate(all="ignore"):  # in its standard errors
        peer = CumIncidenceRight(*(data[name][data.x == 1] for name in ("y", "event")))
    for horizon in (2.9, 3, 4):
        expected = peer.cinc[0][np.searchsorted(peer.times, horizon, "right") - 1]
        assert result.means.loc[f"risk[Y(1, M(1))][horizon={horizon}]", "mean"] == pytest.approx(
            expected, abs=0.01
        )


def test_the_entry_may_be_a_covariate():
    cohort = Cohort("constant", 4000, late_entry=True)
    assert_true(fitted(cohort, covariates=["z", "entry"]), cohort)


def test_a_flexible_hazard_is_compared_only_with_its_like():
    data, options = study(Cohort("constant", 500))
    first, second, third = (
        cm.mediate(data, **with_equation(options, **more))
        for more in ({}, {"formula": "x + z"}, {"family": "weibull"})
    )
    assert first.compare(second).loc["y", "difference"] > 10
    with pytest.raises(cm.OptionError, match="takes its shape from all rows"):
        first.compare(third)


@pytest.mark.parametrize(
    "more", [{"cluster": "g"}, {"treatment": "z", "covariates": [], "control": 0, "treated": 1}]
)
def test_fitted_curves_with_clusters_or_a_dose(more):
    data, options = study(Cohort("constant", 600), **PLAIN | more)
    seen, fitted_line = (
        cm.mediate(data.assign(g=data.index % 20), **options).plot("kaplan_meier").axes[0].lines[:2]
    )
    assert np.interp(3, *fitted_line.get_data()) == pytest.approx(np.interp(3, *seen.get_data()), abs=0.08)


def test_each_mediator_s_part_of_the_restricted_mean():
    rng = np.random.default_rng(0)
    x = np.arange(600) % 2
    data = pd.DataFrame({"x": x, "m": x + rng.normal(size=600), "idle": rng.normal(size=600), "event": 1})
    data["y"] = rng.exponential(np.exp(-0.6 * data.m))
    result = mediate(data, mediators=["m", "idle"], equations={"y": {"event": "event"}}, horizon=1, **PLAIN)
    rates = np.exp(0.6 * (rng.normal(size=100_000) + np.array([[0], [1]])))
    truth = np.diff((-np.expm1(-rates) / rates).mean(1))[0]
    assert_recovers(result, {"tnie[rmst]": truth, "via[m][rmst]": truth, "via[idle][rmst]": 0})


@pytest.mark.parametrize("family", [None, "weibull"])
def test_the_restricted_mean_holds_where_events_bunch_late(family):
    rng = np.random.default_rng(0)
    x, noise = np.arange(2000) % 2, rng.normal(size=1000).repeat(2)
    weeks = 38.5 * np.exp(0.015 * x + 0.005 * (x + noise)) * rng.weibull(35, 1000).repeat(2)
    data = pd.DataFrame({"x": x, "m": x + noise, "y": weeks, "event": 1})
    result = mediate(data, equations={"y": {"event": "event", "family": family}}, horizon=40, flexible=False)
    crude = data.y.clip(upper=40).groupby(x).mean().diff().iloc[1]
    assert result.effects.loc["te[rmst]", "mean"] == pytest.approx(crude, abs=0.03)

"""A binary outcome's coefficients are those of the level that was asked for, whatever its place in the alphabet."""

import re

import numpy as np
import pytest
from matplotlib.text import Text
from ruamel.yaml import YAML
from scipy.optimize import minimize
from scipy.special import expit, log_expit

import chirho_mediation as cm
from tests.studies import CLASSIC, flat, linear, mediate, supplement

OPTIONS = CLASSIC | {"interaction": False, "draws": 400}


@pytest.fixture(scope="module")
def data():
    table = linear(800, a=0.8)
    is_case = np.random.default_rng(1).random(800) < expit(-1 + 0.9 * table.x + 0.7 * table.m)
    return table.assign(y=np.where(is_case, "case", "control"), healthy=1 - is_case)


@pytest.fixture(scope="module")
def log_odds(data):
    """The intercept and the slopes of x and m, for a case."""
    design = np.c_[np.ones(len(data)), data.x, data.m]
    sign = np.where(data.y == "case", 1, -1)
    return minimize(lambda beta: -log_expit(sign * (design @ beta)).sum(), np.zeros(3)).x


@pytest.fixture(scope="module")
def of_cases(data):
    return mediate(data, outcome_level="case", **OPTIONS)


def outcome_coefficients(result):
    return result.coefficients().query("equation != 'm'")["mean"].to_numpy()


def texts(result):
    return [text.get_text() for text in result.plot("diagram").findobj(Text)]


def test_coefficients_are_the_log_odds_of_the_level(data, of_cases, log_odds):
    unhealthy = mediate(data, outcome="healthy", outcome_level=0, **OPTIONS)
    for result in (of_cases, unhealthy):
        np.testing.assert_allclose(outcome_coefficients(result), log_odds, atol=0.05)
    posterior = of_cases.to_arviz().posterior["parameters"]
    assert float(posterior.sel(parameter="y: m").mean()) == pytest.approx(log_odds[2], abs=0.05)
    assert of_cases.baron_kenny().baron_kenny["direct"] == pytest.approx(log_odds[1], abs=0.01)


def test_they_follow_a_query_and_a_saved_fit(of_cases, log_odds, tmp_path):
    of_controls = of_cases.query(outcome_level="control")
    np.testing.assert_allclose(of_controls.draws.te, -of_cases.draws.te)
    for result, sign in ((of_cases, 1), (of_controls, -1), (of_controls.query(outcome_level="case"), 1)):
        result.save(tmp_path / "fit")
        for shown in (result, cm.load(tmp_path / "fit")):
            np.testing.assert_allclose(outcome_coefficients(shown), sign * log_odds, atol=0.05)


def test_the_diagram_has_their_signs_and_names_the_level(of_cases, log_odds):
    drawn = (text.get_text() for text in of_cases.plot("diagram").axes[0].texts)
    arrows = [float(text) for text in drawn if re.fullmatch(r"-?[\d.]+", text)]
    np.testing.assert_allclose(arrows[1:], log_odds[1:], atol=0.05)
    assert "y = case against control" in flat(" ".join(texts(of_cases)))


def test_so_does_the_report_of_a_total_effect(data, tmp_path):
    result = cm.effect(data, treatment="x", outcome="y", outcome_level="case", **CLASSIC)
    result.report(tmp_path)
    shares = (data.y == "case").groupby(data.x).mean()
    slope = np.diff(np.log(shares / (1 - shares))).item()
    rows = (tmp_path / "tables" / "coefficients.csv").read_text().splitlines()
    assert float(rows[2].split(",")[2]) == pytest.approx(slope, abs=0.05)


def test_the_report_restates_what_was_said_of_the_other_level(data, tmp_path):
    given = {"prevalence": 0.25, "priors": {"y": {"m": [0.7, 0.5]}}, "draws": 200}
    result = mediate(data, outcome_level="case", **given).query(outcome_level="control")
    assert "y = control against case" in supplement(result, tmp_path)
    config = YAML(typ="safe").load(tmp_path / "config.yaml")
    assert config["outcome_level"] == "control"
    assert config["prevalence"] == 0.75
    assert config["priors"] == {"y": {"m": {"mean": -0.7, "sd": 0.5}}}
    assert "prevalence of 0.75 for y = control" in flat(result.details())


def test_priors_are_about_the_level_and_stay_with_it(data):
    given = {"priors": {"y": {"m": [2.0, 0.01]}}, "covariates": "g", "draws": 200}
    result = mediate(data.assign(g=np.arange(800) % 2), outcome_level="case", **given)
    refitted = result.query(outcome_level="control", subgroups="g")
    assert refitted._fit.digest() != result._fit.digest()
    for fitted, expected in ((result, 2.0), (refitted, -2.0)):
        slope = fitted.coefficients().query("equation == 'y' and parameter == 'm'")["mean"].item()
        assert slope == pytest.approx(expected, abs=0.03)


def test_rho_is_with_the_level(data, of_cases):
    """A confounder that raises both m and the odds of a case accounts for some of the indirect effect."""
    coded = mediate(data.assign(y=1 - data.healthy), rho=[0.3], **OPTIONS).effects["mean"]
    named = of_cases.query(rho=[0.3]).effects["mean"]
    assert named["tnie[rho=0.3]"] < named.tnie - 0.03
    assert named["tnie[rho=0.3]"] == pytest.approx(coded["tnie[rho=0.3]"], abs=0.01)
    assert named.rho_at_zero == pytest.approx(coded.rho_at_zero, abs=0.03)


def test_an_offset_is_never_put_on_the_other_level(data):
    with pytest.raises(cm.OptionError, match="code 'case' as 1"):
        mediate(data.assign(z=np.arange(800) % 7 / 7), outcome_level="case", equations={"y": "x + offset(z)"})


def test_a_sparse_fit_s_sum_turns_with_the_outcome(data, tmp_path):
    data = data.assign(idle=np.random.default_rng(1).normal(size=800), ill=1 - data.healthy)
    options = {"mediators": ["m", "idle"], "sparse": True, "draws": 400}
    coded = mediate(data, outcome="ill", **options).coefficients()
    mediate(data, outcome_level="case", **options).save(tmp_path / "fit")
    named = cm.load(tmp_path / "fit").coefficients()
    assert ((named["mean"] - coded["mean"]).abs() <= 0.5 * coded["sd"] + 1e-9).all(), (named, coded)

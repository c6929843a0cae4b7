"""A sparse prior with a separated outcome, a time to an event, and cases and controls."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import assert_recovers, mediate

MANY = {"mediators": "m*", "covariates": "z", "sparse": True, "draws": 400}


def genes(rows, count=12, arms=2):
    """The first gene acts, and the second is moved and does nothing. Also return the linear predictor."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, arms, rows)
    z = rng.normal(size=rows)
    m = 0.6 * rng.normal(size=(rows, 1)) + 0.8 * rng.normal(size=(rows, count))
    m[:, :2] += x[:, None]
    return pd.DataFrame(m).add_prefix("m").assign(x=x, z=z), 0.3 * x + 0.8 * m[:, 0] + 0.4 * z, rng


def worlds(mean):
    """Return Y(0, M(0)), Y(1, M(0)) and Y(1, M(1)), for a mean that is a function of the linear predictor."""
    points, weights = np.polynomial.hermite_e.hermegauss(40)
    noise = np.hypot(0.8, 0.4) * points
    return np.array([np.average(mean(shift + noise), weights=weights) for shift in (0, 0.3, 1.1)])


def natural(means, tag=""):
    control, crossed, treated = means
    return {f"te{tag}": treated - control, f"pnde{tag}": crossed - control, f"tnie{tag}": treated - crossed}


def test_an_outcome_that_one_gene_separates_with_no_case_among_the_controls():
    data, _, _ = genes(100, 200)
    data["y"] = data.x * (data.m0 > 0.8)
    result = mediate(data, **MANY)
    assert result.inclusion().index[0] == "m0"
    assert_recovers(result, {"te": 0.579, "tnie": 0.579 - 0.212})


@pytest.mark.parametrize("design", ["exact times", "yearly visits", "late entry and gaps"])
def test_survival_and_its_restricted_mean(design, tmp_path):
    data, predictor, rng = genes(900)
    ends = 5 * (rng.exponential(size=900) / np.exp(predictor)) ** (1 / 1.5)
    if design == "yearly visits":
        ends = np.ceil(ends)
    data = data.assign(y=np.minimum(ends, 6), ended=np.where(ends <= 6, "died", "alive"))
    equation = {"event": "ended", "censored": "alive"}
    if design == "late entry and gaps":
        equation["entry"] = "entry"
        data["entry"] = rng.uniform(-3, 1, 900).clip(min=0)
        data = data[data.entry < data.y].assign(m3=data.m3.mask(rng.random(900) < 0.05))
    result = mediate(data, **MANY, equations={"y": equation}, horizon=3)

    def surviving(time):
        return worlds(lambda predictor: np.exp(-np.exp(predictor) * (time / 5) ** 1.5))

    area = 3 * np.mean([surviving(time) for time in np.arange(0.05, 3, 0.1)], 0)
    assert_recovers(result, natural(surviving(3)) | natural(area, "[rmst]"), sds=3)
    assert result.means["mean"].iloc[0] == pytest.approx(1 - surviving(3)[0], abs=0.05)
    assert list(result.inclusion().query("probability > 0.5").index) == ["m0"]
    if design == "exact times":
        known = mediate(data, mediators="m0", covariates="z", equations={"y": equation}, horizon=3, draws=400)
        assert result.effects["sd"]["te"] == pytest.approx(known.effects["sd"]["te"], rel=0.2)
        result.save(tmp_path / "fit")
        later = cm.load(tmp_path / "fit").query(horizon=[2, 4], scale="hazard_ratio")
        control, crossed, treated = np.log(surviving(4))
        assert_recovers(later, {"tnie[horizon=4]": treated / crossed, "pnde[horizon=4]": crossed / control})
        shares = later.draws.filter(regex=r"^via.*horizon=2")
        np.testing.assert_allclose(shares.prod(axis=1), later.draws["tnie[horizon=2]"])
        assert "partial likelihood" in result.report(tmp_path / "paper").read_text()


def test_cases_and_controls_give_the_population_s_effects(tmp_path):
    """The cases are the outcome's first level."""
    data, predictor, rng = genes(20_000)
    is_case = rng.random(20_000) < expit(predictor - 4)
    data = data.assign(y=np.where(is_case, "case", "control")).groupby("y").head(500)
    means = worlds(lambda predictor: expit(predictor - 4))
    result = mediate(data, **MANY, prevalence=means[[0, 2]].mean(), outcome_level="case")
    assert_recovers(result, natural(means), sds=3)
    np.testing.assert_allclose(result.means["mean"].iloc[[0, -1]], means[[0, 2]], rtol=0.2)
    np.testing.assert_allclose(result.draws.filter(like="via").sum(axis=1), result.draws.tnie, atol=1e-9)
    result.save(tmp_path / "fit")
    assert_recovers(cm.load(tmp_path / "fit").query(scale="ratio"), {"tnie": means[2] / means[1]}, sds=3)
    assert "intercept was set to give the prevalence" in result.report(tmp_path / "paper").read_text()


def test_mediators_that_are_picked_by_luck_give_no_indirect_effect_among_cases_and_controls():
    """Nearly all cases are treated, and in their controls a gene that seems to do harm is low."""
    rng = np.random.default_rng(0)
    y = np.arange(160) % 2
    x = rng.random(160) < np.where(y, 0.85, 0.4)
    data = (
        pd.DataFrame(rng.normal(size=(160, 100))).add_prefix("m").assign(x=1 * x, y=y, z=rng.normal(size=160))
    )
    ratios = mediate(data, **MANY, prevalence=0.01, scale="ratio").draws.tnie
    assert abs(np.log(ratios).mean()) < 0.3 * np.log(ratios).std()  # it is 0.4 if the paths are not corrected


@pytest.mark.parametrize(
    ("equation", "message"),
    [({}, "competing events"), ({"family": "weibull"}, "equations"), ({"time_varying": "z"}, "equations")],
)
def test_times_that_it_cannot_fit_are_refused(equation, message):
    data, _, rng = genes(200)
    data = data.assign(y=rng.exponential(size=200), event=rng.integers(0, 2 if equation else 3, 200))
    with pytest.raises(cm.OptionError, match=f"sparse cannot go with {message}"):
        mediate(data, **MANY, equations={"y": {"event": "event", **equation}}, horizon=1)

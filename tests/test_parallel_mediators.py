"""Mediators that do not read each other, though their noises are correlated."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.model.joint_noise import log_dependence
from tests.studies import assert_recovers, codes, flat

ROLES = {"treatment": "x", "mediators": ["a", "b"], "outcome": "y"}
PARALLEL = {"a": "x + z", "b": "x + z", "y": "x + a + b + z"}


def noises(rng, rows, rho):
    return rng.multivariate_normal([0, 0], [[1, rho], [rho, 1]], rows).T


def study(rows=800, rho=0.8):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, rows)
    z = rng.normal(size=rows)
    a, b = 0.3 * x + 0.4 * z + noises(rng, rows, rho)
    y = a + b + 0.2 * x + 0.3 * rng.normal(size=rows)
    return pd.DataFrame({"x": x, "z": z, "a": a, "b": b, "y": y, "site": np.arange(rows) % 80})


def sd_of_the_sum(data):
    """The outcome's slopes are all but known, so the indirect effect is the treatment's slope on a + b."""
    design = np.column_stack([data.x, data.z, np.ones(len(data))])
    _, squares, *_ = np.linalg.lstsq(design, data.a + data.b)
    return np.sqrt(squares[0] / (len(data) - 3) * np.linalg.inv(design.T @ design)[0, 0])


@pytest.mark.parametrize("rho", [0.8, -0.6])
@pytest.mark.parametrize("options", [{}, {"intervals": "model"}, {"cluster": "site"}], ids=str)
def test_the_indirect_effect_has_the_sd_of_the_mediators_sum(rho, options):
    data = study(rho=rho)
    result = cm.mediate(data, **ROLES, equations=PARALLEL, **options)
    assert result.effects.sd["tnie"] == pytest.approx(sd_of_the_sum(data), rel=0.13)
    assert result.to_dict()["equations"]["b"]["formula"].startswith("x + z")
    assert "dependent_mediators" not in codes(result)


def test_gaps_keep_the_wider_interval_and_the_note():
    data = study()
    holed = data.assign(a=data.a.mask(data.index % 40 == 0))
    result = cm.mediate(holed, **ROLES, equations=PARALLEL)
    assert result.effects.sd["tnie"] == pytest.approx(sd_of_the_sum(data), rel=0.13)
    assert "dependent_mediators" in codes(result)


def test_groups_of_a_batch_allow_for_it_too():
    data = study(2400).assign(part=lambda d: d.index % 4)
    table = cm.batch(data, by="part", **ROLES, equations=PARALLEL).query("effect == 'tnie'")
    np.testing.assert_allclose(table.sd, [sd_of_the_sum(part) for _, part in data.groupby("part")], rtol=0.13)


def test_two_parallel_mediators_before_a_third():
    data = study()
    rng = np.random.default_rng(1)
    data["c"] = data.y
    data["y"] = data.c + 0.1 * rng.normal(size=len(data))
    equations = PARALLEL | {"c": "a + b", "y": "x + c"}
    result = cm.mediate(data, **ROLES | {"mediators": ["a", "b", "c"]}, equations=equations)
    assert result.effects.sd["tnie"] == pytest.approx(sd_of_the_sum(data), rel=0.13)


@pytest.mark.parametrize("kinds", [("normal", "normal"), ("normal", "binary"), ("binary", "binary")], ids=str)
def test_an_outcome_that_feels_their_dependence(kinds, tmp_path):
    rng = np.random.default_rng(0)
    rows = 20_000
    x = rng.integers(0, 2, rows)
    noise = noises(rng, rows, 0.8)

    def mediators(arm):
        scores = 0.8 * arm - 0.4 + noise
        return [
            score if kind == "normal" else 2.0 * (score > 0)
            for score, kind in zip(scores, kinds, strict=True)
        ]

    def risk(arm, of_mediators):
        return expit(0.5 * arm + 1.5 * (sum(mediators(of_mediators)) - kinds.count("binary")))

    a, b = mediators(x)
    data = pd.DataFrame({"x": x, "a": a, "b": b, "y": rng.random(rows) < risk(x, x)})
    result = cm.mediate(data, **ROLES, equations={"a": "x", "b": "x", "y": "x + a + b"}, draws=300)
    truth = {"te": np.mean(risk(1, 1) - risk(0, 0)), "tnie": np.mean(risk(1, 1) - risk(1, 0))}
    assert_recovers(result, truth, sds=3.5)
    assert not codes(result) & {"dependent_mediators", "simulation_error"}
    result.save(tmp_path / "fit")
    assert_recovers(cm.load(tmp_path / "fit").query(level=0.9), truth, sds=3.5)


def test_a_product_of_the_two_has_their_covariance_in_its_mean():
    data = study(4000)
    data["y"] += data.x * data.a * data.b
    result = cm.mediate(data, **ROLES, equations=PARALLEL | {"y": "x * a * b + z"}, draws=300)
    assert_recovers(result, {"pnde": 0.2 + 0.8 + 0.4**2})


def test_compare_finds_them_as_good_as_a_chain():
    """With the same predictors the two are one normal distribution. Without the correlation, 400 units are lost."""
    data = study()
    parallel = cm.mediate(data, **ROLES, equations=PARALLEL)
    chained = cm.mediate(data, **ROLES, equations=PARALLEL | {"b": "x + z + a"})
    assert parallel.compare(chained).difference.abs().max() < 1


@pytest.mark.parametrize("rho", [-0.5, 0.7])
def test_the_copula_against_scipy(rho):
    pair = stats.multivariate_normal([0, 0], [[1, rho], [rho, 1]])
    correlations = torch.tensor(pair.cov)
    point, low, high = torch.tensor([[0.7], [-0.2], [1.1]], dtype=torch.float64)
    chance = stats.norm.cdf(1.1) - stats.norm.cdf(-0.2)

    def ratio(*ranges):
        return sum(log_dependence(ranges, correlations)).exp().item()

    assert ratio((point, None), (low, None)) == pytest.approx(
        pair.pdf([0.7, -0.2]) / stats.norm.pdf([0.7, -0.2]).prod()
    )
    given = stats.norm(rho * 0.7, np.sqrt(1 - rho**2))
    assert ratio((point, None), (low, high)) == pytest.approx((given.cdf(1.1) - given.cdf(-0.2)) / chance)
    both = pair.cdf([1.1, 1.1], lower_limit=[-0.2, -0.2])
    assert ratio((low, high), (low, high)) == pytest.approx(both / chance**2, rel=0.02)


def test_the_report_says_so(tmp_path):
    page = cm.mediate(study(200), **ROLES, equations=PARALLEL, draws=200).report(tmp_path, refit=False)
    assert "allowed for correlated residuals between a and b" in flat(page.read_text())

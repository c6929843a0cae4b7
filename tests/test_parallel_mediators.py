"""Mediators that do not read each other, though their noises are correlated."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.inference.likelihood.joined_noise import Partners, Residual, whitened
from chirho_mediation.inference.likelihood.normal_forms import ONE, Integral, product, square
from chirho_mediation.model.families.normal import HALF_LOG_TAU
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
    said = [note.message for note in result.notes if note.code == "dependent_mediators"]
    assert ["variance_components" in message for message in said] == ([True] if "cluster" in options else [])


def test_mediators_that_belong_to_the_cluster():
    sites = study(120)
    data = sites.loc[sites.index.repeat(5)].assign(site=lambda d: d.index)
    data["y"] += 0.3 * np.random.default_rng(1).normal(size=600)
    result = cm.mediate(data, **ROLES, equations=PARALLEL, cluster="site")
    assert result.effects.sd["tnie"] == pytest.approx(sd_of_the_sum(sites), rel=0.13)


def test_cluster_effects_that_correlate_are_not_counted_twice():
    rng = np.random.default_rng(0)
    site = np.arange(3000) // 10
    x = site % 2
    a, b = 0.4 * x + noises(rng, 300, 0.9)[:, site] + rng.normal(size=(2, 3000))
    data = pd.DataFrame({"x": x, "a": a, "b": b, "y": a + b + 0.5 * rng.normal(size=3000), "site": site})
    result = cm.mediate(data, **ROLES, equations={"a": "x", "b": "x", "y": "x + a + b"}, cluster="site")
    means = data.groupby("site").mean()
    assert result.effects.sd["te"] == pytest.approx(np.sqrt(means.groupby("x").y.var().sum() / 150), rel=0.13)


def test_gaps_in_one_move_no_effect_to_the_other():
    data = study(3000)
    holed = data.assign(a=data.a.mask(np.random.default_rng(1).random(3000) < 0.4))
    whole, result = (cm.mediate(table, **ROLES, equations=PARALLEL) for table in (data, holed))
    assert result.effects.sd["tnie"] == pytest.approx(sd_of_the_sum(data), rel=0.13)
    for key in ("via[a]", "via[b]"):
        assert result.effects["mean"][key] == pytest.approx(
            whole.effects["mean"][key], abs=0.5 * whole.effects.sd[key]
        )
    assert "dependent_mediators" not in codes(result)


def with_items(data, *names):
    rng = np.random.default_rng(2)
    latent = {name: [f"{name}{number}" for number in range(3)] for name in names}
    items = {item: data[name] + rng.normal(size=len(data)) for name in names for item in latent[name]}
    return data.assign(**items).drop(columns=list(names)), latent


@pytest.mark.parametrize(
    ("names", "dropout"), [("ab", False), ("a", False), ("a", True)], ids=["both", "one", "dropout"]
)
def test_a_latent_mediator_s_effect_does_not_go_to_its_partner(names, dropout, tmp_path):
    """Taken as independent, b gets a quarter of the effect of a."""
    data = study(6000).eval("a = a + 0.5 * x").eval("b = b + 0.5 * x")
    data["y"] = data.a + 0.2 * data.x + 0.3 * np.random.default_rng(1).normal(size=len(data))
    if dropout:
        data.loc[data.index % 7 == 0, ["b", "y"]] = np.nan
    data, latent = with_items(data, *names)
    result = cm.mediate(data, **ROLES, equations=PARALLEL, latent=latent, draws=400)
    truth = {"via[a]": 0.8, "via[b]": 0}
    assert_recovers(result, truth, sds=3.5)
    assert "dependent_mediators" not in codes(result)
    assert result.model.correlations[0, 1] == pytest.approx(0.8, abs=0.04)
    result.save(tmp_path / "fit")
    assert_recovers(cm.load(tmp_path / "fit").query(level=0.9), truth, sds=3.5)


@pytest.mark.parametrize(("names", "options"), [("ab", {}), ("b", {"weights": "w"}), ("z", {})], ids=str)
def test_with_a_latent_variable_they_are_still_as_good_as_a_chain(names, options):
    data, latent = with_items(study().assign(w=lambda d: 1 + d.site % 3), *names)
    parallel, chained = (
        cm.mediate(data, **ROLES, equations=equations, latent=latent, **options).effects.loc[
            ["pnde", "tnie", "via[a]", "via[b]"]
        ]
        for equations in (PARALLEL, PARALLEL | {"b": "x + z + a"})
    )
    assert ((parallel["mean"] - chained["mean"]).abs() < 0.2 * chained.sd).all()
    np.testing.assert_allclose(parallel.sd, chained.sd, rtol=0.1)


def test_rounding_makes_no_mode_where_a_latent_variable_has_no_noise():
    def log_total(sd):
        slope = torch.tensor(1 / sd, dtype=torch.float64)
        one = torch.ones_like(slope)
        difference = square({0: slope, 1: -0.3 * slope, ONE: 0.7 * slope}, slope.log() - HALF_LOG_TAU)
        standard = square({1: one, ONE: 0 * one}, -HALF_LOG_TAU * one)
        return Integral.of(product([difference, standard]), 2).log_total.item()

    assert log_total(1e-3) == pytest.approx(0, abs=1e-6)  # a density integrates to 1
    assert not any(log_total(sd) > 1e-3 for sd in np.geomspace(1e-3, 1e-30, 200))


def test_joined_noises_against_scipy():
    """c reads b, so only a is its partner, and its noise is uncorrelated with that of b."""
    joined = {"a": Partners((), "a."), "b": Partners(("a",), "b."), "c": Partners(("a",), "c.")}
    noises = dict(zip("abc", torch.tensor([0.3, -1.2, 0.8], dtype=torch.float64), strict=True))
    residuals = {name: Residual({ONE: noise}, 0 * noise) for name, noise in noises.items()}
    parameters = {"b.": torch.tensor([0.75]).double(), "c.": torch.tensor([-2.0]).double()}
    given_earlier = whitened(residuals, joined, parameters).values()
    density = sum(part.constant + stats.norm.logpdf(part.slopes[ONE].item()) for part in given_earlier)
    with_c = -2 / np.sqrt(1 + 2**2 + 1.5**2)
    normal = stats.multivariate_normal(cov=[[1, 0.6, with_c], [0.6, 1, 0], [with_c, 0, 1]])
    assert density.item() == pytest.approx(normal.logpdf([0.3, -1.2, 0.8]))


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

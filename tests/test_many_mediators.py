"""Patterns, blocks, mediators side by side, and the sparse prior."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit, ndtr

import chirho_mediation as cm
from tests.studies import assert_agree, assert_recovers, codes, mediate


def correlated(rows, count, seed=0, moved=0.5):
    rng = np.random.default_rng(seed)
    x, z = rng.integers(0, 2, rows), rng.normal(size=rows)
    shared = rng.normal(size=(rows, -(-count // 5))).repeat(5, 1)[:, :count]
    m = (
        np.outer(x, moved * (np.arange(count) < 20))
        + 0.3 * z[:, None]
        + 0.6 * shared
        + 0.8 * rng.normal(size=(rows, count))
    )
    return pd.DataFrame(m).add_prefix("m").assign(x=x, z=z), rng


def test_blocks_and_patterns():
    data, rng = correlated(4000, 3)
    data["late"] = data.m0 + 0.2 * data.x + rng.normal(size=4000)
    data["y"] = 0.4 * data.m0 + 0.6 * data.m1 + data.late + rng.normal(size=4000)
    result = mediate(data, mediators={"early": "m*", "later": ["late"]}, covariates="z", ordered=True)
    truth = {
        "path[early]": 1.0,
        "path[later]": 0.2,
        "via[early]": 0.5,
        "via[later]": 0.7,
        "via[early vs later]": -0.2,
    }
    assert_recovers(result, truth)
    assert result.to_dict()["mediators"] == ["m0", "m1", "m2", "late"]


@pytest.mark.parametrize("is_binary", [False, True])
def test_side_by_side_they_give_what_a_chain_gives(is_binary):
    data, rng = correlated(1500, 5)
    eta = 0.3 * data.x + 0.5 * data.filter(like="m").sum(axis=1) - 1
    data["y"] = rng.random(1500) < expit(eta) if is_binary else eta + rng.normal(size=1500)
    options = {"mediators": "m*", "covariates": "z", "interaction": False, "draws": 2000}
    together, chained = mediate(data, **options), mediate(data, **options, flexible=False)
    assert ["m0" in each.to_dict()["equations"]["m4"]["formula"] for each in (together, chained)] == [
        False,
        True,
    ]
    assert_agree(together, chained, ["te", "pnde", "tnie", "via[m0]", "via[m4]"], mcses=5)
    assert "path[m4]" in together.query(ordered=True).effects.index


def test_many_binary_mediators():
    data, rng = correlated(3000, 9, moved=0.8)
    names = list(data.filter(like="m"))
    data[names] = 1 * (data[names] > 0)
    data["y"] = data.m0 + data.m8 + rng.normal(size=3000)
    each = ndtr(0.8 / np.sqrt(1.09)) - 0.5
    assert_recovers(
        mediate(data, mediators=names, covariates="z"), {"tnie": 2 * each, "via[m0]": each, "via[m4]": 0}
    )


def wide(seed=0, rows=250, count=400):
    data, rng = correlated(rows, count, seed, moved=0.8)
    return data.assign(
        y=0.3 * data.x + 0.7 * (data.m0 + data.m5 + data.m100) + data.z + rng.normal(size=rows)
    )


@pytest.fixture(scope="module")
def sparse():
    return mediate(wide(), mediators="m*", covariates="z", draws=400)


def test_a_sparse_prior_finds_the_mediators_among_their_neighbours(sparse):
    assert "sparse_prior" in codes(sparse)
    assert_recovers(sparse, {"te": 1.42, "tnie": 1.12, "pnde": 0.3, "via[m0]": 0.56, "via[m1]": 0})
    chances = sparse.inclusion()
    assert set(chances.index[chances.probability > 0.5]) == {"m0", "m5"}
    assert chances.moves_outcome["m100"] > 0.9
    np.testing.assert_allclose(sparse.draws.filter(like="via").sum(axis=1), sparse.draws.tnie, atol=1e-9)


def test_a_sparse_fit_is_a_result_like_any_other(sparse, tmp_path):
    sparse.save(tmp_path / "fit")
    loaded = cm.load(tmp_path / "fit")
    pd.testing.assert_frame_equal(loaded.query().effects, sparse.effects)
    pd.testing.assert_frame_equal(loaded.inclusion(), sparse.inclusion())
    assert len(str(sparse).splitlines()) < 45
    page = sparse.report(tmp_path / "paper").read_text()
    assert "through the 400 mediators" in page
    assert "spike-and-slab" in page
    for refused in (sparse.check, lambda: sparse.query(rho=0.2), lambda: sparse.query(moderator="z")):
        with pytest.raises(cm.OptionError, match="sparse prior"):
            refused()


def test_a_sparse_prior_with_a_binary_outcome():
    data, rng = correlated(900, 60, moved=0.8)
    data["y"] = data.m0 + data.m5 - 0.8 + rng.normal(size=900) > 0
    result = mediate(data, mediators="m*", covariates="z", sparse=True, draws=400)
    assert_recovers(result, {"tnie": 2 * ndtr(0.8 / np.sqrt(3.36)) - 1, "pnde": 0})


@pytest.mark.parametrize(
    "options", [{"ordered": True}, {"weights": "w"}, {"equations": {"y": {"family": "gamma"}}}]
)
def test_too_many_mediators_for_an_option_are_refused_by_name(options):
    with pytest.raises(
        cm.OptionError, match=f"400 mediators on 250 rows need a sparse prior.*{next(iter(options))}"
    ):
        mediate(wide().assign(w=2), mediators="m*", **options)


@pytest.mark.parametrize(("moved", "acting"), [(3, 2), (14, 12)])
def test_a_moved_mediator_that_does_nothing_is_not_picked(moved, acting):
    rng = np.random.default_rng(6)
    x = rng.integers(0, 2, 500)
    m = np.outer(x, 0.8 * (np.arange(300) < moved)) + rng.normal(size=(500, 300))
    data = pd.DataFrame(m).add_prefix("m").assign(x=x, y=0.45 * m[:, :acting].sum(1) + rng.normal(size=500))
    result, idle = mediate(data, mediators="m*", draws=400), f"m{moved - 1}"
    assert result.inclusion().probability[idle] < 0.5
    assert abs(result.effects["mean"][f"via[{idle}]"]) < 0.05
    assert_recovers(result, {"tnie": 0.36 * acting} | ({"via[m0]": 0.36} if acting == 2 else {}))


@pytest.mark.parametrize("idle", ["0.1 + 0 * x", "5 * x + noise"])
def test_one_idle_mediator_does_not_hide_many_weak_ones(idle):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 120)
    m = 0.8 * x[:, None] + rng.normal(size=(120, 60))
    columns = {"x": x, "y": 0.15 * m.sum(1) + rng.normal(size=120), "noise": rng.normal(size=120)}
    data = pd.DataFrame(m).add_prefix("g").assign(**columns).eval(f"g60 = {idle}")
    tnie = cm.mediate(data, treatment="x", mediators="g*", outcome="y", draws=200).effects.loc["tnie"]
    assert tnie["mean"] == pytest.approx(60 * 0.8 * 0.15, abs=2.5)


@pytest.mark.parametrize("treatment", ["two arms", "three arms", "dose", "binary outcome"])
def test_a_sparse_prior_with_a_mediator_whose_slope_differs_with_the_treatment(treatment, tmp_path):
    rng = np.random.default_rng(0)
    rows = 1500 if treatment == "binary outcome" else 500
    x = {"three arms": rng.integers(0, 3, rows), "dose": rng.normal(size=rows)}.get(
        treatment, np.arange(rows) % 2
    )
    many = rng.normal(size=(rows, 40))
    many[:, :2] += x[:, None]
    crossed = (x == 1) if treatment == "three arms" else x
    y = 0.2 * x + 0.9 * crossed * many[:, 0] + 0.5 * many[:, 1] + rng.normal(size=rows)
    truth = {"tnie": 1.4, "pnie": 0.5, "via[m0]": 0.9, "via[m1]": 0.5}
    if treatment == "binary outcome":
        y = 1 * (y > 0)
        treated_sd = np.sqrt(1 + 0.9**2 + 0.5**2)
        truth = {
            "tnie": ndtr(1.6 / treated_sd) - ndtr(0.2 / treated_sd),
            "pnie": ndtr(0.5 / np.sqrt(1.25)) - 0.5,
        }
    data = pd.DataFrame(many).add_prefix("m").assign(x=x, y=y)
    result = mediate(data, mediators="m*", sparse=True, control=0, treated=1, draws=400)
    assert_recovers(result, truth, sds=3.5)
    assert set(result.inclusion().query("probability > 0.5").index) == {"m0", "m1"}
    assert result.inclusion().probability.max() <= 1
    result.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(cm.load(tmp_path / "fit").query().effects, result.effects)

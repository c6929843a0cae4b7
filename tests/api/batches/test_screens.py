"""A screen's tests, and its reading of very many columns."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.api.batches import screens
from chirho_mediation.tables import wide

SCREEN = {"treatment": "x", "outcome": "y", "vary": {"mediators": "g*"}}


def skewed(rng, count=2000, rows=200, acting=0):
    """The treatment moves every candidate, so a p-value is that of the second path."""
    x = rng.integers(0, 2, rows)
    logs = 1.5 * x[:, None] + rng.normal(size=(rows, count))
    eta = 0.3 * x + 1.2 * (logs[:, :acting] - 1.5 * x[:, None]).sum(1)
    return pd.DataFrame(np.exp(logs)).add_prefix("g").assign(x=x), eta


def outcome_of(kind, rng, eta):
    if kind == "skewed":
        return {"y": np.exp(eta + rng.normal(size=len(eta)))}, {}
    if kind == "binary":
        return {"y": rng.random(len(eta)) < expit(eta - 1)}, {}
    if kind == "levels":
        return {
            "y": np.array(list("abc"))[(np.outer(eta, [1, 0, -1]) + rng.gumbel(size=(len(eta), 3))).argmax(1)]
        }, {}
    time = rng.exponential(np.exp(-eta))
    return {"y": time.clip(max=1), "died": time < 1}, {"equations": {"y": {"event": "died"}}, "horizon": 0.8}


@pytest.mark.parametrize("kind", ["skewed", "binary", "levels", "censored"])
def test_p_values_hold_in_the_tail_and_find_a_mediator(kind):
    rng, p_values = np.random.default_rng(0), []
    for acting in (0, 0, 0, 1):
        data, eta = skewed(rng, rows=400 if acting else 200, acting=acting)
        columns, options = outcome_of(kind, rng, eta)
        table = cm.batch(data.assign(**columns), **SCREEN, **options, posteriors=0)
        p_values.append(table.p_value.dropna())
    null = pd.concat(p_values[:3])
    assert 0.025 < (null < 0.05).mean() < 0.065
    assert (null < 0.001).mean() < 0.0022
    assert table.mediators[table.p_value.idxmin()] == "g0"
    assert table.p_value.min() < 1e-3


def test_each_contrast_has_its_own_test():
    rng = np.random.default_rng(0)
    x, noise = rng.choice(["a", "b", "c"], 600), rng.normal(size=(600, 6))
    data = pd.DataFrame(noise + np.c_[x == "c"]).add_prefix("g").assign(x=x)
    table = cm.batch(data.assign(y=data.g0 + rng.normal(size=600)), **SCREEN, control="a", draws=100)
    assert table.p_value.notna().sum() == 12
    assert table[table.q_value < 0.01][["mediators", "effect"]].to_numpy().tolist() == [["g0", "tnie[x=c]"]]


def test_analyses_without_a_test_do_not_count():
    data, eta = skewed(rng := np.random.default_rng(0), 20, acting=1)
    data["y"] = eta + rng.normal(size=200)
    dead = pd.DataFrame(np.ones((200, 200))).add_prefix("g_constant")
    first, second = (
        cm.batch(each, **SCREEN, posteriors=0).q_value.dropna()
        for each in (data, data.join(dead.iloc[:, :8]))
    )
    np.testing.assert_allclose(first, second)


def test_of_very_many_only_the_strongest_get_effects(monkeypatch):
    monkeypatch.setattr(screens, "ALL_UP_TO", 50)
    monkeypatch.setattr(screens, "STRONGEST", 10)
    data, eta = skewed(rng := np.random.default_rng(0), 300, acting=1)
    data = data.assign(y=eta + rng.normal(size=200))
    table = cm.batch(data, **SCREEN, draws=100, flexible=False).query("effect == 'tnie'")
    assert len(table) == table.q_value.count() == 300
    assert list(table.index[table["mean"].notna()]) == sorted(table.p_value.nsmallest(10).index)
    assert set(table.notes[table["mean"].isna()]) == {"tested_only"}


@pytest.mark.parametrize("name", ["wide.parquet", "wide.csv", "wide.csv.gz"])
def test_streamed_columns_give_what_a_data_frame_gives(name, tmp_path, monkeypatch):
    monkeypatch.setattr(wide, "MAX_COLUMNS_READ_WHOLE", 10)
    data, eta = skewed(rng := np.random.default_rng(0), 40, acting=1)
    data = data.assign(
        y=eta + rng.normal(size=200), g3=data.g3.where(data.index % 9 > 0), g4=list("ab") * 100
    )
    data.to_parquet(tmp_path / name) if "parquet" in name else data.to_csv(tmp_path / name, index=False)
    options = SCREEN | {"posteriors": 5, "draws": 100, "flexible": False}
    pd.testing.assert_frame_equal(cm.batch(tmp_path / name, **options), cm.batch(data, **options), rtol=1e-5)


def test_a_formula_that_forgets_the_candidate_discovers_nothing():
    data, eta = skewed(rng := np.random.default_rng(0), 6, acting=1)
    table = cm.batch(data.assign(y=eta + rng.normal(size=200)), **SCREEN, equations={"y": "x"}, draws=100)
    assert "q_value" not in table
    assert table.notes.str.contains("mediator_unused").all()

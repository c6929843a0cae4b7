"""Mediators that alternate with their confounders, and mediators behind a front door."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import assert_recovers, mediate

WAVES = {"mediators": ["m1", "m2"], "post_treatment": ["l1", "l2"], "draws": 200}
ORDER = ["l1", "m1", "l2", "m2"]


def course(x, rng, fixed=None):
    """Return a table and each row's risk. `fixed` sets the mediators."""
    l1 = 0.5 * x + rng.normal(size=len(x))
    m1 = 0.4 * x + 0.6 * l1 + rng.normal(size=len(x)) if fixed is None else fixed.m1
    l2 = rng.binomial(1, expit(0.2 * x + 0.5 * l1 + (0.5 + 0.5 * x) * m1))
    m2 = 0.1 * x + 0.3 * m1 + l2 + rng.normal(size=len(x)) if fixed is None else fixed.m2
    risk = expit(-1.5 + 0.3 * x + 0.2 * m1 + 1.5 * l2 + 0.4 * m2)
    return pd.DataFrame({"x": x, "l1": l1, "m1": m1, "l2": l2, "m2": m2, "y": rng.binomial(1, risk)}), risk


@pytest.fixture(scope="module")
def data():
    return course(np.arange(6000) % 2, np.random.default_rng(0))[0]


@pytest.mark.parametrize(
    "how",
    [
        {"order": ORDER},
        {
            "graph": "x -> {l1 m1 l2 m2 y}; l1 -> {m1 l2}; m1 -> {l2 m2 y}; l2 -> {m2 y}; m2 -> y",
            "post_treatment": [],
        },
    ],
    ids=["order", "graph"],
)
def test_the_mediational_g_formula(data, how):
    rng, arms = np.random.default_rng(1), [np.full(300_000, arm) for arm in (0, 1)]
    none, direct, both = (
        course(arms[a], rng, course(arms[b], rng)[0])[1].mean() for a, b in ((0, 0), (1, 0), (1, 1))
    )
    result = mediate(data, **WAVES | how, via=False)
    assert_recovers(result, {"interventional_pnde": direct - none, "interventional_tnie": both - direct})


def test_a_wave_that_acts_only_through_a_later_confounder():
    rng, x = np.random.default_rng(2), np.arange(4000) % 2
    m1 = x + rng.normal(size=4000)
    l2 = m1 + rng.normal(size=4000)
    m2 = 0.5 * l2 + rng.normal(size=4000)
    data = pd.DataFrame(
        {"x": x, "m1": m1, "l2": l2, "m2": m2, "y": 0.6 * l2 + 0.4 * m2 + rng.normal(size=4000)}
    )
    equations = {"m1": "x", "l2": "m1", "m2": "l2", "y": "x + l2 + m2"}
    result = mediate(
        data, **WAVES | {"post_treatment": ["l2"]}, order=["m1", "l2", "m2"], equations=equations
    )
    assert_recovers(result, {"via[m1]": 0.6, "via[m2]": 0.2, "interventional_tnie": 0.8})


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"order": ORDER[1:]}, "order must list each"),
        ({"order": ORDER, "equations": {"m1": "x + l2"}}, "reads l2, which order puts after it"),
        ({"equations": {"l2": "x + m1", "m1": "x", "m2": "x"}}, "give their order"),
    ],
)
def test_refusals(data, options, message):
    with pytest.raises(cm.OptionError, match=message):
        mediate(data, **WAVES | options)


@pytest.mark.parametrize("other", [0, 0.5], ids=["the mediator alone", "beside another"])
def test_a_front_door(other):
    rng = np.random.default_rng(3)
    u, e = rng.normal(size=(2, 6000))
    x = rng.binomial(1, expit(2 * u))
    m, w = 0.8 * x + e, x + rng.normal(size=6000)
    data = pd.DataFrame({"x": x, "m": m, "w": w, "y": 0.5 * m + other * w + u + rng.normal(size=6000)})
    result = mediate(data, graph="x <-> y; x -> m -> y" + "; x -> w -> y" * bool(other), draws=200)
    prefix = "interventional_" * bool(other)
    assert_recovers(result, {"te": 0.4 + other, f"{prefix}tnie": 0.4, f"{prefix}pnde": other})
    assert "by the front door" in " ".join(str(result).split())
    with pytest.raises(cm.OptionError, match="cannot go with a front door"):
        result.query(rho=[0.2])

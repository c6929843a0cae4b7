"""Arms that are coded as numbers, and arms in which the mediator is a constant."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import ndtr

import chirho_mediation as cm
from tests.studies import assert_recovers, flat, mediate


def three_arms():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 3, 2400)
    m = np.array([0, 2, 1])[x] + rng.normal(size=2400)
    return pd.DataFrame({"x": x, "m": m, "y": m + rng.normal(size=2400)})


@pytest.mark.parametrize(
    ("formula", "shown", "effect"),
    [("x", "C(x)", 2.0), ("m ~ `x`", "C(x)", 2.0), ("I(x)", "I(x)", 0.5), ("x + x^2", "x + x^2", 2.0)],
)
def test_coded_arms_are_levels_unless_a_line_is_asked_for(formula, shown, effect):
    result = mediate(three_arms(), control=0, treated=1, equations={"m": formula, "y": "x + m"})
    assert_recovers(result, {"tnie": effect}, sds=4)
    assert result.to_dict()["equations"]["m"]["formula"] == shown


def test_a_later_treatment_s_arms_are_levels_too():
    data = three_arms().assign(first=[0, 1] * 1200, y=lambda d: d.m)
    graph = "first -> x -> y; first -> y"
    total = cm.effect(data, treatment=["first", "x"], outcome="y", graph=graph, control=0, treated=1)
    assert_recovers(total, {"te": 2.0}, sds=4)


def therapy(rows=6000, rho=0.0):
    """Hours are 0 for controls, and 8 on average for the treated. The indirect effect is 0.8."""
    rng = np.random.default_rng(1)
    x, (z, own, other) = rng.integers(0, 2, rows), rng.normal(size=(3, rows))
    m = x * (8 + z + 1.5 * own)
    y = 0.2 * x + 0.1 * m + 0.3 * z + rho * own + np.sqrt(1 - rho**2) * other
    return pd.DataFrame({"x": x, "m": m, "y": y, "z": z})


@pytest.mark.parametrize("equations", [{}, {"m": "x + z", "y": "x + m + z"}])
def test_a_constant_arm_has_no_noise_and_no_slopes(equations):
    worlds = {"control": {"treatment": 0}, "no hours": {"treatment": 0, "fixed": {"m": 0}}}
    result = mediate(
        therapy(rho=0.4), covariates=["z"], equations=equations, rho=0.4, at={"z": 1}, worlds=worlds
    )
    assert_recovers(result, {"tnie[rho=0.4]": 0.9}, sds=4)
    assert result.effects.loc["effect[no hours]", "sd"] == 0
    assert "always 0 when x = 0" in flat(result.details())


@pytest.mark.parametrize("gaps", [False, True])
def test_a_constant_arm_under_a_probit_outcome(gaps, tmp_path):
    data = therapy(rho=0.4).assign(y=lambda d: d.y > 0.8)
    data.loc[::15, "m"] = np.nan if gaps else data.m[::15]
    equations = {"m": "x + z", "y": {"formula": "x + m + z", "link": "probit"}}
    mediate(data, equations=equations, draws=300).save(tmp_path / "fit")
    treated, crossed = ndtr(0.2 / np.sqrt(0.4**2 + 0.55**2 + 0.84)), ndtr(-0.6 / np.sqrt(1.09))
    assert_recovers(cm.load(tmp_path / "fit").query(rho=0.4), {"tnie[rho=0.4]": treated - crossed}, sds=4)


def test_a_positive_family_takes_the_controls_zeros():
    data = therapy().assign(m=lambda d: d.x * np.exp(d.m / 4))
    data["y"] = 0.1 * data.m + np.random.default_rng(2).normal(size=len(data))
    result = mediate(data, equations={"m": {"family": "lognormal"}})
    assert_recovers(result, {"tnie": 0.1 * np.exp(2 + 3.25 / 32)}, sds=4)


def test_a_prior_on_rho_keeps_the_marks():
    effects = mediate(therapy(400), rho_prior=[0, 0.3]).effects.meaningful
    assert (effects["pnie[rho=prior]"], effects["tnie[rho=prior]"]) == (False, True)

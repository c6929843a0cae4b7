"""Default equations where the question or the data rule out their first choice."""

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from tests.studies import assert_recovers

ROLES = {"treatment": "t", "outcome": "y", "draws": 200}


def biomarker(zeros=0.0, least=0.0, rows=3000):
    """With neither zeros nor a least value, the total effect is 0.7."""
    rng = np.random.default_rng(0)
    x, t = rng.normal(size=rows), rng.integers(0, 2, rows)
    m = np.exp(0.4 * t + 0.5 * x + 0.6 * rng.normal(size=rows)) * (rng.random(rows) >= zeros)
    y = 0.3 * t + (2 * np.log1p(3 * m) if zeros else np.log(m)) + rng.normal(size=rows)
    return pd.DataFrame({"t": t, "x": x, "m": m + least, "y": y})


def mediate(data, **options):
    return cm.mediate(data, mediators=["m"], covariates=["x"], **ROLES, **options)


def test_a_mediator_set_just_below_its_origin_keeps_a_log_scale():
    data = biomarker(least=0.1)
    plain = mediate(data)
    for result in (mediate(data, controlled={"m": 0}), plain.query(controlled={"m": 0})):
        found = result.to_dict()
        assert found["equations"]["m"]["family"] == "lognormal"
        assert found["effects"]["te"]["mean"] == pytest.approx(0.7, abs=0.1)


@pytest.mark.parametrize(
    "options",
    [{"equations": {"m": "t + x"}}, {"equations": {"m": {"family": "gaussian"}}}, {"controlled": {"m": -50}}],
    ids=str,
)
def test_a_curve_in_a_mediator_that_must_stay_gaussian(options):
    assert_recovers(mediate(biomarker(rows=6000), **options), {"te": 0.7, "tnie": 0.4}, sds=3.5)


def test_a_curve_in_a_mediator_that_is_mostly_zero(tmp_path):
    usual = 3 * np.random.default_rng(1).lognormal(0, np.hypot(0.5, 0.6), 10**6)
    indirect = 0.4 * 2 * np.mean(np.log1p(usual * np.exp(0.4)) - np.log1p(usual))
    data = biomarker(zeros=0.6, rows=8000)
    result = mediate(data)
    assert_recovers(result, {"te": 0.3 + indirect, "tnie": indirect}, sds=3.5)
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query().draws.equals(result.draws)
    own = result.individual_effects("counterfactual")
    np.testing.assert_allclose(np.where(data.t, own.y_treated, own.y_control), data.y, atol=1e-5)


def test_the_front_door_s_sensitivity_says_how_to_undo_a_log_scale():
    total = cm.effect(biomarker(), graph="t -> m; m -> y; t <-> y; x -> t; x -> m; x -> y", **ROLES)
    with pytest.raises(cm.MediationError, match="flexible=False"):
        total.front_door_sensitivity()

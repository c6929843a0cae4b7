"""`prevalence` is the share of the fitted cases, whichever level is asked about later."""

import numpy as np
import pytest

import chirho_mediation as cm
from tests.studies import mediate, mixed


def test_it_stays_with_the_cases(tmp_path):
    data = mixed(800).assign(y=lambda d: np.array(["well", "ill"])[d.y])
    result = mediate(data, covariates=["g"], prevalence=0.02, draws=200, outcome_level="ill")
    total = result.effects.loc["te"]
    other = result.query(outcome_level="well")
    other.query(subgroups="g").save(tmp_path / "fit")
    refitted = cm.load(tmp_path / "fit").query(subgroups=None)
    assert refitted.means["mean"].min() > 0.9
    assert refitted.effects.loc["te", "mean"] == pytest.approx(-total["mean"], abs=total["sd"])
    variants = other.robustness().query("effect == 'te'").set_index("variant")["mean"]
    assert "multiply robust" in variants
    np.testing.assert_allclose(variants, -total["mean"], atol=total["sd"])

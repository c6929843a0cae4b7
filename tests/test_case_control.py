"""`prevalence` is the share of the fitted cases, whichever level is asked about later."""

import numpy as np
import pytest

import chirho_mediation as cm
from tests.studies import mediate, mixed


@pytest.mark.parametrize("levels", [(0, 1), ("well", "ill")], ids=["numbers", "text"])
def test_it_stays_with_the_cases(levels, tmp_path):
    data = mixed(800).assign(y=lambda d: np.array(levels)[d.y])
    control, case = levels
    named = {} if case == 1 else {"outcome_level": case}
    result = mediate(data, covariates=["g"], prevalence=0.02, draws=200, **named)
    total = result.effects.loc["te"]
    other = result.query(outcome_level=control)
    other.query(subgroups="g").save(tmp_path / "fit")
    refitted = cm.load(tmp_path / "fit").query(subgroups=None)
    assert refitted.means["mean"].min() > 0.9
    assert refitted.effects.loc["te", "mean"] == pytest.approx(-total["mean"], abs=total["sd"])
    variants = other.robustness().query("effect == 'te'").set_index("variant")["mean"]
    assert "multiply robust" in variants
    np.testing.assert_allclose(variants, -total["mean"], atol=total["sd"])

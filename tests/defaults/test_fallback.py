"""Default equations give way to simpler ones where their own choices fail."""

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from benchmarks.populations import Population
from chirho_mediation.effects import estimate
from chirho_mediation.estimators.structural import fitting
from tests.defaults.terms.test_awkward_data import biomarker
from tests.defaults.terms.test_flexible import formulas
from tests.studies import assert_recovers, codes, mediate


@pytest.mark.parametrize("seed", [33, 36, 52])
def test_a_skewed_mediator_with_a_floor_is_answered(seed):
    """The likeliest log scale lies just under the floor, and there the mediator's means explode."""
    population = Population(seed)
    assert population.traits["mediator"] == "floored"
    table, options = population.study()
    row = cm.mediate(table, **options, draws=300).effects.loc["tnie"]
    assert row["median"] == pytest.approx(population.truth()[2], abs=3.5 * row["sd"])


@pytest.mark.parametrize(("module", "check"), [(fitting, "check_arm_means"), (estimate, "check_world_means")])
def test_no_more_is_given_up_than_fails(module, check, monkeypatch):
    real = getattr(module, check)

    def refusing_log_scales(fit, *arguments):
        if fit.model.equations["m"].family_name == "lognormal":
            raise cm.FitError("the model explodes: in this test. Try another")
        return real(fit, *arguments)

    monkeypatch.setattr(module, check, refusing_log_scales)
    data = biomarker(rows=6000).rename(columns={"t": "x", "x": "z"})
    result = mediate(data, covariates="z", draws=200)
    (note,) = (note.message for note in result.notes if note.code == "terms_given_up")
    assert "(the model explodes: in this test), so every mediator keeps its own scale" in note
    assert "rcs(m" in formulas(result)["y"]
    assert_recovers(result, {"te": 0.7, "tnie": 0.4}, sds=3.5)
    with pytest.raises(cm.FitError, match="in this test"):  # a family that was asked for is not changed
        mediate(data, covariates="z", equations={"m": {"family": "lognormal"}}, draws=50)


def test_a_product_with_empty_cells_withholds_nothing():
    """A stepped wedge in which the mediator matters more with time. Nobody is treated in the first period."""
    rng = np.random.default_rng(0)
    site = np.repeat(np.arange(60), 6 * 8)
    period = np.tile(np.repeat(np.arange(6), 8), 60)
    x = 1 * (period > site % 5)
    slope = 0.2 + 0.1 * period
    m = 0.5 * x + rng.normal(size=60)[site] + rng.normal(size=len(x))
    y = 0.3 * x + slope * m + rng.normal(size=60)[site] + rng.normal(size=len(x))
    data = pd.DataFrame({"x": x, "m": m, "y": y, "site": site, "period": np.array(list("abcdef"))[period]})
    result = mediate(data, covariates="period", cluster="site", draws=300)
    assert "x:period" in formulas(result)["m"]
    assert "not_determined" not in codes(result)
    assert_recovers(result, {"te": 0.525, "pnde": 0.3, "tnie": 0.225})
    assert not result.query(at={"period": "a"}).effects.meaningful["tnie"]

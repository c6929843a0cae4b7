"""A total effect is an ordinary result: it takes questions, plots and saves."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import mixed

ADJUSTED = {"treatment": "x", "outcome": "y", "covariates": ["z", "g"], "draws": 400}


def offered(rows=1500):
    rng = np.random.default_rng(0)
    offer = rng.binomial(1, 0.5, rows)
    hidden = rng.normal(size=rows)
    x = rng.binomial(1, expit(3 * offer - 1.5 + hidden))
    return pd.DataFrame({"offer": offer, "x": x, "y": x + hidden + rng.normal(size=rows)})


def napkin(rows=3000):
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, rows))
    w = rng.binomial(1, expit(first + second))
    z = rng.binomial(1, 0.3 + 0.4 * w)
    x = rng.binomial(1, expit(z - 0.5 + first))
    return pd.DataFrame({"w": w, "z": z, "x": x, "y": rng.binomial(1, expit(x - 0.5 + second))})


@pytest.mark.parametrize(
    ("study", "options", "question"),
    [
        (mixed, ADJUSTED, {"scale": "ratio", "level": 0.9}),
        (mixed, ADJUSTED, {"policy": "z > 0"}),
        (offered, {"instrument": "offer"}, {"standardize": True}),
        (napkin, {"graph": "w -> z -> x -> y; w <-> x; w <-> y"}, {"scale": "odds_ratio"}),
    ],
)
def test_a_saved_total_effect_answers_as_a_fresh_one(study, options, question, tmp_path):
    options = {"treatment": "x", "outcome": "y"} | options
    result = cm.effect(study(), **options)
    result.save(tmp_path / "total.safetensors")
    loaded = cm.load(tmp_path / "total.safetensors")
    assert str(loaded) == str(result)
    fresh = cm.effect(study(), **options, **question)
    pd.testing.assert_frame_equal(loaded.query(**question).effects, fresh.effects)


def test_a_standardised_effect_by_an_instrument_is_in_the_outcome_s_sds():
    data = offered()
    plain = cm.effect(data, treatment="x", outcome="y", instrument="offer")
    in_sds = plain.query(standardize=True).effects.loc["te", "median"]
    assert in_sds == pytest.approx(plain.effects.loc["te", "median"] / data.y.std(), rel=0.02)


def test_a_total_effect_is_plotted():
    result = cm.effect(mixed(), **ADJUSTED)
    labels = [label.get_text().lower() for label in result.plot("forest").axes[0].get_yticklabels()]
    assert any("total" in label for label in labels)


def test_what_needs_mediators_is_refused():
    result = cm.effect(mixed(), **ADJUSTED)
    with pytest.raises(cm.OptionError, match="Use mediate"):
        result.paths()

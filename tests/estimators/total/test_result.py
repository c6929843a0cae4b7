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


def test_an_instrument_allows_for_an_outcome_that_one_cell_mostly_lacks():
    """Those who take the treatment gain most from it, so the four cells' means do not add up."""
    rng = np.random.default_rng(0)
    rows = 20_000
    offer = rng.binomial(1, 0.5, rows)
    hidden = rng.normal(size=rows)
    x = rng.binomial(1, expit(3 * offer - 1.5 + 2 * hidden))
    y = x * (1 + 2 * hidden) + hidden + rng.normal(size=rows)
    is_missing = rng.random(rows) < 0.7 * x * offer
    data = pd.DataFrame({"offer": offer, "x": x, "y": np.where(is_missing, np.nan, y)})
    by_offer = data.assign(y=data.groupby(["offer", "x"]).y.transform("mean")).groupby("offer").mean()
    wald = by_offer.y.diff()[1] / by_offer.x.diff()[1]
    total = cm.effect(data, treatment="x", outcome="y", instrument="offer").effects.loc["te"]
    assert total["median"] == pytest.approx(wald, abs=0.5 * total["sd"])


def test_an_interval_with_no_ends_is_saved(tmp_path):
    data = offered(400).assign(offer=np.arange(400) % 2, x=np.arange(400) // 2 % 2)
    result = cm.effect(data, treatment="x", outcome="y", instrument="offer")
    result.write(tmp_path)
    assert cm.load(tmp_path).effects.loc["te", ["lower", "upper"]].tolist() == [-np.inf, np.inf]


def test_a_plan_of_treatments_has_no_curve_of_doses():
    graph = "w -> z -> x -> y; w -> y"
    result = cm.effect(napkin(), treatment=["z", "x"], outcome="y", graph=graph, control=0, treated=[1, 0])
    for ask in (result.dose_response, lambda: result.plot("dose")):
        with pytest.raises(cm.OptionError, match="dose_response.. cannot go with"):
            ask()


def test_questions_that_a_total_effect_cannot_take_say_why():
    result = cm.effect(mixed(), **ADJUSTED)
    with pytest.raises(cm.OptionError, match="'moderator' is a question for mediate"):
        result.query(moderator="z")
    with pytest.raises(cm.OptionError, match="the policy reads the outcome"):
        result.query(policy="y > 0")
    with pytest.raises(cm.OptionError, match="nothing to shift"):
        result.plot("missing_shift")


def test_the_report_of_a_selected_and_censored_sample_says_what_holds(tmp_path):
    rng = np.random.default_rng(0)
    data = mixed()
    time = rng.exponential(np.exp(-0.5 * data.x))
    data = data.assign(y=time.clip(max=2), died=time < 2)
    options = {"equations": {"y": {"event": "died"}}, "horizon": 1, "draws": 200}
    graph = "z -> x -> y; z -> y; z [selected]"
    result = cm.effect(data, treatment="x", outcome="y", graph=graph, **options)
    page = result.report(tmp_path).read_text(encoding="utf-8")
    assert "among the people who were selected" in page
    assert "Residual tests showed no lack of fit" in page

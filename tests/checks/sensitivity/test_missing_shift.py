"""Values that are missing not at random, in studies that were made so."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from tests.api.storage.modules import Line
from tests.studies import codes, flat, linear, mediate, mixed

PLAIN = {"equations": {"m": "x", "y": "x + m"}, "draws": 200}


def dropouts(data, seed=1):
    return np.random.default_rng(seed).random(len(data)) < 0.1 + 0.3 * data.x


def moved(result, key, shift):
    return result.effects.loc[f"{key}[missing_shift={shift}]", "mean"] - result.effects.loc[key, "mean"]


@pytest.fixture(scope="module")
def trial():
    data = linear(1500, a=0.5, b=0.5, direct=0.3)
    lost = dropouts(data)
    result = mediate(data.assign(y=data.y.mask(lost)), **PLAIN, missing_shift={"y": [-1, 0, 2]})
    return result, lost.groupby(data.x).mean().diff().iloc[1]


def test_a_shift_in_the_outcome_moves_the_total_effect_by_the_arms_difference_in_gaps(trial):
    result, difference = trial
    assert [moved(result, "te", shift) for shift in (-1, 0, 2)] == pytest.approx(
        [-difference, 0, 2 * difference], abs=0.005
    )
    parts = result.draws.filter(like="[missing_shift=2]")
    np.testing.assert_allclose(parts.iloc[:, 0], parts.iloc[:, 1] + parts.iloc[:, 2])


def test_the_interval_ends_at_no_effect_at_the_tipping_point(trial):
    result, _ = trial
    tipping = result.effects.loc["tipping_point[pnde]"]
    assert tipping.meaningful
    assert -1.5 < tipping["mean"] < 0
    shift = round(tipping["mean"], 3)
    there = result.query(missing_shift={"y": shift}).effects.loc[f"pnde[missing_shift={shift}]"]
    assert there.lower == pytest.approx(0, abs=0.15 * there.sd)
    assert not result.effects.meaningful["tipping_point[tnie]"]
    assert "No tipping point for tnie: no shift from -2 to 2" in flat(str(result))


def test_it_is_plotted_reported_and_saved(trial, tmp_path):
    result, _ = trial
    direct, _ = result.plot("missing_shift").axes
    curve, *_, mark = direct.lines
    assert list(curve.get_xdata()) == [-2, -1, 0, 1, 2]
    assert curve.get_ydata()[1] == pytest.approx(result.effects.loc["pnde[missing_shift=-1]", "mean"])
    assert mark.get_xdata()[0] == pytest.approx(result.effects.loc["tipping_point[pnde]", "mean"], abs=0.02)
    text = flat(result.report(tmp_path / "report").read_text())
    assert "shifted its imputed values and refitted the models" in text
    assert "For the missing values of y, no shift from -2 to 2 left the indirect effect in doubt" in text
    assert list((tmp_path / "report" / "figures").glob("missing_shift*"))
    result.save(tmp_path / "fit")
    pd.testing.assert_frame_equal(cm.load(tmp_path / "fit").query().effects, result.effects)


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}], ids=str)
def test_the_right_shift_in_a_mediator_gives_the_whole_table_s_answer(options):
    """Those who left have a mediator 1 higher than others with their treatment and outcome."""
    data = linear(2000, a=0.5, b=0.5, direct=0.3).assign(site=np.arange(2000) % 100)
    lost = dropouts(data)
    options = options | {"draws": 100, "interaction": False}
    whole = mediate(data.assign(m=data.m + lost), **options).effects.loc["tnie"]
    effects = mediate(data.assign(m=data.m.mask(lost)), **options, missing_shift={"m": 1}).effects
    assert effects.loc["tnie[missing_shift=1]", "mean"] == pytest.approx(whole["mean"], abs=whole["sd"])
    assert effects.loc["tnie", "mean"] < whole["mean"] - 2 * whole["sd"]


@pytest.mark.parametrize("levels", [("well", "ill"), ("control", "case"), (0, 1)], ids=str)
def test_two_levels_are_shifted_in_log_odds(levels):
    data = linear(4000, a=0.5)
    eta, lost = -1 + 0.5 * data.m, dropouts(data)
    data["y"] = pd.Series(np.array(levels)[np.random.default_rng(2).binomial(1, expit(eta))]).mask(lost)
    result = mediate(data, **PLAIN, outcome_level=levels[1], missing_shift={"y": [-1, 1.5]})
    for shift in (-1, 1.5):
        by_arm = ((expit(eta + shift) - expit(eta)) * lost).groupby(data.x).mean()
        assert moved(result, "te", shift) == pytest.approx(by_arm[1] - by_arm[0], abs=0.012)


def test_a_count_stays_a_count_and_a_note_says_what_that_leaves():
    data = linear(1500, a=0.5)
    lost = dropouts(data)
    data["y"] = pd.Series(np.random.default_rng(2).poisson(np.exp(0.3 * data.m))).mask(lost)
    result = mediate(data, equations={"y": {"family": "poisson"}}, draws=100, missing_shift={"y": [0.5]})
    assert moved(result, "te", 0.5) == pytest.approx(
        0.5 * lost.groupby(data.x).mean().diff().iloc[1], abs=0.025
    )
    assert "shift_held_back" not in codes(result)
    assert "shift_held_back" in codes(result.query(missing_shift={"y": [-3]}))


def test_several_columns_are_shifted_one_at_a_time():
    data = linear(400, a=1, b=1, direct=1)
    data = data.assign(m=data.m.mask(dropouts(data)), y=data.y.mask(dropouts(data, 2)))
    both = mediate(data, **PLAIN | {"draws": 40}, missing_shift={"m": [1], "y": [1]})
    alone = both.query(missing_shift={"y": [1]}).effects
    assert both.effects.loc["te[missing_shift=1 in y]"].equals(alone.loc["te[missing_shift=1]"])
    assert {"tnie[missing_shift=1 in m]", "tipping_point[tnie][in m]"} <= set(both.effects.index)
    assert "gaps in m shifted by 1" in str(both)


def test_a_user_s_imputed_values_are_shifted():
    data = linear(600, a=0.5, b=0.5, direct=0.3)
    lost, rng = dropouts(data), np.random.default_rng(2)
    stack = pd.concat(data.assign(set=n, y=data.y + lost * rng.normal(size=600)) for n in range(1, 6))
    result = mediate(stack, **PLAIN, imputation="set", missing_shift={"y": [1]})
    assert moved(result, "te", 1) == pytest.approx(lost.groupby(data.x).mean().diff().iloc[1], abs=0.005)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"missing_shift": {"z": 1}}, "'z', which has no gaps"),
        ({"missing_shift": {"m": 1}, "missing": "drop"}, "leave out missing='drop'"),
        ({"missing_shift": {"k": 1}}, "missing_shift names 'k'"),
        ({"missing_shift": {"g": 1}}, "have no order"),
        ({"missing_shift": {"m": []}}, "missing_shift"),
        ({"missing_shift": {"m": np.inf}}, "missing_shift"),
        ({"missing_shift": {"m": 1}, "estimator": "multiply_robust"}, "missing_shift cannot go with"),
        ({"missing_shift": {"m": 1}, "sparse": True}, "cannot go with missing_shift"),
        ({"missing_shift": {"m": 1}, "model": Line(), "outcome": "v", "covariates": []}, "your own model"),
    ],
)
def test_refusals(options, message):
    data = mixed(200).assign(v=lambda d: d.z + d.m, m=lambda d: d.m.mask(dropouts(d)))
    with pytest.raises(cm.OptionError, match=message):
        mediate(data, **{"covariates": ["z", "g"], "draws": 40} | options)


def test_a_shift_that_the_equations_cannot_take_spoils_no_other():
    data = linear(500, a=0.6, b=0.6, direct=0.5)
    data["y"] = np.exp(data.y).mask(np.arange(500) % 3 == 0)
    result = mediate(
        data, equations={"y": {"family": "lognormal"}}, missing_shift={"y": [-30, 0.1]}, draws=200
    )
    meaningful = result.effects["meaningful"]
    assert meaningful["te[missing_shift=0.1]"]
    assert not meaningful["te[missing_shift=-30]"]
    assert result.plot("missing_shift").axes


def test_the_summary_shows_where_the_direct_effect_tips():
    data = linear(2000, a=0.5, b=0.5, direct=0.5)
    data["y"] = data.y.mask((data.x == 1) & (np.arange(2000) % 3 > 0))
    assert "tipping_point[pnde]" in str(mediate(data, missing_shift={"y": [1]}, draws=200))

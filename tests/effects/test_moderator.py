"""Moderated mediation, against least squares and known truth."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.optimize import brentq
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.study.options.config import read_config
from tests.studies import assert_recovers, codes, mediate

CONFIGS = Path(__file__).parents[2] / "configs"


def study(rows=3000):
    rng = np.random.default_rng(0)
    x, w = rng.integers(0, 2, rows), rng.normal(2, 1, rows)
    m = (0.8 - 0.3 * w) * x + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "w": w, "m": m, "y": 0.2 * x * w + m + rng.normal(size=rows)})


@pytest.mark.parametrize("model", [4, 6, 7, 8, 14, 58])
def test_process_models_agree_with_least_squares(model):
    path, options = read_config(CONFIGS / f"process_{model}.yaml")
    data, result = pd.read_csv(path), cm.mediate(path, **options)
    fits = {
        name: smf.ols(f"{name} ~ {formula}", data).fit().params
        for name, formula in options["equations"].items()
    }
    a, b = fits["strain"], fits["exhaustion"]

    def indirect(w):
        return (a.workload + a.get("workload:support", 0) * w) * (b.strain + b.get("strain:support", 0) * w)

    if "moderator" in options:
        low, middle, high = np.percentile(data.support, [16, 50, 84]).round(2)
        expected = {f"tnie[support={w:g}]": indirect(w) for w in (low, middle, high)}
        expected["index[support]"] = (indirect(high) - indirect(low)) / (high - low)
        expected[f"pnde[support={low:g}]"] = b.workload + b.get("workload:support", 0) * low
    else:
        expected = {"via[strain]" if model == 6 else "tnie": indirect(0), "pnde": b.workload}
    assert_recovers(result, expected, sds=0.15)
    assert not codes(result) & {"no_moderation_terms", "not_determined"}


@pytest.mark.parametrize("flexible", [True, False])
def test_default_equations_let_it_move_every_path(flexible):
    result = mediate(study(), moderator="w", at={"w": [1, 3]}, flexible=flexible)
    assert_recovers(
        result, {"tnie[w=1]": 0.5, "tnie[w=3]": -0.1, "pnde[w=3]": 0.6, "index[w]": -0.3, "tnie": 0.2}
    )


def test_a_query_refits_for_a_new_moderator():
    plain = mediate(study(), covariates="w", flexible=False)
    assert_recovers(plain.query(moderator="w"), {"index[w]": -0.3})


def test_the_range_is_johnson_and_neyman_s():
    data = study()
    result = mediate(data, moderator="w", equations={"m": "x * w", "y": "x * w + m"}, draws=10_000)
    fit = smf.ols("m ~ x * w", data).fit()  # the second path is sure, so the first decides

    def t_value(w):
        return fit.t_test([0, 1, 0, w]).tvalue.item()

    above, below = result.johnson_neyman().itertuples()
    assert (above.sign, below.sign) == (1, -1)
    assert above.end == pytest.approx(brentq(lambda w: t_value(w) - 1.96, 0, 5), abs=0.03)
    assert below.start == pytest.approx(brentq(lambda w: t_value(w) + 1.96, 0, 5), abs=0.05)
    edges = [
        line.get_xdata()[0] for line in result.plot("moderator").axes[0].lines if line.get_linestyle() == ":"
    ]
    assert edges == [above.end, below.start]
    assert f"above 0 where w was below {above.end:.2f}" in " ".join(str(result).split())


def test_a_few_codes_are_levels():
    data = study().assign(w=np.arange(3000) % 3 + 1)
    data["m"] = data.x * (data.w == 2) + np.random.default_rng(1).normal(size=3000)
    result = mediate(data.assign(y=data.m + np.random.default_rng(2).normal(size=3000)), moderator="w")
    assert_recovers(result, {"tnie[w=1]": 0, "tnie[w=2]": 1, "tnie[w=3 vs w=1]": 0})
    with pytest.raises(cm.OptionError, match="as a number"):
        result.johnson_neyman()


def test_two_levels_and_a_ratio():
    data = study().assign(w=lambda d: np.where(d.w > 2, "old", "young"))
    data["y"] = np.random.default_rng(1).random(3000) < expit(data.m)
    draws = mediate(data, moderator="w", scale="odds_ratio").draws
    np.testing.assert_allclose(draws["index[w]"], draws["tnie[w=young]"] / draws["tnie[w=old]"])
    assert np.quantile(draws["index[w]"], 0.025) > 1


def test_with_a_graph_gaps_and_saving(tmp_path):
    data = study().assign(w=lambda d: d.w.where(d.index % 10 > 0))
    result = mediate(data, moderator="w", graph="x -> m -> y; x -> y; w -> {m y}")
    assert_recovers(result, {"index[w]": -0.3})
    result.save(tmp_path / "fit")
    assert str(cm.load(tmp_path / "fit")) == str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"moderator": "m"}, "both a mediator and the moderator"),
        ({"moderator": "w", "at": {"w": 1}}, "two or more"),
        ({"moderator": "w", "among": ["treated", "control"]}, "cannot go with"),
        ({"moderator": "w", "estimator": "multiply_robust"}, "moderator cannot go with"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(cm.OptionError, match=message):
        mediate(study(200), **options)


@pytest.mark.parametrize(
    ("points", "rare", "equations"),
    [(7, 2, {"m": "x * w", "y": "x + m"}), (7, 1, {"m": "x * w", "y": "x + m"}), (5, 2, {})],
)
def test_one_row_at_a_probed_point_of_a_scale_withholds_nothing(points, rare, equations):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 600)
    w = np.append(rare, rng.choice(np.setdiff1d(np.arange(1, points + 1), rare), 599))
    m = 0.5 * w * x + rng.normal(size=600)
    data = pd.DataFrame({"x": x, "w": w, "m": m, "y": m + rng.normal(size=600)})
    result = mediate(data, moderator="w", at={"w": [rare, 5]}, equations=equations, draws=200)
    truth = {f"tnie[w={rare}]": 0.5 * rare, "tnie[w=5]": 2.5, "index[w]": 0.5}
    assert result.effects.meaningful[list(truth)].all()
    assert_recovers(result, truth)


def test_the_end_of_a_scale_that_one_arm_never_reaches_is_withheld():
    data = study(600).assign(w=lambda d: np.minimum(d.index % 5, 3 + d.x))
    result = mediate(data, at={"w": [1, 4]}, equations={"m": "x * w", "y": "x + m"}, draws=100)
    assert result.effects.meaningful[["tnie[w=1]", "tnie[w=4]"]].tolist() == [True, False]


@pytest.mark.parametrize("end", [1, 6])
def test_one_row_at_the_end_of_a_scale_leaves_the_index_alone(end):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 800)
    w = np.r_[end, rng.integers(2, 6, 799)]
    m = 0.5 * w * x + rng.normal(size=800)
    data = pd.DataFrame({"x": x, "w": w, "m": m, "y": 0.6 * m + rng.normal(size=800)})
    result = mediate(data, moderator="w", interaction=False, flexible=False, draws=300)
    assert_recovers(result, {"index[w]": 0.3})
    assert "varied with w" in " ".join(str(result).split())

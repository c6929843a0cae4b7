"""What is printed, and in whose words."""

import re

import numpy as np
import pyreadstat
import pytest

import chirho_mediation as cm
from chirho_mediation.report.numbers import fixed, interval_decimals
from tests.studies import flat, linear, mediate

WORDS = {"labels": {"x": "therapy", "m": "self-efficacy", "y": "sleep"}, "units": {"y": "minutes"}}


def test_a_plain_summary_fits_one_screen_and_the_rest_is_a_call_away():
    result = mediate(linear(a=1), flexible=False)
    lines = str(result).splitlines()
    assert len(lines) <= 24
    assert max(map(len, lines)) <= 100
    assert "tnde" not in str(result)
    assert all(part in result.details() for part in ("tnde", "y ~ x * m", "Assumed", "x -> m -> y"))


def test_the_finding_has_the_user_s_words_and_the_table_s_digits():
    result = mediate(linear(), **WORDS)
    assert flat(result).startswith("Overall, therapy (1 versus 0) raised mean sleep: the total effect was 1")
    told = re.search(r"through self-efficacy, was (\S+) minutes \((.*?)\)", flat(result))
    assert f"Indirect effect {told[1]} {told[2]}" in flat(result)
    assert float(told[1]) == pytest.approx(result.effects["mean"].tnie, abs=0.005)
    assert "mean rest" in str(result.query(labels={"y": "rest"}))


@pytest.mark.parametrize(
    ("write", "name"), [(pyreadstat.write_dta, "a.dta"), (pyreadstat.write_sav, "a.sav")]
)
def test_variable_labels_are_the_default(write, name, tmp_path):
    write(linear(), str(tmp_path / name), column_labels={"x": "therapy", "y": "sleep"})
    mediate(tmp_path / name, labels={"x": "the course"}).save(tmp_path / "fit")
    assert "the course (1 versus 0) raised mean sleep" in flat(cm.load(tmp_path / "fit").query())


def test_an_unclear_effect_is_not_said_to_raise():
    assert "did not clearly change" in flat(
        mediate(linear(a=0, direct=0).assign(y=np.resize([1, 2, 4], 400)))
    )


def test_moderation_opens_with_how_the_effect_varies():
    data = linear(1000).assign(w=np.random.default_rng(1).normal(size=1000))
    result = mediate(data.assign(m=data.m + data.x * data.w, y=data.y + 3 * data.x * data.w), moderator="w")
    assert flat(result).startswith(
        "The indirect effect of x (1 versus 0) on mean y, through m, varied with w."
    )


@pytest.mark.parametrize(
    ("figures", "written"),
    [
        ((0.94321, 0.2271, 1.7444), "0.94 0.23 1.74"),
        ((12345.6, 8001.2, 16789.0), "12,300 8,000 16,800"),
        ((1.5, 0.004, 3.0), "1.50 0.00 3.00"),
        ((3.21e-7, 1.11e-7, 5.4e-7), "0.00000032 0.00000011 0.00000054"),
        ((1.66e-16, -2e-16, 3e-16), "0 0 0"),
    ],
)
def test_digits_follow_the_uncertainty(figures, written):
    assert " ".join(fixed(x, interval_decimals(*figures)) for x in figures) == written


@pytest.mark.parametrize(("kind", "along"), [("forest", "x"), ("densities", "x"), ("sensitivity", "y")])
def test_ratio_axes_have_plain_numbers_and_a_null_of_one(kind, along):
    data = linear(300, a=1, b=0.5, direct=0.5).assign(y=lambda d: np.exp(d.y))
    for axes in (
        mediate(data, scale="ratio", draws=100, equations={"y": {"family": "lognormal", "formula": "x + m"}})
        .plot(kind)
        .axes
    ):
        ticks = [tick.get_text() for tick in getattr(axes, f"get_{along}ticklabels")()]
        assert getattr(axes, f"get_{along}scale")() == "log"
        assert "1" in ticks
        assert len(ticks) >= 3
        assert all(re.fullmatch(r"[\d,.]+", tick) for tick in ticks)
        assert any(list(getattr(line, f"get_{along}data")()) == [1, 1] for line in axes.lines)

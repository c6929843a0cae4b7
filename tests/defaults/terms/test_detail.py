"""Detail that grows with the data: levels, steps and fine curves, and the test of what is left."""

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from tests.defaults.terms.test_flexible import formulas, mediate, worst_error
from tests.studies import assert_recovers, codes, flat

TRUTH = {"te": 0.45, "pnde": 0.25, "tnie": 0.2}


def confounded(hidden, rng, **columns):
    """`hidden` acts on everything, and the analyst has only the columns behind it."""
    x = rng.binomial(1, expit(0.6 * (hidden - hidden.mean())))
    m = 0.5 * x + hidden + rng.normal(size=len(x))
    y = 0.25 * x + 0.4 * m + hidden + rng.normal(size=len(x))
    return pd.DataFrame({"x": x, "m": m, "y": y, **columns})


def districts(rng, rows):
    z = rng.integers(100, 180, rows)
    return rng.normal(size=180)[z], z


def cut_off(rng, rows):
    z = rng.normal(-3, 1, rows)
    return 3.0 * (z > -2.6), z


def seasons(rng, rows):
    day = rng.uniform(0, 6 * 365, rows)
    return 1.5 * np.cos(2 * np.pi * day / 365), day


DETAILS = {districts: "C(z)", cut_off: "I(z > -2.", seasons: "rcs(z, 33)"}
IN_WORDS = {districts: "a category for each value of z", cut_off: "a step in z", seasons: "a spline for z"}


@pytest.mark.parametrize("confounder", DETAILS)
@pytest.mark.parametrize("feature", ["alone", "gaps", "weights"])
def test_a_confounder_gets_the_detail_that_it_has(confounder, feature, tmp_path):
    rng = np.random.default_rng(0)
    hidden, z = confounder(rng, 3000)
    data = confounded(hidden, rng, z=z, w=rng.uniform(1, 4, 3000))
    if feature == "gaps":
        data["m"] = data.m.mask(rng.random(3000) < 0.05)
    options = {"covariates": "z"} | ({"weights": "w"} if feature == "weights" else {})
    result = mediate(data, **options)
    assert DETAILS[confounder] in formulas(result)["y"]
    assert_recovers(result, TRUTH, sds=3.5)
    assert "residual_pattern" not in codes(result)
    if feature == "alone":
        straight = mediate(data, equations={"m": "x + z", "y": "x + m + z"})
        assert worst_error(straight, TRUTH) > 5
        assert IN_WORDS[confounder] in flat(result.report(tmp_path, refit=False).read_text())


def test_many_idle_covariates_leave_the_search_on():
    rng = np.random.default_rng(0)
    z = rng.uniform(-2, 2, (40, 120))
    data = confounded(1.2 * z[0] ** 2, rng, **{f"z{number}": column for number, column in enumerate(z)})
    result = mediate(data, covariates="z*")
    assert "rcs(z0" in formulas(result)["y"]
    assert worst_error(result, TRUTH) < 3.5


def kinds(count, rows=3000):
    """The treatment favours every third kind, and only those act."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, rows)
    acts = np.arange(count) % 3 == 1
    chances = np.array([np.ones(count) / count, (1 + 2 * acts) / (1 + 2 * acts).sum()])
    m = (rng.random(rows)[:, None] > chances[x].cumsum(1)).sum(1)
    data = pd.DataFrame({"x": x, "m": m + 1, "y": 0.3 * x + 1.5 * acts[m] + rng.normal(size=rows)})
    return data, {"pnde": 0.3, "tnie": 1.5 * (chances[1] - chances[0]) @ acts}


@pytest.mark.parametrize("count", [3, 4, 24])
def test_a_mediator_s_numbers_may_name_kinds(count):
    data, truth = kinds(count)
    result = mediate(data)
    assert result.to_dict()["equations"]["m"]["family"] == "categorical"
    assert_recovers(result, truth)


@pytest.mark.parametrize(
    "question",
    [{"controlled": {"m": 2.5}}, {"rho": 0.2}, {"reliability": 0.8}, {"missing_shift": {"m": [1]}}],
    ids=str,
)
def test_a_question_that_takes_kinds_for_a_number_is_refused(question):
    data = kinds(5, 800)[0]
    if "missing_shift" in question:
        data["m"] = data.m.mask(data.index < 40)
    with pytest.raises(cm.OptionError, match="categorical|level|2.5"):
        mediate(data, draws=50, **question)


def test_a_later_mediator_reads_kinds_by_level():
    data, truth = kinds(5)
    data["later"] = data.x + np.random.default_rng(1).normal(size=len(data))
    result = mediate(data, mediators=["m", "later"], draws=300)
    assert "C(m)" in formulas(result)["later"]
    assert_recovers(result, truth)


def test_kinds_that_are_not_probable_leave_a_mediator_a_number():
    changes = []
    for rows in range(60, 180, 6):
        result = mediate(kinds(5, rows)[0], draws=50)
        changes.append(result.to_dict()["equations"]["m"]["family"] == "categorical")
        assert changes[-1] == any("the levels of m" in note.message for note in result.notes)
    assert 0 < sum(changes) < len(changes)


@pytest.mark.parametrize("path", ["first", "second"])
def test_a_path_may_curve_along_a_moderator(path):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 3000)
    w = rng.uniform(-1.5, 1.5, 3000)
    bent = 0.2 + 0.5 * w**2
    a, b = (bent, 0.6) if path == "first" else (0.6, bent)
    m = a * x + rng.normal(size=3000)
    data = pd.DataFrame({"x": x, "w": w, "m": m, "y": 0.3 * x + b * m + rng.normal(size=3000)})
    result = mediate(data, moderator="w", at={"w": [-1, 0, 1]})
    assert_recovers(result, {"tnie[w=-1]": 0.42, "tnie[w=0]": 0.12, "tnie[w=1]": 0.42})
    assert "through m, varied with w" in flat(result)


def test_a_written_equation_that_takes_kinds_for_a_number_is_told():
    result = mediate(kinds(5, 800)[0], equations={"m": "x"}, draws=50)
    assert "Give m the categorical family" in flat(result)


def test_a_rating_with_uneven_steps_stays_a_number():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 6000)
    m = np.round(3 + 0.5 * x + rng.normal(size=6000)).clip(1, 5).astype(int)
    y = np.array([0, 0, 0.2, 1.2, 1.4, 2.4])[m] + rng.normal(size=6000)
    result = mediate(pd.DataFrame({"x": x, "m": m, "y": y}), controlled={"m": 2.5})
    assert "rcs(m, 5)" in formulas(result)["y"]
    assert_recovers(result, {"te": y[x == 1].mean() - y[x == 0].mean(), "pnde": 0})


def test_codes_that_a_question_needs_as_a_number_are_still_adjusted_for():
    rng = np.random.default_rng(0)
    z = rng.integers(1, 7, 4000)
    data = confounded(1.5 * (z % 2), rng, z=z)
    result = mediate(data, covariates="z", at={"z": 3.5})
    assert "rcs(z, 6)" in formulas(result)["y"]
    assert_recovers(result, TRUTH, sds=3.5)


def test_what_no_term_explains_is_reported():
    rng = np.random.default_rng(0)
    z = rng.uniform(-1, 1, (3, 3000))
    data = confounded(np.sign(z).prod(0), rng, a=z[0], b=z[1], c=z[2])
    result = mediate(data, covariates=["a", "b", "c"], draws=100)
    assert "varies with a, b, c together" in next(
        n.message for n in result.notes if n.code == "residual_pattern"
    )
    written = mediate(data, equations={"m": "x + a + b + c", "y": "x + m + a + b + c"}, draws=100)
    for checked in (result.check(), written.check()):
        assert checked.table.query("check == 'pattern' and equation == 'm'").fails.all()
        assert not checked.passed


def test_filled_values_show_no_detail_of_their_own():
    """No row is complete, so terms are chosen on a filled copy, in which alike rows share their donors."""
    rng = np.random.default_rng(0)
    data = confounded(np.zeros(900), rng, **{f"z{n}": rng.normal(size=900) for n in range(3)})
    for number in range(3):
        data.loc[data.index % 3 == number, f"z{number}"] = np.nan
    result = mediate(data, covariates="z*", draws=100)
    assert not any(f", {knots})" in formulas(result)["y"] for knots in (9, 17, 33, 65))
    assert result.check().passed

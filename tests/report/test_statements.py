"""The summary, the notes and the report say only what is so."""

import re

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.nn import PyroModule, PyroSample
from scipy.special import expit

from chirho_mediation.report.documents import draft
from chirho_mediation.report.plots.diagram import _coefficient
from tests.studies import CLASSIC, codes, flat, linear, mediate, mixed, supplement

QUICK = CLASSIC | {"draws": 200}


def page(result, folder):
    return flat(result.report(folder, refit=False).read_text())


def message(result, code):
    return next(note.message for note in result.notes if note.code == code)


def test_an_excess_is_not_called_the_controlled_direct_effect():
    result = mediate(mixed(), covariates="z", scale="ratio", controlled={"m": 0}, **QUICK)
    (told,) = re.findall(r"the controlled direct effect was (\S+)", flat(result))
    assert float(told) == pytest.approx(result.effects["median"]["cde[m=0]"], abs=0.05)
    assert "Interaction only, as an excess" in flat(result)
    assert "Interaction and mediation, as an excess" in flat(result)
    assert "tnie / te, as differences" in flat(result.details())
    assert "excess" not in flat(result.query(at={"z": [0, 1]}))
    assert "excess" not in flat(result.query(scale="difference"))


@pytest.mark.parametrize(
    ("options", "absent"),
    [
        ({"equations": {"y": "m"}}, "direct"),
        ({"graph": "x -> m; m -> y"}, "direct"),
        ({"equations": {"y": "x"}}, "indirect"),
        ({"equations": {"m": "1"}}, "indirect"),
    ],
)
def test_a_missing_arrow_gives_no_proportion(options, absent):
    result = mediate(linear(), **options, **QUICK)
    assert not result.effects.meaningful[["proportion_mediated", "proportion_explained"]].any()
    assert f"No proportion is given, because the model fixes the {absent} effect at 0" in flat(result)
    assert "was 0 (fixed by the model)" in flat(result)


def test_nor_does_a_module_without_the_direct_arrow():
    class Chain(PyroModule):
        def __init__(self):
            super().__init__()
            self.slopes = PyroSample(dist.Normal(torch.zeros(2), 5.0).to_event(1))

        def forward(self):
            x = pyro.sample("x", dist.Bernoulli(0.5))
            m = pyro.sample("m", dist.Normal(self.slopes[0] * x, 1.0))
            pyro.sample("y", dist.Normal(self.slopes[1] * m, 1.0))

    result = mediate(linear(direct=0), model=Chain(), draws=200)
    assert not result.effects.meaningful["proportion_mediated"]
    assert "100%" not in str(result)


def test_a_direct_effect_near_0_is_still_a_finding():
    result = mediate(linear(direct=0, seed=1), interaction=False, **QUICK)
    assert result.effects.loc["proportion_mediated", "median"] == pytest.approx(1, abs=0.1)
    assert "by the model" not in flat(result)


def test_a_significant_test_is_not_called_no_lack_of_fit(tmp_path):
    data = linear(1500).assign(z=np.random.default_rng(1).normal(size=1500))
    sound = mediate(data, covariates="z", **QUICK)
    assert "showed no lack of fit" in page(sound, tmp_path / "sound")
    assert "No check found a fault" in str(sound.check())
    bend = 0.25 * data.z**2  # the treatment is random, so the bend leaves the effects alone
    bent = mediate(data.assign(m=data.m + bend, y=data.y + 3 * bend), covariates="z", **QUICK)
    assert bent.check().table.p_value.min() < 1e-9
    assert "m: curvature (p < 0.001)" in str(bent.check())
    text = page(bent, tmp_path / "bent")
    assert "no lack of fit" not in text
    assert "departure from the model for m (p &lt; 0.001" in text


def test_nor_is_a_gap_between_the_arms_that_no_replicate_reaches():
    """The formula lacks the treatment, whose effect on the outcome is 3.7 standard errors."""
    data = linear(1600, a=0, b=0, direct=0)
    residual = data.y - data.y.groupby(data.x).transform("mean")
    data["y"] = residual / residual.std() + 3.7 * 2 / 40 * data.x
    checked = mediate(data, equations={"y": "m"}, **QUICK).check()
    assert checked.table.query("equation == 'y' and check.str.contains('gap')").p_value.item() < 0.002
    assert "No check found a fault" not in str(checked)


def test_the_note_on_overlap_has_the_share_of_all_rows():
    """A sample of the rows would see no treated row in several rare towns, and extrapolate there."""
    rng = np.random.default_rng(0)
    data = linear(30_000).assign(town=rng.integers(0, 20, 30_000).astype(str))
    data["town"] = "t" + data.town
    data["x"] = rng.binomial(1, 0.01, len(data))
    assert "poor_overlap" not in codes(mediate(data, covariates="town", **QUICK))
    untreated = data.town.isin(["t0", "t1"])
    result = mediate(data.assign(x=data.x.where(~untreated, 0)), covariates="town", **QUICK)
    assert result.overlap().extrapolated.mean() == untreated.mean()
    assert f"About {untreated.mean():.0%} of rows" in message(result, "poor_overlap")


def test_overlap_shows_the_contrast_that_the_note_speaks_of():
    rng = np.random.default_rng(0)
    data = linear(900).assign(x=np.arange(900) % 3)
    data["z"] = rng.normal(size=900) + 6 * (data.x == 2)
    result = mediate(data, covariates="z", control=0, **QUICK)
    scores = result.overlap()
    assert set(scores.arm) == {"0", "2"}
    share = scores.extrapolated.mean()
    assert f"About {share:.0%} of the rows with x = 0 or 2" in message(result, "poor_overlap")


def test_the_products_that_are_named_are_in_the_equations():
    data = linear(60, a=0.5, b=1, direct=0).assign(x=np.arange(60) % 2)
    data["z"] = np.random.default_rng(1).normal(size=60)
    result = mediate(data.assign(y=data.y + 2 * data.x * data.m * data.z), covariates="z", draws=200)
    said, _, written = message(result, "terms_added").partition("equations=")
    assert "x x m x z (in y" in said
    for product in re.findall(r"[:;] (\w(?: x \w)+) \(", said):
        assert product.replace(" x ", ":") in written


def test_a_curve_that_gave_way_to_levels_is_not_named():
    rng = np.random.default_rng(1)
    data = linear(1500, seed=10).assign(z=rng.integers(0, 15, 1500))
    data["m"] += 0.024 * (data.z - 7) ** 2  # a curve comes first, for m, and then levels, for y
    data["y"] = data.m + 0.3 * (data.z % 2) + rng.normal(size=1500)
    said, _, written = message(mediate(data, covariates="z", draws=200), "terms_added").partition(
        "equations="
    )
    assert "the levels of z" in said
    assert "rcs(z" not in written
    assert "a curve in z" not in said


def test_a_report_with_negative_effects_and_covariates_that_do_not_vary(tmp_path, monkeypatch):
    monkeypatch.setattr(draft, "MAX_TABLE_ROWS", 2)
    data = linear(direct=-9).assign(town="south", year=2020)
    result = mediate(data, covariates=["town", "year"], labels={"m": "-1+cmd"}, **QUICK)
    text = supplement(result, tmp_path)
    assert "x:m" in text.partition("Coefficients, in")[2].partition("</table>")[0]
    assert "tables/coefficients.csv has them all" in text
    main = pd.read_csv(tmp_path / "tables" / "main.csv", dtype=str)
    assert float(main.Estimate[0]) == pytest.approx(result.effects["mean"].te, abs=0.01)
    assert re.fullmatch(r"-[\d.]+ to -[\d.]+", main.iloc[0, 2])
    sample = pd.read_csv(tmp_path / "tables" / "sample.csv", index_col=0)
    assert sample.loc["y, mean (sd)", "x = 1"].startswith("-")
    assert "'-1+cmd, mean (sd)" in sample.index


def test_a_hazard_takes_a_covariate_with_one_level():
    rng = np.random.default_rng(0)
    data = linear().assign(y=rng.exponential(size=400), event=rng.binomial(1, 0.8, 400), town="south")
    result = mediate(data, covariates="town", equations={"y": {"event": "event"}}, horizon=1, draws=200)
    assert result.check().table.p_value.notna().all()


@pytest.mark.parametrize(
    ("mean", "sd", "written"), [(-0.03, 0.6, "-0.03"), (0.004, 0.1, "0.004"), (-0.26, 0.6, "-0.3")]
)
def test_a_small_slope_keeps_its_sign_in_the_diagram(mean, sd, written):
    assert _coefficient(np.array([mean - sd, mean + sd])) == written


def test_the_report_says_when_an_e_value_was_converted(tmp_path):
    data = linear()
    text = page(mediate(data, **QUICK), tmp_path / "continuous")
    assert "converted from a standardised difference to an approximate risk ratio, was" in text
    assert "exp(0.91 d)" in text
    events = np.random.default_rng(1).binomial(1, expit(data.m - 2))
    binary = page(mediate(data.assign(y=events), **QUICK), tmp_path / "binary")
    assert "The E-value of the indirect effect was" in binary
    assert "converted" not in binary


def test_a_name_that_holds_a_word_of_a_definition_is_kept_on_the_ratio_scale():
    data = linear(a=0.5, b=0.3, direct=0.3).assign(k=np.random.default_rng(1).normal(size=400))
    data = data.assign(y=data.y > 0).rename(columns={"m": "consumption - net"})
    result = mediate(data, mediators=["consumption - net", "k"], scale="ratio", **QUICK)
    assert "via[consumption - net] / via[k]" in result.details()

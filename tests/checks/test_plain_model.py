"""What the summary, the paths and the diagram make of terms that were averaged over."""

import numpy as np
import pytest

from chirho_mediation.checks import plain_model
from tests.defaults.terms.test_detail import kinds
from tests.defaults.terms.test_flexible import formulas
from tests.studies import codes, flat, linear, mediate

PLAIN = {"flexible": False, "interaction": False}


def acts_only_under_control():
    data = linear(800, a=1, b=0.6, direct=0.5)
    data["z"] = np.random.default_rng(1).uniform(-2, 2, 800)
    return data.assign(y=data.y - 0.6 * data.x * data.m + data.z**2)


def test_the_plain_model_s_other_conclusion_is_shown_with_its_cause():
    data = acts_only_under_control()
    result = mediate(data, covariates="z")
    plain = mediate(data, covariates="z", **PLAIN).effects.loc["tnie"]
    assert result.effects.loc["tnie", "lower"] < 0 < plain.lower
    shown = (
        f"another conclusion: indirect effect {plain['mean']:.2f} ({plain.lower:.2f} to {plain.upper:.2f})"
    )
    assert shown in flat(result)
    assert "mostly due to x x m," in flat(result)


def test_the_report_has_the_other_conclusion_too(tmp_path):
    page = mediate(acts_only_under_control(), covariates="z", draws=300).report(tmp_path, refit=False)
    assert "leads to another conclusion: indirect effect" in flat(page.read_text())


def test_levels_are_named_as_the_cause():
    assert "mostly due to the levels of m," in flat(mediate(kinds(6)[0], draws=300))


def test_a_clear_result_takes_no_second_fit(monkeypatch):
    monkeypatch.setattr(plain_model, "fit_analysis", None)
    assert "plain model" not in flat(mediate(linear(), equations={"m": {"family": "gaussian"}}, draws=300))


def test_only_terms_that_probably_matter_are_named():
    weak = mediate(linear(300, a=0.5, b=0.4, direct=0.3))
    assert weak.to_dict()["equations"]["y"]["probabilities"]["x:m"] < 0.5
    assert "terms_added" not in codes(weak)
    assert "x:m optional with probability 0." in flat(weak.details())
    assert "x x m (in y, with probability over 0.99)" in flat(
        mediate(acts_only_under_control(), covariates="z")
    )


@pytest.mark.parametrize(
    "options", [{"interaction": True}, {"controlled": {"m": 0}}, {"flexible": False}], ids=str
)
def test_the_product_is_sure_where_it_is_asked_for(options):
    result = mediate(linear(300, a=0.5), draws=50, **options)
    assert formulas(result)["y"].startswith("x * m")
    assert "x:m" not in result.to_dict()["equations"]["y"].get("probabilities", {})


def test_paths_and_the_diagram_pass_over_an_improbable_curve(tmp_path):
    data = linear(1500, a=3, b=0.75, direct=1)
    result = mediate(data)
    assert "rcs(m, 5)" in formulas(result)["y"]
    paths = result.paths().set_index("path")
    assert paths.loc["x -> m -> y", "mean"] == pytest.approx(2.25, abs=3 * paths.loc["x -> m -> y", "sd"])
    assert paths["mean"].sum() == pytest.approx(result.effects.loc["te", "mean"], abs=0.01)
    slope = np.linalg.lstsq(np.column_stack([data.x**0, data.x, data.m]), data.y)[0][2]
    on_arrows = [float(text.get_text()) for text in result.plot("diagram").axes[0].texts[:3]]
    assert min(on_arrows) == pytest.approx(slope, abs=0.005)


def test_paths_pass_through_a_mediator_with_a_link():
    data = linear(2000, a=1, b=0, direct=0.5)
    data["m"] = 1 * (data.m > 0.5)
    result = mediate(data.assign(y=data.y + data.m))
    through = result.paths().set_index("path").loc["x -> m -> y"]
    assert through["mean"] == pytest.approx(result.effects.loc["tnie", "mean"], rel=0.01)
    assert through["coefficients"][0] == pytest.approx(data.groupby("x").m.mean().diff().iloc[1], abs=0.01)

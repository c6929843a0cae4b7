"""Refusals come before the fit, and advice can be followed."""

import ast
import re

import numpy as np
import pytest

import chirho_mediation as cm
from chirho_mediation.estimators.structural import fitting
from tests.studies import codes, linear, mediate, mixed


@pytest.fixture
def no_fit(monkeypatch):
    _ = cm.mediate, cm.effect  # each is imported on first use, which needs the function
    monkeypatch.delattr(fitting, "fit_assembled")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reliability": 0.8, "cluster": "g"}, "reliability cannot go with cluster"),
        ({"rho": 0.2, "mediators": ["m", "k"]}, "rho_mediator"),
        ({"rho": 0.2, "mediators": ["k"]}, "ordered noise"),
        ({"reliability": 0.8, "mediators": ["k"]}, "for gaussian variables"),
        ({"scale": "ratio", "outcome": "z"}, "true zero"),
        ({"at": {"z": 1}}, "not among the fit's covariates"),
        ({"controlled": {"k": "bus"}}, "not among the fit's mediators"),
        ({"ordered": True, "post_treatment": ["k"]}, "cannot go with post_treatment"),
        ({"covariates": ["z"], "subgroups": "z"}, "at most 20 values"),
        ({"equations": {"m": "log(m) ~ x"}}, "family: lognormal"),
    ],
)
@pytest.mark.usefixtures("no_fit")
def test_refusals_come_before_the_fit(options, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(mixed(100), **options)


@pytest.mark.parametrize("options", [{"scale": "ratio"}, {"policy": "g > 1"}, {"policy": {"g": "east"}}])
@pytest.mark.usefixtures("no_fit")
def test_effect_refuses_before_the_fit_too(options):
    with pytest.raises(cm.OptionError):
        cm.effect(mixed(100), treatment="x", outcome="m", **options)


@pytest.mark.parametrize("nothing", [None, []])
def test_any_part_of_a_question_can_be_cleared(nothing):
    asked = {"worlds": {"a": {"treatment": 0}}, "subgroups": "g", "rho": 0.1, "level": 0.5, "ordered": True}
    result = mediate(mixed(150), covariates=["g"], flexible=False, rho_mediator="m", draws=20, **asked)
    cleared = result.query(**dict.fromkeys(asked, nothing))
    assert cleared.effects.equals(mediate(mixed(150), covariates=["g"], flexible=False, draws=20).effects)


@pytest.mark.parametrize("values", [3, 9])
def test_the_advice_on_a_curve_can_be_followed(values):
    data = linear(900).assign(w=lambda d: (d.index + d.x * (d.index % 2)) % values)
    data = data[(data.x == 1) | (data.w != values // 2) | (data.index % 4 == 0)]
    data = data.assign(y=data.y + 9 * np.abs(data.w / (values - 1) - 0.5))
    (note,) = (
        note for note in mediate(data, covariates=["w"], flexible=False).notes if note.code == "curvature"
    )
    equations = ast.literal_eval(re.search(r"equations=({.*})", note.message)[1])
    assert "curvature" not in codes(mediate(data, equations=equations, flexible=False))


@pytest.mark.parametrize("gaps", [False, True], ids=["complete", "gaps"])
@pytest.mark.parametrize("slip", [300.5, 5000.5])
def test_a_slip_is_named_whether_or_not_the_fit_survives_it(slip, gaps):
    data = linear(600, a=0.5, b=0.5, direct=0.3).assign(z=np.random.default_rng(1).normal(size=600))
    data.loc[data.x.idxmax(), "m"] = slip
    data["z"] = data.z.mask(gaps & (data.index % 5 == 4))
    try:
        said = " ".join(note.message for note in mediate(data, covariates="z", draws=200).notes)
    except cm.FitError as error:
        said = str(error)
    assert f"m is {slip:g} on row" in said
    assert "may not suit" not in said

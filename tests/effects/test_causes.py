"""An error names what is wrong in the data, and blames an equation only when nothing is."""

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from chirho_mediation.inference.heavy_weights import heavy_weights
from chirho_mediation.study.sampling import Sampling
from tests.studies import codes, mediate

COUNTS = {"y": {"family": "poisson"}}


def trial(noise=1.0):
    rng = np.random.default_rng(5)
    x = np.arange(300) % 2
    m = x + noise * rng.normal(size=300)
    return pd.DataFrame({"x": x, "m": m, "y": rng.poisson(np.exp(0.3 * x + 0.2 * m)), "w": 1.0})


def complaint(data, **options):
    try:
        return " ".join(note.message for note in mediate(data, **options, draws=200).notes)
    except cm.FitError as error:
        return str(error)


@pytest.mark.parametrize("weight", [2_000, 9_999_999])
@pytest.mark.parametrize(
    "options",
    [
        {"equations": {"y": {"family": "gaussian"}}},
        {"equations": COUNTS},
        {"estimator": "multiply_robust", "learner": "linear"},
    ],
    ids=["gaussian", "poisson", "multiply_robust"],
)
def test_a_huge_weight_is_named(weight, options):
    data = trial()
    data.loc[7, "w"] = weight
    said = complaint(data, **options, weights="w")
    assert f"{weight:,} times the median and {weight / (weight + 299):.0%} of the total" in said
    assert "may not suit" not in said


def test_a_survey_s_uneven_weights_are_left_alone():
    rng = np.random.default_rng(0)
    for rows in (30, 300, 3000):
        assert not any(heavy_weights(Sampling(rng.lognormal(0, 0.8, rows))) for _ in range(50))
    assert "extreme_weights" not in codes(mediate(trial().assign(w=[1, 1, 40] * 100), weights="w", draws=200))


@pytest.mark.parametrize(("noise", "family"), [(0.03, "poisson"), (0.0003, "poisson")])
def test_a_mediator_that_nearly_copies_the_treatment_is_named(noise, family):
    data = trial(noise)
    share = data.x.corr(data.m) ** 2
    with pytest.raises(cm.FitError, match=f"m nearly copies x, which explains {share:.1%}") as caught:
        mediate(data, equations={"y": {"family": family}}, draws=200)
    assert "family" not in str(caught.value)


def test_a_near_copy_that_acts_along_a_line_leaves_only_the_total_known():
    effects = mediate(trial(0.003), draws=200).effects
    assert effects.sd["tnie"] > 100 * effects.sd["te"]

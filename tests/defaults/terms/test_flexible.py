"""Default equations on data that are not straight lines."""

import ast
import re
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from benchmarks.scenarios import BENT, SCENARIOS, Scenario
from tests.model.families.test_contract import CASES, equation_for, simulate
from tests.studies import ROLES, assert_agree, assert_recovers, codes, supplement

KEYS = ("te", "pnde", "tnie")


def mediate(data, **options):
    return cm.mediate(data, **ROLES | {"draws": 300} | options)


def formulas(result):
    return {name: equation["formula"] for name, equation in result.to_dict()["equations"].items()}


def study(name, rows):
    scenario = replace(BENT[name], rows=rows)
    return *scenario.study(np.random.default_rng(1)), dict(zip(KEYS, scenario.truth(400_000), strict=True))


def worst_error(result, truth):
    return max(
        abs(result.effects.loc[key, "mean"] - x) / result.effects.loc[key, "sd"] for key, x in truth.items()
    )


@pytest.mark.parametrize(
    "name",
    [
        *(
            "effect-varies",
            "paths-by-group",
            "age-curve",
            "confounders-interact",
            "coded-groups",
            "biomarker",
        ),
        *("dose-levels-off", "binary-age-curve", "costs"),
    ],
)
def test_the_default_is_right_where_straight_lines_are_not(name):
    data, options, truth = study(name, 30_000)
    assert_recovers(mediate(data, **options), truth, sds=3.5)
    assert worst_error(mediate(data, **options, flexible=False, intervals="model"), truth) > 4


def test_straight_lines_mostly_stay_straight_and_cost_little():
    sds, added = [], 0
    for seed in range(20):
        data, options = Scenario().study(np.random.default_rng(seed))
        results = mediate(data, **options), mediate(data, **options, flexible=False, intervals="model")
        sds.append([result.effects.loc[["pnde", "tnie"], "sd"] for result in results])
        added += "terms_added" in codes(results[0])
    flexible, straight = np.mean(sds, 0)
    assert (flexible < 1.08 * straight).all()
    assert added <= 5


def tangle(rows=2500):
    rng = np.random.default_rng(0)
    age, site, z = rng.uniform(20, 80, rows), rng.choice(["a", "b", "c"], rows), rng.integers(1, 6, rows)
    bend = ((age - 50) / 18) ** 2 + (z == 3)
    x = rng.binomial(1, expit(0.7 - 0.6 * bend))
    m = x * (0.4 + 0.6 * (site == "b")) + 0.5 * bend + rng.normal(size=rows)
    y = 0.3 * x + 0.5 * m + 0.5 * bend + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "m": m, "y": y, "age": age, "site": site, "z": z})


COVARIATES = ["age", "site", "z"]


def test_the_choice_ignores_units_labels_and_row_order():
    data = tangle()
    expected = mediate(data, covariates=COVARIATES)
    assert all(term in formulas(expected)["y"] for term in ("rcs(age", "C(z)", "x:site", "m:site"))
    other = data.sample(frac=1, random_state=0).assign(
        age=lambda d: 1e6 - 365 * d.age,
        m=lambda d: 1e-4 * d.m + 5,
        site=lambda d: d.site.map({"a": "z", "b": "y", "c": "x"}),
    )
    result = mediate(other, covariates=COVARIATES)
    assert formulas(result) == formulas(expected)
    assert_agree(expected, result)


@pytest.mark.parametrize("name", ["coded-groups", "biomarker"])
def test_the_note_can_be_pasted_back(name, tmp_path):
    data, options, _ = study(name, 2000)
    result = mediate(data, **options)
    (note,) = (note.message for note in result.notes if note.code == "terms_added")
    pasted = mediate(data, **options, equations=ast.literal_eval(re.search(r"equations=({.*})", note)[1]))
    np.testing.assert_allclose(pasted.draws["tnie"], result.draws["tnie"], rtol=1e-6)
    assert "The default equations took" in supplement(result, tmp_path)
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query().draws.equals(result.draws)


def test_written_formulas_stated_priors_and_interaction_are_respected():
    data = tangle()
    assert formulas(mediate(data, covariates=COVARIATES, equations={"m": "x + age"}))["m"] == "x + age"
    stated = mediate(data, covariates=COVARIATES, priors={"y": {"m": [0.5, 1]}})
    assert formulas(stated)["y"] == "x * m + age + site + z"
    apart = mediate(data.assign(y=data.y + data.x * data.m), covariates=COVARIATES, interaction=False)
    assert "x:m" not in formulas(apart)["y"]
    assert "interaction" in codes(apart)


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_every_family_takes_a_curve_that_is_there_and_no_other(case):
    rng = np.random.default_rng(0)
    x, (z, w, m) = rng.integers(0, 2, 2500), rng.uniform(-2, 2, (3, 2500))
    y = simulate(case, 0.3 * x + 0.2 * m + 0.3 * w + 0.5 * z**2 - 0.5, rng)
    data = pd.DataFrame({"x": x, "m": m, "y": y, "z": z, "w": w, "n": 12})
    top = CASES[case][0] - 1 if CASES[case][0] > 2 else None
    result = mediate(
        data, covariates=["z", "w"], equations={"y": equation_for(case)}, outcome_level=top, draws=50
    )
    assert "rcs(z" in formulas(result)["y"]
    assert "rcs(w, 5" not in formulas(result)["y"]


@pytest.mark.parametrize(
    "feature", ["gaps", "weights", "clusters", "graph", "post_treatment", "two mediators"]
)
def test_curves_are_found_beside_other_features(feature):
    data, options, truth = study("age-curve", 6000)
    rng = np.random.default_rng(2)
    data = data.assign(
        w=rng.uniform(1, 3, 6000), other=data.x + rng.normal(size=6000), school=np.arange(6000) % 40
    )
    if feature == "gaps":
        data = data.assign(m=data.m.mask(rng.random(6000) < 0.2), age=data.age.mask(rng.random(6000) < 0.02))
    options |= {
        "weights": {"weights": "w"},
        "clusters": {"cluster": "school"},
        "graph": {"graph": "age -> {x m y}; x -> m -> y; x -> y"},
        "post_treatment": {"post_treatment": ["other"]},
        "two mediators": {"mediators": ["other", "m"]},
    }.get(feature, {})
    result = mediate(data, **options)
    assert "rcs(age" in formulas(result)["m"]
    assert_recovers(
        result, {"interventional_" * (feature == "post_treatment") + key: x for key, x in truth.items()}, 3.5
    )


def test_a_total_effect_takes_curves_too():
    data, _, truth = study("age-curve", 10_000)
    roles = {"treatment": "x", "outcome": "y", "covariates": ["age"]}
    assert_recovers(cm.effect(data, **roles), {"te": truth["te"]})
    straight = cm.effect(data, **roles, flexible=False)
    assert worst_error(straight, {"te": truth["te"]}) > 4
    assert "curvature" in codes(straight)


def test_a_group_gets_its_own_paths_however_weak_the_evidence(tmp_path):
    """Its effects are then those of its own rows."""
    rng = np.random.default_rng(3)
    x, group = rng.integers(0, 2, 900), rng.integers(1, 4, 900)
    m = 0.6 * x + rng.normal(size=900)
    data = pd.DataFrame({"x": x, "m": m, "y": 0.3 * x + 0.5 * m + rng.normal(size=900), "g": group})
    alone = mediate(data[data.g == 2], flexible=False, draws=1000).effects.loc[list(KEYS)]
    everyone = mediate(data, covariates=["g"], draws=1000)
    everyone.save(tmp_path / "fit")
    for result in (
        mediate(data, covariates=["g"], among={"g": 2}, draws=1000),
        everyone.query(at={"g": 2}),
        cm.load(tmp_path / "fit").query(among={"g": 2}),
    ):
        own = result.effects.loc[list(KEYS)]
        np.testing.assert_allclose((own["mean"] - alone["mean"]) / alone["sd"], 0, atol=0.25)
        np.testing.assert_allclose(own["sd"], alone["sd"], rtol=0.2)
        assert "no_moderation_terms" not in codes(result)


def test_a_value_between_codes_keeps_the_column_a_number():
    result = mediate(tangle(), covariates=COVARIATES, draws=50)
    assert "C(z)" not in formulas(result.query(at={"z": 2.5}))["y"]


def test_a_question_can_rule_the_log_scale_out():
    data, options, _ = study("biomarker", 1500)
    result = mediate(data, **options, draws=50)
    assert result.to_dict()["equations"]["m"]["family"] == "lognormal"
    assert result.query(controlled={"m": -5}).to_dict()["equations"]["m"]["family"] == "gaussian"


def test_additive_skew_stays_on_its_own_scale():
    data = tangle().assign(m=lambda d: d.x + d.age / 20 + np.random.default_rng(1).lognormal(size=len(d)))
    assert mediate(data, covariates=["age"], draws=50).to_dict()["equations"]["m"]["family"] == "gaussian"


def test_a_screen_gives_a_bent_candidate_its_curve():
    data, options, truth = study("mediator-saturates", 8000)
    others = pd.DataFrame(np.random.default_rng(5).normal(size=(8000, 12))).add_prefix("m")
    del options["mediators"]
    table = cm.batch(data.join(others), vary={"mediators": "m*"}, **options, draws=200).query(
        "effect == 'tnie'"
    )
    assert "terms_added" in table.notes.iloc[0]
    assert table["mean"].iloc[0] == pytest.approx(truth["tnie"], abs=3 * table["sd"].iloc[0])


def test_a_pile_of_zeros_gets_a_hurdle_only_where_its_shape_matters():
    scenario = replace(SCENARIOS["mostly-zero"], rows=2000)
    data, options = scenario.study(np.random.default_rng(1))
    result = mediate(data, **options)
    assert result.to_dict()["equations"]["m"]["family"] == "hurdle_gamma"
    assert result.query(controlled={"m": 0}).to_dict()["equations"]["m"]["family"] == "hurdle_gamma"
    assert_recovers(result, dict(zip(KEYS, scenario.truth(400_000), strict=True)))
    straight = mediate(data, **options, equations={"y": "x + m + z"})
    assert straight.to_dict()["equations"]["m"]["family"] != "hurdle_gamma"


def test_a_bounded_score_s_noise_follows_its_mean():
    """With one table of residuals for each arm, the indirect effect is about 4 sds too low on so many rows."""
    scenario = replace(SCENARIOS["bounded-score-5000"], rows=50_000)
    data, options = scenario.study(np.random.default_rng(1))
    truth = dict(zip(KEYS, scenario.truth(), strict=True))
    assert worst_error(mediate(data, **options), truth) < 3


@pytest.mark.parametrize(
    ("question", "is_sure"),
    [
        ({"shift": 1}, False),
        ({"control": 1, "treated": 4}, False),
        ({"control": 0.3, "treated": 1}, True),
        ({"control": 1, "treated": "all"}, True),
    ],
)
def test_doses_that_a_line_would_compare_from_afar_force_the_curve(question, is_sure):
    rng = np.random.default_rng(0)
    x = rng.gamma(2, size=400)
    m = 0.3 * x + rng.normal(size=400)
    data = pd.DataFrame({"x": x, "m": m, "y": 0.5 * m + rng.normal(size=400)})
    result = mediate(data, **question)
    equation = result.to_dict()["equations"]["m"]
    assert "rcs(x" in equation["formula"]
    assert ("probabilities" not in equation) == is_sure
    assert mediate(data, shift=2).query(**question).draws.equals(result.draws)


def test_one_sd_from_the_mean_leaves_the_curve_optional():
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    m = 0.3 * x + rng.normal(size=2000)
    data = pd.DataFrame({"x": x, "m": m, "y": 0.5 * m + rng.normal(size=2000)})
    result = mediate(data, control=0, treated=1, draws=50)
    assert "rcs(x, 3)" in result.to_dict()["equations"]["m"]["probabilities"]

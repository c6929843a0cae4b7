"""An analysis in a stack gives what `mediate` gives for it alone."""

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
from scipy import stats
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.api.answering import analyse
from chirho_mediation.api.batches import tally
from tests.studies import codes

ROWS = 600


def study():
    rng = np.random.default_rng(0)
    z, x, dose = rng.normal(size=ROWS), rng.integers(0, 2, ROWS), rng.normal(size=ROWS)
    m = 0.5 * (x + dose + z)[:, None] + rng.normal(size=(ROWS, 6))
    eta = 0.3 * (x + dose + z) + 0.1 * m.sum(1) - 0.4
    time = rng.exponential(np.exp(-0.5 * eta))
    columns = {
        "y": eta + rng.normal(size=ROWS),
        "ill": rng.random(ROWS) < expit(eta),
        "visits": rng.negative_binomial(3, 3 / (3 + np.exp(0.5 * eta))),
        "cost": rng.gamma(3, np.exp(0.5 * eta)),
        "grade": np.digitize(eta + rng.logistic(size=ROWS), [-1, 0, 1]),
        "time": time.clip(max=2),
        "died": time < 2,
        "w": rng.uniform(1, 3, ROWS),
        "arm": np.array(["a", "b", "c"])[x * rng.integers(1, 3, ROWS)],
        "sex": rng.choice(["f", "m"], ROWS),
        "holed": np.where(rng.random(ROWS) < 0.03, np.nan, z),
    }
    parts = {
        "m": m,
        "b": 1 * (m > 0),
        "g": np.where(rng.random(m.shape) < 0.1 * expit(eta)[:, None], np.nan, m),
        "p": np.exp(m / 2),
    }
    wide = [pd.DataFrame(values).add_prefix(f"{prefix}_") for prefix, values in parts.items()]
    return pd.concat(wide, axis=1).assign(x=x, z=z, dose=dose, **columns)


def of_family(outcome, family):
    return {"outcome": outcome, "equations": {outcome: {"family": family}}}


CASES = {
    "binary outcome": ("m", {"outcome": "ill", "scale": "odds_ratio"}),
    "counts": ("m", of_family("visits", "negative_binomial")),
    "gamma": ("m", of_family("cost", "gamma")),
    "ordinal": ("m", of_family("grade", "ordinal") | {"outcome_level": 3}),
    "survival": ("m", {"outcome": "time", "equations": {"time": {"event": "died"}}, "horizon": 1}),
    "binary candidates": ("b", {}),
    "lognormal candidates": ("p", {"equations": {"p_*": {"family": "lognormal"}, "y": "x + log(`p_*`) + z"}}),
    "gaps": ("g", {}),
    "gaps and a binary outcome": ("g", {"outcome": "ill", "covariates": ["holed"]}),
    "gaps and a time": ("g", {"outcome": "time", "equations": {"time": {"event": "died"}}, "horizon": 1}),
    "gaps and weights": ("g", {"weights": "w"}),
    "gaps in a shared covariate": ("m", {"covariates": ["holed"]}),
    "dropped gaps": ("g", {"missing": "drop"}),
    "weights": ("m", {"weights": "w"}),
    "formulas": ("m", {"equations": {"m_*": "x * z", "y": "x + `m_*` + z + I(z^2)"}}),
    "products": ("m", {"equations": {"m_*": "x * z", "y": "x + `m_*` * z"}}),
    "arms": ("m", {"treatment": "arm", "control": "a"}),
    "standardize": ("m", {"standardize": True}),
    "moderator": ("m", {"moderator": "dose"}),
    "shift": ("m", {"treatment": "dose"}),
    "groups": ("m", {"subgroups": "sex", "equations": {"m_*": "x * sex + z", "y": "(x + `m_*`) * sex + z"}}),
    "disparity": ("m", {"disparity": True, "post_treatment": "b_0"}),
}


def assert_same(stacked, single):
    stacked, effects = stacked.set_index("effect"), single.effects
    assert list(stacked.index) == list(effects.index)
    assert set(stacked.rows) == {single.to_dict()["rows"]["used"]}
    assert set(stacked.notes.iloc[0].split()) - {"terms_added"} == codes(single) - {
        "terms_added",
        "proportion_not_meaningful",
    }
    ours, theirs = stacked[effects.sd > 0], effects[effects.sd > 0]
    assert ((ours["mean"] - theirs["mean"]).abs() < 0.2 * theirs.sd).all(), (ours, theirs)
    np.testing.assert_allclose(ours.sd, theirs.sd, rtol=0.15)


@pytest.mark.parametrize("case", CASES)
def test_a_screen(case, alone):
    prefix, options = CASES[case]
    options = {
        "treatment": "x",
        "outcome": "y",
        "covariates": ["z"],
        "flexible": False,
        "draws": 2000,
    } | options
    table = cm.batch(study(), vary={"mediators": f"{prefix}_*"}, **options)
    assert table.error.isna().all()
    stacked = [name for name in table.mediators.unique() if name not in [task.member for task in alone]]
    assert len(stacked) >= 4
    name = stacked[-1]
    equations = {
        key.replace("*", name[-1]): entry.replace(f"`{prefix}_*`", name) if isinstance(entry, str) else entry
        for key, entry in options.get("equations", {}).items()
    }
    assert_same(
        table[table.mediators == name],
        cm.mediate(study(), mediators=name, **options | {"equations": equations}),
    )


@pytest.mark.parametrize("outcome", ["y", "ill"])
def test_groups_of_unequal_size(outcome, alone):
    data = pd.concat(
        [study().sample(300 + 20 * site, random_state=site).assign(site=site) for site in range(5)]
    )
    options = {
        "treatment": "x",
        "mediators": "g_0",
        "outcome": outcome,
        "covariates": "z",
        "flexible": False,
        "draws": 2000,
    }
    table = cm.batch(data, by="site", **options)
    stacked = sorted(set(table.group) - {task.member for task in alone})
    assert len(stacked) >= 4
    assert_same(table[table.group == stacked[0]], cm.mediate(data[data.site == int(stacked[0])], **options))


def test_outcomes_keep_their_own_units(alone):
    data = study().assign(m_3=lambda d: 1000 * d.m_3 + 5000)
    options = {
        "treatment": "x",
        "mediators": "y",
        "covariates": ["z", "dose"],
        "flexible": False,
        "draws": 2000,
    }
    table = cm.batch(data, vary={"outcome": "m_*"}, **options)
    assert not alone
    assert_same(table[table.outcome == "m_3"], cm.mediate(data, outcome="m_3", **options))


def test_a_stack_keeps_the_note_on_overlap(alone):
    data = study().assign(x=lambda d: d.z + 0.3 * d.dose > 0)
    table = cm.batch(
        data, vary={"mediators": "m_*"}, treatment="x", outcome="y", covariates="z", flexible=False
    )
    assert len(alone) < 3
    assert table.notes.str.contains("poor_overlap").all()


def sites(*sizes):
    return pd.concat([study().sample(size, random_state=n).assign(site=n) for n, size in enumerate(sizes)])


def assert_like_a_loop(data, **options):
    options = {
        "treatment": "x",
        "mediators": "m_0",
        "outcome": "y",
        "flexible": False,
        "draws": 2000,
    } | options
    table = cm.batch(data, by="site", **options)
    for site in (1, 4):
        single = cm.mediate(data[data.site == site], **options)
        assert_same(table[table.group == str(site)], single)
        assert list(table.meaningful[table.group == str(site)])[:3] == list(single.effects.meaningful)[:3]
    return table


def test_groups_with_gaps_fill_their_own(alone):
    data = sites(500, 450, 450, 450, 450).reset_index(drop=True)
    data["m_0"] = (data.m_0 + data.site * data.holed.fillna(0)).mask(data.index % 20 == 0)
    assert_like_a_loop(data, covariates="holed")
    assert not alone


@pytest.mark.parametrize("others_have_gaps", [True, False])
def test_a_candidate_with_many_gaps_is_filled_on_its_own(others_have_gaps, alone):
    data = study()
    data["m_0"] = data.m_0.mask(data.index % 3 == 0)
    if others_have_gaps:
        data["m_1"] = data.m_1.mask(data.index % 10 == 0)
    options = {
        "treatment": "x",
        "outcome": "dose",
        "flexible": False,
        "vary": {"mediators": "m_*"},
        "draws": 100,
    }
    assert cm.batch(data.assign(dose=data.w), **options).error.isna().all()
    assert [task.member for task in alone] == ["m_0"]


def test_groups_keep_their_own_centres():
    data = sites(500, 450, 450, 450, 450).assign(z=lambda d: d.z + d.site)
    data["y"] += data.x * data.z
    assert_like_a_loop(data, equations={"m_0": "x + z", "y": "m_0 + z + x:center(z)"})


def test_groups_keep_their_own_subgroups():
    data = sites(500, 450, 450, 450, 450).reset_index(drop=True)
    data["year"] = data.index % 7 + (data.site > 0)
    assert_like_a_loop(data, covariates="year", subgroups="year")


def test_a_group_keeps_its_caveat_about_overlap(alone):
    data = sites(500, 450, 450, 450, 450)
    data = data[~((data.site == 4) & (data.sex == "f") & (data.x == 1))]
    table = assert_like_a_loop(data, covariates="sex", among={"sex": "f"}).query("effect == 'te'")
    assert list(table.meaningful) == [True, True, True, True, False]
    assert [task.member for task in alone] == ["4"]


def test_a_candidate_that_drops_an_arm_of_a_group_keeps_the_caveat():
    data = study()
    data["m_0"] = data.m_0.mask((data.sex == "f") & (data.x == 1))
    options = {
        "treatment": "x",
        "outcome": "y",
        "covariates": "sex",
        "among": {"sex": "f"},
        "missing": "drop",
    }
    table = cm.batch(data, vary={"mediators": "m_*"}, **options, flexible=False).query("effect == 'te'")
    assert list(table.meaningful) == [False, *[True] * 5]


@pytest.mark.parametrize(
    "outcome", [{"outcome": "ill"}, of_family("visits", "poisson")], ids=["binary", "count"]
)
def test_a_link_and_no_covariates(outcome, alone):
    assert_like_a_loop(sites(600, 580, 560, 540, 520), **outcome)
    screen = cm.batch(study(), vary={"mediators": "m_*"}, treatment="x", flexible=False, **outcome)
    assert screen.error.isna().all()
    assert len(alone) < 4
    pilot = cm.mediate(study(), treatment="x", mediators="m_0", draws=200, **outcome)
    assert cm.power(pilot, rows=[2000], studies=6).set_index("effect").power["te"] > 0.8


def test_each_outcome_is_weighted_by_its_own_cases():
    data = study()
    for number in range(5):
        data[f"case_{number}"] = data.y > np.quantile(data.y, 0.5 + 0.01 * number)
    options = {"treatment": "x", "mediators": "m_0", "prevalence": 0.02, "flexible": False}
    totals = cm.batch(data, vary={"outcome": "case_*"}, **options).query("effect == 'te'")
    for name, total, sd in zip(totals.outcome, totals["mean"], totals.sd, strict=True):
        weights = np.where(data[name], 0.02 / data[name].mean(), 0.98 / (1 - data[name].mean()))
        risks = [np.average(data[name][data.x == arm], weights=weights[data.x == arm]) for arm in (0, 1)]
        assert total == pytest.approx(risks[1] - risks[0], abs=0.5 * sd)


def test_a_candidate_that_drops_cases_keeps_the_prevalence():
    data = study()
    data["m_0"] = data.m_0.mask(data.ill & (data.index % 3 == 0))
    options = {"treatment": "x", "outcome": "ill", "prevalence": 0.02, "missing": "drop", "flexible": False}
    table = cm.batch(data, vary={"mediators": "m_*"}, **options)
    assert_same(table[table.mediators == "m_0"], cm.mediate(data, mediators="m_0", **options))


def test_a_candidate_that_is_constant_in_an_arm():
    data = study().assign(m_0=lambda d: d.x * (d.m_0 + 2))
    data["ill"] = 2 * data.m_0 + 3 * data.dose > 4
    options = {"treatment": "x", "outcome": "ill", "flexible": False, "interaction": False, "draws": 2000}
    table = cm.batch(data, vary={"mediators": "m_*"}, equations={"m_*": "x"}, **options)
    assert_same(
        table[table.mediators == "m_0"], cm.mediate(data, mediators="m_0", equations={"m_0": "x"}, **options)
    )


def test_a_candidate_that_the_earliest_events_lack_is_refused():
    data = study()
    data["m_0"] = data.m_0.mask(data.time < data.time.quantile(0.15))
    options = {"treatment": "x", "flexible": False} | CASES["survival"][1]
    errors = cm.batch(data, vary={"mediators": "m_*"}, **options).groupby("mediators").error.first()
    assert "landmark" in errors["m_0"]
    assert errors.drop("m_0").isna().all()


def test_a_candidate_with_a_lone_value_keeps_the_note():
    data = study()
    data.loc[7, "m_2"] = 400.5
    table = cm.batch(data, vary={"mediators": "m_*"}, treatment="x", outcome="y", flexible=False)
    assert set(table.mediators[table.notes.str.contains("lone_value")]) == {"m_2"}


def test_a_group_with_only_no_and_yes_has_an_indicator():
    data = sites(500, 450, 450, 450, 450)
    data["x"] = np.where(data.site == 0, "not asked", np.where(data.x, "yes", "no"))
    assert_like_a_loop(data)


def test_a_few_candidates_take_the_terms_that_they_take_alone(alone):
    rng = np.random.default_rng(0)
    z = rng.normal(size=ROWS)
    x = rng.integers(0, 2, ROWS)
    data = pd.DataFrame(rng.normal(size=(8, ROWS)).T).add_prefix("m_")
    data = data.assign(x=x, z=z, y=0.3 * x + rng.normal(size=ROWS))
    options = {"treatment": "x", "outcome": "y", "covariates": ["z"], "draws": 400}
    table = cm.batch(data, vary={"mediators": "m_*"}, **options).query("effect == 'tnie'")
    singles = [cm.mediate(data, mediators=name, **options) for name in table.mediators]
    assert ["terms_added" in notes for notes in table.notes] == ["terms_added" in codes(s) for s in singles]
    assert 0 < len(alone) < 8


def many_discoveries():
    """Six candidates carry the effect, the last along a curve. The first five lie on a curve in z."""
    rng = np.random.default_rng(1)
    x = rng.integers(0, 2, 2000)
    z = rng.normal(size=2000)
    noise = rng.normal(size=(2000, 120))
    m = noise + np.outer(0.6 * x + 0.5 * z**2, np.arange(120) < 5) + np.outer(0.6 * x, np.arange(120) == 5)
    y = 0.3 * x + z + 0.4 * noise[:, :6].sum(1) + 0.4 * m[:, 5] ** 2 + rng.normal(size=2000)
    return pd.DataFrame(50 + 3 * m).add_prefix("m_").assign(x=x, z=z, y=y)


def test_discoveries_are_stacked_by_the_terms_that_they_take_alone(alone):
    data = many_discoveries()
    options = {"treatment": "x", "outcome": "y", "covariates": ["z"], "draws": 2000}
    table = cm.batch(data, vary={"mediators": "m_*"}, posteriors=12, **options)
    assert set(table.mediators[table.q_value < 0.1]) >= {f"m_{number}" for number in range(6)}
    fitted_alone = {task.member for task in alone}
    assert "m_5" in fitted_alone
    stacked = [f"m_{number}" for number in range(5) if f"m_{number}" not in fitted_alone]
    assert len(stacked) >= 4
    for name in stacked:
        single = cm.mediate(data, mediators=name, **options)
        assert_same(table[table.mediators == name], single)
        assert set(table.notes[table.mediators == name]) == {"terms_added"}


@pytest.mark.parametrize("reason", ["gaps", "interaction"])
def test_a_discovery_that_needs_more_than_a_search_is_fitted_alone(reason, alone):
    data = study().assign(
        y=lambda d: d.y + d.m_0, m_0=lambda d: d.m_0.mask((d.index < 5) & (reason == "gaps"))
    )
    options = {"treatment": "x", "outcome": "y", "covariates": ["z", "dose"], "draws": 100}
    cm.batch(data, vary={"mediators": "m_*"}, interaction=None if reason == "gaps" else False, **options)
    assert "m_0" in [task.member for task in alone]


def test_simulated_studies_that_lack_a_level_are_stacked_under_their_own_codes(single_studies):
    """Most studies lack the first level. If the others kept their codes, none would suit its template."""
    data = study().assign(kind=lambda d: np.where(d.index < 3, "a", np.where(d.z > 0, "b", "c")))
    pilot = cm.mediate(
        data, treatment="x", mediators="m_0", outcome="y", covariates="kind", flexible=False, draws=100
    )
    table = cm.power(pilot, rows=100, studies=40, interaction=False)
    assert not table.refused.any()
    assert sum("a" not in rows["kind"].levels for rows in single_studies) < 4


@pytest.fixture
def single_studies(monkeypatch):
    """The tables of the simulated studies that were fitted one at a time."""
    tables = []
    monkeypatch.setattr(
        tally, "analyse", lambda table, options: tables.append(table) or analyse(table, options)
    )
    return tables


def test_studies_of_a_curved_truth_are_stacked_with_the_curve(single_studies):
    def model():
        x = pyro.sample("x", dist.Bernoulli(0.5))
        z = pyro.sample("z", dist.Uniform(-2.0, 2.0))
        m = pyro.sample("m", dist.Normal(0.3 * x + z**2, 1.0))
        pyro.sample("y", dist.Normal(m, 1.0))

    roles = {"treatment": "x", "mediators": "m", "outcome": "y", "covariates": "z"}
    table = cm.power(model, rows=300, studies=400, **roles, interaction=False, draws=400)
    assert len(single_studies) < 20
    # With the curve, the mediator's noise has an sd of 1. A straight line would leave 1.56, and a power of 0.39.
    expected = stats.norm.sf(1.96 - 0.3 / 2 * np.sqrt(300))
    assert table.set_index("effect").power["tnie"] == pytest.approx(expected, abs=0.07)


def test_a_model_s_numbers_are_stacked_in_the_stated_order_of_their_levels(single_studies):
    def model():
        x = pyro.sample("x", dist.Bernoulli(0.5))
        latent = pyro.sample("m", dist.Normal(x, 1.0)) + pyro.sample("noise", dist.Normal(0.0, 1.0))
        pyro.deterministic("y", (latent > 0) * 2.0 - (latent > 1) * 1.0)  # 0, then 2, then 1

    options = {"treatment": "x", "mediators": "m", "outcome": "y", "interaction": False, "flexible": False}
    ordinal = {"y": {"family": "ordinal", "levels": [0, 2, 1]}}
    table = cm.power(model, rows=200, studies=12, **options, equations=ordinal, outcome_level=1, draws=100)
    assert not single_studies
    assert table.set_index("effect").power["tnie"] == 1


def test_studies_share_a_stack_whatever_values_a_count_happens_to_take(single_studies):
    data = study().assign(children=np.random.default_rng(2).poisson(1, ROWS))
    pilot = cm.mediate(data, treatment="x", mediators="m_0", outcome="y", covariates="children", draws=100)
    assert not cm.power(pilot, rows=60, studies=20, interaction=False, flexible=False).refused.any()
    assert not single_studies


def test_sensitivity_options_can_name_the_pattern():
    data = study().filter(["x", "y", "g_0", "g_1"])
    options = {"treatment": "x", "outcome": "y", "flexible": False, "draws": 200}

    def about(name):
        return {"reliability": {name: 0.9}, "missing_shift": {name: [1]}}

    table = cm.batch(data, vary={"mediators": "g_*"}, **options, **about("g_*"))
    single = cm.mediate(data, mediators="g_1", **options, **about("g_1"))
    np.testing.assert_allclose(table.query("mediators == 'g_1'")["median"], single.effects["median"])

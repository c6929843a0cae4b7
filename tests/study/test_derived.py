"""A covariate computed from the treatment or a mediator is refused, with equations that give the right effect."""

import ast
import re

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from tests.studies import assert_recovers, mediate


def study(rows=1500, seed=0):
    """The mediator is positive, and the file has it to two decimals."""
    rng = np.random.default_rng(seed)
    x, age, noise = rng.integers(0, 2, rows), rng.integers(20, 70, rows), rng.normal(size=rows)
    control, treated = (np.exp(1.5 + 0.3 * arm + 0.25 * noise) for arm in (0, 1))
    data = pd.DataFrame({"x": x, "m": np.where(x, treated, control), "age": age, "e": rng.normal(size=rows)})
    return data, control, treated


MADE = {
    "centred": lambda x, m, age: m - 5.43,
    "square": lambda x, m, age: m**2 / 10,
    "centred square": lambda x, m, age: (m - 4) ** 2 / 3,
    "log": lambda x, m, age: 4 * np.log(m),
    "median split": lambda x, m, age: 2.0 * (m > 5.2),
    "tertiles": lambda x, m, age: 1.0 * (m > 4.5) + (m > 6),
    "times the treatment": lambda x, m, age: x * m,
    "centred product": lambda x, m, age: (m - 5) * (age - 30) / 15,
    "ratio": lambda x, m, age: 40 * m / age,
}


@pytest.mark.parametrize("kind", MADE)
def test_the_advice_gives_the_true_effect(kind):
    (data, control, treated), made = study(), MADE[kind]
    data["made"] = made(data.x, data.m, data.age).round(3)
    data = data.assign(y=0.3 * data.x + data.made + data.e, m=data.m.round(2))
    with pytest.raises(cm.DataError, match="'made' is computed from '[mx]'") as refusal:
        mediate(data, equations={"y": "x + age + made"})
    advice = ast.literal_eval(re.search("equations=({.*})", str(refusal.value))[1])
    truth = np.mean(made(1, treated, data.age) - made(1, control, data.age))
    assert_recovers(mediate(data, covariates=["age"], equations=advice), {"tnie": truth}, sds=4)


@pytest.mark.parametrize(
    ("column", "source"),
    [
        (lambda d: pd.qcut(d.m, 3, labels=["low", "mid", "high"]).astype(str), "m"),
        (lambda d: d.m.rank() / 7, "m"),
        (lambda d: d.m.clip(4, 7), "m"),
        (lambda d: d.m - d.m.groupby(d.school).transform("mean"), "m"),
        (lambda d: d.x * d.age, "x"),
        (lambda d: d.x * d.e, "x"),
    ],
)
def test_other_copies_are_refused(column, source):
    data = study(300)[0].assign(y=lambda d: d.m + d.e, school=np.arange(300) % 20).assign(made=column)
    with pytest.raises(cm.DataError, match=f"'made' is computed from '{source}'"):
        mediate(data, covariates=["made", "age"], cluster="school")


@pytest.mark.parametrize("column", [lambda d: d.x**2, lambda d: d.x == 2])
def test_a_copy_of_a_dose_is_refused_by_effect_too(column):
    data = study(300)[0].assign(x=lambda d: d.age % 4, y=lambda d: d.e).assign(made=column)
    with pytest.raises(cm.DataError, match="'made' is computed from 'x'|'made' fixes the treatment"):
        cm.effect(data, treatment="x", outcome="y", covariates=["made"], control=0, treated=2)


@pytest.mark.parametrize("rows", [25, 60, 2000])
def test_real_causes_are_let_through(rows):
    """A baseline that correlates 0.99 with the mediator, a rare trait, and one that splits the mediator in two."""
    rng = np.random.default_rng(rows)
    baseline, male = rng.normal(170, 10, rows).round(), np.arange(rows) % 2
    data = pd.DataFrame(
        {"x": rng.permutation(male), "baseline": baseline, "male": male, "y": rng.normal(size=rows)}
    )
    data = data.assign(rare=data.index < 3, m=(baseline + rng.normal(0, 1.4, rows)).round())
    for m in (data.m, 20 * male + rng.normal(size=rows)):
        result = mediate(data.assign(m=m), covariates=["baseline", "male", "rare"], draws=20)
        assert result.to_dict()["covariates"] == ["baseline", "male", "rare"]


def advice_of(data, **options):
    with pytest.raises(cm.DataError, match="'made' is computed from 'm'") as refusal:
        mediate(data, **options)
    return ast.literal_eval(re.search("equations=({.*})", str(refusal.value))[1])


WITH_ANOTHER = {
    "cut-off by sex": lambda d, m: 2.0 * (m > 4.5 + d.male),
    "cut-off in one arm": lambda d, m: 2.0 * (m > 6) * d.x,
    "body mass index": lambda d, m: m / d.height**2,
    "sum of three": lambda d, m: m + d.age / 50 + d.height,
}


@pytest.mark.parametrize("kind", WITH_ANOTHER)
def test_a_column_made_with_other_columns_gets_true_advice(kind):
    (data, control, treated), made = study(), WITH_ANOTHER[kind]
    data = data.assign(male=data.index % 2, height=np.random.default_rng(1).uniform(1.5, 2, len(data)))
    data = data.assign(made=made(data, data.m), y=lambda d: d.made + d.e)
    advice = advice_of(data, equations={"y": "x + age + male + height + made"})
    truth = np.mean(made(data.assign(x=1), treated) - made(data.assign(x=1), control))
    assert_recovers(
        mediate(data, covariates=["age", "male", "height"], equations=advice), {"tnie": truth}, sds=4
    )


def test_a_mediator_centred_within_sites_is_refused():
    data = study(300)[0].assign(y=lambda d: d.m + d.e, site=list("abcde") * 60)
    data["made"] = data.m - data.m.groupby(data.site).transform("mean")
    assert "made" not in advice_of(data, covariates=["age", "site", "made"])["y"]


def test_gaps_in_other_covariates_hide_no_copy():
    data = study(300)[0].assign(y=lambda d: d.m + d.e, made=lambda d: d.m - 5)
    data = data.assign(a=data.age.where(data.index < 155), b=data.e.where(data.index >= 145))
    assert "made" not in advice_of(data, covariates=["a", "b", "made"])["y"]


def test_a_trait_of_a_few_sites_points_to_cluster():
    site = np.arange(300) % 6
    data = study(300)[0].assign(x=site + 0.5, site=site, urban=np.isin(site, [1, 2, 5]), y=lambda d: d.e)
    options = {"covariates": ["urban"], "control": 1.5, "treated": 3.5, "draws": 20}
    with pytest.raises(cm.DataError, match="name that group as cluster"):
        mediate(data, **options)
    assert mediate(data, cluster="site", **options).to_dict()["covariates"] == ["urban"]


@pytest.mark.parametrize("column", [lambda d: d.y > 5, lambda d: np.log(d.y + 9).round(3)])
def test_a_copy_of_the_outcome_is_refused(column):
    data = study(300)[0].assign(y=lambda d: d.m + d.e).assign(made=column)
    with pytest.raises(cm.DataError, match="'made' is computed from the outcome 'y'"):
        mediate(data, covariates=["age", "made"])

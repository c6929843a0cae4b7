"""Pooled intervals against Rubin's closed form, where few imputations disagree a great deal."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from scipy import stats

import chirho_mediation as cm
from chirho_mediation.inference.pooling import pool
from chirho_mediation.numerics.rubin import interval
from tests.studies import mediate

LINES = {"equations": {"m": "x", "y": "x + m"}, "draws": 4000}


def half_width(estimates, variances, level=0.95):
    count = len(estimates)
    between = (1 + 1 / count) * np.var(estimates, ddof=1)
    total = np.mean(variances) + between
    return stats.t.ppf((1 + level) / 2, (count - 1) * (total / between) ** 2) * np.sqrt(total)


def study(rows=600):
    rng = np.random.default_rng(0)
    x = np.arange(rows) % 2
    m = x + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "m": m, "y": x + m + rng.normal(size=rows), "w": rng.uniform(1, 3, rows)})


def stacked(sets):
    return pd.concat([rows.assign(set=number + 1) for number, rows in enumerate(sets)])


def disagreeing(count):
    """The sets differ in the direct effect alone, by about twice its standard error."""
    shifts = np.linspace(-1, 1, count)
    data = study()
    return [data.assign(y=data.y + shift * data.x) for shift in 0.2 * shifts / shifts.std(ddof=1)]


@pytest.mark.parametrize("count", [2, 3, 5, 40])
@pytest.mark.parametrize("level", [0.8, 0.95])
def test_each_quantity_gets_its_own_degrees_of_freedom(count, level):
    rng = np.random.default_rng(count)
    means = rng.normal(size=(count, 1)) * [0.05, 0.7, 30]
    noise = rng.normal(size=(20_000, 3))
    draws = pool([torch.from_numpy(mean + noise) for mean in means]).numpy().T
    np.testing.assert_allclose(draws.var(1), 1 + (1 + 1 / count) * means.var(0, ddof=1), rtol=0.04)
    lower, upper = interval(draws, level, count)
    expected = [half_width(estimates, [1], level) for estimates in means.T]
    np.testing.assert_allclose((upper - lower) / 2, expected, rtol=0.05)


@pytest.mark.parametrize(("count", "weighted"), [(2, False), (3, False), (5, False), (3, True)])
def test_effects_and_coefficients(count, weighted, tmp_path):
    sets = disagreeing(count)
    options = {"weights": "w"} if weighted else {"intervals": "model"}
    result = mediate(stacked(sets), **LINES, **options, imputation="set")
    fits = [
        smf.wls("y ~ x + m", rows, weights=rows.w).fit(cov_type="HC1")
        if weighted
        else smf.ols("y ~ x + m", rows).fit()
        for rows in sets
    ]
    expected = half_width([fit.params.x for fit in fits], [fit.bse.x**2 for fit in fits])
    result.save(tmp_path / "fit")
    coefficients = result.coefficients().set_index(["equation", "parameter"])
    direct = cm.load(tmp_path / "fit").query().effects.loc["pnde"]
    for row in (result.effects.loc["pnde"], direct, coefficients.loc["y", "x"]):
        assert (row.upper - row.lower) / 2 == pytest.approx(expected, rel=0.1)
    agreed = coefficients.loc["y", "m"]
    assert (agreed.upper - agreed.lower) / 2 == pytest.approx(1.96 * fits[0].bse.m, rel=0.1)
    np.testing.assert_allclose(result.draws.te, result.draws.pnde + result.draws.tnie)


def test_a_person_s_effect_and_the_proportion_are_pooled_too():
    result = mediate(stacked(disagreeing(3)), **LINES, intervals="model", imputation="set")
    direct = result.effects.loc["pnde"]
    person = result.individual_effects().iloc[0]
    assert person.pnde_upper - person.pnde_lower == pytest.approx(direct.upper - direct.lower, rel=0.2)
    share = result.effects.loc["proportion_mediated"]
    plain = np.ptp(np.quantile(result.draws.proportion_mediated, [0.025, 0.975]))
    assert share.upper - share.lower > 1.15 * plain


def test_imputed_covariates_count_as_doubt_between_imputations():
    """The effect is 3 z, and the sets agree on everything but the mean of z."""
    data = study().assign(z=np.random.default_rng(1).normal(size=600))
    noise = data.y - data.x - data.m
    sets = [
        data.assign(z=data.z + shift, y=3 * data.x * (data.z + shift) + noise) for shift in (-0.05, 0, 0.05)
    ]
    options = {"equations": {"m": "x", "y": "x * z + m"}, "intervals": "model", "draws": 4000}
    apart = pd.DataFrame([mediate(rows, **options).effects.loc["pnde"] for rows in sets])
    pooled = mediate(stacked(sets), **options, imputation="set").effects.loc["pnde"]
    expected = half_width(apart["mean"], apart["sd"] ** 2)
    assert (pooled.upper - pooled.lower) / 2 == pytest.approx(expected, rel=0.1)


def test_identical_imputations_change_nothing():
    data = study()
    alone = mediate(data, **LINES).effects.loc[["te", "pnde", "tnie"]]
    pooled = mediate(stacked([data] * 20), **LINES, imputation="set").effects.loc[alone.index]
    for figure in ("mean", "sd", "lower", "upper"):
        assert ((pooled[figure] - alone[figure]).abs() < 0.1 * alone["sd"]).all()


def test_ratios_and_sds_stay_positive():
    data = study()
    sets = [data.assign(m=data.m * scale, y=(data.y > 1 + scale * (1 - data.x)) * 1) for scale in (0.7, 1.4)]
    result = mediate(stacked(sets), **LINES | {"draws": 400}, imputation="set", scale="ratio")
    total = result.effects.loc["te"]
    assert 0 < total.lower < 1 < total.upper
    assert (result.coefficients().query("parameter.str.startswith('sd')").lower > 0).all()


def test_a_path_is_pooled_as_its_effect_is():
    data = study()
    sets = [data.assign(m=data.m + shift * data.x) for shift in (-0.2, 0, 0.2)]
    result = mediate(stacked(sets), **LINES, intervals="model", imputation="set")
    indirect = result.effects.loc["tnie"]
    path = result.paths().set_index("path").loc["x -> m -> y"]
    assert path.upper - path.lower == pytest.approx(indirect.upper - indirect.lower, rel=0.05)


def test_an_instrument_s_slope():
    sets = [rows.assign(offer=rows.x.where(rows.index > 3, 1 - rows.x)) for rows in disagreeing(3)]
    options = {"treatment": "x", "outcome": "y", "instrument": "offer", "draws": 4000}
    apart = pd.DataFrame([cm.effect(rows, **options).effects.loc["te"] for rows in sets])
    pooled = cm.effect(stacked(sets), **options, imputation="set").effects.loc["te"]
    expected = half_width(apart["mean"], apart["sd"] ** 2)
    assert (pooled.upper - pooled.lower) / 2 == pytest.approx(expected, rel=0.1)


def test_the_front_door_s_table():
    """The sets differ in the treatment's slope on the mediator."""
    data = study()
    sets = [data.assign(m=data.m + shift * data.x) for shift in (-0.2, 0, 0.2)]
    options = {
        "treatment": "x",
        "outcome": "y",
        "graph": "x -> m -> y; x <-> y",
        "flexible": False,
        "draws": 4000,
    }
    apart = pd.concat([cm.effect(rows, **options).front_door_sensitivity([0.1]) for rows in sets])
    (pooled,) = (
        cm.effect(stacked(sets), **options, imputation="set").front_door_sensitivity([0.1]).itertuples()
    )
    expected = half_width(apart["median"], ((apart.upper - apart.lower) / 3.92) ** 2)
    assert pooled.median == pytest.approx(apart["median"].mean(), abs=0.03)
    assert (pooled.upper - pooled.lower) / 2 == pytest.approx(expected, rel=0.1)

"""Stacked imputations, against Rubin's rules on least squares."""

import numpy as np
import pandas as pd
import pyreadstat
import pytest
import statsmodels.formula.api as smf

import chirho_mediation as cm
from benchmarks.designs import imputed
from tests.studies import ROLES, assert_agree

PLAIN = ROLES | {"equations": {"m": "x", "y": "x + m"}, "intervals": "model", "draws": 400}
STACK = imputed(np.random.default_rng(0), 8)[0]
SETS = [rows for number, rows in STACK.groupby(".imp") if number]


@pytest.fixture(scope="module")
def pooled():
    return cm.mediate(STACK, **PLAIN, imputation=".imp")


def test_rubin_s_rules():
    fits = [smf.ols("m ~ x", rows).fit() for rows in SETS]
    estimates, within = np.array([fit.params.x for fit in fits]), np.mean([fit.bse.x**2 for fit in fits])
    between = (1 + 1 / 8) * estimates.var(ddof=1)
    result = cm.mediate(STACK, **PLAIN | {"draws": 8000}, imputation=".imp")
    found = result.coefficients().set_index(["equation", "parameter"]).loc["m", "x"]
    assert between > 0.2 * within
    assert found["mean"] == pytest.approx(estimates.mean(), abs=0.02 * found["sd"])
    assert found["sd"] ** 2 == pytest.approx(within + between, rel=0.05)
    assert result.to_dict()["rows"] == {"read": 400, "used": 400, "imputations": 8}


def test_the_multiply_robust_estimator_pools_them_too():
    options = ROLES | {"estimator": "multiply_robust", "learner": "linear"}
    apart = pd.DataFrame([cm.mediate(rows[["x", "m", "y"]], **options).effects.loc["pnde"] for rows in SETS])
    pooled = cm.mediate(STACK, **options, imputation=".imp").effects.loc["pnde"]
    assert pooled["mean"] == pytest.approx(apart["mean"].mean(), abs=0.15 * pooled["sd"])
    assert pooled["sd"] ** 2 == pytest.approx(
        (apart.sd**2).mean() + (1 + 1 / 8) * apart["mean"].var(), rel=0.15
    )


def as_stata(style):
    stack = STACK.rename(columns={".imp": "_mi_m", ".id": "_mi_id"})
    incomplete = stack["_mi_id"].isin(stack["_mi_id"][stack.m.isna()])
    return stack[incomplete | (stack["_mi_m"] == 0) | (style == "flong")]


@pytest.mark.parametrize("form", ["mice", "shuffled", "flong", "mlong", "spss", "spss-text", "sas"])
def test_each_program_s_file(form, pooled, tmp_path):
    path, column = (
        tmp_path / "stack.csv",
        {
            "spss": "Imputation_",
            "spss-text": "Imputation_",
            "sas": "_Imputation_",
            "flong": "_mi_m",
            "mlong": "_mi_m",
        }.get(form, ".imp"),
    )
    plain = STACK.drop(columns=".id").rename(columns={".imp": column})
    if form == "spss":
        pyreadstat.write_sav(
            plain, path := tmp_path / "stack.sav", variable_value_labels={column: {0: "Original data"}}
        )
    elif form.endswith("long"):
        as_stata(form).to_stata(path := tmp_path / "stack.dta", write_index=False)
    else:
        tables = {
            "mice": STACK,
            "shuffled": STACK.sample(frac=1, random_state=0),
            "spss-text": plain.astype({column: str}).replace({column: {"0": "Original data"}}),
            "sas": plain[plain[column] > 0],
        }
        tables[form].to_csv(path, index=False)
    result = cm.mediate(path, **PLAIN, imputation=column)
    np.testing.assert_allclose(result.draws, pooled.draws, rtol=1e-4, atol=1e-6)
    assert result.notes == pooled.notes
    for call in (cm.mediate, lambda data, **options: cm.effect(data, treatment="x", outcome="y")):
        with pytest.raises(cm.DataError, match=f"imputation='{column}'"):
            call(path, **PLAIN)


def test_a_column_that_only_sounds_like_one():
    for values in (np.arange(400) % 2, np.arange(400) ** 2 % 7, "junk"):
        assert cm.mediate(SETS[0].assign(imp=values), **PLAIN).to_dict()["rows"]["used"] == 400
    with pytest.raises(cm.DataError, match="imputation='imp'"):
        cm.mediate(STACK.rename(columns={".imp": "imp"}), **PLAIN)


def test_it_is_a_result_like_any_other(pooled, tmp_path):
    pooled.save(tmp_path / "fit")
    again = cm.load(tmp_path / "fit")
    assert_agree(again.query(), pooled, mcses=1e-6)
    assert "pooled them by Rubin" in " ".join(
        again.report(tmp_path / "report", refit=False).read_text().split()
    )
    near = again.query(rho=0.01).effects
    assert near.loc["tnie[rho=0.01]", "sd"] == pytest.approx(near.loc["tnie", "sd"], rel=0.15)
    assert again.robustness().query("variant == 'wider priors'")["rows"].eq(400).all()
    assert again.plot("missingness")


def test_effects_average_over_each_imputation_s_covariates():
    """The effect is 3 z. Half of z is imputed as 0 in one set, and as 2 in the other."""
    rng = np.random.default_rng(0)
    x, z, (m, noise) = rng.integers(0, 2, 600), rng.normal(size=600), rng.normal(size=(2, 600))
    sets = [
        pd.DataFrame({"x": x, "m": m, "z": np.where(np.arange(600) % 2, z, value), "set": value / 2 + 1})
        for value in (0, 2)
    ]
    stack = pd.concat([rows.assign(y=3 * x * rows.z + 0.01 * noise) for rows in sets])
    result = cm.mediate(stack, **ROLES, equations={"y": "x * z + m"}, imputation="set", average_over="sample")
    assert result.effects.loc["te", "mean"] == pytest.approx(3 * stack.z.mean(), abs=0.01)


@pytest.mark.parametrize(
    ("stack", "options", "message"),
    [
        (STACK[STACK[".imp"] < 2], {}, "at least 2 imputations"),
        (STACK[~(STACK.m > 2)], {}, "same people"),
        (
            STACK.assign(w=np.arange(len(STACK)) + 1),
            {"weights": "w", "intervals": "robust"},
            "describes the design",
        ),
        (
            as_stata("mlong").drop(columns="_mi_id").rename(columns={"_mi_m": ".imp"}),
            {},
            "only the incomplete people",
        ),
    ],
)
def test_refusals(stack, options, message):
    with pytest.raises(cm.MediationError, match=message):
        cm.mediate(stack, **PLAIN | options, imputation=".imp")


def test_people_in_another_order_are_refused():
    shuffled = STACK.drop(columns=".id").sample(frac=1, random_state=0)
    with pytest.raises(cm.DataError, match="every column differs between the imputations"):
        cm.mediate(shuffled, **PLAIN, imputation=".imp")


def test_a_graph_is_checked_on_one_imputation():
    with pytest.raises(cm.DataError, match=r"Keep the rows with one value of '\.imp'"):
        cm.check_graph(STACK, "x -> m; m -> y")

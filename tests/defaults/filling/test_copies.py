"""What the filled copies hold, and how they are pooled."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.inference.posterior import Sampler
from tests.defaults.terms.test_flexible import formulas
from tests.fitting import assembled
from tests.studies import assert_agree, flat, linear, mediate, mixed

PLAIN = {"equations": {"m": "x", "y": "x + m"}, "intervals": "model"}


def copies(data, **given):
    study = assembled(data, **{"draws": 40} | given).study
    return [
        pd.DataFrame({name: column.values for name, column in table.columns.items()})
        for table in study.tables
    ]


def hide(values, chance, seed=1):
    return values.mask(np.random.default_rng(seed).random(len(values)) < chance)


def by_outcome(data, name, lean=-0.5):
    return data.assign(**{name: hide(data[name], expit(lean + stats.zscore(data.y)))})


def assert_keeps(formula, terms, data, holed, sds=2.5, **options):
    """The copies' mean coefficients lie near those of the whole table, by the spread that the gaps add."""
    whole = smf.ols(formula, data).fit().params[terms]
    by_copy = pd.DataFrame([smf.ols(formula, copy).fit().params[terms] for copy in copies(holed, **options)])
    assert ((by_copy.mean() - whole).abs() < sds * 1.5 * by_copy.std()).all(), (whole, by_copy.describe())
    assert (by_copy.std() < 0.06).all()


@pytest.mark.parametrize(
    ("term", "column"), [("x:m", "m"), ("dose:m", "m"), ("I(m ** 2)", "m"), ("m:z", "z"), ("I(z ** 2)", "z")]
)
def test_a_product_or_a_curve_of_the_analysis_is_kept(term, column):
    rng = np.random.default_rng(0)
    data = linear(6000, a=0.6, b=0.5, direct=0.3).assign(z=rng.normal(size=6000), dose=rng.normal(size=6000))
    data["y"] += 0.7 * data.eval(term.replace(":", " * ").replace("I", ""))
    formula = f"x + m + z + dose + {term}"
    holed = by_outcome(data, column)
    assert 0.35 < holed[column].isna().mean() < 0.45
    assert_keeps(f"y ~ {formula}", [term, column], data, holed, equations={"y": formula.replace("**", "^")})


def test_slopes_within_and_between_clusters_are_kept():
    rng, site = np.random.default_rng(0), np.arange(4000) // 10
    trait, slope = rng.normal(size=(2, 400))[:, site]
    data = linear(4000, a=0.6, b=0, direct=0.3).assign(site=site)
    data["m"] += trait
    data["y"] += (0.5 + 0.4 * slope) * data.m + 1.5 * trait

    def figures(table):
        table = table.assign(site=site)
        within = table - table.groupby("site").transform("mean")
        slopes = (within.m * within.y).groupby(site).sum() / (within.m**2).groupby(site).sum()
        return [slopes.mean(), slopes.std(), within.m.std(), table.groupby("site").m.mean().std()]

    filled = copies(by_outcome(data, "m", -1), cluster="site")
    np.testing.assert_allclose(np.mean([figures(copy) for copy in filled], 0), figures(data), rtol=0.06)


def test_what_belongs_to_a_cluster_is_filled_for_the_cluster():
    rng, site = np.random.default_rng(0), np.arange(1200) // 10
    size = rng.normal(size=120)[site]
    data = linear(1200).assign(site=site, size=size)
    data["y"] += 3 * size
    lost = site % 4 == 0
    filled = copies(data.assign(size=data["size"].mask(lost)), cluster="site", covariates="size")
    for copy in filled:
        assert (copy["size"].groupby(site).nunique() == 1).all()
        assert np.corrcoef(copy["size"][lost], size[lost])[0, 1] > 0.8


def test_weights_shape_the_filling():
    """The rows with a high mediator were oversampled, and their weights undo that."""
    data = linear(20_000, a=0.5, b=0.5, direct=0.3)
    chance = expit(2 * data.m + np.random.default_rng(2).normal(size=20_000)).clip(0.1)
    sample = data.assign(w=1 / chance)[np.random.default_rng(3).random(20_000) < chance].reset_index(
        drop=True
    )
    filled = copies(sample.assign(m=hide(sample.m, 0.4)), weights="w")
    means = [np.average(copy.m, weights=copy.w) for copy in filled]
    assert np.mean(means) == pytest.approx(np.average(sample.m, weights=sample.w), abs=0.03)
    assert sample.m.mean() > np.mean(means) + 0.3


def test_rows_that_are_all_alike_do_not_share_a_few_donors():
    rng = np.random.default_rng(0)
    x, m = rng.binomial(1, [[0.5], [0.3]], (2, 4000))
    data = pd.DataFrame({"x": x, "m": m, "y": rng.binomial(1, 0.2 + 0.5 * m)}).sort_values(
        "m", ignore_index=True
    )
    holed = data.assign(m=hide(data.m, 0.2 + 0.4 * data.y))
    filled = pd.concat(copies(holed)).groupby(["x", "y"]).m.mean()
    np.testing.assert_allclose(filled, holed.groupby(["x", "y"]).m.mean(), atol=0.015)


def test_filled_values_are_ones_that_the_equations_can_take():
    rng = np.random.default_rng(0)
    data = mixed(600).assign(trials=rng.integers(1, 6, 600), dose=rng.uniform(5.01, 9, 600))
    data = data.assign(hours=data.x * np.exp(data.m / 2), wins=rng.binomial(data.trials, expit(data.m)))
    names = ["x", "hours", "wins", "trials", "dose", "g"]
    holed = data.assign(**{name: hide(data[name], 0.15, seed) for seed, name in enumerate(names)})
    equations = {
        "wins": {"family": "binomial", "trials": "trials"},
        "y": "x + hours + wins + log(dose - 5) + g",
    }
    for copy in copies(holed, mediators=["hours", "wins"], equations=equations):
        assert ((copy.hours == 0) == (copy.x == 0)).all()
        assert (copy.wins <= copy.trials).all()
        assert (copy[["wins", "trials", "g"]] % 1 == 0).all().all()
        assert copy.dose.min() > 5
        assert copy.dose[holed.dose.notna()].equals(holed.dose.dropna())


def test_the_outcome_is_filled_only_for_an_auxiliary_column():
    data = linear(300).assign(proxy=lambda d: d.y + d.m**2, y=lambda d: hide(d.y, 0.2))
    assert len(copies(data)) == 1
    assert all(copy.y.isna().equals(data.y.isna()) for copy in copies(data.assign(m=hide(data.m, 0.1, 2))))
    assert all(copy.y.notna().all() for copy in copies(data, auxiliary="proxy"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda d: d.assign(m=d.m.mask(d.x == 0)),
            "the arm x = 0 has no complete rows, because m is always missing",
        ),
        (
            lambda d: d.assign(m=d.m.mask(d.index < 100), y=d.y.mask(d.index >= 100)),
            "no row has both 'm' and 'y'",
        ),
    ],
)
def test_a_relation_that_no_row_shows_is_not_made_up(change, message):
    with pytest.raises(cm.DataError, match=message):
        mediate(change(linear(200)))


def test_no_row_need_be_complete(tmp_path):
    data = linear(900, a=1, b=1, direct=1).join(
        pd.DataFrame(np.random.default_rng(1).normal(size=(900, 3))).add_prefix("z")
    )
    holed = data.assign(
        **{f"z{number}": data[f"z{number}"].mask(data.index % 3 == number) for number in range(3)}
    )
    whole, filled = (mediate(table, covariates="z*", draws=200) for table in (data, holed))
    expected = whole.effects.loc["tnie"]
    assert filled.effects.loc["tnie", "mean"] == pytest.approx(expected["mean"], abs=0.5 * expected["sd"])
    assert len(filled.overlap()) == len(filled.individual_effects()) == 900
    assert filled.check().passed
    assert filled.baron_kenny().agrees.all()
    assert filled.report(tmp_path, refit=False).exists()
    assert "log_likelihood" not in filled.to_arviz()
    with pytest.raises(cm.DataError, match="complete"):
        filled.compare(filled)


def test_a_total_stays_the_sum_of_its_parts():
    data = linear(500).join(pd.DataFrame(np.random.default_rng(1).normal(size=(500, 2)), columns=["a", "b"]))
    data = data.assign(a=hide(data.a, 0.2, 2), b=hide(data.b, 0.2, 3)).eval("total = a + b")
    for copy in copies(data, covariates=["total", "a", "b"]):
        np.testing.assert_allclose(copy.total, copy.a + copy.b, atol=1e-9)


@pytest.fixture(scope="module")
def holed():
    return by_outcome(linear(500, a=1, b=1, direct=1), "m")


def test_the_result_is_rubin_s_of_least_squares_on_the_copies(holed):
    fits = [smf.ols("y ~ x + m", copy).fit() for copy in copies(holed, **PLAIN, draws=8000)]
    count, estimates = len(fits), np.array([fit.params.x for fit in fits])
    between = estimates.var(ddof=1)
    total = np.mean([fit.bse.x**2 for fit in fits]) + (1 + 1 / count) * between
    freedom = (count - 1) * (total / ((1 + 1 / count) * between)) ** 2
    result = mediate(holed, **PLAIN, draws=8000)
    direct = result.effects.loc["pnde"]
    assert result.to_dict()["rows"] == {"read": 500, "used": 500, "imputations": count}
    assert between > 0.2 * total
    assert direct["mean"] == pytest.approx(estimates.mean(), abs=0.02 * direct["sd"])
    assert direct["sd"] ** 2 == pytest.approx(total, rel=0.05)
    assert direct.upper - direct.lower == pytest.approx(
        2 * stats.t.ppf(0.975, freedom) * total**0.5, rel=0.04
    )
    assert direct.mcse == pytest.approx(np.sqrt(between / count + total / 8000), rel=0.1)


def test_the_seed_moves_an_effect_by_no_more_than_its_mcse(holed):
    effects = pd.DataFrame(
        [mediate(holed, **PLAIN, seed=seed).effects.loc["tnie"] for seed in range(6)]
    ).astype(float)
    assert effects["mean"].std() < 1.5 * effects.mcse.mean()
    assert (effects.mcse < 0.12 * effects.sd).all()


def test_the_seed_does_not_choose_the_terms():
    rng = np.random.default_rng(0)
    data = linear(400, a=1, b=0.5, direct=0.5).join(pd.DataFrame(rng.normal(size=(400, 8))).add_prefix("z"))
    data["y"] += 0.1 * (data.filter(like="z") ** 2).sum(axis=1)
    holed = data.assign(
        **{name: hide(data[name], 0.15, seed) for seed, name in enumerate(data.filter(like="z"))}
    )
    first, *others = (formulas(mediate(holed, covariates="z*", seed=seed, draws=40)) for seed in range(3))
    assert "rcs" in first["y"]
    assert all(other == first for other in others)


@pytest.mark.parametrize("options", [{}, {"cluster": "site"}], ids=str)
def test_a_carried_posterior_is_the_copy_s_own(options, monkeypatch):
    data = mixed(400).assign(site=np.arange(400) % 40)
    holed, options = by_outcome(data, "m", -2.5), options | {"covariates": "z", "flexible": False}
    carried = mediate(holed, **options)
    monkeypatch.setattr("chirho_mediation.inference.carrying.MIN_EFFICIENCY", 2)
    fits, afresh = [], Sampler._afresh
    monkeypatch.setattr(Sampler, "_afresh", lambda *parts: fits.append(1) or afresh(*parts))
    assert_agree(carried, mediate(holed, **options), mcses=1.5)
    assert len(fits) == carried.to_dict()["rows"]["imputations"]


def test_a_user_s_imputations_have_their_own_gaps_filled(holed):
    data = holed.assign(z=np.random.default_rng(1).normal(size=500))
    stack = pd.concat(
        data.assign(set=number, z=data.z + (data.index < 50) * number / 10) for number in range(1, 21)
    )
    pooled, plain = mediate(stack, covariates="z", imputation="set"), mediate(data, covariates="z")
    assert pooled.to_dict()["rows"]["imputations"] == 20
    assert_agree(pooled, plain, ["te", "pnde", "tnie"])


def test_the_methods_paragraph_says_how_the_gaps_were_filled(tmp_path):
    data = linear(300).assign(site=np.arange(300) % 30, proxy=lambda d: d.m + d.y**2)
    data.loc[:29, "m"] = np.nan
    data.loc[20:34, "y"] = np.nan

    def said(folder, **options):
        return flat(mediate(data, **options).report(tmp_path / folder, refit=False).read_text()).replace(
            "&#39;", "'"
        )

    text = said("plain", cluster="site")
    assert "missing for m (30, 10.0%) and y (15, 5.0%), in 35 observations (11.7%) in all" in text
    assert "We created 12 imputed data sets by chained equations" in text
    assert "had random effects for site" in text
    assert "Observations that lacked the outcome informed" in text
    assert "Multiple imputation using chained equations: issues and guidance" in text
    text = said("auxiliary", auxiliary="proxy")
    assert "the auxiliary variables proxy" in text
    assert "lacked the outcome" not in text
    assert "imputed data sets" not in said("dropped", missing="drop")

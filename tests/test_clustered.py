"""What `cluster` alone must get right, against simulations with known effects."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import chirho_mediation as cm
from benchmarks.designs import Clustered, people_and_items
from chirho_mediation.study.formula.terms import columns_of
from tests.fitting import resolved
from tests.model.families.test_contract import CASES, equation_for, simulate
from tests.studies import assert_agree, assert_recovers, codes, flat, mediate, supplement

KEYS = ("te", "pnde", "tnie")


def table(design, seed=0):
    return design.study(np.random.default_rng(seed))[0]


def truth(design):
    return dict(zip(KEYS, design.truth(1_000_000), strict=True))


def formulas(result):
    return {name: equation["formula"] for name, equation in result.to_dict()["equations"].items()}


@pytest.mark.parametrize(
    "design",
    [
        Clustered(1500, 4, trait=1, picks=1.2),
        Clustered(800, 10, trait=1, picks=1.2, binary=True),
        Clustered(300, 8, trait=1, gaps=True),
        Clustered(400, 20, slopes=0.5),
        Clustered(400, 20, whole=True, context=0.6),
        Clustered(600, 10, whole=True, context=0.8, binary=True),
        Clustered(200, 20, whole=True, context=0.6, gaps=True),
        Clustered(300, 20, trait=1, slopes=0.2, unequal=True),
    ],
    ids=["trait", "trait-binary", "trait-gaps", "slopes", "whole", "whole-binary", "whole-gaps", "unequal"],
)
def test_cluster_alone_is_enough(design):
    data, expected = table(design), truth(design)
    assert_recovers(mediate(data, cluster="g", draws=300), expected, sds=3.5)
    naive = mediate(data, draws=300).effects.loc["tnie"]
    assert design.unequal or abs(naive["mean"] - expected["tnie"]) > 3 * naive["sd"]


def test_weights_keep_the_comparison_within_clusters():
    design = Clustered(600, 6, trait=1, picks=1.2)
    data = table(design)
    data["w"] = np.random.default_rng(1).uniform(1, 4, len(data))
    result = mediate(data, cluster="g", weights="w", interaction=False, flexible=False)
    assert_recovers(result, truth(design), sds=3.5)
    fixed_effects = smf.wls("y ~ x + m + C(g)", data, weights=data.w).fit()
    direct = result.effects.loc["pnde"]
    assert direct["mean"] == pytest.approx(fixed_effects.params.x, abs=0.15 * direct["sd"])


def test_pairs_give_the_regression_of_differences():
    data = table(Clustered(60, 2, trait=1.5))
    result = mediate(data, cluster="g", interaction=False, flexible=False, intervals="model", draws=4000)
    differences = data.groupby("g")[["m", "y"]].diff().dropna()
    peer = smf.ols("y ~ m", differences).fit()
    for key, value in (("pnde", peer.params.Intercept), ("tnie", differences.m.mean() * peer.params.m)):
        assert result.effects.loc[key, "mean"] == pytest.approx(
            value, abs=0.15 * result.effects.loc[key, "sd"]
        )
    assert result.effects.loc["pnde", "sd"] == pytest.approx(peer.bse.Intercept, rel=0.15)
    assert "comparisons within clusters" in str(result)


def test_eight_treated_clusters_get_the_interval_of_their_means():
    data = table(Clustered(8, 40, whole=True))
    peer = smf.ols("m ~ x", data.groupby("g").mean()).fit().conf_int().loc["x"]
    found = (
        mediate(data, cluster="g", draws=4000)
        .coefficients()
        .set_index(["equation", "parameter"])
        .loc["m", "x"]
    )
    assert found.upper - found.lower == pytest.approx(peer[1] - peer[0], rel=0.15)


@pytest.fixture(scope="module")
def classes():
    return mediate(table(Clustered(300, 20, whole=True, context=0.6)), cluster="g", draws=300)


def test_one_s_own_path_and_the_cluster_s(classes):
    assert_recovers(classes, {"via[m]": 0.2, "via[mean(m)]": 0.3, "via_remainder": 0})
    assert "same throughout each g" in flat(classes)
    assert any("the mean of m" in line for line in classes.to_dict()["assumptions"])
    assert list(classes.to_dict()["columns"]) == ["x", "m", "y", "g"]


def test_setting_a_mediator_sets_its_mean(classes):
    worlds = {str(value): {"treatment": 0, "fixed": {"m": value}} for value in (0, 1)}
    assert_recovers(classes.query(worlds=worlds), {"effect[1]": 1.0})


def test_a_moving_mean_is_saved_reported_and_recovered(classes, tmp_path):
    classes.save(tmp_path / "fit")
    assert_agree(cm.load(tmp_path / "fit").query(), classes, ["te", "via[mean(m)]"], mcses=1e-6)
    assert "vary between clusters" in supplement(classes, tmp_path / "report")
    assert (tmp_path / "report/figures/clusters.svg").exists()
    people, data = (
        classes.individual_effects("counterfactual"),
        table(Clustered(300, 20, whole=True, context=0.6)),
    )
    np.testing.assert_allclose(np.where(data.x, people.y_treated, people.y_control), data.y, atol=1e-6)
    assert people.tnie.mean() == pytest.approx(classes.effects.loc["tnie", "mean"], abs=0.03)


def test_a_log_link_sees_the_spread_of_the_cluster_s_mean():
    def means(rng, clusters):
        g = np.arange(clusters * 4) // 4
        z, noise = rng.normal(size=len(g)), 0.5 * rng.normal(size=clusters)[g] + rng.normal(size=len(g))
        m = [0.4 * arm + 0.8 * z + noise for arm in (0, 1)]
        return g, z, m, [np.exp(0.3 * own + 0.5 * (np.bincount(g, own) / 4)[g]) for own in m]

    g, z, m, rates = means(rng := np.random.default_rng(0), 3000)
    data = pd.DataFrame(
        {"x": g % 2, "m": np.choose(g % 2, m), "y": rng.poisson(np.choose(g % 2, rates)), "z": z, "g": g}
    )
    low, high = (rate.mean() for rate in means(rng, 500_000)[-1])
    equations = {"y": {"family": "poisson", "formula": "x + m + mean(m)"}}
    result = mediate(
        data, cluster="g", covariates=["z"], equations=equations, worlds={"0": {"treatment": 0}}, draws=300
    )
    assert_recovers(result, {"tnie": high - low, "mean[0]": low})
    assert result.effects.loc["mean[0]", "sd"] < 0.03 * low


def test_a_mean_that_stays_goes_with_the_mediator_s_intercept():
    rng, g = np.random.default_rng(0), np.arange(8000) // 20
    x, trait = rng.integers(0, 2, 8000), rng.normal(size=400)[g]
    m = 0.3 * x + trait + 0.5 * rng.normal(size=8000)
    data = pd.DataFrame({"x": x, "m": m, "y": rng.poisson(np.exp(0.5 * m + 0.5 * trait)), "g": g})
    equations = {"y": {"family": "poisson", "formula": "x + I(m - mean(m)) + mean(m)"}}
    result = mediate(data, cluster="g", equations=equations, worlds={"0": {"treatment": 0}}, draws=300)
    assert result.effects.loc["mean[0]", "mean"] == pytest.approx(
        data.y[x == 0].mean(), rel=0.07
    )  # 0.78 times, if apart


def test_a_mediator_with_levels_has_a_share_for_each():
    rng, g = np.random.default_rng(0), np.arange(6000) // 20
    lean = (g % 2 + rng.normal(size=300)[g])[:, None] * [0, 0, 1] + rng.normal(size=(300, 3))[g] * [0, 1, 0]
    m = (lean + rng.gumbel(size=lean.shape)).argmax(1)
    share = (np.bincount(g, m == 2) / 20)[g]
    data = pd.DataFrame(
        {"x": g % 2, "m": np.array(list("abc"))[m], "y": (m == 2) + 2 * share + rng.normal(size=6000), "g": g}
    )
    moved = (m == 2)[g % 2 == 1].mean() - (m == 2)[g % 2 == 0].mean()
    assert_recovers(
        mediate(data, cluster="g", draws=200), {"via[m]": moved, "via[mean(m)]": 2 * moved}, sds=1.5
    )


def test_an_outcome_of_the_cluster_reads_the_mean():
    data = table(Clustered(200, 10, whole=True))
    data["y"] = (
        data.groupby("g").m.transform("mean") + 0.2 * np.random.default_rng(1).normal(size=200)[data.g]
    )
    result = mediate(data, cluster="g", draws=300)
    assert formulas(result)["y"] == "x + mean(m)"
    assert_recovers(result, {"tnie": 0.5, "pnde": 0})


def test_a_ready_made_mean_is_refused_where_it_would_move():
    data = table(Clustered(30, 10, whole=True))
    with pytest.raises(cm.DataError, match=r"let the term mean\(m\) compute it"):
        mediate(
            data.assign(average=data.groupby("g").m.transform("mean")), cluster="g", covariates=["average"]
        )


def test_the_released_equations():
    result = mediate(
        table(Clustered(40, 10, slopes=0.5)),
        cluster="g",
        flexible=False,
        cluster_effects="independent",
        draws=50,
    )
    assert formulas(result) == {"m": "x + (1 | g)", "y": "x * m + (1 | g)"}
    assert "mix comparisons" in str(result)


def test_a_covariate_gets_its_mean_if_its_slopes_differ():
    data, rng = table(Clustered(100, 10)), np.random.default_rng(1)
    between = rng.normal(size=100)[data.g]
    data = data.assign(z=between + rng.normal(size=1000), w=rng.normal(size=1000), y=data.y + between)
    found = formulas(mediate(data, cluster="g", covariates=["z", "w"], draws=50))
    assert all("mean(z)" in formula and "mean(w)" not in formula for formula in found.values())


def test_written_formulas_are_told_what_they_lack():
    equations = {"m": "x + (1 | g)", "y": "x + m + (1 | g)"}
    notes = {
        note.code: note.message
        for note in mediate(
            table(Clustered(100, 20, trait=1, slopes=0.4)), equations=equations, draws=50
        ).notes
    }
    assert "Add mean(m)." in notes["within_between"]
    assert "before the bar" in notes["varying_slopes"]
    assert not {"within_between", "varying_slopes"} & codes(
        mediate(table(Clustered(100, 20)), equations=equations, draws=50)
    )


@pytest.fixture(scope="module")
def diary():
    design = Clustered(150, 40, slopes=0.5)
    data, world = design.people(150, np.random.default_rng(0))
    equations = {"m": "x + (1 + x | g)", "y": "x + m + (1 + x + m | g)"}
    return mediate(data, equations=equations, draws=400), data.assign(own=world(1, 1) - world(1, 0))


def test_variance_components_and_the_covariance_in_the_indirect_effect(diary):
    result, _ = diary
    components = result.variance_components().set_index(["kind", "of", "and"])
    for key, value in {
        ("sd", "m: x", ""): 0.5,
        ("sd", "y: m", ""): 0.5,
        ("correlation", "m: x", "y: m"): 0.6,
    }.items():
        assert components.loc[key, "mean"] == pytest.approx(value, abs=3 * components.loc[key, "sd"])
    slopes = result.coefficients().set_index(["equation", "parameter"])["mean"]
    expected = slopes["m", "x"] * slopes["y", "m"] + components.loc[("covariance", "m: x", "y: m"), "mean"]
    assert result.effects.loc["tnie", "mean"] == pytest.approx(expected, abs=0.003)


def test_each_cluster_s_own_effect(diary):
    result, data = diary
    found, own = result.effects_by_cluster(), data.groupby("g").own.mean().to_numpy()
    assert np.corrcoef(found.tnie, own)[0, 1] > 0.85
    assert ((found.tnie_lower < own) & (own < found.tnie_upper)).mean() > 0.88
    assert (found.tnie_upper - found.tnie_lower).mean() < 2 * own.std()
    assert len(result.plot("clusters").axes) == 2


@pytest.mark.parametrize("binary", [False, True])
def test_people_crossed_with_items(binary):
    data, options = people_and_items(np.random.default_rng(0))
    data["y"] = 1 * (data.y > 0) if binary else data.y
    result = cm.mediate(data, **options, draws=2000)
    by_item = smf.ols("m ~ x", data.groupby("item").mean()).fit()
    found = result.coefficients().set_index(["equation", "parameter"]).loc["m", "x"]
    assert found["mean"] == pytest.approx(by_item.params.x, abs=0.2 * by_item.bse.x)
    assert found["sd"] == pytest.approx(by_item.bse.x, rel=0.15)
    assert "crossed with" in " ".join(str(result).split())
    assert len(result.effects_by_cluster("item")) == 20


@pytest.mark.parametrize("case", CASES, ids="-".join)
def test_every_family_finds_the_clusters(case):
    rng, g = np.random.default_rng(0), np.arange(600) // 15
    x, level = rng.integers(0, 2, 600), rng.normal(size=40)
    data = pd.DataFrame(
        {
            "x": x,
            "m": simulate(case, 0.5 * x + 0.8 * level[g], rng),
            "y": rng.normal(size=600),
            "g": g,
            "n": 12,
        }
    )
    fit = mediate(
        data, equations={"m": equation_for(case) | {"formula": "x + (1 | g)"}, "y": "x"}, draws=100
    )._fit
    assert np.abs(np.corrcoef(level, fit.cluster_effects["m|g"][0].T)[0, 1:]).max() > 0.65


def test_rho_undoes_a_confounder_within_clusters():
    rng, g = np.random.default_rng(0), np.arange(3000) // 10
    x, (trait, of_y), (first, second) = (
        rng.integers(0, 2, 3000),
        rng.normal(size=(2, 300))[:, g],
        rng.normal(size=(2, 3000)),
    )
    m = x + trait + first
    data = pd.DataFrame(
        {"x": x, "m": m, "y": 0.3 * m + trait + 0.5 * of_y + 0.5 * first + 0.75**0.5 * second, "g": g}
    )
    assert_recovers(
        mediate(data, cluster="g", rho=0.5, draws=200),
        {"tnie": 0.8, "tnie[rho=0.5]": 0.3, "pnde[rho=0.5]": 0},
    )


@pytest.mark.parametrize("shared", ["m", "y"])
def test_what_a_cluster_shares_has_no_effect_of_one_row_s_treatment(shared):
    data = table(Clustered(50, 10))
    data[shared] = data.groupby("g")[shared].transform("mean")
    with pytest.raises(cm.DataError, match=f"'{shared}' is the same throughout each g, while 'x' varies"):
        mediate(data, cluster="g")


def test_a_rare_outcome_that_agrees_by_chance_is_no_trait_of_the_cluster():
    data = table(Clustered(400, 2)).iloc[np.r_[:24, 24:800:2]]
    data["y"] = ((data.y > 1.5) & (data.g >= 12)) * 1
    assert "(1 | g)" in formulas(mediate(data, cluster="g", draws=100, flexible=False))["y"]


def test_a_crossover_does_not_change_the_design():
    data = table(Clustered(60, 10, whole=True))
    data.loc[33, "x"] = 1 - data.x[33]
    with pytest.raises(cm.DataError, match="throughout 59 clusters of 'g', and varies only within 3"):
        mediate(data, cluster="g")
    written = mediate(data, cluster="g", equations={"m": "x", "y": "x + m"}, draws=100)
    assert "x varies within 1 of the 60 clusters of g" in flat(written)


@pytest.mark.parametrize("slopes", [0, 0.7])
def test_classes_within_schools_are_not_taken_for_varying_slopes(slopes):
    rng, room = np.random.default_rng(5), np.repeat(np.arange(240), 8)
    x, school = room % 2, room // 4
    m = x + 0.5 * rng.normal(size=240)[room] + rng.normal(size=1920)
    y = (0.5 + slopes * rng.normal(size=60)[school]) * m + rng.normal(size=240)[room] + rng.normal(size=1920)
    data = pd.DataFrame({"school": school, "room": room, "x": x, "m": m, "y": y})
    equations = {"m": "x + (1 | school/room)", "y": "x + m + (1 | school/room)"}
    assert ("varying_slopes" in codes(mediate(data, equations=equations, draws=100))) == bool(slopes)


def test_a_link_is_not_taken_for_varying_slopes():
    def has_slopes(seed, sd):
        rng, g = np.random.default_rng(seed), np.repeat(np.arange(150), 20)
        x, m = rng.binomial(1, 0.5, 3000), rng.normal(size=3000)
        y = (1 + sd * rng.normal(size=150)[g]) * m + 2 * rng.normal(size=150)[g] + rng.logistic(size=3000) > 0
        data = pd.DataFrame({"g": g, "x": x, "m": m, "y": y * 1})
        return "m | g" in resolved(data, cluster="g").equations[-1].formula.text

    assert sum(has_slopes(seed, 0) for seed in range(10)) <= 1
    assert all(has_slopes(seed, 1) for seed in range(3))


def test_baron_and_kenny_compare_within_clusters_too():
    data = table(Clustered(200, 6, trait=1, picks=1.2))
    result = mediate(data, cluster="g", interaction=False, flexible=False, draws=200)
    assert result.baron_kenny().baron_kenny["direct"] == pytest.approx(
        smf.ols("y ~ x + m + C(g)", data).fit().params.x
    )
    assert result.baron_kenny().agrees.all()


@pytest.mark.parametrize("slope_sd", [0.0, 0.5])
def test_a_slope_between_mediators_varies_only_where_that_is_clear(slope_sd):
    rng = np.random.default_rng(0)
    g = np.arange(600) % 25
    data = pd.DataFrame({"g": g, "x": rng.integers(0, 2, 600)})
    earlier = 0.0
    for number in range(4):
        slopes = 0.4 + rng.normal(0, slope_sd if number == 3 else 0, 25)
        earlier = 0.4 * data.x + slopes[g] * earlier + rng.normal(0, 0.5, 25)[g] + rng.normal(size=600)
        data[f"m{number}"] = earlier
    data["y"] = data.m3 + rng.normal(size=600)
    plans = resolved(data, mediators=["m0", "m1", "m2", "m3"], cluster="g").equations
    varying = {
        (plan.column, name)
        for plan in plans[:-1]
        for term in plan.formula.varying[0].terms
        for name in columns_of(*term)
        if name != "x"
    }
    assert varying == ({("m3", "m2")} if slope_sd else set())

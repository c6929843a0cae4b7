import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import assert_recovers, codes, mediate

ROWS = 5000
FORK, DOOR = "z -> x -> y; z -> y", "x -> m -> y; x <-> y"
UNIT = {"control": 0, "treated": 1}


def effect(data, graph, **options):
    return cm.effect(pd.DataFrame(data), **{"treatment": "x", "outcome": "y", "graph": graph} | options)


@pytest.fixture
def e():
    rng = np.random.default_rng(0)
    return lambda: rng.normal(size=ROWS)


@pytest.fixture
def flip():
    rng = np.random.default_rng(0)
    return lambda chance, rows=40_000: rng.binomial(1, chance, rows)


def test_fork(e):
    z = e()
    x = z + e()
    data = {"z": z, "x": x, "y": 2 * x + 3 * z + e()}
    assert_recovers(effect(data, FORK, **UNIT), {"te": 2})
    assert_recovers(effect(data, None, **UNIT), {"te": 3.5})


def test_collider(e):
    x = e()
    y = 2 * x + e()
    data, graph = {"x": x, "y": y, "c": x + y + e()}, "x -> y -> c; x -> c"
    assert_recovers(effect(data, graph, **UNIT), {"te": 2, "ett": 2})
    assert_recovers(effect(data, None, covariates=["c"], **UNIT), {"te": 0.5})
    with pytest.raises(cm.GraphError, match="c must not be adjusted for"):
        effect(data, graph, covariates=["c"], **UNIT)
    with pytest.raises(cm.GraphError, match="c must not be adjusted for"):
        effect(data, graph, equations={"y": "x + c"}, **UNIT)


def test_front_door(e):
    u = e()
    x = u + e()
    m = 0.8 * x + e()
    data = {"x": x, "m": m, "y": 1.5 * m + 2 * u + e()}
    result = effect(data, DOOR, **UNIT)
    assert_recovers(result, {"te": 1.2, "ett": 1.2})
    assert "front door" in str(result)
    with pytest.raises(cm.OptionError, match="front door cannot go with estimator"):
        mediate(pd.DataFrame(data), graph=DOOR, estimator="multiply_robust", **UNIT)
    with pytest.raises(cm.NotIdentified, match="does not identify the total effect"):
        effect(data, DOOR + "; x <-> m", **UNIT)


def test_binary_front_door_with_gaps(flip):
    u = flip(0.5)
    x = flip(0.2 + 0.6 * u)
    m = flip(0.1 + 0.7 * x)
    data = pd.DataFrame({"x": x, "m": m, "y": flip(0.1 + 0.2 * u + 0.6 * m * u)})
    data["x"] = data.x.where(flip(0.9 - 0.2 * data.y) == 1)
    assert_recovers(effect(data, DOOR), {"te": 0.7 * 0.6 * 0.5, "ett": 0.7 * 0.6 * 0.8})


def test_effect_on_the_treated_policy_and_overlap(flip):
    z = flip(0.5)
    x = flip(0.2 + 0.6 * z)
    data = {"z": z, "x": x, "y": flip(0.4 + x * (0.5 * z - 0.2))}
    for policy in ("z > 0.5", {"z": 1}):
        result = effect(data, FORK, policy=policy)
        assert_recovers(result, {"te": 0.05, "ett": 0.2, "te[policy]": 0.15})
    scores = result.overlap()
    np.testing.assert_allclose(scores.propensity, 0.2 + 0.6 * z, atol=0.01)
    assert not scores.extrapolated.any()


def test_poor_overlap_is_marked(e):
    z = e()
    x = z + 0.3 * e() > 0
    result = effect({"z": z, "x": x, "y": x + z + e()}, FORK)
    assert "poor_overlap" in codes(result)
    assert result.overlap().extrapolated[np.abs(z) > 1.5].all()


def test_the_general_formula_with_gaps(flip):
    u, v = flip(0.5), flip(0.5)
    w = flip(0.05 + 0.9 * (u ^ v))
    z = flip(0.1 + 0.8 * w)
    x = flip(0.05 + 0.9 * (u ^ z))
    data = pd.DataFrame({"w": w, "z": z, "x": x, "y": flip(0.1 + 0.2 * x + 0.6 * v)})
    holed = data.assign(x=data.x.mask(flip(0.4 * data.y) == 1), w=data.w.mask(flip(0.1) == 1))
    whole, filled = (
        effect(table, "w -> z -> x -> y; w <-> x; w <-> y").effects.loc["te"] for table in (data, holed)
    )
    assert filled["mean"] == pytest.approx(whole["mean"], abs=1.5 * whole["sd"])
    assert 1 < filled["sd"] / whole["sd"] < 1.5


def test_napkin(flip):
    u, v = flip(0.5), flip(0.5)
    w = flip(0.05 + 0.9 * (u ^ v))
    z = flip(0.1 + 0.8 * w)
    x = flip(0.05 + 0.9 * (u ^ z))
    data, graph = (
        {"w": w, "z": z, "x": x, "y": flip(0.1 + 0.2 * x + 0.6 * v)},
        "w -> z -> x -> y; w <-> x; w <-> y",
    )
    assert_recovers(effect(data, graph), {"te": 0.2, "ett": 0.2})
    assert effect(data, None).effects.loc["te", "mean"] > 0.4
    assert_recovers(effect(data, graph, scale="ratio"), {"te": 0.6 / 0.4})
    with pytest.raises(cm.OptionError, match="weights cannot go with"):
        effect(data | {"k": 1 + w}, graph, weights="k")
    with pytest.raises(cm.DataError, match="discrete variables only"):
        effect(data | {"w": np.sin(np.arange(len(w)))}, graph)


def test_two_stage_plan(flip):
    u, x1 = flip(0.5), flip(0.5)
    between = flip(0.1 + 0.4 * x1 + 0.4 * u)
    x2 = flip(0.2 + 0.6 * between)
    data = {"x1": x1, "l": between, "x2": x2, "y": flip(0.1 + 0.15 * x1 + 0.25 * x2 + 0.4 * u)}
    graph = "x1 -> l -> x2 -> y; x1 -> y; l <-> y"
    assert_recovers(effect(data, graph, treatment=["x2", "x1"]), {"te": 0.4})
    assert_recovers(effect(data, graph, treatment=["x1", "x2"], control=[1, 0], treated=[0, 1]), {"te": 0.1})


def test_a_plan_whose_second_step_works_only_for_some(flip):
    x1 = flip(0.5)
    between = flip(0.3 + 0.4 * x1)
    x2 = flip(0.1 + 0.7 * between)
    data = {"x1": x1, "l": between, "x2": x2, "y": 3 * between * x2 + np.sin(np.arange(len(x1)))}
    options = {"graph": "x1 -> l -> x2 -> y; x1 -> y; l -> y", "treatment": ["x1", "x2"]}
    assert_recovers(effect(data, **options), {"te": 2.1})
    assert_recovers(effect(data, **options, control=[0, 0], treated=[0, 1]), {"te": 0.9})


@pytest.fixture
def study(e):
    z, instrument = e(), e()
    x = z + instrument + e() > 0
    between = x + z + e()
    m = between + e()
    return pd.DataFrame(
        {"z": z, "i": instrument, "x": x, "l": between, "m": m, "y": between + 2 * m + z + e()}
    )


GRAPH = "i -> x -> l -> m -> y; l -> y; z -> {x l y}"


def test_mediate_takes_everything_from_the_graph(study):
    result = mediate(study, graph=GRAPH, flexible=False)
    assert_recovers(result, {"te": 3, "interventional_pnde": 1, "interventional_tnie": 2})
    formulas = {name: equation["formula"] for name, equation in result.to_dict()["equations"].items()}
    assert formulas == {"l": "x + z", "m": "l", "y": "l + m + z"}
    assert "graph_contradicted" not in codes(result)
    both = mediate(study, mediators=["m", "l"], graph=GRAPH)
    assert_recovers(both, {"pnde": 0, "path[l]": 3, "path[m]": 0})
    with pytest.raises(cm.NotIdentified, match="set them apart"):
        mediate(study, mediators=["m", "l"], graph=GRAPH + "; l <-> m").query(ordered=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["i"]}, "leaves a path open. Leave covariates out, to adjust for z"),
        ({"equations": {"y": "l + m"}}, "it lacks z"),
        ({"equations": {"y": "x + l + m + z"}}, "it reads x"),
        ({"graph": GRAPH + "; m <-> y"}, "`effect` gives the total effect.*rho="),
        ({"graph": "x -> l -> m -> y; x -> y; x <-> m"}, "wrong numbers"),
        ({"graph": "x -> l -> y; m -> y; x <-> m"}, "wrong numbers"),
        (
            {"graph": "x -> m -> y; l -> m; l -> y; x -> y; l [latent]", "controlled": [{"m": 0}]},
            "does not identify the split",
        ),
    ],
)
def test_mediate_refuses_what_conflicts_with_the_graph(study, options, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(study, **{"graph": GRAPH} | options)


def test_implied_independencies_are_tested(study):
    assert not cm.check_graph(study, GRAPH).fails.any()
    lacking = GRAPH.replace("l -> y; ", "")
    failed = cm.check_graph(study, lacking).query("fails")
    assert {"l", "y"} in [{row.first, row.second} for row in failed.itertuples()]
    assert "graph_contradicted" in codes(mediate(study, graph=lacking))


def test_a_count_outcome_by_adjustment(e):
    z, rng = e(), np.random.default_rng(1)
    x = rng.binomial(1, expit(z))
    data = {"z": z, "x": x, "y": rng.poisson(np.exp(0.5 * x + 0.4 * z))}
    assert_recovers(
        effect(data, FORK, equations={"y": {"family": "poisson"}}, scale="ratio"), {"te": np.exp(0.5)}
    )

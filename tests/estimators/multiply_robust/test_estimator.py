import json

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.linear_model import LinearRegression
from sklearn.neighbors import KNeighborsRegressor
from sklearn.tree import DecisionTreeRegressor

import chirho_mediation as cm
from chirho_mediation.api.cli.main import main
from tests.studies import NATURAL, ROLES, assert_recovers, codes, linear, mixed


def robust(data, **options):
    return cm.mediate(data, **ROLES | {"estimator": "multiply_robust", "learner": "linear"} | options)


def steps(rows, seed=0):
    """The confounder is a corner of a cube, which no sum of curves and pairs can fit."""
    rng = np.random.default_rng(seed)
    z = rng.uniform(-1, 1, (rows, 3))
    corner = 3.0 * (z > -0.2).all(1)
    x = rng.binomial(1, expit(0.7 * corner - 0.5))
    m = 0.6 * x + 0.4 * corner + rng.normal(size=rows)
    return pd.DataFrame(z, columns=list("abc")).assign(
        x=x, m=m, y=0.3 * x + 0.5 * m + corner + rng.normal(size=rows)
    )


def test_the_stack_is_right_where_a_linear_learner_is_not():
    data, truth = steps(8000), {"te": 0.6, "pnde": 0.3, "tnie": 0.3}
    assert_recovers(robust(data, covariates=list("abc"), learner=None), truth, sds=3.5)
    assert robust(data, covariates=list("abc")).effects.loc["te", "lower"] > 0.8


def test_it_equals_the_mediation_formula_on_counts():
    data = pd.read_csv("data/berkeley.csv")
    risk, share = (
        data.groupby(["gender", "department"]).admitted.mean(),
        data.groupby("gender").department.value_counts(normalize=True),
    )
    roles = {"treatment": "gender", "treated": "Female", "mediators": ["department"], "outcome": "admitted"}
    result = robust(data, **roles)
    tnie = result.effects.loc["tnie"]
    assert tnie["mean"] == pytest.approx(
        risk["Female"] @ (share["Female"] - share["Male"]), abs=0.3 * tnie["sd"]
    )
    assert tnie["sd"] == pytest.approx(cm.mediate(data, **roles).effects.loc["tnie", "sd"], rel=0.15)
    ratios = result.query(scale="ratio").draws
    np.testing.assert_allclose(ratios.pnde * ratios.tnie, ratios.te)


@pytest.mark.parametrize("design", ["plain", "weights", "clusters", "missing outcomes"])
def test_intervals_cover(design):
    found = []
    for seed in range(60):
        rng, school = np.random.default_rng(seed), np.arange(1000) % 50
        z, shared = rng.normal(size=1000), rng.normal(size=50)[school] * (design == "clusters")
        x = school % 2 if design == "clusters" else rng.binomial(1, expit(0.5 * z))
        m = 0.5 * x + 0.5 * z + rng.normal(size=1000)
        y = 0.3 * x + 0.6 * m + z + 0.5 * shared + rng.normal(size=1000)
        kept, chance = rng.random(1000), 0.25 + 0.7 * expit(2 * (y if design == "weights" else m))
        data = pd.DataFrame({"x": x, "m": m, "y": y, "z": z, "school": school, "w": 1 / chance})
        data = {
            "weights": data[kept < chance],
            "missing outcomes": data.assign(y=data.y.where(kept < chance)),
        }.get(design, data)
        options = {"weights": {"weights": "w"}, "clusters": {"cluster": "school"}}.get(design, {})
        found.append(robust(data, covariates=["z"], draws=400, **options).effects.loc[["pnde", "tnie"]])
    for key in ("pnde", "tnie"):
        own = pd.DataFrame([effects.loc[key] for effects in found])
        assert ((own.lower < 0.3) & (own.upper > 0.3)).mean() >= 0.83
        assert 0.7 < own["sd"].mean() / own["mean"].std() < 1.45


def test_many_mediators_of_any_type_and_a_learner_of_one_s_own():
    data, options = mixed(3000), {"mediators": ["m", "k"], "covariates": ["z", "g"]}
    expected = cm.mediate(data, **ROLES | options, via=False).effects.loc[NATURAL]
    for learner in ("boosting", LinearRegression(), DecisionTreeRegressor(max_depth=4, min_samples_leaf=60)):
        effects = robust(data, **options, learner=learner).effects.loc[NATURAL]
        assert ((effects["mean"] - expected["mean"]).abs() < 2 * effects["sd"]).all()


def test_extreme_weights_are_reported():
    assert "extreme_weights" in codes(robust(linear(2000, a=3)))
    assert "extreme_weights" not in codes(robust(linear(2000, a=0.4)))


def test_arms_that_share_no_mediators_give_only_the_total_effect(tmp_path):
    data = linear().eval("m = x * (m + 4)")
    result = robust(data)
    assert list(result.effects.index[result.effects.meaningful]) == ["te"]
    result.save(tmp_path / "fit.safetensors")
    again = cm.load(tmp_path / "fit.safetensors").query(level=0.9)
    assert not again.effects.meaningful["tnie"]
    assert robust(linear()).effects.meaningful[NATURAL].all()


def test_the_result_prints_plots_saves_and_reports(tmp_path, capsys):
    mixed(400).to_csv(tmp_path / "data.csv", index=False)
    flags = "-t x -m m -y y -c z --estimator multiply_robust --learner linear --json --out"
    assert main(["run", str(tmp_path / "data.csv"), *flags.split(), str(tmp_path / "out")]) == 0
    result = cm.load(tmp_path / "out")
    assert result.to_dict() == json.loads(capsys.readouterr().out)
    assert result.to_dict()["inference"]["method"] == "multiply_robust"
    assert "multiply robust estimator" in " ".join(str(result).split())
    assert result.plot(effects="te").axes[0].lines[0].get_xdata() == pytest.approx(
        [result.effects.loc["te", "mean"]]
    )
    page = result.report(tmp_path / "out").read_text()
    assert "Tchetgen Tchetgen and Shpitser" in page
    assert "Posterior" not in page
    assert (tmp_path / "out" / "figures" / "diagram.pdf").exists()
    for refused in (
        result.check,
        result.coefficients,
        result.individual_effects,
        result.robustness,
        result.to_arviz,
    ):
        with pytest.raises(cm.OptionError, match="cannot go with estimator='multiply_robust'"):
            refused()
    with pytest.raises(cm.OptionError, match="multiply_robust"):
        result.query(rho=[0.2])
    reversed_arms = result.query(control=1, treated=0).effects.loc["te"]
    assert reversed_arms["mean"] == pytest.approx(
        -result.effects.loc["te", "mean"], abs=0.25 * reversed_arms["sd"]
    )


def test_robustness_sets_it_beside_the_model():
    table = cm.mediate(steps(3000), **ROLES, covariates=list("abc"), flexible=False, draws=200).robustness()
    total = table.query("effect == 'te'").set_index("variant")
    assert total.loc["as fitted", "lower"] > total.loc["multiply robust", "upper"] > 0.6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"equations": {"y": "x + m"}}, "equations cannot go"),
        ({"controlled": {"m": 0}}, "controlled cannot go"),
        ({"average_over": "sample"}, "average_over='sample' cannot go"),
        ({"flexible": False}, "flexible=False cannot go"),
        ({"post_treatment": ["z"]}, "post_treatment"),
        ({"treatment": "z", "control": 0, "treated": 1}, "compares two arms"),
        ({"outcome": "k"}, "outcome_level"),
        ({"learner": "trees"}, "no learner 'trees'"),
        ({"learner": LinearRegression}, "an instance"),
        ({"learner": KNeighborsRegressor(), "weights": "w"}, "sample_weight"),
        ({"estimator": "model"}, "learner needs estimator"),
    ],
)
def test_refusals(options, message):
    data = mixed(200).assign(w=2.0)
    with pytest.raises(cm.MediationError, match=message):
        robust(data, **options)

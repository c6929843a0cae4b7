import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import chirho_mediation as cm
from tests.inference.likelihood.test_clusters import schools
from tests.studies import assert_recovers, linear, mediate


def survey(seed, rows=3000):
    """People with a high outcome are more likely to be asked. The true effects are 1 and 1."""
    data = linear(rows, seed, a=1, b=1, direct=1)
    chance = 0.1 + 0.5 * expit(2 * (data.y - 2))
    return data.assign(w=1 / chance)[np.random.default_rng([seed, 1]).random(rows) < chance]


def weighted_least_squares(data):
    """The total, direct and indirect effects, from a line in each arm."""
    x, m, y, w = data[["x", "m", "y", "w"]].to_numpy().T
    arms = (x == 0, x == 1)
    low, high = (np.average(m[arm], weights=w[arm]) for arm in arms)
    control, treated = (np.poly1d(np.polyfit(m[arm], y[arm], 1, w=np.sqrt(w[arm]))) for arm in arms)
    return treated(high) - control(low), treated(low) - control(low), treated(high) - treated(low)


def test_intervals_match_repeated_sampling():
    """The spread of 2,000 estimates is known to 1.6%. Least squares supplies them, since it is fast."""
    estimates = np.array([weighted_least_squares(survey(seed)) for seed in range(2000)])
    effects = [
        mediate(survey(seed), weights="w", flexible=False, draws=200).effects.loc[["te", "pnde", "tnie"]]
        for seed in range(50)
    ]
    means, sds = (np.array([each[figure] for each in effects]) for figure in ("mean", "sd"))
    spread = estimates.std(0)
    np.testing.assert_allclose(estimates.mean(0), [2, 1, 1], atol=0.015)
    np.testing.assert_array_less(np.sqrt(np.mean((means - estimates[:50]) ** 2, 0)), 0.15 * spread)
    np.testing.assert_allclose(sds.mean(0) / spread, 1, atol=0.15)


def test_the_weights_units_change_nothing():
    data = survey(0)
    np.testing.assert_allclose(
        mediate(data, weights="w").draws, mediate(data.assign(w=100 * data.w), weights="w").draws, rtol=1e-5
    )


def test_weighted_clusters_match_the_cluster_robust_sandwich():
    data = schools(120, 10)
    data["w"] = np.random.default_rng(0).uniform(1, 3, len(data))
    peer = smf.wls("y ~ x + m", data, weights=data.w).fit(
        cov_type="cluster", cov_kwds={"groups": pd.factorize(data.school)[0]}
    )
    equations = {"m": "x", "y": "x + m"}
    direct = mediate(data, weights="w", cluster="school", equations=equations, draws=4000).effects.loc["pnde"]
    assert direct["mean"] == pytest.approx(peer.params.x, abs=0.05 * peer.bse.x)
    assert direct["sd"] == pytest.approx(peer.bse.x, rel=0.06)


def test_weights_with_gaps():
    data = survey(0, 9000)
    data["m"] = data.m.where(np.random.default_rng(5).random(len(data)) > 0.6 * expit(data.y - 2))
    assert_recovers(mediate(data, weights="w"), {"te": 2, "pnde": 1, "tnie": 1})


def test_gene_and_smoking_in_a_case_control_study():
    rng = np.random.default_rng(0)
    x = rng.binomial(1, 0.4, 600_000)
    m = rng.binomial(1, 0.5 + 0.01 * x)
    people = pd.DataFrame({"x": x, "m": m, "y": rng.binomial(1, 0.005 + 0.015 * m + 0.02 * x * m)})
    result = mediate(
        people.groupby("y").sample(3000, random_state=0), prevalence=people.y.mean(), controlled=[{"m": 0}]
    )
    truth = {
        "te": 0.01035,
        "pnde": 0.01,
        "tnie": 0.00035,
        "cde[m=0]": 0,
        "int_ref[m=0]": 0.01,
        "int_med": 0.0002,
    }
    assert_recovers(result, truth)


@pytest.mark.parametrize(
    ("weights", "options", "message"),
    [
        ([-1, 2], {}, "'w' is -1 on row 1"),
        (["a", "b"], {}, "positive numbers"),
        ([1, 2], {"prevalence": 0.1}, "two values"),
    ],
)
def test_refusals(weights, options, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(linear(40).assign(w=weights * 20), weights="w", **options)

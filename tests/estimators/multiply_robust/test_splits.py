"""The choice of folds moves the estimate little, and `mcse` says by how much."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize
from scipy.special import expit, log_expit

import chirho_mediation as cm
from chirho_mediation.estimators.multiply_robust.learners import learn
from chirho_mediation.estimators.multiply_robust.task import Task
from tests.studies import mediate

EFFECTS = ["te", "pnde", "tnie"]
COVARIATES = list("abcdefgh")


def crowded():
    """Few rows for so many covariates, so that one split into folds is a poor guide."""
    rng = np.random.default_rng(0)
    z = rng.normal(size=(160, 8))
    x = rng.binomial(1, expit(0.5 * z[:, 0]))
    m = x + z[:, 0] + rng.normal(size=160)
    data = pd.DataFrame(z, columns=COVARIATES).assign(x=x, m=m, y=x + m + z[:, 0] + rng.normal(size=160))
    return data.assign(w=rng.uniform(1, 3, 160), household=np.arange(160) // 2)


def robust(data, **options):
    return mediate(data, covariates=COVARIATES, estimator="multiply_robust", learner="linear", **options)


@pytest.mark.parametrize("options", [{}, {"weights": "w", "cluster": "household"}], ids=["plain", "survey"])
def test_mcse_is_the_spread_over_seeds_and_row_orders(options):
    data = crowded()
    runs = [
        robust(data.sample(frac=1, random_state=seed), **options, seed=seed).effects.loc[EFFECTS]
        for seed in range(12)
    ]
    spread = np.std([run["mean"] for run in runs], axis=0, ddof=1)
    mcse = np.sqrt(np.mean([run["mcse"] ** 2 for run in runs], axis=0))
    assert (spread < 1.7 * mcse).all()
    assert (spread > 0.4 * mcse).all()
    assert (spread < 0.3 * runs[0]["sd"]).all()


def test_the_error_outlasts_saving_and_a_change_of_scale(tmp_path):
    data = crowded()
    result = robust(data.assign(y=data.y + 20))
    result.save(tmp_path / "fit")
    differences = result.effects.loc[EFFECTS]
    ratios = cm.load(tmp_path / "fit").query(scale="ratio").effects.loc[EFFECTS]
    np.testing.assert_allclose(ratios.mcse / ratios["sd"], differences.mcse / differences["sd"], rtol=0.15)
    assert (differences.mcse > 1.2 * differences["sd"] / np.sqrt(len(result.draws))).all()


def test_the_linear_learner_s_chances_have_a_weak_ridge_penalty():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(25, 2))
    y = (x[:, 0] > 0).astype(float)  # separated, so the penalty decides
    weights = rng.uniform(1, 5, 25)

    def loss(point):
        fit = log_expit((2 * y - 1) * (point[0] + x @ point[1:])) @ weights / weights.mean()
        return 0.05 * point[1:] @ point[1:] - fit

    best = minimize(loss, np.zeros(3)).x
    (predict,) = learn("linear", Task(x, y[None], np.zeros((1, 25), bool), weights, is_chance=True), 0)
    assert predict(x) == pytest.approx(expit(best[0] + x @ best[1:]), abs=0.005)

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats
from scipy.special import expit

from chirho_mediation.defaults.terms.working_model import Response, WorkingModel
from chirho_mediation.study.sampling import Sampling

ROWS = 600


def test_a_logit_s_score_test_is_that_of_statsmodels():
    rng = np.random.default_rng(0)
    x, more = np.vstack([np.ones(ROWS), rng.normal(size=(2, ROWS))]), rng.normal(size=(2, ROWS))
    y = 1.0 * rng.binomial(1, expit(x[1] + 0.2 * more[0] - 0.5))
    peer = sm.GLM(y, x.T, sm.families.Binomial()).fit().score_test(exog_extra=more.T)[1]
    model = WorkingModel(Response(y, "logit", np.ones(ROWS), is_binary=True), x, Sampling())
    assert model.test(np.array([more])).p_value[0] == pytest.approx(np.ravel(peer)[0], rel=0.03)
    assert model.test(np.array([[x[1], 2 * x[2]]])).p_value[0] == 1


def weibull(eta, rng):
    time, end = rng.weibull(2.5, ROWS) * np.exp(eta), rng.exponential(3, ROWS)
    return Response(1.0 * (time < end), "hazard", np.ones(ROWS), np.log(np.minimum(time, end)))


NULLS = {
    "uneven spread": lambda eta, rng: Response(
        eta + eta**2 * rng.normal(size=ROWS), "identity", np.ones(ROWS)
    ),
    "overdispersed": lambda eta, rng: Response(
        1.0 * rng.poisson(np.exp(eta) * rng.gamma(2, 1, ROWS)), "log", np.ones(ROWS)
    ),
    "probit": lambda eta, rng: Response(
        1.0 * (eta > rng.normal(size=ROWS)), "probit", np.ones(ROWS), is_binary=True
    ),
    "censored": weibull,
    "clusters": lambda eta, rng: Response(
        eta + rng.normal(size=40).repeat(15) + rng.normal(size=ROWS), "identity", np.ones(ROWS)
    ),
}


@pytest.mark.parametrize("null", NULLS)
def test_p_values_are_uniform_where_no_term_is_missing(null):
    rng, p_values = np.random.default_rng(0), []
    sampling = Sampling(clusters=np.arange(ROWS) // 15 if null == "clusters" else None)
    for _ in range(300):
        z = rng.uniform(-1, 1, 40).repeat(15) if null == "clusters" else rng.uniform(-1, 1, ROWS)
        model = WorkingModel(NULLS[null](z, rng), np.array([z**0, z]), sampling)
        p_values.append(model.test(np.array([[z**2]])).p_value[0])
    assert stats.kstest(p_values, "uniform").pvalue > 0.001
    assert np.mean(np.less(p_values, 0.05)) < 0.1


def test_p_values_allow_for_slopes_that_vary_by_cluster():
    rng = np.random.default_rng(0)
    cluster = np.arange(ROWS) // 15
    p_values = []
    for _ in range(300):
        z = rng.normal(size=ROWS)
        response = Response(
            rng.normal(size=40)[cluster] * z + rng.normal(size=ROWS), "identity", np.ones(ROWS)
        )
        model = WorkingModel(response, np.array([z**0, z]), Sampling(clusters=cluster))
        p_values.append(model.test(np.array([[z * (cluster % 2)]])).p_value[0])
    assert np.mean(np.less(p_values, 0.05)) < 0.1


@pytest.mark.parametrize("null", NULLS)
def test_cells_raise_few_false_alarms(null):
    rng = np.random.default_rng(0)
    sampling = Sampling(clusters=np.arange(ROWS) // 15 if null == "clusters" else None)
    p_values = []
    for _ in range(200):
        z = rng.uniform(-1, 1, ROWS)
        model = WorkingModel(NULLS[null](z, rng), np.array([z**0, z]), sampling)
        p_values.append(
            model.cell_test(np.array([((z + 1) * count / 2).astype(int) for count in (5, 60)])).p_value
        )
    assert (np.mean(np.less(p_values, 0.05), 0) < 0.08).all()


def test_cells_agree_with_an_analysis_of_variance():
    rng = np.random.default_rng(0)
    cell = np.arange(6000) % 6
    y = 0.1 * (cell == 2) + rng.normal(size=6000)
    test = WorkingModel(Response(y, "identity", np.ones(6000)), np.ones((1, 6000)), Sampling()).cell_test(
        cell[None]
    )
    assert test.degrees_of_freedom == 5
    assert test.statistic / 5 == pytest.approx(stats.f_oneway(*y.reshape(-1, 6).T).statistic, rel=0.06)

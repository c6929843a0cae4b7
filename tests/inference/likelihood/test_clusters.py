import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from scipy import stats
from scipy.special import expit, logsumexp

import chirho_mediation as cm
from benchmarks.designs import Clustered
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.inference.posterior import Sampler
from chirho_mediation.study.stated import Settings
from tests.fitting import built
from tests.studies import assert_recovers, mediate


def schools(count=60, size=15, between=True, slope_sd=0.0, seed=0):
    rng = np.random.default_rng(seed)
    school = np.repeat(np.arange(count), size)
    x = school % 2 if between else rng.integers(0, 2, len(school))
    u = rng.normal(size=(3, count))[:, school]
    m = x + 0.6 * u[0] + rng.normal(size=len(x))
    y = 0.8 * x + (1 + slope_sd * u[1]) * m + 0.7 * u[2] + rng.normal(size=len(x))
    return pd.DataFrame({"x": x, "m": m, "y": y, "school": [f"s{number}" for number in school]})


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("between", "varying"), [(True, "1"), (False, "1 + m")])
def test_matches_statsmodels_mixed_model(between, varying):
    data = schools(between=between, slope_sd=0.4 * (varying != "1"))
    a = smf.mixedlm("m ~ x", data, groups="school").fit()
    b = smf.mixedlm("y ~ x + m", data, groups="school", re_formula=varying).fit()
    equations = {"m": "x + (1 | school)", "y": f"x + m + ({varying} | school)"}
    effects = mediate(data, equations=equations, cluster_effects="independent", draws=4000).effects
    sobel = np.hypot(a.params.x * b.bse.m, b.params.m * a.bse.x)
    for key, value, error in (("pnde", b.params.x, b.bse.x), ("tnie", a.params.x * b.params.m, sobel)):
        assert effects.loc[key, "mean"] == pytest.approx(value, abs=0.15 * error)
        assert effects.loc[key, "sd"] == pytest.approx(error, rel=0.1)


def binary(count, size, sd):
    data, rng = schools(count, size, between=False), np.random.default_rng(1)
    return data.assign(
        y=rng.binomial(1, expit(data.x + 0.8 * data.m - 1 + sd * rng.normal(size=count).repeat(size)))
    )


def test_quadrature_matches_a_fine_grid_for_pairs_with_large_effects():
    data = binary(300, 2, 2.5)
    model, (_, target), values = built(data, equations={"m": "x", "y": "x + m + (1 | school)"})
    parameters, _ = target.constrain(
        find_mode(target)(torch.tensor(np.random.default_rng(0).normal(size=(6, 4))))
    )
    grid, matrix, expected = np.linspace(-7, 7, 401), model.equations["y"].design.matrix(values).numpy(), []
    for coefficients, sd in zip(
        parameters["y.coefficients"][0].numpy(), parameters["y|school.sd"][0].numpy(), strict=True
    ):
        eta = (matrix @ coefficients)[:, None] + sd * grid
        by_pair = stats.bernoulli.logpmf(data.y.to_numpy()[:, None], expit(eta)).reshape(300, 2, -1).sum(1)
        expected.append(logsumexp(by_pair + stats.norm.logpdf(grid), 1).sum())
    whole = target.likelihood(parameters) + target.likelihood.remainder(parameters)
    np.testing.assert_allclose(np.diff(whole[0]), np.diff(expected), atol=0.1)


def test_draws_are_those_of_the_whole_likelihood_and_not_of_its_expansion():
    _, (_, target), _ = built(binary(150, 2, 2.5), equations={"m": "x", "y": "x + m + (1 | school)"})
    mode = find_mode(target)
    with isolated():
        (found,) = Sampler(Settings(draws=4000, intervals="model")).sample([target], [mode])
    z = torch.tensor(np.random.default_rng(0).standard_t(6, (20_000, 4)))
    points = mode(1.3 * z)
    rough = target.log_prob(points) - torch.tensor(stats.t.logpdf(z, 6)).sum(-1)
    whole = rough + target.likelihood.remainder(target.constrain(points)[0])
    (mean, sd), (_, rough_sd) = (moments(points[0], x[0].softmax(0)) for x in (whole, rough))
    assert (rough_sd / sd - 1).abs().max() > 0.12
    torch.testing.assert_close(found.points[0].mean(0) / sd, mean / sd, atol=0.08, rtol=0)
    torch.testing.assert_close(found.points[0].std(0), sd, atol=0, rtol=0.06)


def test_chains_agree_with_many_heavy_tailed_proposals_where_the_clusters_are_few():
    data = Clustered(12, 30, slopes=0.3).study(np.random.default_rng(0))[0]
    _, (target,), _ = built(data, equations={"m": "x + (1 + x | g)", "y": "x + m + (1 + m | g)"})
    with isolated():
        # An sd near 0 has a long tail, which a chain visits seldom and for long.
        (drawn,) = Sampler(Settings(draws=16_000, intervals="model")).sample([target], [find_mode(target)])
        (points,) = drawn.points
        # The proposals only borrow the draws' place and size. Their weights would undo any error in those.
        proposal = stats.multivariate_t(points.mean(0), 1.1 * points.T.cov(), df=6, seed=0)
        proposals = torch.tensor(proposal.rvs(100_000))
        log_weights = target.log_prob(proposals[None])[0] - torch.tensor(proposal.logpdf(proposals))
    weights = log_weights.nan_to_num(-torch.inf).softmax(0)
    mean, sd = moments(proposals, weights)
    assert drawn.diagnostics[0].method == "mcmc"
    assert 1 / weights.square().sum() > 2000
    torch.testing.assert_close(points.mean(0) / sd, mean / sd, atol=0.1, rtol=0)
    torch.testing.assert_close(points.std(0), sd, atol=0, rtol=0.1)


def test_the_gradient_from_the_effects_moments_is_that_of_the_factorisation():
    data = Clustered(12, 30, slopes=0.3).study(np.random.default_rng(0))[0]
    _, (target,), _ = built(data, equations={"m": "x + (1 + x | g)", "y": "x + m + (1 + x + m | g)"})
    mode = find_mode(target)
    directions = torch.tensor(np.random.default_rng(0).normal(size=(2, 5, mode.mean.shape[-1])))
    points = mode(directions[0])
    step = 1e-5 * directions[1] @ mode.scale.mT
    density, gradient = target.with_gradient(points)
    with torch.no_grad():
        torch.testing.assert_close(density, target.log_prob(points))
        rise = (target.log_prob(points + step) - target.log_prob(points - step)) / 2
    torch.testing.assert_close((gradient * step).sum(-1), rise, rtol=1e-5, atol=1e-10)


def moments(points, weights):
    return weights @ points, (weights @ (points - weights @ points).square()).sqrt()


@pytest.mark.parametrize(
    "groupings", ["(1 + m | school/room)", "(1 + m | school) + (1 | item)", "(1 | item) + (1 | school/room)"]
)
def test_several_groupings_match_the_dense_multivariate_normal(groupings):
    data, rng = schools(8, 12, between=False, slope_sd=0.4), np.random.default_rng(1)
    data = data.assign(room=rng.integers(0, 3, 96), item=rng.integers(0, 5, 96))
    model, (_, target), values = built(data, equations={"m": "x", "y": f"x + m + {groupings}"})
    mode, equation, expected = find_mode(target), model.equations["y"], []
    parameters = target.constrain(mode(torch.tensor(rng.normal(size=(4, mode.mean.shape[-1])))))[0]
    for number in range(4):
        own = {site: x[0, number] for site, x in parameters.items()}
        covariance = own["y.sd"].item() ** 2 * np.eye(96)
        for terms in equation.varying:
            z = (terms.design.matrix(values) @ model.nodes[terms.node].scale(own)).numpy()
            cluster = data.groupby(terms.grouping.split(":")).ngroup().to_numpy()
            covariance += z @ z.T * (cluster == cluster[:, None])
        expected.append(
            stats.multivariate_normal.logpdf(
                data.y, equation.design.matrix(values) @ own["y.coefficients"], covariance
            )
        )
    np.testing.assert_allclose(target.likelihood(parameters)[0], expected, rtol=1e-9)


def test_effects_integrate_over_the_clusters():
    rng = np.random.default_rng(2)
    m, u = np.hypot(1, 0.6) * rng.normal(size=10**6), 1.5 * rng.normal(size=10**6)
    means = [expit(a + 0.8 * (b + m) - 1 + u).mean() for a, b in [(0, 0), (1, 0), (1, 1)]]
    result = mediate(binary(200, 15, 1.5), cluster="school", draws=400)
    assert_recovers(result, {"pnde": means[1] - means[0], "tnie": means[2] - means[1]})


def test_clusters_with_gaps():
    data = schools(60, 12)
    full = mediate(data, cluster="school", draws=400).effects
    data["m"] = data.m.where(np.random.default_rng(1).random(len(data)) > 0.7 * expit(data.y - 1.5))
    holed = mediate(data, cluster="school", draws=400).effects
    for key in ("te", "pnde", "tnie"):
        assert holed.loc[key, "mean"] == pytest.approx(full.loc[key, "mean"], abs=0.5 * full.loc[key, "sd"])
        assert holed.loc[key, "sd"] == pytest.approx(full.loc[key, "sd"], rel=0.2)


def test_population_uncertainty_resamples_clusters():
    data = schools(50, 20, between=False)
    data["z"] = np.random.default_rng(3).normal(size=50).repeat(20)
    result = mediate(
        data.assign(y=data.y + 3 * data.x * data.z),
        equations={"y": "x * z + m"},
        cluster="school",
        draws=4000,
    )
    added = (
        result.effects.loc["pnde", "sd"] ** 2
        - result.query(average_over="sample").effects.loc["pnde", "sd"] ** 2
    )
    slope = result.coefficients().set_index("parameter").loc["x:z", "mean"]
    assert slope == pytest.approx(3, abs=0.4)
    assert added == pytest.approx(slope**2 * data.z.var() / 51, rel=0.15)  # the Bayesian bootstrap's variance


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"equations": {"y": "x + m + (1 | school) + (0 + m | school)"}}, "two terms for school"),
        ({"equations": {"y": "x + m + mean(m)"}}, "needs cluster"),
        ({"equations": {"y": "x + m + mean(x)"}, "cluster": "school"}, "same throughout each school"),
        ({"equations": {"y": "x + m + mean(m + 1)"}, "cluster": "school"}, "takes one column"),
        ({"equations": {"m": "x + mean(m)"}, "cluster": "school"}, "names itself"),
        ({"equations": {"y": "x + m + (1 | school)"}, "weights": "w"}, "cannot go with weights"),
        ({"cluster": "w"}, "at least 3 clusters"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(schools(10, 5).assign(w=1.0), **options)


def test_gaps_in_a_cluster_level_column_are_filled_from_the_cluster():
    data = schools(30, 10)
    holed = mediate(data.assign(x=data.x.where(data.index % 4 > 0)), cluster="school", draws=100)
    assert holed.draws.equals(mediate(data, cluster="school", draws=100).draws)


def test_a_cluster_level_mediator_counts_once_a_cluster():
    data = schools(40, 10)
    data["m"] = data.groupby("school").m.transform("mean")
    peer = smf.ols("m ~ x", data.groupby("school").first()).fit()
    result = mediate(data.assign(y=data.m + 0.05 * np.sin(data.index)), cluster="school", interaction=False)
    assert result.effects.loc["tnie", "sd"] == pytest.approx(peer.bse.x, rel=0.1)

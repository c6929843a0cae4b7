"""The documented model and prior, integrated in NumPy, are the oracle where a normal approximation is at its worst."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats
from scipy.special import expit, logit, softmax
from statsmodels.api import OLS, add_constant

import chirho_mediation as cm
from chirho_mediation.inference import hmc
from tests.studies import CLASSIC, NATURAL, linear, mediate

ORACLE_DRAWS = 100_000


def small():
    data = linear(40, a=0.8, b=0.8, direct=0.5)
    return data.assign(y=data.y > 0.6)


def rare():
    data = linear(500, a=0.5)
    return data.assign(y=data.index.isin(data[data.m > 1].index[:3]))


def separated(rows=80):
    data = linear(rows, a=0.5)
    return data.assign(y=data.x * np.random.default_rng(1).binomial(1, expit(data.m)))


def exact_coefficients(data, rng):
    """Draws [ORACLE_DRAWS, 3] of the logistic regression of y on 1, x and m, by importance sampling."""
    design, y = np.column_stack([np.ones(len(data)), data.x, data.m]), data.y.to_numpy(float)
    # The g-prior, and a normal on the arms' orthonormal contrast, which is x's coefficient over root 2.
    precision = (design.T @ design / len(y) + np.diag([0, 0.5, 0])) / 2.5**2
    centre = np.array([logit(y.mean()), 0, 0])

    def log_posterior(beta):
        prior = -0.5 * ((beta - centre) @ precision * (beta - centre)).sum(-1)
        return prior - np.log1p(np.exp(beta @ design.T * (1 - 2 * y))).sum(-1)

    mode = optimize.minimize(lambda beta: -log_posterior(beta), centre).x
    risk = expit(design @ mode)
    laplace = np.linalg.inv(design.T * risk * (1 - risk) @ design + precision)
    proposal = stats.multivariate_t(mode, 1.5 * laplace, df=6)  # heavier tails bound the weights
    beta = proposal.rvs(ORACLE_DRAWS, random_state=rng)
    weights = softmax(np.concatenate([log_posterior(b) for b in np.split(beta, 100)]) - proposal.logpdf(beta))
    assert 1 / (weights @ weights) > ORACLE_DRAWS / 2
    return rng.choice(beta, ORACLE_DRAWS, p=weights)


def exact_effects(data, beta, rng):
    """With no covariates, the mediator's distribution in an arm is a Bayesian bootstrap of its values there."""
    risk = {}
    for arm in (0, 1):
        m = data.m[data.x == arm].to_numpy()
        shares = rng.dirichlet(np.ones(len(m)), len(beta))
        for x in (0, 1):
            risk[x, arm] = (shares * expit(beta @ [np.ones_like(m), np.full_like(m, x), m])).sum(1)
    return pd.DataFrame(
        {
            "te": risk[1, 1] - risk[0, 0],
            "pnde": risk[1, 0] - risk[0, 0],
            "tnie": risk[1, 1] - risk[1, 0],
            "tnde": risk[1, 1] - risk[0, 1],
            "pnie": risk[0, 1] - risk[0, 0],
        }
    )


@cache
def exact(study):
    data, rng = study(), np.random.default_rng(0)
    beta = exact_coefficients(data, rng)
    effects = pd.concat(exact_effects(data, some, rng) for some in np.split(beta, 100))
    draws = pd.DataFrame(np.hstack([effects[NATURAL], beta]))
    return draws.mean(), draws.std(), draws.quantile(0.975) - draws.quantile(0.025)


@pytest.mark.parametrize("inference", ["svi", "mcmc"])
@pytest.mark.parametrize("study", [small, rare, separated])
def test_effects_and_coefficients_match_the_exact_posterior(study, inference):
    """The noisiest width, a long-tailed `pnie`'s, has a Monte Carlo error of 8% in 1,000 draws, and 3% in 8,000."""
    result = mediate(study(), interaction=False, inference=inference, draws=8000)
    ours = pd.concat([result.effects.loc[NATURAL], result.coefficients().query("equation == 'y'")])
    mean, sd, width = exact(study)
    np.testing.assert_allclose((ours["mean"].to_numpy() - mean) / sd, 0, atol=0.08)
    np.testing.assert_allclose(ours.upper - ours.lower, width, rtol=0.15)


def test_separation_keeps_the_sign():
    data = separated(300)
    assert mediate(data).effects.loc["te", "lower"] > 0.3
    assert mediate(data.assign(y=1 - data.y)).effects.loc["te", "upper"] < -0.3


def funnel(rows=80, width=55):
    """Many coefficients for the rows: their spread depends strongly on the residual sd."""
    covariates = pd.DataFrame(np.random.default_rng(2).normal(size=(rows, width))).add_prefix("z")
    return linear(rows).join(covariates), {"equations": {"m": "x", "y": " + ".join(["x", "m", *covariates])}}


def test_a_wide_equation_needs_no_mcmc():
    """The priors are weak, so the variance is nearly inverse chi-squared, and the coefficients Student's t."""
    data, options = funnel(600, 200)
    result = mediate(data, **options, **CLASSIC, inference="svi", draws=4000)
    ours, exact = (
        result.coefficients().query("equation == 'y'"),
        OLS(data.y, add_constant(data.drop(columns="y"))).fit(),
    )
    sd = np.sqrt(exact.ssr / stats.chi2(exact.df_resid).ppf(np.linspace(0.0005, 0.9995, 1000)))
    assert ours["mean"].iloc[-1] == pytest.approx(sd.mean(), abs=0.15 * sd.std())
    assert ours.sd.iloc[-1] == pytest.approx(sd.std(), rel=0.1)
    np.testing.assert_allclose(ours.sd.iloc[:-1], exact.bse, rtol=0.1)
    np.testing.assert_allclose((ours["mean"].to_numpy()[:-1] - exact.params) / exact.bse, 0, atol=0.15)


def test_a_failed_check_falls_back_to_mcmc_or_is_refused():
    data, options = funnel()
    assert mediate(data, **options, draws=200).to_dict()["inference"]["method"] == "mcmc"
    with pytest.raises(cm.FitError, match="SVI failed its check"):
        mediate(data, **options, inference="svi")


def test_chains_that_do_not_converge_are_refused(monkeypatch):
    monkeypatch.setattr(hmc, "MAX_TRANSITIONS", 12)
    monkeypatch.setattr(hmc, "MAX_LEAPFROG_STEPS", 1)
    data, options = funnel()
    with pytest.raises(cm.FitError, match="did not converge.*fewer terms"):
        mediate(data, **options, inference="mcmc")

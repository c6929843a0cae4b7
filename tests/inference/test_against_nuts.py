"""Pyro's NUTS on the plain observed sites is the oracle, where a normal approximation is at its worst."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy.special import expit

import chirho_mediation as cm
from chirho_mediation.inference import hmc
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.inference.residuals import with_normal_noise, with_observed_noise
from chirho_mediation.worlds.answer import answer
from tests.fitting import fitted
from tests.studies import NATURAL, linear, mediate


def small():
    data = linear(40, a=0.8, b=0.8, direct=0.5)
    return data.assign(y=data.y > 0.6)


def rare():
    data = linear(500, a=0.5)
    return data.assign(y=data.index.isin(data[data.m > 1].index[:3]))


def separated():
    data = linear(80, a=0.5)
    return data.assign(y=data.x * np.random.default_rng(1).binomial(1, expit(data.m)))


def nuts(fit):
    """The tables of observed residuals follow from the parameters, so they are rebuilt from NUTS's draws."""
    with_tables = {name for name, form in fit.model.forms.items() if form.observed_noise}
    fit, draws = with_normal_noise(fit), {}
    values = {name: torch.tensor(column.values) for name, column in fit.table.columns.items()}
    for mechanism in fit.model.mechanisms:
        ours = fit.posterior.draws[mechanism.site]
        # Only a change of coordinates, which spares NUTS a long warm-up.
        centre, spread = ours.mean(0), torch.linalg.cholesky(ours.T.cov()).T

        def potential(parameters, mechanism=mechanism, centre=centre, spread=spread):
            theta = centre + parameters["z"] @ spread
            prior = pyro.distributions.MultivariateNormal(
                mechanism.prior_mean, scale_tril=mechanism.prior_scale
            )
            observed = mechanism(theta, values, torch.zeros(1, 1), (), "x")
            return -prior.log_prob(theta) - observed.log_prob(values[mechanism.form.column]).sum()

        with torch.random.fork_rng():
            torch.manual_seed(0)
            kernel = pyro.infer.NUTS(potential_fn=potential, adapt_mass_matrix=False, max_tree_depth=6)
            start = {"z": torch.zeros_like(centre)}
            sampler = pyro.infer.MCMC(kernel, 1200, 200, initial_params=start, disable_progbar=True)
            sampler.run()
        draws[mechanism.site] = centre + sampler.get_samples()["z"] @ spread
    return with_observed_noise(replace(fit, posterior=Posterior(draws, 1200, ())), with_tables)


@pytest.mark.parametrize("study", [small, rare, separated])
def test_default_and_mcmc_agree_with_nuts(study):
    fit = fitted(study(), interaction=False, draws=2000)
    oracle = answer(nuts(fit), fit.options).effects
    for candidate in (fit, fitted(study(), interaction=False, inference="mcmc")):
        ours = answer(candidate, fit.options).effects
        for key in NATURAL:
            assert ours[key].mean == pytest.approx(oracle[key].mean, abs=0.15 * oracle[key].sd)
            width = oracle[key].upper - oracle[key].lower
            assert ours[key].upper - ours[key].lower == pytest.approx(width, rel=0.2)


def test_separation_keeps_the_sign():
    data = separated()
    assert mediate(data).effects.loc["te", "lower"] > 0.3
    assert mediate(data.assign(y=1 - data.y)).effects.loc["te", "upper"] < -0.3


def funnel():
    """Nearly as many coefficients as rows: their spread depends strongly on the residual sd."""
    covariates = pd.DataFrame(np.random.default_rng(2).normal(size=(30, 23))).add_prefix("z")
    return linear(30).join(covariates), {"covariates": list(covariates), "interaction": False}


def test_a_failed_check_falls_back_to_mcmc_or_is_refused():
    data, options = funnel()
    assert mediate(data, **options).to_dict()["inference"]["method"] == "mcmc"
    with pytest.raises(cm.FitError, match="SVI failed its check"):
        mediate(data, **options, inference="svi")


def test_chains_that_do_not_converge_are_refused(monkeypatch):
    monkeypatch.setattr(hmc, "MAX_ROUNDS", 1)
    monkeypatch.setattr(hmc, "MAX_LEAPS", 1)
    data, options = funnel()
    with pytest.raises(cm.FitError, match="did not converge.*fewer terms"):
        mediate(data, **options, inference="mcmc")

"""A front-door effect if the hidden confounder also had an arrow into the mediator.

In a linear model, let the confounder U have unit variance and correlation r with the treatment, and move the
mediator by k. The observed slopes then fix U's effect on the outcome, and with it the true slopes.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import torch

from chirho_mediation.effects.standardize import unit_in
from chirho_mediation.errors import OptionError
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.pooling import pool
from chirho_mediation.numerics.regressions import linear, with_constant
from chirho_mediation.numerics.rubin import interval
from chirho_mediation.study.contrast import only_arms
from chirho_mediation.study.question import Question
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table


def front_door_curve(
    fit: Fit, question: Question, arrows: Sequence[float], correlation: float
) -> pd.DataFrame:
    roles = fit.roles
    table = fit.table
    arms = only_arms(table[roles.treatment], question, "front_door_sensitivity")
    if len(roles.mediators) != 1 or any(e.link != "identity" for e in fit.model.equations.values()):
        mediator = fit.model.equations[roles.mediators[0]]
        took_log = mediator.link == "log" and mediator.name not in fit.stated.equations
        message = (
            "front_door_sensitivity rests on a linear model: "
            "it needs one gaussian mediator and a gaussian outcome"
        )
        if took_log:
            message += ". The default equations took a log link; with flexible=False they do not"
        raise OptionError(message)
    if table[roles.treatment].kind == "text" and len(table[roles.treatment].levels) > 2:
        raise OptionError("front_door_sensitivity needs a treatment that is a number or has two levels")
    if not 0 < correlation < 1 or not all(-1 < arrow < 1 for arrow in arrows):
        raise OptionError("correlation must lie between 0 and 1, and each arrow between -1 and 1")
    if question.scale != "difference":
        raise OptionError("front_door_sensitivity gives differences; ask for scale='difference' first")
    change = (arms.treated - arms.control) * unit_in(fit, question, arms)
    covariance = _pooled([_covariances(fit, imputed) for imputed in fit.tables])

    # The observed regressions, of the mediator M on the treatment X, and of the outcome Y on both. Each is [draws].
    sd_x = np.sqrt(covariance[:, 0, 0])
    m_on_x = covariance[:, 0, 1] / covariance[:, 0, 0]
    residual_variance = covariance[:, 1, 1] - m_on_x * covariance[:, 0, 1]
    y_on_x, y_on_m = np.linalg.solve(covariance[:, :2, :2], covariance[:, :2, 2:])[..., 0].T
    rows = []
    for arrow in arrows:  # the correlation of U and the mediator, given the treatment
        k = arrow * np.sqrt(residual_variance / (1 - correlation**2))
        # The slopes that a regression of U on X and M would have.
        u_on_m = k * (1 - correlation**2) / residual_variance
        u_on_x = correlation / sd_x - m_on_x * u_on_m
        # X has no direct effect, so its whole slope in Y's regression comes from U.
        y_on_u = y_on_x / u_on_x
        true_m_on_x = m_on_x - k * correlation / sd_x
        true_y_on_m = y_on_m - y_on_u * u_on_m
        total = true_m_on_x * true_y_on_m * change
        lower, upper = interval(total, question.level, fit.pooled_imputations)
        rows.append({"arrow": arrow, "median": np.median(total), "lower": lower, "upper": upper})
    return pd.DataFrame(rows)


def _covariances(fit: Fit, table: Table) -> np.ndarray:
    """Bootstrap the covariance of the treatment, the mediator and the outcome given the covariates, [draws, 3, 3]."""
    roles = fit.roles
    rows = np.flatnonzero(table.observed(roles.columns))
    covariates = with_constant(coded(table, roles.covariates, rows))
    weights = fit.sampling.weights_of(rows)
    variables = np.column_stack([table[name].values[rows] for name in (roles.treatment, *roles.modelled)])
    # With a constant as a fourth column, the cross products also hold the sums and the total weight.
    residuals = with_constant(variables - covariates @ linear(covariates, variables, weights))
    bootstrap = Bootstrap(fit.sampling, len(table), fit.settings.seed)
    by_unit = np.zeros((len(bootstrap.mass), 4, 4))
    np.add.at(
        by_unit, bootstrap.unit[rows], weights[:, None, None] * residuals[:, :, None] * residuals[:, None]
    )
    sums = np.concatenate(
        [np.tensordot(multipliers, by_unit, 1) for _, multipliers in bootstrap.weights(len(fit.posterior))]
    )
    if bootstrap.is_stratified:
        sums = by_unit.sum(0) + bootstrap.stretch(len(sums))[..., None] * (sums - by_unit.sum(0))
    sums /= sums[:, 3:, 3:]
    return sums[:, :3, :3] - sums[:, :3, 3:] * sums[:, 3:, :3]


def _pooled(by_imputation: Sequence[np.ndarray]) -> np.ndarray:
    """Pool their Cholesky factors, so that every draw is still a covariance."""
    if len(by_imputation) == 1:
        return by_imputation[0]
    factors = [torch.from_numpy(np.linalg.cholesky(covariance)).flatten(1) for covariance in by_imputation]
    factor = pool(factors).unflatten(1, (3, 3))
    return (factor @ factor.mT).numpy()

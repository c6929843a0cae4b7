"""Weights that single out the compliers: those who take the treatment if, and only if, it is offered.

Nobody's principal stratum is seen. But among the offered who refuse there are only never-takers, and among the others
who take it only always-takers, so Abadie's (2003) kappa can subtract both kinds from the rows where they hide. It is
negative for those rows. Its expectation given all else in a row, the chance of being a complier, is positive.
"""

from dataclasses import replace
from itertools import combinations_with_replacement

import numpy as np
from scipy.special import expit

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.numerics.regressions import linear, logistic, with_constant
from chirho_mediation.numerics.score_test import separate_tests
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table

MIN_FIRST_STAGE_F = 10.0  # the usual rule of thumb for a weak instrument
MIN_WEIGHTING_CHANCE = 0.02  # so that no inverse weight is above 50, where half of the rows have the offer
MAX_SHARE_CERTAIN = 0.05  # the share of rows whose offer the covariates all but fix
MAX_COLUMNS_IN_PRODUCTS = (
    4  # of the columns that follow the treatment, the last so many enter in squares and products
)
MAX_PRODUCTS = 24  # that a regression takes
MAX_FACTORS = 12  # on each side of the products that are tried
PRODUCT_TEST_LEVEL = 0.1  # the chance that a regression which lacks nothing takes a product


def chances(x: np.ndarray, marks: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's chance of being marked, and its scores in that regression, [rows, any].

    The logistic regression starts from the columns of `x`, and takes each product that a score test calls for.
    """
    x = np.c_[np.nan_to_num(x), np.isnan(x)[:, np.isnan(x).any(0)]]
    base = x
    weights = weights / weights.mean()
    for _ in range(MAX_PRODUCTS):
        design = with_constant(x)
        chance = expit(design @ logistic(design, 1.0 * marks, weights, ridge=1e-6))
        strongest = np.argsort(-np.abs((marks - chance) ** 2 @ x))[:MAX_FACTORS]
        # The candidate products, [rows, candidates], and what the regression's columns leave unexplained of them.
        candidates = (base[:, :MAX_FACTORS, None].clip(-3, 3) * x[:, None, strongest]).reshape(len(x), -1)
        residuals = candidates - design @ linear(design, candidates, weights * chance * (1 - chance))
        variance = np.square(weights) * chance * (1 - chance) @ np.square(residuals)
        scores = weights * (marks - chance) @ residuals
        # The floor on the variance keeps a product that the regression already spans from passing for new.
        tests = separate_tests(scores, variance + 1e-6 * len(x), np.full(len(scores), True))
        if not len(scores) or tests.p_value.min() > PRODUCT_TEST_LEVEL / len(scores):
            break
        x = np.c_[x, candidates[:, tests.statistic.argmax()]]
    return chance, design * (marks - chance)[:, None]


def offer_chances(
    table: Table, instrument: str, covariates: list[str], weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's chance of the instrument's higher value, and its scores in that regression, [rows, any]."""
    offered = table[instrument].values == table[instrument].distinct[1]
    chance, scores = chances(coded(table, covariates, np.arange(len(table))), offered, weights)
    lower_bound = 2 * MIN_WEIGHTING_CHANCE * min(offered.mean(), 1 - offered.mean())
    if np.mean((chance < lower_bound) | (chance > 1 - lower_bound)) > MAX_SHARE_CERTAIN:
        raise DataError(
            f"the covariates all but fix the instrument {instrument!r} in many rows, so nobody there shows who would "
            "comply; leave out those rows, or the covariate that fixes it"
        )
    return chance.clip(lower_bound, 1 - lower_bound), scores


def among_compliers(sampling: Sampling, table: Table, roles: Roles) -> Sampling:
    """Return the sampling with weights under which the rows represent the compliers."""
    assert roles.instrument is not None
    for column in (table[roles.instrument], table[roles.treatment]):
        if len(column.distinct) != 2:
            raise OptionError(
                f"compliers need an instrument and a treatment with two values each, and {column.name!r} has "
                f"{column.describe_values()}; effect takes any, for the total effect"
            )
    offered = table[roles.instrument].values == table[roles.instrument].distinct[1]
    takes = table[roles.treatment].values == table[roles.treatment].distinct[1]
    weights = sampling.weights_of(np.arange(len(table)))
    covariates = [c for c in roles.covariates if c not in roles.latent]
    chance, scores = offer_chances(table, roles.instrument, covariates, weights)
    # Each row's part in the offer's effect on taking the treatment, which is the first stage.
    centred_takes = takes - np.average(takes, weights=weights)
    first_stage = (offered - chance) / (chance * (1 - chance)) * centred_takes * weights
    if first_stage.sum() < 0:  # the instrument's lower value is the offer
        offered = ~offered
        chance = 1 - chance
    units = np.arange(len(table)) if sampling.clusters is None else sampling.clusters
    errors = np.bincount(units, first_stage - first_stage.mean())
    first_stage_f = first_stage.sum() ** 2 / (errors @ errors + 1e-300)
    if first_stage_f < MIN_FIRST_STAGE_F:
        raise DataError(
            f"the instrument {roles.instrument!r} is too weak to find the compliers "
            f"(first-stage F {first_stage_f:.1f}, under {MIN_FIRST_STAGE_F:g}); "
            "effect gives the total effect with an interval that allows for that"
        )

    def kappa(offer: np.ndarray) -> np.ndarray:
        return 1 - takes * (1 - offer) / (1 - chance) - ~takes * offer / chance

    x = _features(table, roles, covariates)
    # The chance of the offer given all else in a row. Kappa is linear in the offer, so this gives its expectation.
    expected_offer = offered.astype(float)
    for rows in (takes, ~takes):
        if np.ptp(expected_offer[rows]):
            slopes = logistic(x[rows], expected_offer[rows], weights[rows] / weights.mean(), ridge=1.0)
            expected_offer[rows] = expit(x[rows] @ slopes)
    # Rows with a negative kappa may lack items more often than the rows that they cancel. So kappa is given only to
    # the rows with all items, and is divided by their chance of having them.
    measured = [name for name in (*roles.columns, *roles.items) if name not in roles.latent]
    complete = table.observed(roles.items)
    completeness_weights = 1.0 * complete
    if not complete.all():
        without_gaps = [name for name in measured if not table[name].gaps.any()]
        known = np.c_[
            offered - 0.5, (offered == takes) - 0.5, coded(table, without_gaps, np.arange(len(table)))
        ]
        chance_complete, gap_scores = chances(known, complete, weights)
        completeness_weights = completeness_weights / chance_complete.clip(min=MIN_WEIGHTING_CHANCE)
        scores = np.c_[scores, gap_scores]
    is_simple = sampling.clusters is None and not np.ptp(weights)
    return replace(
        sampling,
        weights=weights * kappa(expected_offer).clip(MIN_WEIGHTING_CHANCE, 1),
        kappa=weights * kappa(offered) * completeness_weights,
        design_weights=weights,
        offer_scores=scores if is_simple else None,
    )


def _features(table: Table, roles: Roles, covariates: list[str]) -> np.ndarray:
    """Return the predictors of a row's principal stratum, [rows, any].

    They include squares and products, since the strata may differ in their slopes and variances too.
    """
    rows = np.arange(len(table))
    later = coded(table, [*roles.modelled, *filter(None, [roles.event])], rows)
    gaps = np.isnan(later)
    later = np.nan_to_num(later).clip(-4, 4)
    products = [a * b for a, b in combinations_with_replacement(later.T[-MAX_COLUMNS_IN_PRODUCTS:], 2)]
    return with_constant(
        np.column_stack([np.nan_to_num(coded(table, covariates, rows)), later, gaps, *products])
    )

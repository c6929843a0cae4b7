"""The efficient influence function of the mean of Y(a, M(b)) (Tchetgen Tchetgen and Shpitser, 2012).

Bayes' rule turns its ratio of mediator densities into odds of treatment (Farbmacher et al., 2022):

    1[A = a] R / P(R | A, M, C) x P(b | M, C) / (P(a | M, C) P(b | C)) x (Y - mu_a(M, C))
    + 1[A = b] / P(b | C) x (mu_a(M, C) - nu_ab(C))  +  nu_ab(C)

R marks a seen outcome, mu_a is its mean in arm a, and nu_ab is the mean of mu_a over arm b's mediators.
"""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import DataError
from chirho_mediation.estimators.multiply_robust.task import Predict, Task
from chirho_mediation.numerics.regressions import sampled_rows
from chirho_mediation.study.sampling import Sampling

MIN_TRAINING_ROWS = 10  # with an outcome, in each arm of each training set
MIN_PROPENSITY = 0.01  # so that no inverse weight is above 100
Learn = Callable[[Task], list[Predict]]
# For the rows that a fold marks: mu [2, rows] and nu [2, 2, rows], from a model that has not seen them.
Means = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
MAX_LEARNING_ROWS = 125_000  # where the learners supply only the weights


@dataclass(frozen=True, eq=False)
class Rows:
    arms: np.ndarray  # [2, rows]: marks for the control and the treated
    covariates: np.ndarray  # [rows, any]
    mediators: np.ndarray
    y: np.ndarray  # NaN for a gap
    sampling: Sampling


class Influence(NamedTuple):
    values: np.ndarray  # [the outcome's arm, the mediators' arm, rows]: each averages to its world's mean
    weights: np.ndarray  # likewise, those of the outcome's residuals, which average to 1
    bounded: np.ndarray  # the rows for which a chance was raised to its least allowed
    # [2]: for each arm, the share of the other arm's rows whose mediators it has almost no chance of having
    unmatched: np.ndarray


class _Nuisances(NamedTuple):
    """The functions in the formula above, each predicted for a row by a model that has not seen it."""

    propensity: np.ndarray  # P(a | C), [2, rows]
    treated_given_mediators: np.ndarray  # P(1 | M, C), [rows]
    chance_seen: np.ndarray  # P(R | A, M, C), [rows]
    mu: np.ndarray  # [2, rows]
    nu: np.ndarray  # [2, 2, rows]


def influence(rows: Rows, learn: Learn, fold: np.ndarray, means: Means | None = None) -> Influence:
    """`fold` numbers each row's fold. If `means` supplies mu and nu, only the chances are learnt."""
    count = len(rows.y)
    weights = rows.sampling.weights
    seen = ~np.isnan(rows.y)
    propensity, treated_given_mediators, chance_seen, mu, nu = _cross_fitted(rows, learn, fold, means)
    given_mediators = np.array([1 - treated_given_mediators, treated_given_mediators])

    # A rare arm's chances are all small, so the bound follows its share.
    lower_bounds = MIN_PROPENSITY * np.minimum(2 * np.average(rows.arms, 1, weights), 1)[:, None]
    bounded = (propensity < lower_bounds).any(0)
    is_unmatched = given_mediators < lower_bounds
    bounded |= is_unmatched.any(0)
    bounded |= chance_seen < MIN_PROPENSITY
    unmatched = np.array([is_unmatched[a][rows.arms[1 - a]].mean() for a in (0, 1)])
    propensity = propensity.clip(lower_bounds, 1)
    given_mediators = given_mediators.clip(lower_bounds, 1)
    chance_seen = chance_seen.clip(MIN_PROPENSITY, 1)

    def normalised(inverse_weights: np.ndarray) -> np.ndarray:
        return inverse_weights / np.average(inverse_weights, weights=weights)

    values = np.empty((2, 2, count))
    outcome_weights = np.empty((2, 2, count))
    for a, b in product((0, 1), repeat=2):
        outcome_weights[a, b] = normalised(
            rows.arms[a] * seen * given_mediators[b] / (given_mediators[a] * propensity[b] * chance_seen)
        )
        mediator_weights = normalised(rows.arms[b] / propensity[b])
        outcome_term = outcome_weights[a, b] * np.nan_to_num(rows.y - mu[a])
        mediator_term = mediator_weights * (mu[a] - nu[a, b])
        values[a, b] = nu[a, b] + (outcome_term + mediator_term)
        # Scaling the weights to a mean of 1 takes this much out of the variance.
        values[a, b] -= (outcome_weights[a, b] - 1) * np.average(outcome_term, weights=weights)
        values[a, b] -= (mediator_weights - 1) * np.average(mediator_term, weights=weights)
    return Influence(values, outcome_weights, bounded, unmatched)


def _cross_fitted(rows: Rows, learn: Learn, fold: np.ndarray, means: Means | None) -> _Nuisances:
    count = len(rows.y)
    weights = rows.sampling.weights
    seen = ~np.isnan(rows.y)
    is_control, is_treated = rows.arms
    is_compared = is_control | is_treated
    covariates = rows.covariates
    with_mediators = np.hstack([covariates, rows.mediators])
    with_treatment = np.column_stack([with_mediators, is_treated])

    held_out = fold == np.arange(fold.max() + 1)[:, None]  # [folds, rows]
    if min((rows.arms & seen & ~in_fold).sum(1).min() for in_fold in held_out) < MIN_TRAINING_ROWS:
        raise DataError("an arm has too few rows or clusters to cross-fit; use estimator='model'")

    def fit(
        x: np.ndarray, y: np.ndarray, among: np.ndarray, is_chance: bool, products: int = 0
    ) -> list[Predict]:
        """Learn each fold's y, [folds, rows], from the other folds' rows that `among` marks."""
        used = sampled_rows(among, MAX_LEARNING_ROWS if means else count)
        used_weights = None if weights is None else weights[used]
        return learn(
            Task(x[used], y[:, used].astype(float), held_out[:, used], used_weights, is_chance, products)
        )

    def predicted(x: np.ndarray, y: np.ndarray, among: np.ndarray, is_chance: bool = True) -> np.ndarray:
        """Predict y, [rows] or [folds, rows], for each row by the model that held it out."""
        predictions = np.empty(count)
        models = fit(x, np.broadcast_to(y, held_out.shape), among, is_chance)
        for model, in_fold in zip(models, held_out, strict=True):
            predictions[in_fold] = model(x[in_fold])
        return predictions

    def with_interactions(treatment: np.ndarray) -> np.ndarray:
        return np.column_stack([with_mediators, treatment, (treatment - 0.5)[:, None] * with_mediators])

    def learnt_means() -> tuple[np.ndarray, np.ndarray]:
        """The arms share one model, which its products with the treatment leave free to differ."""
        is_chance = bool(np.isin(rows.y[seen], (0, 1)).all())
        y = np.broadcast_to(rows.y, held_out.shape)
        models = fit(with_interactions(is_treated), y, is_compared & seen, is_chance, with_mediators.shape[1])
        by_arm = [with_interactions(np.full(count, a)) for a in (0, 1)]
        by_fold = np.array([[model(x) for model in models] for x in by_arm])  # [2, folds, rows]
        nu = [[predicted(covariates, mu_a, arm, is_chance) for arm in rows.arms] for mu_a in by_fold]
        return by_fold[:, fold, np.arange(count)], np.array(nu)

    every_row = np.ones(count, bool)
    treated = predicted(covariates, is_treated, every_row)
    control = 1 - treated if is_compared.all() else predicted(covariates, is_control, every_row)
    treated_given_mediators = predicted(with_mediators, is_treated, is_compared)
    chance_seen = predicted(with_treatment, seen, is_compared)
    if means is None:
        mu, nu = learnt_means()
    else:
        mu = np.empty((2, count))
        nu = np.empty((2, 2, count))
        for in_fold in held_out:
            mu[:, in_fold], nu[..., in_fold] = means(in_fold)
    return _Nuisances(np.array([control, treated]), treated_given_mediators, chance_seen, mu, nu)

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
from chirho_mediation.estimators.multiply_robust.learners import Predict
from chirho_mediation.numerics.regressions import some_rows
from chirho_mediation.study.sampling import Sampling

MIN_ROWS = 10  # with an outcome, in each arm of each training set
MIN_CHANCE = 0.01  # so that no inverse weight is above 100
Learn = Callable[[np.ndarray, np.ndarray, np.ndarray | None], Predict]
# For the rows that a fold marks: mu [2, rows] and nu [2, 2, rows], from a model that has not seen them.
Means = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
MAX_TRAINING_ROWS = 100_000  # where the learners supply only the weights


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


def influence(rows: Rows, learn: Learn, fold: np.ndarray, means: Means | None = None) -> Influence:
    count = len(rows.y)
    weights = rows.sampling.weights
    seen = ~np.isnan(rows.y)
    both = np.hstack([rows.covariates, rows.mediators])
    either = rows.arms.any(0)
    chance = np.empty((2, count))
    outcome = np.empty((2, count))
    nested = np.empty((2, 2, count))
    given_mediators = np.empty(count)
    responds = np.ones(count)

    def fit(x: np.ndarray, y: np.ndarray, marked: np.ndarray) -> Predict:
        marked = some_rows(marked, MAX_TRAINING_ROWS if means else count)
        return learn(x[marked], y[marked].astype(float), None if weights is None else weights[marked])

    def crossed(treated: np.ndarray) -> np.ndarray:
        return np.column_stack([both, treated, (treated - 0.5)[:, None] * both])

    def learnt_means(held_out: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The arms share one model, which its products with the treatment leave free to differ."""
        mean = fit(crossed(rows.arms[1]), rows.y, either & seen & ~held_out)
        under = np.array([mean(crossed(np.full(count, a))) for a in (0, 1)])
        by_arm = [
            [fit(rows.covariates, x, arm & ~held_out)(rows.covariates[held_out]) for arm in rows.arms]
            for x in under
        ]
        return under[:, held_out], np.array(by_arm)

    for number in range(fold.max() + 1):
        held_out = fold == number
        if (rows.arms & seen & ~held_out).sum(1).min() < MIN_ROWS:
            raise DataError("an arm has too few rows or clusters to cross-fit; use estimator='model'")
        chance[1, held_out] = fit(rows.covariates, rows.arms[1], ~held_out)(rows.covariates[held_out])
        if either.all():
            chance[0, held_out] = 1 - chance[1, held_out]
        else:
            chance[0, held_out] = fit(rows.covariates, rows.arms[0], ~held_out)(rows.covariates[held_out])
        given_mediators[held_out] = fit(both, rows.arms[1], either & ~held_out)(both[held_out])
        with_arm = np.column_stack([both, rows.arms[1]])
        responds[held_out] = fit(with_arm, seen, either & ~held_out)(with_arm[held_out])
        outcome[:, held_out], nested[..., held_out] = (means or learnt_means)(held_out)

    # A rare arm's chances are all small, so the bound follows its share.
    lower_bounds = MIN_CHANCE * np.minimum(2 * np.average(rows.arms, 1, weights), 1)[:, None]
    by_mediators = np.array([1 - given_mediators, given_mediators])
    bounded = (chance < lower_bounds).any(0) | (by_mediators < lower_bounds).any(0) | (responds < MIN_CHANCE)
    chance = chance.clip(lower_bounds, 1)
    by_mediators = by_mediators.clip(lower_bounds, 1)
    responds = responds.clip(MIN_CHANCE, 1)
    values, first = np.empty((2, 2, 2, count))
    for a, b in product((0, 1), repeat=2):
        of_outcome = rows.arms[a] * seen * by_mediators[b] / (by_mediators[a] * chance[b] * responds)
        of_mediators = rows.arms[b] / chance[b]
        first[a, b] = of_outcome / np.average(of_outcome, weights=weights)
        second = of_mediators / np.average(of_mediators, weights=weights)
        outcome_term = first[a, b] * np.nan_to_num(rows.y - outcome[a])
        mediator_term = second * (outcome[a] - nested[a, b])
        values[a, b] = nested[a, b] + (outcome_term + mediator_term)
        # Less what scaling the weights to a mean of 1 takes out of the variance.
        values[a, b] -= (first[a, b] - 1) * np.average(outcome_term, weights=weights)
        values[a, b] -= (second - 1) * np.average(mediator_term, weights=weights)
    return Influence(values, first, bounded)

"""Predicting a number or a chance with scikit-learn."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.utils.validation import has_fit_parameter

from chirho_mediation.errors import OptionError, suggestion

Predict = Callable[[np.ndarray], np.ndarray]
HELD_OUT_SHARE = 0.25
MIN_HELD_OUT_ROWS = 20
# Boosting gets no part in the blend where the share that predicts best is below the first, and all above the second.
BOOSTING_SHARE_RAMP = (0.15, 0.45)
ROW_WEIGHT = 10.0  # weakens the fixed penalty of a logistic regression, whose own setting has no lasting name
LEARNERS = ("stack", "linear", "boosting", "forest")


def check_learner(learner: object, is_weighted: bool) -> None:
    if isinstance(learner, str):
        if learner not in LEARNERS:
            raise OptionError(f"there is no learner {learner!r}; {suggestion(learner, LEARNERS, 'learners')}")
    elif not (isinstance(learner, BaseEstimator) and (is_regressor(learner) or is_classifier(learner))):
        raise OptionError("learner must be a name, or an instance of a scikit-learn regressor or classifier")
    elif is_classifier(learner) and not hasattr(learner, "predict_proba"):
        raise OptionError(
            f"the learner {type(learner).__name__} gives no probabilities; use one with predict_proba"
        )
    elif is_weighted and not has_fit_parameter(learner, "sample_weight"):
        raise OptionError(
            f"the learner {type(learner).__name__} takes no sample_weight, so it cannot go with weights"
        )


def learn(learner: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, seed: int) -> Predict:
    """`x` is standardised. A classifier of the user's learns the chances, and leaves numbers to the stack."""
    if not x.shape[1] or not np.ptp(y):
        mean = np.average(y, weights=weights)
        return lambda new: np.full(len(new), mean)
    is_binary = bool(np.isin(y, (0, 1)).all())
    if not isinstance(learner, str) and (is_binary or is_regressor(learner)):
        seeded = {
            name: seed
            for name, value in learner.get_params().items()
            if name.endswith("random_state") and value is None
        }
        return _fitted(clone(learner).set_params(**seeded), x, y, weights)
    if learner in LEARNERS[1:]:
        return _named(learner, x, y, weights, is_binary, seed)
    return _stack(x, y, weights, is_binary, seed)


def _named(
    name: str, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, is_binary: bool, seed: int
) -> Predict:
    if name == "linear" and is_binary:
        relative = np.ones(len(y)) if weights is None else weights / weights.mean()
        logistic = LogisticRegression(solver="newton-cholesky").fit(x, y, sample_weight=ROW_WEIGHT * relative)
        return _predictor(logistic)
    if name == "linear":
        return _fitted(Ridge(1e-3), x, y, weights)
    if name == "forest":
        forest = RandomForestClassifier if is_binary else RandomForestRegressor
        return _fitted(forest(100, min_samples_leaf=10, random_state=seed), x, y, weights)
    # About twice as many trees as would predict best: noise averages out of the effects, and shrinkage does not.
    trees = int(np.clip(2.2 * np.sqrt(len(y)), 20, 500))
    boosting = HistGradientBoostingClassifier if is_binary else HistGradientBoostingRegressor
    estimator = boosting(
        max_iter=trees, max_depth=4, l2_regularization=1.0, early_stopping=False, random_state=seed
    )
    return _fitted(estimator, x, y, weights)


def _fitted(estimator: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None) -> Predict:
    if weights is None:
        estimator.fit(x, y)
    else:
        estimator.fit(x, y, sample_weight=weights / weights.mean())
    return _predictor(estimator)


def _predictor(estimator: Any) -> Predict:
    if is_classifier(estimator):
        return lambda new: estimator.predict_proba(new)[:, 1]
    return estimator.predict


def _stack(x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, is_binary: bool, seed: int) -> Predict:
    """Blend a linear model with boosting. Held-out rows set the shares, and both are then refitted to all rows."""

    def fitted(name: str, rows: np.ndarray) -> Predict:
        return _named(name, x[rows], y[rows], None if weights is None else weights[rows], is_binary, seed)

    held_out = np.random.default_rng(seed).random(len(y)) < HELD_OUT_SHARE
    every_row = np.ones(len(y), dtype=bool)
    linear = fitted("linear", every_row)
    if held_out.sum() < MIN_HELD_OUT_ROWS or not np.ptp(y[~held_out]):
        return linear
    by_linear = fitted("linear", ~held_out)(x[held_out])
    held_weights = None if weights is None else weights[held_out]
    # The share that predicts best is the slope of the linear model's residuals on what boosting changes.
    change = fitted("boosting", ~held_out)(x[held_out]) - by_linear
    mean_product = np.average((y[held_out] - by_linear) * change, weights=held_weights)
    mean_square = np.average(change**2, weights=held_weights)
    predicting_share = mean_product / (mean_square or 1)
    # Where boosting clearly helps, any share left to the linear model would leave confounding behind.
    share = np.interp(predicting_share, BOOSTING_SHARE_RAMP, (0, 1))
    if not share:
        return linear
    trees = fitted("boosting", every_row)
    return lambda new: (1 - share) * linear(new) + share * trees(new)

"""The learners that come from scikit-learn."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone, is_classifier, is_regressor
from sklearn.ensemble import (
    HistGradientBoostingClassifier,
    HistGradientBoostingRegressor,
    RandomForestClassifier,
    RandomForestRegressor,
)
from sklearn.utils.validation import has_fit_parameter

from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.multiply_robust.task import Predict


def check_estimator(learner: object, is_weighted: bool) -> None:
    if not (isinstance(learner, BaseEstimator) and (is_regressor(learner) or is_classifier(learner))):
        raise OptionError("learner must be a name, or an instance of a scikit-learn regressor or classifier")
    if is_classifier(learner) and not hasattr(learner, "predict_proba"):
        raise OptionError(
            f"the learner {type(learner).__name__} gives no probabilities; use one with predict_proba"
        )
    if is_weighted and not has_fit_parameter(learner, "sample_weight"):
        raise OptionError(
            f"the learner {type(learner).__name__} takes no sample_weight, so it cannot go with weights"
        )


def can_learn(learner: Any, y: np.ndarray) -> bool:
    return isinstance(learner, str) or is_regressor(learner) or _is_binary(y)


def fitted(learner: Any, x: np.ndarray, y: np.ndarray, weights: np.ndarray | None, seed: int) -> Predict:
    """`x` is [rows, columns], and `y` and the `weights` are [rows]."""
    if not np.ptp(y):
        return lambda new: np.full(len(new), y[0])
    estimator = _named(learner, y, seed) if isinstance(learner, str) else _seeded(learner, seed)
    if weights is None:
        estimator.fit(x, y)
    else:
        estimator.fit(x, y, sample_weight=weights / weights.mean())
    if is_classifier(estimator):
        return lambda new: estimator.predict_proba(new)[:, 1]
    return estimator.predict


def _is_binary(y: np.ndarray) -> bool:
    return bool(np.isin(y, (0, 1)).all())


def _seeded(learner: Any, seed: int) -> Any:
    unset = [
        name
        for name, value in learner.get_params().items()
        if name.endswith("random_state") and value is None
    ]
    return clone(learner).set_params(**dict.fromkeys(unset, seed))


def _named(name: str, y: np.ndarray, seed: int) -> Any:
    if name == "forest":
        forest = RandomForestClassifier if _is_binary(y) else RandomForestRegressor
        return forest(100, min_samples_leaf=10, random_state=seed)
    # About twice as many trees as would predict best: noise averages out of the effects, and shrinkage does not.
    trees = int(np.clip(2.2 * np.sqrt(len(y)), 20, 500))
    boosting = HistGradientBoostingClassifier if _is_binary(y) else HistGradientBoostingRegressor
    return boosting(
        max_iter=trees, max_depth=4, l2_regularization=1.0, early_stopping=False, random_state=seed
    )

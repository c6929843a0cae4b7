"""Predicting a number or a chance from the rows of other folds."""

from functools import partial
from typing import Any

import numpy as np
from scipy.special import expit

from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.estimators.multiply_robust.boosting import boost, sum_of_trees
from chirho_mediation.estimators.multiply_robust.task import Predict, Task
from chirho_mediation.numerics.newton import TrustRegion, maximise
from chirho_mediation.numerics.regressions import logistic_derivatives, with_constant

LEARNERS = ("stack", "linear", "boosting", "forest")
# The precisions of the slopes' priors. The first only settles collinear columns, and the second separated ones too.
LINEAR_RIDGE = 1e-3
LOGISTIC_RIDGE = 0.1
INTERCEPT_RIDGE = 1e-6  # keeps it finite where all rows are alike
MAX_NEWTON_STEPS = 50
MAX_STEP_LENGTH = 2.0  # in the coefficients of standardised columns
# Of the last step's square, in posterior sds. The error that is left after it is far smaller.
NEWTON_TOLERANCE = 0.1


def check_learner(learner: object, is_weighted: bool) -> None:
    if not isinstance(learner, str):
        # scikit-learn is slow to load.
        from chirho_mediation.estimators.multiply_robust.scikit import check_estimator

        check_estimator(learner, is_weighted)
    elif learner not in LEARNERS:
        raise OptionError(f"there is no learner {learner!r}; {suggestion(learner, LEARNERS, 'learners')}")


def learn(learner: Any, task: Task, seed: int) -> list[Predict]:
    """Fit each of the task's models. A classifier of the user's learns the chances, and leaves numbers to the stack."""
    if not task.x.shape[1] or not np.ptp(task.y):
        means = np.average(task.y, 1, task.relative_weights * ~task.held_out)
        return [partial(_constant, mean) for mean in means]
    if learner not in ("stack", "linear"):
        from chirho_mediation.estimators.multiply_robust.scikit import can_learn, fitted

        if can_learn(learner, task.y):
            return [
                fitted(
                    learner, task.x[rows], y[rows], None if task.weights is None else task.weights[rows], seed
                )
                for y, rows in zip(task.y, ~task.held_out, strict=True)
            ]

    design = with_constant(task.x)
    coefficients = _logistic(design, task) if task.is_chance else _linear(design, task)
    # Trees work in single precision, so they take the residuals of numbers in units of their sd.
    scale = 1.0
    trees = []
    if learner != "linear":
        start = coefficients @ design.T
        if not task.is_chance:
            scale = float(np.std(task.y - start)) or 1.0
            task = task._replace(y=(task.y - start) / scale)
            start = np.zeros_like(start)
        trees = boost(task, start, np.random.default_rng(seed))

    def predict(model: int, new: np.ndarray) -> np.ndarray:
        *slopes, intercept = coefficients[model]
        predictor = intercept + new @ slopes + scale * sum_of_trees(trees, model, new)
        return expit(predictor) if task.is_chance else predictor

    return [partial(predict, model) for model in range(len(task.y))]


def _constant(mean: float, new: np.ndarray) -> np.ndarray:
    return np.full(len(new), mean)


def _linear(design: np.ndarray, task: Task) -> np.ndarray:
    """Return the coefficients, [models, columns]. A model's cross products are all rows', less those held out."""
    weighted = design * task.relative_weights[:, None]
    products = weighted.T @ design + np.diag([*[LINEAR_RIDGE] * task.x.shape[1], 0])
    by_model = np.array([products - weighted[rows].T @ design[rows] for rows in task.held_out])
    return np.linalg.solve(by_model, ((task.y * ~task.held_out) @ weighted)[..., None])[..., 0]


def _logistic(design: np.ndarray, task: Task) -> np.ndarray:
    """Return the coefficients, [models, columns]. Each search starts from the fit to all rows."""
    precision = np.diag([*[LOGISTIC_RIDGE] * task.x.shape[1], INTERCEPT_RIDGE])
    design = np.asfortranarray(design)

    def mode(y: np.ndarray, weights: np.ndarray, start: np.ndarray) -> np.ndarray:
        return maximise(
            partial(logistic_derivatives, x=design, y=y, weights=weights, prior_precision=precision),
            start,
            max_steps=MAX_NEWTON_STEPS,
            has_converged=lambda step, derivatives: step @ derivatives.gradient < NEWTON_TOLERANCE,
            control=TrustRegion(lambda step: float(np.linalg.norm(step)), MAX_STEP_LENGTH),
        ).point

    weights = task.relative_weights
    start = mode(task.y.mean(0), weights, np.zeros(design.shape[1]))
    return np.array([mode(y, weights * ~rows, start) for y, rows in zip(task.y, task.held_out, strict=True)])

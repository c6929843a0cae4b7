"""Maximising a function by damped Newton steps.

The loop only adds steps to points, so it takes NumPy arrays or tensors, and never reads a tensor back from its device.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

Point = Any  # an array or a tensor
# Takes a point and the Newton step from it. Returns the next point, or None if it finds no better one.
StepControl = Callable[[Point, Point], Point | None]


@dataclass(frozen=True, eq=False)
class Derivatives:
    """Those of the objective at one point. A subclass may carry whatever else was computed on the way."""

    gradient: Any
    curvature: Any  # minus the Hessian, in the form that `solve` takes


D = TypeVar("D", bound=Derivatives)


@dataclass(frozen=True, eq=False)
class Maximum(Generic[D]):
    point: Point
    previous: Point  # the point before the last step
    derivatives: D  # at `previous`
    converged: bool


def maximise(
    derivatives_at: Callable[[Point], D],
    start: Point,
    *,
    max_steps: int,
    has_converged: Callable[[Point, D], Any] | None = None,
    control: StepControl | None = None,
    solve: Callable[[Any, Any], Point] = np.linalg.solve,
) -> Maximum[D]:
    """Climb from `start`, for at least one step.

    Args:
        derivatives_at: Gives the gradient and the curvature at a point.
        start: The first point.
        max_steps: How often the derivatives may be taken.
        has_converged: Says of a Newton step, given the derivatives, that it is short enough to be the last. That step
            is taken in full. Without this test, all `max_steps` are taken.
        control: Chooses how much of each other step to take. Without it, they are taken in full too.
        solve: Gives the Newton step from the curvature and the gradient.
    """
    point = start
    for _ in range(max_steps):
        previous = point
        derivatives = derivatives_at(previous)
        step = solve(derivatives.curvature, derivatives.gradient)
        if has_converged is not None and has_converged(step, derivatives):
            return Maximum(previous + step, previous, derivatives, converged=True)
        point = previous + step if control is None else control(previous, step)
        if point is None:
            return Maximum(previous, previous, derivatives, converged=False)
    return Maximum(point, previous, derivatives, converged=False)


@dataclass(frozen=True)
class TrustRegion:
    """Shortens a step to the trust radius. It costs no evaluation of the objective."""

    step_length: Callable[[Point], float]
    radius: float = 1.0

    def __call__(self, point: Point, step: Point) -> Point:
        return point + step / max(1, self.step_length(step) / self.radius)


class Backtracking:
    """Divides a step by `divisor` until the objective rises. One instance serves one search.

    `max_trials` is for the whole search. The point that is returned is the very one at which the objective was last
    evaluated, so the derivatives can reuse that work.
    """

    def __init__(self, objective: Callable[[Point], float], *, divisor: float, max_trials: int) -> None:
        self.objective = objective
        self.divisor = divisor
        self.trials_left = max_trials
        self.highest: float | None = None

    def __call__(self, point: Point, step: Point) -> Point | None:
        if self.highest is None:
            self.highest = self.objective(point)
        while self.trials_left:
            self.trials_left -= 1
            trial = point + step
            value = self.objective(trial)
            if value > self.highest:  # false for NaN
                self.highest = value
                return trial
            step = step / self.divisor
        return None

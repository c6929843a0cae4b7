"""What a learner is asked to predict, and what it gives back."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

Predict = Callable[[np.ndarray], np.ndarray]  # from [rows, columns] to [rows]


class Task(NamedTuple):
    """Several models of the same columns. Each learns its own row of `y`, from the rows that it does not hold out."""

    x: np.ndarray  # [rows, columns], standardised
    y: np.ndarray  # [models, rows]
    held_out: np.ndarray  # [models, rows]
    weights: np.ndarray | None  # [rows]
    is_chance: bool  # whether y is a yes/no, or the chance of one
    products: int = (
        0  # how many of the last columns are products of earlier ones, which trees find for themselves
    )

    @property
    def relative_weights(self) -> np.ndarray:
        """The rows' weights over their mean, [rows]."""
        return np.ones(len(self.x)) if self.weights is None else self.weights / self.weights.mean()

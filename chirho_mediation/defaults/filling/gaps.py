"""Where a column has gaps, and the choice of a value for each."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.filling.codings import Coding


def along(values: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Take each analysis's own rows, [analyses, ...], of values [1 or analyses, rows]."""
    if len(values) == 1:
        return values[0][rows]
    starts = np.arange(0, values.size, values.shape[1]).reshape(-1, *[1] * (rows.ndim - 1))
    return values.ravel()[rows + starts]


class Choices(NamedTuple):
    """The values that each gap may take, and their weights, each [analyses, gaps, any]."""

    values: np.ndarray
    weights: np.ndarray

    def at(self, quantiles: np.ndarray) -> np.ndarray:
        """Take a quantile of each gap's, [analyses, gaps]."""
        order = np.argsort(self.values)
        below = np.take_along_axis(self.weights, order, -1).cumsum(-1)
        place = (below[..., :-1] <= quantiles[..., None] * below[..., -1:]).sum(-1, keepdims=True)
        return np.take_along_axis(self.values, np.take_along_axis(order, place, -1), -1)[..., 0]


class Gaps:
    """Of values [analyses, rows]. In `rows`, analyses with fewer gaps than the most are padded with other rows."""

    def __init__(self, values: np.ndarray, weights: np.ndarray, coding: Coding) -> None:
        self.values, weights = np.broadcast_arrays(values, weights)
        self.coding = coding
        self.marks = np.isnan(self.values)
        self.seen = ~self.marks & (weights > 0)
        self.rows = np.argsort(~self.marks, kind="stable")[:, : self.marks.sum(1).max()]
        self.is_gap = along(self.marks, self.rows)

    @cached_property
    def observed(self) -> list[np.ndarray]:
        """Each analysis's values, sorted."""
        return [np.sort(values[seen]) for values, seen in zip(self.values, self.seen, strict=True)]

    def nearest_untied(self, values: np.ndarray) -> np.ndarray:
        """Move each analysis's values, [analyses, ...], to the nearest that it has and that are no point mass."""
        return np.array(
            [
                untied[ends.searchsorted(of_analysis)]
                for of_analysis, (untied, ends) in zip(values, self._untied, strict=True)
            ]
        )

    @cached_property
    def _untied(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """For each analysis, those values and the points halfway between them."""
        parts = []
        for values in self.observed:
            is_tied = (values[:, None] == self.coding.point_masses).any(1)
            untied = values if is_tied.all() else values[~is_tied]
            parts.append((untied, (untied[1:] + untied[:-1]) / 2))
        return parts

    @cached_property
    def standardised(self) -> np.ndarray:
        """As the response of a regression, [analyses, levels or 1, rows], with 0 in the gaps."""
        return np.where(self.marks[:, None], 0.0, self.coding.standardised(self.values))

    def filled(self, drawn: np.ndarray) -> np.ndarray:
        values = self.values.copy()
        np.put_along_axis(values, self.rows, np.where(self.is_gap, drawn, along(values, self.rows)), 1)
        return values

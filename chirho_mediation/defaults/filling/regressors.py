"""The regressors that predict a column's gaps.

Straight lines, and the terms of the column's own equation, are hardly penalised, since the analysis will look for them
in the filled rows. Other curves and products count only as far as many rows bear them out.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from chirho_mediation.defaults.filling.cluster_parts import drawn_slopes
from chirho_mediation.defaults.filling.equations import Columns, matrix
from chirho_mediation.defaults.filling.predictors import Imputation
from chirho_mediation.defaults.filling.ridge import LINE_PENALTY
from chirho_mediation.defaults.filling.setting import Setting

# Penalties, each as a number of rows that show no slope.
BY_ARM = 5.0
OF_CLUSTER = 10.0
FLEXIBLE = 60.0
MAX_CROSSED_LEVELS = 6


class Regressors:
    """The columns as they now stand, with what is computed from them. Arrays are [1 or analyses, any, rows]."""

    def __init__(self, setting: Setting, values: Columns) -> None:
        self.setting = setting
        self.values = dict(values)
        self._lines: dict[str, np.ndarray] = {}
        self._curves: dict[str, np.ndarray] = {}

    def set(self, name: str, values: np.ndarray) -> None:
        self.values[name] = values
        self._lines.pop(name, None)
        self._curves.pop(name, None)

    def lines(self, name: str) -> np.ndarray:
        if name not in self._lines:
            self._lines[name] = self.setting.codings[name].lines(self.values[name])
        return self._lines[name]

    def curves(self, name: str) -> np.ndarray:
        if name not in self._curves:
            self._curves[name] = self.setting.codings[name].curves(self.values[name])
        return self._curves[name]

    def of(self, imputation: Imputation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the regressors and each one's penalty, and mark those that read none of the column's effects."""
        blocks, penalties, read = zip(*self._blocks(imputation), strict=True)
        widths = [block.shape[1] for block in blocks]
        x = np.empty((max(map(len, blocks)), sum(widths), blocks[0].shape[-1]))
        for block, end in zip(blocks, accumulate(widths), strict=True):
            x[:, end - block.shape[1] : end] = block
        return (
            x,
            np.repeat(penalties, widths),
            np.repeat(list(map(imputation.effects.isdisjoint, read)), widths),
        )

    def cells(self, imputation: Imputation) -> np.ndarray:
        """Number each row's cell, [1 or analyses, rows]."""
        cells = np.zeros((1, len(self.setting.units)))
        for name, ends in imputation.cells.items():
            cells = cells * (len(ends) + 1) + np.searchsorted(ends, self.values[name])
        return cells

    def cluster_parts(
        self,
        crossed: Sequence[str],
        residuals: np.ndarray,
        seen: np.ndarray,
        rng: np.random.Generator,
        related: np.ndarray | None = None,
    ) -> np.ndarray:
        """Draw each cluster's intercept, and its slopes on the `crossed` columns, given the seen residuals.

        The slopes may be correlated with a `related` one.
        """
        parts = np.zeros_like(residuals)
        for grouping in self.setting.groupings:
            lines = (x for x in map(self.lines, crossed) if x.shape[1] == 1)
            parts += drawn_slopes(grouping, residuals - parts, np.ones(1), seen[:, None], rng)
            for line in lines:
                x = line - grouping.means(line)[..., grouping.index]
                parts += x * drawn_slopes(grouping, residuals - parts, x, seen[:, None], rng, related)
        return parts

    def _blocks(self, imputation: Imputation) -> Iterator[tuple[np.ndarray, float, tuple[str, ...]]]:
        """Yield some regressors, their penalty, and the columns that they read."""
        setting = self.setting
        yield np.ones((1, 1, setting.weights.shape[1])), 1e-6, ()
        for name in imputation.predictors:
            yield self.lines(name), LINE_PENALTY, (name,)
        if imputation.name in setting.per_cluster:
            return
        if imputation.explained_by:
            yield matrix(imputation.explained_by.bends, self.values), LINE_PENALTY, ()
        narrow = [name for name in imputation.curved if setting.codings[name].width <= MAX_CROSSED_LEVELS]
        for number, name in enumerate(narrow):
            yield self.curves(name), FLEXIBLE, (name,)
            for other in narrow[:number]:
                is_by_arm = name in imputation.cells or other in imputation.cells
                if is_by_arm or other in imputation.crossed:
                    products = self.lines(name)[:, :, None] * self.lines(other)[:, None]
                    products = products.reshape(len(products), -1, products.shape[-1])
                    yield products, BY_ARM if is_by_arm else FLEXIBLE, (name, other)
            for grouping in setting.groupings:
                yield grouping.means(self.lines(name))[..., grouping.index], OF_CLUSTER, (name,)

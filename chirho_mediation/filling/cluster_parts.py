"""The part of a column that its cluster's rows share, as a random intercept or slope estimated by moments."""

from typing import NamedTuple

import numpy as np
from scipy import sparse


class Grouping:
    def __init__(self, index: np.ndarray) -> None:
        """`index` numbers each row's cluster from 0."""
        self.index = index
        self.sizes = np.bincount(index)
        self._members = sparse.csr_array((np.ones(len(index)), (index, np.arange(len(index)))))

    def sums(self, values: np.ndarray) -> np.ndarray:
        """From [..., rows] to [..., clusters]."""
        flat = values.reshape(-1, len(self.index))
        return (self._members @ flat.T).T.reshape(*values.shape[:-1], len(self.sizes))

    def firsts(self, values: np.ndarray) -> np.ndarray:
        return values[..., np.unique(self.index, return_index=True)[1]]

    def means(self, values: np.ndarray) -> np.ndarray:
        return self.sums(values) / self.sizes.clip(min=1)


class _Evidence(NamedTuple):
    """What the rows say of each cluster's slope. The variances are [..., 1], and the rest [..., clusters]."""

    between: np.ndarray
    within: np.ndarray
    products: np.ndarray
    squares: np.ndarray


def drawn_slopes(
    grouping: Grouping, residuals: np.ndarray, x: np.ndarray, seen: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Draw each cluster's slope on `x` from its posterior given the `seen` rows, and return it for each row."""
    between, within, products, squares = _evidence(grouping, residuals * seen, x * seen, seen)
    shrinkage = between / (between * squares + within)
    slopes = shrinkage * products + np.sqrt(shrinkage * within) * rng.standard_normal(products.shape)
    return slopes[..., grouping.index]


def _evidence(grouping: Grouping, residuals: np.ndarray, x: np.ndarray, seen: np.ndarray) -> _Evidence:
    def total(values: np.ndarray) -> np.ndarray:
        return values.sum(-1, keepdims=True)

    products = grouping.sums(x * residuals)
    squares = grouping.sums(x * x)
    pairs = total(squares**2) - total((x * x) ** 2)
    between = (total(products**2) - total((x * residuals) ** 2)) / pairs.clip(min=1e-9)
    spread = total(residuals**2)
    # The slopes cannot explain more than there is.
    between = between.clip(0, 0.99 * spread / total(squares).clip(min=1e-9))
    within = (spread - between * total(squares)) / total(seen)
    return _Evidence(between, within + 1e-12, products, squares)

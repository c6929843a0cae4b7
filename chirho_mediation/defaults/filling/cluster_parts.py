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
    grouping: Grouping,
    residuals: np.ndarray,
    x: np.ndarray,
    seen: np.ndarray,
    rng: np.random.Generator,
    related: np.ndarray | None = None,
) -> np.ndarray:
    """Draw each cluster's slope on `x` from its posterior given the `seen` rows, and return it for each row.

    `related` is another slope of each row's cluster, with which this one may be correlated.
    """
    x = x * seen
    expected = np.zeros(1)
    if related is not None:
        related = related - related.mean()
        product = related * x
        expected = related * _total(product * residuals) / (_total(product * product) + 1e-12)
    between, within, products, squares = _evidence(grouping, (residuals - expected * x) * seen, x, seen)
    shrinkage = between / (between * squares + within)
    slopes = shrinkage * products + np.sqrt(shrinkage * within) * rng.standard_normal(products.shape)
    return expected + slopes[..., grouping.index]


def rough_slopes(grouping: Grouping, y: np.ndarray, x: np.ndarray) -> np.ndarray:
    """How far the slope of `y` on `x` in each row's cluster seems to lie from the common one."""
    x = x - grouping.means(x)[grouping.index]
    squares = grouping.sums(x * x) + 1e-12
    products = grouping.sums(x * y)
    deviations = products - squares * products.sum() / squares.sum()
    return (deviations / (squares + squares.mean()))[grouping.index]


def _total(values: np.ndarray) -> np.ndarray:
    return values.sum(-1, keepdims=True)


def _evidence(grouping: Grouping, residuals: np.ndarray, x: np.ndarray, seen: np.ndarray) -> _Evidence:
    products = grouping.sums(x * residuals)
    squares = grouping.sums(x * x)
    pairs = _total(squares**2) - _total((x * x) ** 2)
    between = (_total(products**2) - _total((x * residuals) ** 2)) / pairs.clip(min=1e-9)
    spread = _total(residuals**2)
    # The slopes cannot explain more than there is.
    between = between.clip(0, 0.99 * spread / _total(squares).clip(min=1e-9))
    within = (spread - between * _total(squares)) / _total(seen)
    return _Evidence(between, within + 1e-12, products, squares)

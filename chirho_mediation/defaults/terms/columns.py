"""The values of additions on the rows of a search. Matrices here are [columns, rows]."""

from functools import reduce
from math import floor, log10

import numpy as np

from chirho_mediation.defaults.terms.additions import Addition
from chirho_mediation.numerics.knots import knots_of, natural_basis
from chirho_mediation.tables.column import Table


class Columns:
    """Computes additions, centred so that a product stands apart from its factors."""

    def __init__(self, table: Table, rows: np.ndarray) -> None:
        self.table = table
        self.rows = rows
        self._shapes: dict[Addition, np.ndarray] = {}
        self._ranks: dict[str, np.ndarray] = {}  # of each distinct value, as a share
        self._levels: dict[str, tuple[np.ndarray, np.ndarray]] = {}

    def __call__(self, addition: Addition, levels: set[str]) -> np.ndarray:
        factors = [Addition((name,)) for name in addition.columns[:-1]]
        factors.append(addition._replace(columns=addition.columns[-1:]))
        by_factor = []
        for factor in factors:
            (name,) = factor.columns
            if name in levels or self.table[name].levels:
                factor = Addition((name,), "levels")
            by_factor.append(self._shaped(factor))
        return reduce(_all_products, by_factor)

    def levels(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Return a column's distinct values, and each row's position among them."""
        if name not in self._levels:
            self._levels[name] = np.unique(self.table[name].values[self.rows], return_inverse=True)
        return self._levels[name]

    def bins(self, name: str, count: int) -> np.ndarray:
        """Number each row's bin, of so many with about equal shares. Text, and a few values, keep their levels."""
        values, position = self.levels(name)
        if self.table[name].levels or len(values) <= count:
            return position
        if name not in self._ranks:
            ties = np.bincount(position)
            self._ranks[name] = (ties.cumsum() - ties / 2) / len(position)
        return (self._ranks[name] * count).astype(int).take(position)

    def step(self, name: str, scores: np.ndarray) -> Addition:
        """Return the step in a column that parts the rows' scores, [rows], most."""
        values, position = self.levels(name)
        below = np.abs(np.bincount(position, scores).cumsum()[:-1]).argmax()
        low, high = values[below : below + 2].tolist()
        # The cut is rounded, so that it can be written in a formula.
        return Addition((name,), "step", cut=round((low + high) / 2, 1 - floor(log10(high - low))))

    def _shaped(self, single: Addition) -> np.ndarray:
        if single in self._shapes:
            return self._shapes[single]
        columns = self._uncentred(single)
        columns = columns - columns.mean(1, keepdims=True)
        columns /= np.sqrt(np.square(columns).mean()) or 1
        if single.shape != "step":  # the best cut changes with each term that is added
            self._shapes[single] = columns
        return columns

    def _uncentred(self, single: Addition) -> np.ndarray:
        column = self.table[single.columns[0]]
        x = column.values[self.rows]
        if single.shape == "levels":
            return 1.0 * (x == column.distinct[1:, None])
        if single.shape == "step":
            return 1.0 * (x[None] > single.cut)
        if single.shape != "curve":
            return (x if single.origin is None else np.log(x - single.origin))[None]
        # Splines are quicker to evaluate at sorted values, and ties need it only once.
        values, position = self.levels(column.name)
        seen = column.values[~column.gaps]
        lines = []
        if single.origin is not None:
            values = np.log(values - single.origin)
            seen = np.log(seen - single.origin)
            lines = [values / values[position].std()]
        curves = natural_basis(values, knots_of("rcs", seen, single.knots))[1:-1]
        return np.vstack([*lines, curves]).take(position, 1)


def _all_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply each column of one [columns, rows] by each of the other."""
    return (first[:, None] * second).reshape(-1, first.shape[-1])

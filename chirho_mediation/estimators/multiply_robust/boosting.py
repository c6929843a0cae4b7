"""Gradient boosting of what linear models leave, for all the folds at once.

The trees are oblivious: all nodes of a level share one split. So a row's leaf takes one comparison a level, and
one sparse product gives every fold's histograms.
"""

from functools import cached_property
from itertools import cycle
from math import ceil, sqrt
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array
from scipy.special import expit

from chirho_mediation.estimators.multiply_robust.task import Task

DEPTH = 5
LEAVES = 2**DEPTH
LEARNING_RATE = 0.5
LEAF_PENALTY = 5.0  # a leaf's value is shrunk as if so many more rows had no residual
MIN_TREES_TRIED = 4  # a product with no main effects may escape the first few
TREES_OVER_BEST = (
    3  # noise averages out of the effects and shrinkage does not, so more are kept than predict best
)
MAX_TREES = 200
MAX_CUTS = 255  # of a column
# A tree's splits are chosen on one block of the rows, and its leaves' values on them all.
ROWS_A_BLOCK = 4000
MAX_BLOCKS = 5


class Tree(NamedTuple):
    """One for each model."""

    columns: np.ndarray  # [models, depth]
    cuts: np.ndarray  # [models, depth]
    values: np.ndarray  # [models, leaves]


def boost(task: Task, start: np.ndarray, rng: np.random.Generator) -> list[Tree]:
    """Return the trees to add to the linear predictors `start`, [models, rows].

    The error in the rows that are held out, summed over the models, sets their number. It may be 0.
    """
    rows = len(task.x)
    columns = _by_column(task.x[:, : task.x.shape[1] - task.products])
    y = task.y.astype(np.float32)
    training_weights = (task.relative_weights * ~task.held_out).astype(np.float32)
    held_weights = (task.relative_weights * task.held_out).astype(np.float32)
    parts = np.array_split(rng.permutation(rows), min(ceil(rows / ROWS_A_BLOCK), MAX_BLOCKS))
    blocks = cycle([_Block(columns, np.sort(part)) for part in parts])

    predictor = start.astype(np.float32)
    trees: list[Tree] = []
    best = 0
    least_error = np.inf
    while True:
        mean = expit(predictor) if task.is_chance else predictor
        residuals = y - mean
        error = np.einsum("mn,mn->m", held_weights, np.square(residuals)).sum(dtype=float)
        # A gain of less than one row's error is what a useless coefficient would cost.
        if error < least_error * (1 - 1 / rows):
            best = len(trees)
            least_error = error
        if len(trees) >= min(max(TREES_OVER_BEST * best, MIN_TREES_TRIED), MAX_TREES) or not error:
            return trees[: TREES_OVER_BEST * best]

        gradient = training_weights * residuals
        curvature = training_weights * mean * (1 - mean) if task.is_chance else training_weights
        penalty = LEAF_PENALTY * float(curvature.sum() / training_weights.sum()) + 1e-6
        split_columns, cuts = next(blocks).splits(gradient, curvature, penalty)
        leaves = _leaves(columns, split_columns, cuts) + LEAVES * np.arange(len(y))[:, None]
        gradients, curvatures = (
            np.bincount(leaves.ravel(), terms.ravel(), LEAVES * len(y)) for terms in (gradient, curvature)
        )
        values = (LEARNING_RATE * gradients / (curvatures + penalty)).astype(np.float32)
        predictor += values[leaves]
        trees.append(Tree(split_columns, cuts, values.reshape(-1, LEAVES)))


def sum_of_trees(trees: list[Tree], model: int, x: np.ndarray) -> np.ndarray:
    """Return what one model's trees add for new rows, from [rows, columns] to [rows]."""
    total = np.zeros(len(x))
    if trees:
        columns = _by_column(x)
        for tree in trees:
            total += tree.values[model].take(_leaves(columns, tree.columns[model], tree.cuts[model]))
    return total


def _by_column(x: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(x.T, np.float32)


def _leaves(columns: np.ndarray, split_columns: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    """Return each row's leaf, [..., rows], from the `columns`, [columns, rows], and the splits, [..., depth]."""
    is_above = (columns[split_columns] > cuts[..., None]).view(np.uint8)
    return np.einsum("...dn,d->...n", is_above, 2 ** np.arange(DEPTH, dtype=np.uint8))


class _Block:
    """Some of the rows, with each column cut at its quantiles there."""

    def __init__(self, columns: np.ndarray, rows: np.ndarray) -> None:
        self.rows = rows
        self.columns = columns[:, rows]

    @cached_property
    def cuts(self) -> np.ndarray:
        """[columns, cuts], of which the last is the greatest value."""
        count = min(ceil(sqrt(len(self.rows))), MAX_CUTS)
        ranks = np.linspace(0, len(self.rows) - 1, count + 1)[1:].astype(int)
        return np.sort(self.columns)[:, ranks]

    @cached_property
    def in_bin(self) -> csc_array:
        """Marks each row's bin of each column, [bins x columns, rows]."""
        width, rows = self.columns.shape
        bins = np.array([np.searchsorted(*pair) for pair in zip(self.cuts, self.columns, strict=True)])
        places = (bins.T * width + np.arange(width)).ravel()
        starts = width * np.arange(rows + 1)
        return csc_array((np.ones(len(places), np.float32), places, starts), (self.cuts.size, rows))

    def splits(
        self, gradient: np.ndarray, curvature: np.ndarray, penalty: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """From the terms of all rows, [models, rows], choose each level's column and cut, both [models, depth]."""
        width, rows = self.columns.shape
        models = len(gradient)
        terms = np.stack([gradient.take(self.rows, 1), curvature.take(self.rows, 1)])  # [2, models, rows]
        split_columns = np.empty((models, DEPTH), int)
        cuts = np.empty((models, DEPTH), np.float32)
        leaf = np.zeros((models, rows), int)
        below = self._sums_below_cuts(terms, leaf, 1)
        for level in range(DEPTH):
            gain = _gain(below, penalty) + _gain(below[:, :, :, -1:] - below, penalty)
            cut, column = np.divmod(gain.reshape(models, -1).argmax(1), width)
            split_columns[:, level] = column
            cuts[:, level] = self.cuts[column, cut]
            if level < DEPTH - 1:
                is_above = self.columns[column] > cuts[:, level, None]
                # The lower leaves have what the upper ones leave, so only half of the sums are taken.
                upper = self._sums_below_cuts(terms * is_above, leaf, 2**level)
                below = np.concatenate([below - upper, upper], 1)
                leaf += 2**level * is_above
        return split_columns, cuts

    def _sums_below_cuts(self, terms: np.ndarray, leaf: np.ndarray, leaves: int) -> np.ndarray:
        """Sum `terms`, [2, models, rows], by `leaf`, [models, rows]. Return [2, leaves, models, cuts, columns]."""
        models, rows = leaf.shape
        width, cuts = self.cuts.shape
        by_leaf = np.zeros(rows * 2 * leaves * models, np.float32)
        places = leaf * models + (
            np.arange(models)[:, None] + np.arange(0, len(by_leaf), 2 * leaves * models)
        )
        by_leaf[places] = terms[0]
        by_leaf[leaves * models :][places] = terms[1]
        in_bins = self.in_bin @ by_leaf.reshape(rows, -1)
        below = self._at_or_below @ in_bins.reshape(cuts, -1)
        return np.ascontiguousarray(below.reshape(cuts * width, -1).T).reshape(2, leaves, models, cuts, width)

    @cached_property
    def _at_or_below(self) -> np.ndarray:
        return np.tri(self.cuts.shape[1], dtype=np.float32)


def _gain(sums: np.ndarray, penalty: float) -> np.ndarray:
    """Twice the fall in loss from a Newton step in each leaf, from [2, leaves, ...] to [...]."""
    gradient, curvature = sums
    return (np.square(gradient) / (np.abs(curvature) + penalty)).sum(0)

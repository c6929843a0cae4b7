"""The Bayesian bootstrap: a random weight for each sampling unit, in each draw."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from math import gamma, sqrt
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.chunks import slices
from chirho_mediation.randomness import Stream
from chirho_mediation.study.sampling import Sampling

MAX_UNITS = 2048
KEPT_DRAWS = 4096
DRAWS_AT_ONCE = 256
# Of an exponential variable's cube root, which is nearly normal (Wilson and Hilferty).
CUBE_ROOT_MEAN = gamma(4 / 3)
CUBE_ROOT_SD = sqrt(gamma(5 / 3) - CUBE_ROOT_MEAN**2)
MIN_BOOTSTRAP_FREEDOM = 3  # the fewest at which a Student-t has a variance
OF_A_PAIR = 1 / 3  # the share of the variance that a Bayesian bootstrap of two units has


@lru_cache(maxsize=4)
def _exponentials(seed: int, start: int, stop: int, units: int) -> np.ndarray:
    """Kept, because a curve asks the same rows many questions."""
    return Stream.BOOTSTRAP.generator(seed, start).standard_exponential((stop - start, units))


class Bootstrap:
    """A unit is a cluster or a row or, in a large table, a random group of them, whose total varies as theirs would.

    The weights depend on the seed alone, so that the fit and every later question resample together.

    Within a stratum of n units, the weights have only (n - 1) / (n + 1) of the design's variance. Stretching them would
    make some negative. So every stratum is narrowed to a pair's share, and it is their consequences that are stretched.
    """

    def __init__(self, sampling: Sampling, rows: int, seed: int) -> None:
        self.seed = seed
        self.is_stratified = sampling.strata is not None
        rng = Stream.SAMPLING_UNITS.generator(seed)
        of_rows = np.arange(rows) if sampling.clusters is None else sampling.clusters
        strata = sampling.unit_strata if self.is_stratified else np.zeros(of_rows.max() + 1, dtype=int)
        if sampling.cases is not None and sampling.clusters is None:  # their numbers were fixed by design
            strata = 2 * strata + sampling.cases
        _, strata, sizes = np.unique(strata, return_inverse=True, return_counts=True)
        # Each stratum gets its share of the units, but at least two, which a variance needs.
        allotted = np.ceil(MAX_UNITS * sizes / len(strata)).clip(min=2)
        self.counts = np.minimum(sizes, allotted).astype(int)
        self.starts = np.cumsum(self.counts) - self.counts
        self.stratum = np.repeat(np.arange(len(sizes)), self.counts)
        # Each unit gets a random rank within its stratum, by which it is dealt to a group.
        shuffled = np.lexsort((rng.permutation(len(strata)), strata))
        rank = shuffled.argsort() - (np.cumsum(sizes) - sizes)[strata]
        groups = self.starts[strata] + rank % self.counts[strata]
        self.unit = groups[of_rows]
        self.mass = np.bincount(self.unit, sampling.weights, len(self.stratum)).astype(float)
        self.is_plain = sampling.weights is None and sampling.clusters is None
        self._multipliers: dict[object, Tensor] = {}
        self.unit_sizes = np.bincount(groups).astype(float) if self.is_stratified else self.mass

    def weights(self, draws: int) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield some draws with their multipliers [draws, units], which keep each stratum's size."""
        counts = self.counts[self.stratum]
        for chunk in slices(draws, DRAWS_AT_ONCE):
            raw = _exponentials(self.seed, chunk.start, chunk.stop, len(self.mass))
            stratum_sizes = np.add.reduceat(self.unit_sizes, self.starts)
            drawn_sizes = np.add.reduceat(raw * self.unit_sizes, self.starts, -1)
            weights = raw * (stratum_sizes / drawn_sizes)[:, self.stratum]
            if self.is_stratified:  # a lone unit varies freely, which compares it with the mean of all
                share = np.where(counts > 1, (counts - 1) / (counts + 1), 1)
                weights = 1 + (np.where(counts > 1, weights, raw) - 1) * np.sqrt(OF_A_PAIR / share)
            yield chunk, weights

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Sum [rows, any] by unit."""
        return np.column_stack([np.bincount(self.unit, x, len(self.mass)) for x in values.T])

    def stretch(self, draws: int) -> np.ndarray:
        """Return what turns each draw's departure into one with the design's variance and Student-t tails, [draws, 1].

        A variance from few units, or from a few heavy ones, is too small and itself unsure.
        """
        squares = self.mass**2
        units = self._effective_units
        degrees_of_freedom = squares.sum() ** 2 / (squares**2).sum() - 1
        factor = 1 / OF_A_PAIR if self.is_stratified else (units + 1) / max(units - 1, 1)
        degrees_of_freedom = max(
            min(degrees_of_freedom, len(self.mass) - len(self.counts)), MIN_BOOTSTRAP_FREEDOM
        )
        chi_squares = Stream.DESIGN_VARIANCE.generator(self.seed).chisquare(degrees_of_freedom, (draws, 1))
        return np.sqrt(factor * degrees_of_freedom / chi_squares)

    def multipliers(self, draws: int, like: Tensor) -> Iterator[Tensor]:
        """Yield, as tensors, what multiplies the units' scores. Up to a usual number of draws they are kept, as one."""
        if draws > KEPT_DRAWS:
            yield from (like.new_tensor(self._symmetric(chunk)) for chunk in slices(draws, DRAWS_AT_ONCE))
            return
        key = (draws, like.device, like.dtype)
        if key not in self._multipliers:
            every_draw = np.concatenate([self._symmetric(chunk) for chunk in slices(draws, DRAWS_AT_ONCE)])
            self._multipliers[key] = like.new_tensor(every_draw)
        yield self._multipliers[key]

    def _symmetric(self, chunk: slice) -> np.ndarray:
        """Return nearly normal multipliers, [draws, units], that rise and fall with the `weights` and vary as much.

        The weights themselves are skewed, and a link would blow their long tail up in a cell with few events.
        """
        raw = _exponentials(self.seed, chunk.start, chunk.stop, len(self.mass))
        z = (np.cbrt(raw) - CUBE_ROOT_MEAN) / CUBE_ROOT_SD
        stratum_means = np.add.reduceat(z * self.unit_sizes, self.starts, -1)
        stratum_means /= np.add.reduceat(self.unit_sizes, self.starts)
        counts = self.counts[self.stratum]
        centred = z - stratum_means[:, self.stratum] * (counts > 1)
        if self.is_stratified:
            return centred * np.sqrt(OF_A_PAIR * counts / np.maximum(counts - 1, 1))
        return centred * np.sqrt(self._effective_units / (self._effective_units + 1))

    @property
    def _effective_units(self) -> float:
        return self.mass.sum() ** 2 / np.square(self.mass).sum()

    def errors(self, scores: Tensor, draws: int) -> Tensor:
        """Map the units' scores [..., units, size] to draws of the error in their sum, [..., draws, size]."""
        sums = torch.cat([scores.mT @ weights.T for weights in self.multipliers(draws, scores)], -1).mT
        return sums * scores.new_tensor(self.stretch(draws))

    def covariance(self, scores: Tensor) -> Tensor:
        """Map the same scores to the linearised variance of their sum, [..., size, size]."""
        counts = self.counts[self.stratum]
        stratum = torch.as_tensor(self.stratum, device=scores.device)
        totals = scores.new_zeros(*scores.shape[:-2], len(self.counts), scores.shape[-1])
        totals.index_add_(-2, stratum, scores)
        # A lone unit is compared with 0, the mean of all.
        own_shares = scores.new_tensor(((counts > 1) / counts)[:, None])
        centred = scores - totals[..., stratum, :] * own_shares
        return centred.mT @ (centred * scores.new_tensor((counts / np.maximum(counts - 1, 1))[:, None]))


_OF_SAMPLING: WeakKeyDictionary[Sampling, dict[tuple[int, int], Bootstrap]] = WeakKeyDictionary()


@contextmanager
def sharing_bootstraps(sampling: Sampling) -> Iterator[None]:
    """Let many equations or stacks use one bootstrap, whose weights are too large to keep for longer."""
    is_outermost = sampling not in _OF_SAMPLING
    _OF_SAMPLING.setdefault(sampling, {})
    try:
        yield
    finally:
        if is_outermost:
            del _OF_SAMPLING[sampling]


def bootstrap_of(sampling: Sampling, rows: int, seed: int) -> Bootstrap:
    known = _OF_SAMPLING.get(sampling, {})
    if (rows, seed) not in known:
        known[rows, seed] = Bootstrap(sampling, rows, seed)
    return known[rows, seed]

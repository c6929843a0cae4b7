"""Averaging worlds over people, for every draw, with a measured error.

Evaluating every row under every draw with enough noise would cost rows x draws x samples. Instead:

    mean(draw) = fine(centre) + coarse(draw) - coarse(centre)

`fine` takes every row and ample noise, once, at the posterior mean. `coarse` takes a few hundred
points with the same noise for all draws, and has only a small, smooth difference to get right. A few
draws are also evaluated on every row. They show which rows matter, so that rare patterns and heavy
tails are sampled in proportion, and they measure the coarse error, which is refined until it is small
beside the posterior sd of every effect.

Where that would be much work, the draws take turns at several sets of coarse points. The sets' errors then
average out of every summary, but for a slight widening of the intervals, so each set can be small.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle
from math import ceil
from typing import NamedTuple

import numpy as np
import torch

from chirho_mediation.effects.calibration import calibrated
from chirho_mediation.effects.population import Population
from chirho_mediation.effects.sweep import Evaluator, sweep
from chirho_mediation.errors import FitError
from chirho_mediation.model.chunks import slices
from chirho_mediation.model.node import Parameters
from chirho_mediation.numerics.quasi_random import power_of_two
from chirho_mediation.progress import progress_bar

ALL_ROWS = 512  # patterns: up to here, every draw sees every row
FEW_POINTS = 32  # the first coarse sample that is tried
STRICT_TOLERANCE_FACTOR = 8  # divides the tolerance for so few points, whose error is measured poorly
PROBE_DRAWS = 6  # the draws that are also evaluated on every row
FINE_REPLICATES = 4  # independent sets of noise, whose spread gives the fine error
COARSE_TOLERANCE = 0.025  # of the posterior sd
FINE_TOLERANCE = 0.015
BELOW_COARSE = 0.25  # a fine error this share of the coarse one adds next to nothing
MAX_COARSE_POINTS = 2**15
MAX_FINE_POINTS = 2**21
# Work is counted in coarse points x their cost. This much takes about half a second.
MUCH_WORK = 2**17
COMMON_POINTS_WORK = 0.15  # up to this share of it, all draws have the same points
SET_COUNTS = (4, 8, 16)  # beyond that
COSTLY_WORK = 0.25
COSTLY_TOLERANCE_FACTOR = 2  # multiplies the tolerance past that share
MAX_WORK = 4
MEAN_TOLERANCE_FACTOR = 4  # and for the mean of one world, or a remainder of many


class NoFiniteMean(FitError):
    """Some world's mean overflowed, or is not a number."""


@dataclass(frozen=True, eq=False)
class Averages:
    means: np.ndarray  # [draws, cells]
    error: np.ndarray  # [contrasts]: the simulation error of each
    others: np.ndarray  # [moves, contrasts]: how far each step from the centre changes each contrast


@dataclass(frozen=True, eq=False)
class _Points:
    rows: np.ndarray
    weights: np.ndarray
    samples: int
    seed: int


class _Coarse(NamedTuple):
    sets: list[_Points]
    error: np.ndarray  # [contrasts], of their summaries
    sd: np.ndarray  # [contrasts], of their posteriors


def average(
    evaluate: Evaluator,
    parameters: Parameters,
    population: Population,
    contrasts: np.ndarray,
    moves: Parameters,
    rng: np.random.Generator,
    all_rows: int = ALL_ROWS,
) -> Averages:
    """`contrasts` is [contrasts, cells]. `moves` are steps from the centre whose effect is also wanted."""
    all_rows = all_rows * 8 // max(evaluate.nodes, 8) // (2 if evaluate.noises else 1)
    return _Averager(evaluate, parameters, population, contrasts, rng).run(moves, all_rows)


class _Averager:
    def __init__(
        self,
        evaluate: Evaluator,
        parameters: Parameters,
        population: Population,
        contrasts: np.ndarray,
        rng: np.random.Generator,
    ) -> None:
        self.evaluate = evaluate
        self.parameters = parameters
        self.population = population
        self.contrasts = contrasts
        self.rng = rng
        self.draws = len(next(iter(parameters.values())))
        self.centre = {site: values.mean(0, keepdim=True) for site, values in parameters.items()}
        self.order = np.arange(len(population))

    def run(self, moves: Parameters, all_rows: int) -> Averages:
        if not self.evaluate.noises and len(self.population) <= all_rows:
            sets = [self._everyone(1)]
            error = np.zeros(len(self.contrasts))
            fine = self._by_row(self.centre, sets[0])[:, 0]
        else:
            sets, coarse_error, sd = self._choose_coarse(all_rows)
            fine, fine_error = self._refine(np.maximum(sd, BELOW_COARSE * coarse_error / FINE_TOLERANCE))
            error = np.hypot(coarse_error, fine_error)
        error = np.hypot(error, self.population.imputation_error(self.contrasts @ fine))
        others = np.zeros((0, len(error)))
        count = max(map(len, moves.values()), default=0)
        if count:
            moved = {site: x.repeat(count + 1, 1) for site, x in self.centre.items()}
            for site, steps in moves.items():
                moved[site][1:] += steps
            others = self._differences(moved, sets[0])
        return Averages(self._all_draws(sets, fine), error, others)

    def _choose_coarse(self, all_rows: int) -> _Coarse:
        max_probed = max(2**15 // max(self.evaluate.nodes, self.evaluate.cost // 64), 2**12)
        probed = min(max_probed, 16 * 512)
        reference, influence = self._probe(probed)
        pilot = self._with_centre(48)
        # Where effects hardly vary between rows, as in linear models, a handful of rows is as good as exact.
        affordable = power_of_two(COMMON_POINTS_WORK * MUCH_WORK / self.evaluate.cost)
        usual = int(np.clip(affordable, 128, 512))
        size = FEW_POINTS if len(self.population) > all_rows else usual
        while True:
            # The probes need many more points than the coarse ones, or their own noise would pass for error.
            if self.evaluate.noises and probed < min(16 * size, max_probed):
                probed = max_probed
                reference, influence = self._probe(probed)
            points = self._points(size, all_rows, influence)
            differences = self._differences(pilot, points)
            sd = differences.std(0)
            error = np.sqrt(np.mean((differences[:PROBE_DRAWS] - reference) ** 2, axis=0))
            work = max(size, len(points.rows) * points.samples) * self.evaluate.cost / MUCH_WORK
            is_few = size == FEW_POINTS and self.evaluate.cost <= 256
            tolerance = COARSE_TOLERANCE / (STRICT_TOLERANCE_FACTOR if is_few else 1)
            tolerance *= COSTLY_TOLERANCE_FACTOR if work > COSTLY_WORK else 1
            error_ratio = self._error_ratio(error, sd, tolerance)
            is_exact = len(points.rows) == len(self.population) and not self.evaluate.noises
            if error_ratio <= 1 or is_exact:
                return _Coarse([points], error, sd)
            is_last = size >= MAX_COARSE_POINTS or work > MAX_WORK
            if work > COMMON_POINTS_WORK or is_last:
                # One set's error is a noisy guide to the others', so a second is measured too.
                sets = [points, self._points(size, all_rows, influence)]
                second = self._differences(self._with_centre(PROBE_DRAWS), sets[1]) - reference
                squares = (error**2 + np.square(second).mean(0)) / 2
                count, error = self._fewest_sets(squares, sd, tolerance)
                error_ratio = self._error_ratio(error, sd, tolerance)
                if error_ratio <= 1 or is_last:
                    sets += [self._points(size, all_rows, influence) for _ in range(count - 2)]
                    return _Coarse(sets, error, sd)
            if size >= usual:
                size = min(
                    size * (2 if error_ratio < 3 or work > COMMON_POINTS_WORK / 2 else 4), MAX_COARSE_POINTS
                )
            else:
                size = 4 * size if is_few and error_ratio < 4 * STRICT_TOLERANCE_FACTOR else usual

    def _fewest_sets(self, squares: np.ndarray, sd: np.ndarray, tolerance: float) -> tuple[int, np.ndarray]:
        """From the mean square of one set's error, return how many sets to take, and the error that they leave."""
        # Independent errors widen the sd, and move the ends of a 95% interval twice as far.
        widening = 2 * (np.sqrt(sd**2 + squares) - sd)
        for count in SET_COUNTS:
            error = np.sqrt(squares / count + widening**2)
            if self._error_ratio(error, sd, tolerance) <= 1:
                break
        return count, error

    def _points(self, size: int, all_rows: int, influence: np.ndarray) -> _Points:
        rows = size // (2 if self.evaluate.noises else 1)
        if len(self.population) <= max(all_rows, rows):
            return self._everyone(size)
        return self._sample(rows, influence)

    def _probe(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Evaluate a few draws on all rows.

        Return their differences from the centre, [draws, contrasts], and how much each row moves them, [patterns].
        """
        # Imputations add many patterns with little weight, which would leave too little noise for the others.
        uneven = min(len(self.population) * np.square(self.population.share).sum(), 8)
        self.order = np.arange(len(self.population))
        points = self._everyone(int(count * max(uneven / 1.5, 1)))
        reference = np.zeros((PROBE_DRAWS, len(self.contrasts)))
        moved = np.empty((len(self.contrasts), len(self.population)))
        self.probed = np.empty((self.contrasts.shape[1], len(self.population)))
        for rows in slices(len(self.population), 2**16):
            part = _Points(points.rows[rows], points.weights[rows], points.samples, points.seed + rows.start)
            values = self._by_row(self._with_centre(PROBE_DRAWS), part)
            self.probed[:, rows] = values[:, 0]
            differences = np.tensordot(self.contrasts, values[:, 1:] - values[:, :1], 1)
            reference += (differences @ part.weights).T
            moved[:, rows] = np.sqrt(np.einsum("cpr,cpr->cr", differences, differences))
        self.order = np.argsort(self.probed[0])  # neighbours are alike, which stratifies what follows
        self.rounding = 1e-13 * np.abs(self.probed).max() + 1e-300
        moved /= (moved @ self.population.share + self.rounding)[:, None]
        is_effect = np.count_nonzero(self.contrasts, axis=1) != 1  # and not the mean of one world
        return reference, moved[is_effect].max(0, initial=0) + 0.25

    def _sample(self, size: int, influence: np.ndarray) -> _Points:
        """Take a systematic sample of rows, each with a chance in proportion to how much it matters."""
        share = self.population.share[self.order]
        chance = share * influence[self.order]
        chance *= size / chance.sum()
        taken = np.searchsorted(np.cumsum(chance), np.arange(size) + self.rng.random())
        taken = np.unique(taken.clip(max=len(chance) - 1))
        weights = share[taken] / chance[taken].clip(max=1)
        rows = self.order[taken]
        weights = weights / weights.sum()
        columns = self.population.centred_covariates
        if 0 < len(columns) <= len(rows) // 2:
            weights = calibrated(torch.from_numpy(weights), torch.from_numpy(columns[:, rows])).numpy()
        return _Points(rows, weights, 2 if self.evaluate.noises else 1, self._seed())

    def _refine(self, sd: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return every row's value at the centre, [cells, patterns], and the error of their average."""
        if not self.evaluate.noises:
            return self.probed, np.zeros(len(sd))
        size = max(2**13 // self.evaluate.nodes, 2 * len(self.population))
        while True:
            fine = np.zeros_like(self.probed)
            totals = []
            for _ in range(FINE_REPLICATES):
                points = self._everyone(size)
                values = self._by_row(self.centre, points)[:, 0]
                fine += values / FINE_REPLICATES
                totals.append(self.contrasts @ (values @ points.weights))
            error = np.std(totals, axis=0, ddof=1) / np.sqrt(FINE_REPLICATES)
            max_size = max(min(MAX_FINE_POINTS, 256 * MUCH_WORK // self.evaluate.cost), 8 * len(self.order))
            if self._error_ratio(error, sd, FINE_TOLERANCE) <= 1 or size >= max_size:
                return fine[:, np.argsort(self.order)], error
            size *= 4

    def _all_draws(self, sets: list[_Points], fine: np.ndarray) -> np.ndarray:
        """Return each cell's mean under every draw, [draws, cells]. `fine` is [cells, patterns]."""
        has_everyone = all(points.rows is self.order for points in sets)
        order = self.order if has_everyone else None
        draws_a_set = ceil(self.draws / len(sets))
        turns = cycle(sets)
        means = np.empty((self.draws, len(fine)))
        with progress_bar("Counterfactual worlds", self.draws) as bar:
            for chunk, levels, shares in self.population.resampled(fine, self.draws, order):
                count = chunk.stop - chunk.start
                for part in slices(count, ceil(count / max(round(count / draws_a_set), 1))):
                    points = next(turns)
                    draws = slice(chunk.start + part.start, chunk.start + part.stop)
                    weights = points.weights[None] if shares is None else shares[part]
                    level = levels if levels.ndim == 1 else levels[part]
                    means[draws] = level + self._from_centre(draws, points, weights)
                    bar.update(part.stop - part.start)
        return means

    def _from_centre(self, draws: slice, points: _Points, weights: np.ndarray) -> np.ndarray:
        """Return some draws' differences from the centre, [draws, cells], for weights [1 or draws, rows]."""
        parameters = {
            site: torch.cat([self.centre[site], values[draws]]) for site, values in self.parameters.items()
        }
        like = next(iter(parameters.values()))
        by_draw = like.new_tensor(weights).expand(len(like) - 1, -1)
        total = like.new_zeros(self.contrasts.shape[1], len(like) - 1)
        for chunk, rows, values in self._sweep(parameters, points):
            if not chunk.start:
                at_centre = values[:, :1]
                values = values[:, 1:]
            of_draws = slice(max(chunk.start - 1, 0), chunk.stop - 1)
            total[:, of_draws] += (values - at_centre).mul_(by_draw[of_draws, rows]).sum(-1)
        return _finite(total).T

    def _everyone(self, points: int) -> _Points:
        """Take every row, with enough samples of its noise to make about this many points."""
        samples = max(2, power_of_two(points / len(self.order))) if self.evaluate.noises else 1
        return _Points(self.order, self.population.share[self.order], samples, self._seed())

    def _by_row(self, parameters: Parameters, points: _Points) -> np.ndarray:
        """Return [cells, draws, rows]."""
        like = next(iter(parameters.values()))
        table = like.new_empty(self.contrasts.shape[1], len(like), len(points.rows))
        for draws, rows, values in self._sweep(parameters, points):
            table[:, draws, rows] = values
        return _finite(table)

    def _differences(self, parameters: Parameters, points: _Points) -> np.ndarray:
        """Return each contrast's change from the first of `parameters` to the others, [draws - 1, contrasts]."""
        means = (self._by_row(parameters, points) @ points.weights).T
        return (means[1:] - means[0]) @ self.contrasts.T

    def _sweep(self, parameters: Parameters, points: _Points) -> Iterator[tuple[slice, slice, torch.Tensor]]:
        return sweep(self.evaluate, parameters, self.population, points.rows, points.samples, points.seed)

    def _with_centre(self, count: int) -> Parameters:
        return {
            site: torch.cat([self.centre[site], values[:count]]) for site, values in self.parameters.items()
        }

    def _error_ratio(self, error: np.ndarray, sd: np.ndarray, tolerance: float) -> float:
        """Return the largest ratio of a contrast's error to that allowed, which is never less than rounding."""
        worlds = np.count_nonzero(self.contrasts, axis=1)
        is_effect = (worlds > 1) & (worlds <= 4)
        yardstick = np.where(is_effect, sd, MEAN_TOLERANCE_FACTOR * sd)
        # A remainder is a difference of effects. However near 0 it is, it need not be more exact than they are.
        if is_effect.any():
            yardstick[worlds > 4] = yardstick[worlds > 4].clip(min=np.median(sd[is_effect]))
        allowed = tolerance * yardstick + self.rounding
        return float(np.max(error / allowed, initial=0.0))

    def _seed(self) -> int:
        return int(self.rng.integers(2**62))


def _finite(values: torch.Tensor) -> np.ndarray:
    array = values.cpu().numpy()
    if not np.isfinite(array).all():
        raise NoFiniteMean(
            "the outcome has no finite mean in a counterfactual world. Most often a formula takes log, sqrt "
            "or a power of a variable outside its domain: a gaussian mediator can be negative there, though "
            "it never is in the data. Give the mediator a positive family, or use its logarithm as the mediator"
        )
    return array

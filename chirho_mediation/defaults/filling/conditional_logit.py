"""A conditional logit that tells a row's true value from its other candidates, and so weighs those of the gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.filling.candidates import CandidateValues
from chirho_mediation.numerics.newton import Backtracking, Derivatives, maximise

# Penalties, each as a number of rows that show no slope.
NORMAL = 0.1  # for what linear equations with normal noise would need
SHAPE = 3.0
OTHER = 15.0

MAX_CONDITIONAL_LOGIT_STEPS = 30
CONDITIONAL_LOGIT_TOLERANCE = 0.3  # a Newton step's mean length along the directions, in standard errors
UNDEFINED = -1e4  # the log weight of a candidate outside a term's domain


class Features(NamedTuple):
    values: np.ndarray  # [any, candidates, rows], in single precision
    penalty: float  # as a number of rows that show no slope


def log_weights(
    parts: Sequence[Features], candidates: CandidateValues, weights: np.ndarray, start: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return those of the gaps' candidates, [candidates, gaps], and the slopes, from which the next fit may `start`.

    `weights` are those of the rows that have the value.
    """
    known = len(weights)
    penalties = np.repeat([part.penalty for part in parts], [len(part.values) for part in parts])
    features = np.concatenate([part.values[..., :known] for part in parts])
    offsets = _where_defined(features, candidates.log_shares[:, :known])
    features -= features[:, candidates.truth, np.arange(known)][:, None]
    if start is None or len(start) != len(penalties):
        start = np.zeros(len(penalties))
    slopes = _slopes(features, offsets, weights.astype(np.float32), penalties, start)
    of_gaps = np.concatenate([part.values[..., known:] for part in parts])
    offsets = _where_defined(of_gaps, candidates.log_shares[:, known:])
    return offsets + np.tensordot(slopes.astype(np.float32), of_gaps, 1), slopes


def _where_defined(features: np.ndarray, log_shares: np.ndarray) -> np.ndarray:
    """Put 0 for features that have no value, and return the offsets that rule those candidates out."""
    is_defined = np.isfinite(features).all(0)
    if not is_defined.all():
        features[:, ~is_defined] = 0
    return np.where(is_defined, log_shares, UNDEFINED).astype(np.float32)


def _slopes(
    features: np.ndarray, offsets: np.ndarray, weights: np.ndarray, penalties: np.ndarray, start: np.ndarray
) -> np.ndarray:
    likelihood = _PenalisedLikelihood(features, offsets, weights, penalties)
    return maximise(
        likelihood.derivatives,
        start,
        max_steps=MAX_CONDITIONAL_LOGIT_STEPS,
        has_converged=lambda step, derivatives: (
            abs(step @ derivatives.gradient) < CONDITIONAL_LOGIT_TOLERANCE**2 * len(start)
        ),
        control=Backtracking(likelihood.value, divisor=3, max_trials=MAX_CONDITIONAL_LOGIT_STEPS - 1),
    ).point


class _PenalisedLikelihood:
    """`features`, [any, candidates, rows], are 0 for each row's true candidate. `offsets` are [candidates, rows]."""

    def __init__(
        self, features: np.ndarray, offsets: np.ndarray, weights: np.ndarray, penalties: np.ndarray
    ) -> None:
        self.features = features
        self.flat = features.reshape(len(features), -1)
        self.offsets = offsets
        self.weights = weights
        self.penalties = penalties
        self.slopes: np.ndarray | None = None  # the last that were evaluated
        self.evaluations = 0  # since the curvature was computed
        self.curvature: np.ndarray | None = None

    def value(self, slopes: np.ndarray) -> float:
        self._evaluate(slopes)
        return self.last_value

    def derivatives(self, slopes: np.ndarray) -> Derivatives:
        self._evaluate(slopes)
        chances = self.odds / self.totals
        expected = np.einsum("fkn,kn->fn", self.features, chances)
        gradient = -expected @ self.weights - self.penalties * slopes
        # The curvature costs most, so it serves a second step, unless the first had to be shortened.
        if self.curvature is None or self.evaluations > 1:
            centred = self.features - expected[:, None]
            centred *= np.sqrt(chances * self.weights)
            flat = centred.reshape(self.flat.shape)
            self.curvature = flat @ flat.T + np.diag(self.penalties)
            self.evaluations = 0
        return Derivatives(gradient, self.curvature)

    def _evaluate(self, slopes: np.ndarray) -> None:
        if slopes is self.slopes:
            return
        self.slopes = slopes
        self.evaluations += 1
        logits = self.offsets + (slopes.astype(np.float32) @ self.flat).reshape(self.offsets.shape)
        largest = logits.max(0)
        self.odds = np.exp((logits - largest).clip(min=-30))
        self.totals = self.odds.sum(0)
        log_likelihood = -self.weights @ (largest + np.log(self.totals, dtype=float))
        self.last_value = log_likelihood - self.penalties @ np.square(slopes) / 2

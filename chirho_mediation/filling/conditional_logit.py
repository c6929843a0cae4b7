"""A conditional logit that tells a row's true value from its other candidates, and so weighs those of the gaps."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chirho_mediation.filling.candidates import Candidates

# Penalties, each as a number of rows that show no slope.
NORMAL = 0.1  # for what linear equations with normal noise would need
SHAPE = 3.0
OTHER = 15.0

MAX_STEPS = 30
SETTLED = 0.3  # a Newton step's mean length along the directions, in standard errors
UNDEFINED = -1e4  # the log weight of a candidate outside a term's domain


class Features(NamedTuple):
    values: np.ndarray  # [any, candidates, rows], in single precision
    penalty: float  # as a number of rows that show no slope


def log_weights(
    parts: Sequence[Features], candidates: Candidates, weights: np.ndarray, start: np.ndarray | None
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
    features: np.ndarray, offsets: np.ndarray, weights: np.ndarray, penalties: np.ndarray, slopes: np.ndarray
) -> np.ndarray:
    """Take damped Newton steps. The features are 0 for each row's true candidate."""
    flat = features.reshape(len(features), -1)
    step = np.zeros_like(slopes)
    best = -np.inf
    curvature = None
    for _ in range(MAX_STEPS):
        trial = slopes + step
        logits = offsets + (trial.astype(np.float32) @ flat).reshape(offsets.shape)
        largest = logits.max(0)
        chances = np.exp((logits - largest).clip(min=-30))
        totals = chances.sum(0)
        objective = -weights @ (largest + np.log(totals, dtype=float)) - penalties @ np.square(trial) / 2
        if not objective > best:
            step = step / 3
            curvature = None
            continue
        slopes = trial
        best = objective
        chances /= totals
        expected = np.einsum("fkn,kn->fn", features, chances)
        gradient = -expected @ weights - penalties * slopes
        if curvature is None:  # it costs most, so it serves two steps
            centred = features - expected[:, None]
            centred *= np.sqrt(chances * weights)
            curvature = centred.reshape(flat.shape) @ centred.reshape(flat.shape).T + np.diag(penalties)
            step = np.linalg.solve(curvature, gradient)
        else:
            step = np.linalg.solve(curvature, gradient)
            curvature = None
        if abs(step @ gradient) < SETTLED**2 * len(slopes):
            return slopes + step
    return slopes

"""Noticing that a few rows carry so much of the weight that the fit is mostly theirs."""

import numpy as np

from chirho_mediation.notes import Note
from chirho_mediation.study.sampling import Sampling

FEW_ROWS = 5
MAX_LOSS = 4.0  # the effective number of rows without those few, over that with them


def _effective_rows(weights: np.ndarray) -> float:
    """Kish's effective sample size."""
    return weights.sum() ** 2 / np.square(weights).sum()


def heavy_weights(sampling: Sampling) -> str | None:
    """Describe the weights, if the heaviest few cost the sample most of its worth."""
    weights = sampling.weights if sampling.design_weights is None else sampling.design_weights
    if weights is None or len(weights) <= FEW_ROWS:
        return None
    effective = _effective_rows(weights)
    if _effective_rows(np.sort(weights)[:-FEW_ROWS]) < MAX_LOSS * effective:
        return None
    return (
        f"The largest weight is {weights.max() / np.median(weights):,.0f} times the median and "
        f"{weights.max() / weights.sum():.0%} of the total, so the {len(weights):,} rows are worth about "
        f"{effective:,.0f}. Check the largest weights for a typing error or a missing-value code, or trim them"
    )


def weight_notes(sampling: Sampling) -> list[Note]:
    message = heavy_weights(sampling)
    return [Note("extreme_weights", f"{message}.")] if message else []

"""Checking a guide against the posterior, and correcting it by importance resampling."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.mode import Normal
from chirho_mediation.model.block import Block
from chirho_mediation.model.chunks import slices
from chirho_mediation.progress import progress_bar

MIN_EFFICIENCY = 0.25
MAX_PARETO_K = 0.7
MAX_WEIGHT = 0.01
COSTLY = 5_000  # densities a particle: past this, first see whether the guide needs correcting at all
PILOT = 200
NEARLY_EXACT = 0.95


@dataclass(frozen=True, eq=False)
class Sampled:
    """One block's draws, and the evidence that they can be trusted."""

    theta: Tensor  # [draws, size]
    effective: float  # how many independent draws they are worth
    passed: bool
    check: dict[str, float | str]


def resample(block: Block, guide: Normal, draws: int, rng: np.random.Generator) -> Sampled:
    size = guide.mean.shape[-1]
    if block.likelihood.cost > COSTLY:
        z = _antithetic(rng.standard_normal((PILOT // 2, size)))
        efficiency = _efficiency(_weights(_log_posterior(block, guide, z) + 0.5 * (z**2).sum(1)))
        if efficiency >= NEARLY_EXACT:
            z = _antithetic(rng.standard_normal((ceil(draws / 2), size)))[:draws]
            theta = guide(guide.mean.new_tensor(rng.permutation(z)))
            return Sampled(theta, draws, True, {"method": "svi", "efficiency": efficiency})

    # Tails a little heavier than the guide's. Ten degrees of freedom waste draws in many dimensions.
    freedom, pairs = max(10, 2 * size), max(draws, 500)
    z, log_weights = np.empty((0, size)), np.empty(0)
    for _ in range(3):
        more = rng.standard_normal((pairs, size)) / np.sqrt(rng.chisquare(freedom, (pairs, 1)) / freedom)
        more = _antithetic(more)
        log_proposal = -0.5 * (freedom + size) * np.log1p((more**2).sum(1) / freedom)
        z = np.vstack([z, more])
        log_weights = np.append(log_weights, _log_posterior(block, guide, more) - log_proposal)
        weights = _weights(log_weights)
        efficiency = _efficiency(weights)
        if efficiency * len(z) >= 1.4 * draws or efficiency < MIN_EFFICIENCY:
            break

    check: dict[str, float | str] = {
        "method": "svi",
        "efficiency": efficiency,
        "largest_weight": float(weights.max()),
    }
    passed = efficiency >= MIN_EFFICIENCY
    if passed and weights.max() >= MAX_WEIGHT:  # k alone raises false alarms on good fits
        check["pareto_k"] = shape = _pareto_k(log_weights)
        passed = shape <= MAX_PARETO_K

    order = rng.permutation(len(z))
    marks = (np.arange(draws) + rng.random()) / draws
    chosen = rng.permutation(order[np.searchsorted(np.cumsum(weights[order]), marks).clip(max=len(z) - 1)])
    kept = z[chosen] + (weights @ z - z[chosen].mean(0))  # resampling adds noise to the mean; take it out
    effective = min(draws**2 / (np.bincount(chosen) ** 2).sum(), efficiency * len(z))
    return Sampled(guide(guide.mean.new_tensor(kept)), float(effective), passed, check)


def _antithetic(z: np.ndarray) -> np.ndarray:
    return np.vstack([z, -z])


def _log_posterior(block: Block, guide: Normal, z: np.ndarray) -> np.ndarray:
    parts = []
    with progress_bar("Checking the fit", len(z)) as bar:
        for some in slices(len(z), max(64, 2**24 // block.likelihood.cost)):
            parts.append(block.log_density(guide(guide.mean.new_tensor(z[some]))))
            bar.update(len(parts[-1]))
    return np.nan_to_num(torch.cat(parts).cpu().numpy(), nan=-1e300, neginf=-1e300)


def _weights(log_weights: np.ndarray) -> np.ndarray:
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _efficiency(weights: np.ndarray) -> float:
    """The effective sample size as a share of the proposals."""
    return float(1 / (weights**2).sum() / len(weights))


def _pareto_k(log_weights: np.ndarray) -> float:
    from arviz_stats.base import array_stats

    return float(array_stats.psislw(-log_weights)[1])  # psislw negates what it is given

"""Checking a guide against the posterior, and correcting it by importance resampling."""

from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.mode import Normal
from chirho_mediation.likelihood.block import Block
from chirho_mediation.model.chunks import slices
from chirho_mediation.progress import progress_bar

MIN_EFFICIENCY = 0.25
MAX_PARETO_K = 0.7
MAX_WEIGHT = 0.01
COSTLY = 5_000  # densities a particle: past this, first see whether the guide needs correcting at all
PILOT = 200
NEARLY_EXACT = 0.95
REFIT_BELOW = 0.4


@dataclass(frozen=True, eq=False)
class Sampled:
    """One block's draws, and the evidence that they can be trusted."""

    theta: Tensor  # [draws, size]
    effective: float  # how many independent draws they are worth
    passed: bool
    check: dict[str, float | str]


def resample(block: Block, guide: Normal, draws: int, rng: np.random.Generator) -> Sampled:
    size = guide.mean.shape[-1]
    costly = block.likelihood.cost > COSTLY
    if costly:
        z = _antithetic(rng.standard_normal((PILOT // 2, size)))
        efficiency = _efficiency(_weights(_log_posterior(block, guide, z) + 0.5 * (z**2).sum(1)))
        if efficiency >= NEARLY_EXACT:
            z = _antithetic(_evened(ceil(draws / 2), size, rng))[:draws]
            theta = guide(guide.mean.new_tensor(rng.permutation(z)))
            return Sampled(theta, draws, True, {"method": "svi", "efficiency": efficiency})

    z, log_weights = _propose(block, guide, max(draws, 1000) * (1 if costly else 2), rng)
    if _efficiency(weights := _weights(log_weights)) < REFIT_BELOW:
        guide = _refit(guide, z, weights)
        z, log_weights = _propose(block, guide, len(z), rng)
    for _ in range(2):
        efficiency = _efficiency(_weights(log_weights))
        if efficiency < MIN_EFFICIENCY or efficiency * len(z) >= draws * (0.5 if costly else 1.4):
            break
        more, more_weights = _propose(block, guide, len(z), rng)
        z, log_weights = np.vstack([z, more]), np.append(log_weights, more_weights)
    weights = _weights(log_weights)
    efficiency = _efficiency(weights)

    check: dict[str, float | str] = {
        "method": "svi",
        "efficiency": efficiency,
        "largest_weight": float(weights.max()),
    }
    passed = efficiency >= MIN_EFFICIENCY
    if passed and weights.max() >= MAX_WEIGHT:  # k alone raises false alarms on good fits
        check["pareto_k"] = shape = _pareto_k(log_weights)
        passed = shape <= MAX_PARETO_K

    kept, effective = resampled(guide.mean.new_tensor(z), guide.mean.new_tensor(weights), draws, rng)
    return Sampled(guide(kept), effective.item(), passed, check)


def _propose(
    block: Block, guide: Normal, count: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return whitened draws from a Student-t around the guide, and their log importance weights."""
    z, log_density = student_draws(count, guide.mean.shape[-1], rng)
    return z, _log_posterior(block, guide, z) - log_density


def _refit(guide: Normal, z: np.ndarray, weights: np.ndarray) -> Normal:
    """Move towards the weighted draws' moments. Variational fits are too narrow along a skewed direction."""
    effective, size = 1 / (weights**2).sum(), z.shape[1]
    trust, mean = effective / (effective + 2 * size), weights @ z
    values, vectors = np.linalg.eigh((weights * (z - mean).T) @ (z - mean))
    noise = (1 + np.sqrt(size / effective)) ** 2  # how large an eigenvalue gets by chance
    root = vectors * np.sqrt(np.where(values > noise, 1.2 * values, 1.0))
    shift = guide.mean.new_tensor(trust * mean[None])
    return Normal(guide(shift)[0], guide.scale @ guide.mean.new_tensor(root @ vectors.T))


def student_draws(count: int, size: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return draws with tails a little heavier than a standard normal's, and their log-density."""
    freedom, pairs = max(10, 2 * size), ceil(count / 2)  # ten alone would waste draws in many dimensions
    z = _antithetic(_evened(pairs, size, rng) / np.sqrt(rng.chisquare(freedom, (pairs, 1)) / freedom))
    return z, -0.5 * (freedom + size) * np.log1p((z**2).sum(1) / freedom)


def resampled(z: Tensor, weights: Tensor, draws: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Sample z [proposals, size] by weights [..., proposals]. Also return how many independent draws that is worth.

    Resampling adds noise to the mean and the covariance, which every fit with the same seed would share. It
    is taken out.
    """
    order = torch.as_tensor(rng.permutation(len(z)), device=z.device)
    marks = z.new_tensor((np.arange(draws) + rng.random()) / draws).expand(*weights.shape[:-1], -1)
    picks = torch.searchsorted(weights[..., order].cumsum(-1), marks.contiguous()).clamp(max=len(z) - 1)
    counts = torch.zeros_like(weights).scatter_add(-1, picks, torch.ones_like(marks))
    kept = z[order[picks[..., rng.permutation(draws).tolist()]]]
    mean, kept = (weights @ z)[..., None, :], kept - kept.mean(-2, keepdim=True)
    effective = torch.minimum(draws**2 / counts.square().sum(-1), 1 / weights.square().sum(-1))
    if effective.min() > 5 * z.shape[-1]:
        wanted = torch.linalg.cholesky((z.T * weights[..., None, :]) @ z - mean.mT @ mean)
        actual = torch.linalg.cholesky(kept.mT @ kept / (draws - 1))
        kept = kept @ (wanted @ torch.linalg.inv(actual)).mT
    return kept + mean, effective


def _evened(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws, rescaled so that their second moments are exact."""
    z = rng.standard_normal((count, size))
    return np.linalg.solve(np.linalg.cholesky(z.T @ z / count), z.T).T if count > 5 * size else z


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

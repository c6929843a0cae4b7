"""Checking a guide against the posterior, and correcting it by importance resampling."""

from math import ceil

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.diagnostics import Diagnostics, Sampled
from chirho_mediation.inference.likelihood.factorise import of_analyses
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.model.chunks import slices
from chirho_mediation.model.stack import Stack
from chirho_mediation.numerics.curvature import map_eigenvalues
from chirho_mediation.numerics.quasi_random import antithetic, with_unit_covariance
from chirho_mediation.progress import progress_bar

MIN_EFFICIENCY = 0.25
MAX_PARETO_K = 0.7
MAX_WEIGHT = 0.01
COSTLY = 5_000  # densities a particle: past this, first see whether the guide needs correcting at all
PILOT = 200
NEARLY_EXACT = 0.95
STACK_PILOT = 48  # in a stack, which pays for the pilot in every analysis
STACK_EXACT = 0.9
REFIT_BELOW = 0.4
MAX_SIZE_A_DRAW = 2  # parameters for each effective draw; with fewer draws their moments show nothing


def resample(target: Target, guide: Normal, draws: int, rng: np.random.Generator) -> Sampled:
    """All analyses share the whitened proposals z, [proposals, size]. Weights are [analyses, proposals]."""
    size = guide.mean.shape[-1]
    costly = target.likelihood.cost > COSTLY
    is_stack = isinstance(target.data, Stack)
    if not (costly or is_stack):
        return _resample(target, guide, draws, costly, rng)
    pilot = STACK_PILOT if is_stack else PILOT
    z = guide.mean.new_tensor(antithetic(rng.standard_normal((pilot // 2, size))))
    efficiency = efficiency_of(_log_posterior(target, guide, z) + 0.5 * z.square().sum(1))
    is_exact = efficiency >= (STACK_EXACT if is_stack else NEARLY_EXACT)  # false for NaN
    rough = (~is_exact).nonzero()[:, 0]
    if len(rough) == len(efficiency) or (len(rough) and not is_stack):
        return _resample(target, guide, draws, costly, rng)
    noise = antithetic(_evened(ceil(draws / 2), size, rng))[:draws]
    points = guide(guide.mean.new_tensor(rng.permutation(noise)))
    by_analysis = [Diagnostics(target.columns, "svi", draws, efficiency=e) for e in efficiency.tolist()]
    if len(rough):
        points[rough], others = _resample(
            of_analyses(target, rough), guide.of_analyses(rough), draws, True, rng
        )
        for number, diagnostics in zip(rough.tolist(), others, strict=True):
            by_analysis[number] = diagnostics
    return Sampled(points, by_analysis)


def _resample(target: Target, guide: Normal, draws: int, costly: bool, rng: np.random.Generator) -> Sampled:
    z, log_weights = _propose(target, guide, max(draws, 1000) * (1 if costly else 2), rng)
    efficiency = efficiency_of(log_weights)
    can_refit = efficiency * len(z) > z.shape[-1] / MAX_SIZE_A_DRAW
    if ((efficiency < REFIT_BELOW) & can_refit).any():
        guide = _refit(guide, z, log_weights.softmax(-1))
        z, log_weights = _propose(target, guide, len(z), rng)
    for _ in range(2):
        efficiency = efficiency_of(log_weights)
        is_short = efficiency * len(z) < draws * (0.5 if costly else 1.4)
        if not ((efficiency >= MIN_EFFICIENCY) & is_short).any():
            break
        more, more_weights = _propose(target, guide, len(z), rng)
        z = torch.cat([z, more])
        log_weights = torch.cat([log_weights, more_weights], -1)

    weights = log_weights.softmax(-1)
    diagnostics = []
    kept, effective = resampled(z, weights, draws, rng)
    figures = torch.stack([effective, efficiency_of(log_weights), weights.amax(-1)], 1).tolist()
    for number, (worth, share, largest) in enumerate(figures):
        # On its own, k raises false alarms on good fits.
        shape = None
        if share >= MIN_EFFICIENCY and largest >= MAX_WEIGHT:
            shape = _pareto_k(log_weights[number])
        passed = share >= MIN_EFFICIENCY and (shape is None or shape <= MAX_PARETO_K)
        diagnostics.append(
            Diagnostics(
                target.columns,
                "svi",
                worth,
                passed,
                resampled=True,
                efficiency=share,
                largest_weight=largest,
                pareto_k=shape,
            )
        )
    return Sampled(guide(kept), diagnostics)


def _propose(target: Target, guide: Normal, count: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Draw from a Student-t around the guide. Return z, [proposals, size], and log weights, [analyses, proposals]."""
    size = guide.mean.shape[-1]
    # Ten alone would waste draws in many dimensions.
    degrees_of_freedom = max(10, 2 * size)
    pairs = ceil(count / 2)
    half = _evened(pairs, size, rng) / np.sqrt(
        rng.chisquare(degrees_of_freedom, (pairs, 1)) / degrees_of_freedom
    )
    z = guide.mean.new_tensor(antithetic(half))
    log_proposal = -0.5 * (degrees_of_freedom + size) * (z.square().sum(1) / degrees_of_freedom).log1p()
    return z, _log_posterior(target, guide, z) - log_proposal


def _refit(guide: Normal, z: Tensor, weights: Tensor) -> Normal:
    """Move towards the weighted draws' moments. Variational fits are too narrow along a skewed direction."""
    effective = 1 / weights.square().sum(-1, keepdim=True)
    size = z.shape[1]
    mean, covariance = _moments(z, weights)
    by_chance = (1 + (size / effective).sqrt()) ** 2  # how large an eigenvalue gets from noise alone
    stretch = map_eigenvalues(covariance, lambda values: (1.2 * values).where(values > by_chance, 1.0).sqrt())
    shift = (effective / (effective + 2 * size))[..., None] * mean
    return Normal(guide(shift)[:, 0], guide.scale @ stretch)


def resampled(z: Tensor, weights: Tensor, draws: int, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
    """Sample z, [proposals, size], systematically by weights [analyses, proposals].

    Return the draws, [analyses, draws, size], and how many independent ones they are worth, [analyses].
    Resampling adds noise to the mean and the covariance, which every fit with the same seed would share. It
    is taken out.
    """
    order = torch.as_tensor(rng.permutation(len(z)), device=z.device)
    marks = z.new_tensor((np.arange(draws) + rng.random()) / draws).expand(len(weights), -1)
    picks = torch.searchsorted(weights[:, order].cumsum(-1), marks.contiguous()).clamp(max=len(z) - 1)
    counts = torch.zeros_like(weights).scatter_add(-1, picks, torch.ones_like(marks))
    kept = z[order[picks[:, rng.permutation(draws).tolist()]]]
    mean, wanted = _moments(z, weights)
    kept = kept - kept.mean(-2, keepdim=True)
    effective = torch.minimum(draws**2 / counts.square().sum(-1), 1 / weights.square().sum(-1))
    enough = (effective > 5 * z.shape[-1])[:, None, None]
    eye = torch.eye(z.shape[-1], dtype=z.dtype, device=z.device)
    actual = kept.mT @ kept / (draws - 1)
    wanted_root = torch.linalg.cholesky(wanted.where(enough, eye))
    actual_root = torch.linalg.cholesky(actual.where(enough, eye))
    return kept @ (wanted_root @ torch.linalg.inv(actual_root)).mT + mean, effective


def _moments(z: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Return each analysis's weighted mean, [analyses, 1, size], and covariance, [analyses, size, size]."""
    mean = (weights @ z)[:, None]
    return mean, (z.T * weights[:, None]) @ z - mean.mT @ mean


def _evened(count: int, size: int, rng: np.random.Generator) -> np.ndarray:
    """Standard normal draws, rescaled so that their second moments are exact."""
    z = rng.standard_normal((count, size))
    return with_unit_covariance(z) if count > 5 * size else z


def _log_posterior(target: Target, guide: Normal, z: Tensor) -> Tensor:
    parts = []
    with progress_bar("Checking the fit", len(z)) as bar:
        for chunk in slices(len(z), max(64, 2**24 // target.likelihood.cost)):
            parts.append(target.log_prob(guide(z[chunk])))
            bar.update(chunk.stop - chunk.start)
    return torch.cat(parts, -1).nan_to_num(-1e300, neginf=-1e300)


def efficiency_of(log_weights: Tensor) -> Tensor:
    """The effective sample size as a share of the proposals."""
    return 1 / log_weights.softmax(-1).square().sum(-1) / log_weights.shape[-1]


def _pareto_k(log_weights: Tensor) -> float:
    """Return the shape of their tail."""
    from arviz_stats.base import array_stats

    with np.errstate(all="ignore"):
        _, shape = array_stats.psislw(-log_weights.cpu().numpy())  # psislw negates what it is given
    return float(shape)

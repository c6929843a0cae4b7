"""A target's posterior mode and its Laplace approximation, by damped Newton steps."""

import torch
from torch import Tensor

from chirho_mediation.errors import FitError, listing
from chirho_mediation.inference.heavy_weights import heavy_weights
from chirho_mediation.likelihood.target import Normal, Target
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.stack import Stack

MAX_STEPS = 200
MAX_ADAPTATIONS = 12
SETTLED = 0.5  # posterior standard deviations
TRUSTED = 0.3  # the longest step with cluster effects, in prior standard deviations
NUDGE = 1e-5  # in posterior standard deviations
CLOSE_ENOUGH = 0.05  # the length of a Newton step, likewise; SVI takes it from there
CLOSE_IN_A_STACK = 1.0  # where the slowest analysis holds up all the others


def find_mode(
    target: Target, earlier: Parameters = {}, start: Normal | None = None, close_enough: float = CLOSE_ENOUGH
) -> Normal:
    """Where the likelihood has integration nodes, place them and climb in turn, until both settle.

    The search begins at `start`, or else at `earlier` draws and the modes of the simpler targets.
    """
    guess = _start_of(target, earlier) if start is None else start
    for _ in range(MAX_ADAPTATIONS):
        adaptive = target.likelihood.adapt(target.constrain(guess.mean[:, None])[0])
        before, guess = guess.mean, _climb(target, guess, close_enough)
        if (
            not adaptive
            or torch.linalg.solve(guess.scale, (guess.mean - before)[..., None]).abs().max() < SETTLED
        ):
            break
    return guess


def mode_near(target: Target, other: Normal) -> Normal:
    """Start from the mode of another imputation. A last Newton step this short leaves next to no error."""
    return find_mode(target, start=other, close_enough=SETTLED)


def _start_of(target: Target, earlier: Parameters = {}) -> Normal:
    simpler = [part for part in target.simpler if part.priors.keys() - earlier.keys()]
    return target.start(
        {site: x for part in simpler for site, x in part.by_site(find_mode(part)).items()}, earlier
    )


def _climb(target: Target, guess: Normal, close_enough: float) -> Normal:
    """Each step works in the space that the last one whitened, so units and collinearity do not matter.

    The curvature comes from gradients at nearby points, taken in one batched call. That needs no
    second derivatives, so any likelihood will do.
    """
    size = guess.mean.shape[-1]
    eye = torch.eye(size, dtype=guess.mean.dtype, device=guess.mean.device)
    nearby = torch.cat([torch.zeros_like(eye[:1]), NUDGE * eye])
    for _ in range(MAX_STEPS):
        density, gradient = target.with_gradient(guess(nearby))
        gradient = gradient @ guess.scale
        if not (density.isfinite().all() and gradient.isfinite().all()):
            raise FitError(
                f"the likelihood of {listing(target.columns)} is not finite. "
                + (heavy_weights(target.data.sampling) or "Look for extreme values, or choose another family")
            )
        curvature = (gradient[..., :1, :] - gradient[..., 1:, :]) / NUDGE
        whitener = _whitener((curvature + curvature.mT) / 2, eye)
        guess = Normal(guess.mean, guess.scale @ whitener)
        step = gradient[..., :1, :] @ whitener
        if step.norm(dim=-1).max() < (CLOSE_IN_A_STACK if isinstance(target.data, Stack) else close_enough):
            return Normal(guess(step)[..., 0, :], guess.scale)
        moved = _line_search(target, guess, step, density[..., 0])
        if torch.equal(moved, guess.mean):
            break
        guess = Normal(moved, guess.scale)
    return guess


def _whitener(curvature: Tensor, eye: Tensor) -> Tensor:
    """A stack takes Cholesky factors if it can, because many small eigendecompositions are slow."""
    if len(curvature) > 1:
        factor, faults = torch.linalg.cholesky_ex(curvature)
        if not faults.any() and factor.diagonal(dim1=-2, dim2=-1).min() > 0.1:
            return torch.linalg.solve_triangular(factor.mT, eye, upper=True)
    values, vectors = torch.linalg.eigh(curvature)
    return (vectors * values.abs().clamp(min=0.01).rsqrt()[..., None, :]) @ vectors.mT


def _line_search(target: Target, guess: Normal, step: Tensor, density: Tensor) -> Tensor:
    best = guess.mean
    if target.marginal and target.marginal.clusters:  # far away, its expansion fails, and so do its digits
        reach = torch.linalg.solve(target.start().scale, guess.scale @ step.mT).abs().max()
        step = step / (reach / TRUSTED).clamp(min=1)
    for fractions in ([3.0, 1.0, 0.5], [0.25**power for power in range(1, 10)]):
        candidates = guess(step * step.new_tensor(fractions)[:, None])
        densities = target.log_prob(candidates)
        if remainder := target.likelihood.remainder:  # far away, an approximation may promise too much
            densities = densities + remainder(target.constrain(candidates)[0]).clamp(max=0)
        highest, which = densities.nan_to_num(-torch.inf).max(-1)
        chosen = candidates.take_along_dim(which[..., None, None], dim=-2)[..., 0, :]
        improved = highest > density
        best, density = chosen.where(improved[..., None], best), highest.maximum(density)
        if improved.all():
            break
    return best

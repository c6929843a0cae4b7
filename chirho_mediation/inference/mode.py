"""A target's posterior mode and its Laplace approximation, by damped Newton steps."""

import torch
from torch import Tensor

from chirho_mediation.errors import FitError, listing
from chirho_mediation.likelihood.target import Normal, Target
from chirho_mediation.model.node import Parameters

MAX_STEPS = 200
MAX_ADAPTATIONS = 12
SETTLED = 0.5  # posterior standard deviations
TRUSTED = 0.3  # the longest step with cluster effects, in prior standard deviations
NUDGE = 1e-5  # in posterior standard deviations
CLOSE_ENOUGH = 0.05  # the length of a Newton step, likewise; SVI takes it from there


def find_mode(target: Target, earlier: Parameters = {}, start: Normal | None = None) -> Normal:
    """Where the likelihood has integration nodes, place them and climb in turn, until both settle.

    The search begins at `start`, or else at `earlier` draws and the modes of the simpler targets.
    """
    if start is None:
        simpler = [part for part in target.simpler if part.priors.keys() - earlier.keys()]
        start = target.start(
            {site: x for part in simpler for site, x in part.by_site(find_mode(part)).items()}, earlier
        )
    guess = start
    for _ in range(MAX_ADAPTATIONS):
        adaptive = target.likelihood.adapt(target.constrain(guess.mean[:, None])[0])
        before, guess = guess.mean, _climb(target, guess)
        if (
            not adaptive
            or torch.linalg.solve(guess.scale, (guess.mean - before)[..., None]).abs().max() < SETTLED
        ):
            break
    return guess


def _climb(target: Target, guess: Normal) -> Normal:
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
                f"the likelihood of {listing(target.columns)} is not finite; look for extreme values, "
                "or choose another family"
            )
        curvature = (gradient[..., :1, :] - gradient[..., 1:, :]) / NUDGE
        values, vectors = torch.linalg.eigh(curvature + curvature.mT)
        whitener = (vectors * (values.abs() / 2).clamp(min=0.01).rsqrt()[..., None, :]) @ vectors.mT
        guess = Normal(guess.mean, guess.scale @ whitener)
        step = gradient[..., :1, :] @ whitener
        if step.norm(dim=-1).max() < CLOSE_ENOUGH:
            return Normal(guess(step)[..., 0, :], guess.scale)
        moved = _line_search(target, guess, step, density[..., 0])
        if torch.equal(moved, guess.mean):
            break
        guess = Normal(moved, guess.scale)
    return guess


def _line_search(target: Target, guess: Normal, step: Tensor, density: Tensor) -> Tensor:
    best, remainder = guess.mean, target.likelihood.remainder
    if target.marginal and target.marginal.clusters:  # far away, its expansion fails, and so do its digits
        reach = torch.linalg.solve(target.start().scale, guess.scale @ step.mT).abs().max()
        step = step / (reach / TRUSTED).clamp(min=1)
    for fractions in ([3.0, 1.0, 0.5], [0.25**power for power in range(1, 10)]):
        candidates = guess(step * step.new_tensor(fractions)[:, None])
        densities = target.log_prob(candidates)
        if (
            remainder := target.likelihood.remainder
        ):  # far away, an approximation may promise what is not there
            densities = densities + remainder(target.constrain(candidates)[0]).clamp(max=0)
        highest, which = densities.nan_to_num(-torch.inf).max(-1)
        chosen = candidates.take_along_dim(which[..., None, None], dim=-2)[..., 0, :]
        improved = highest > density
        best, density = chosen.where(improved[..., None], best), highest.maximum(density)
        if improved.all():
            break
    return best

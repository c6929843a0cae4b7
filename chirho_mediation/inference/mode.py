"""A block's posterior mode and its Laplace approximation, by damped Newton steps."""

from typing import NamedTuple

import torch
from torch import Tensor

from chirho_mediation.errors import FitError, listing
from chirho_mediation.likelihood.block import Block

MAX_STEPS = 200
MAX_ADAPTATIONS = 12
SETTLED = 0.5  # posterior standard deviations
NUDGE = 1e-5  # in posterior standard deviations
CLOSE_ENOUGH = 0.05  # the length of a Newton step, likewise; SVI takes it from there


class Normal(NamedTuple):
    """The distribution of `mean + scale @ z`, for standard normal z."""

    mean: Tensor  # [..., size]
    scale: Tensor  # [..., size, size]

    def __call__(self, z: Tensor) -> Tensor:
        """Map whitened points [..., particles, size] to parameters."""
        return self.mean[..., None, :] + z @ self.scale.mT


def find_mode(block: Block, start: Normal | None = None) -> Normal:
    """Where the likelihood has integration nodes, place them and climb in turn, until both settle."""
    if start is None and block.simpler:
        modes = [find_mode(part) for part in block.simpler]
        start = Normal(
            torch.cat([mode.mean for mode in modes]), torch.block_diag(*(mode.scale for mode in modes))
        )
    guess = start or Normal(block.start, block.scale)
    for _ in range(MAX_ADAPTATIONS):
        adaptive = block.likelihood.adapt(block.by_site(guess.mean[..., None, :]))
        before, guess = guess.mean, _climb(block, guess)
        if not adaptive or torch.linalg.solve(guess.scale, guess.mean - before).abs().max() < SETTLED:
            break
    return guess


def _climb(block: Block, guess: Normal) -> Normal:
    """Each step works in the space that the last one whitened, so units and collinearity do not matter.

    The curvature comes from gradients at nearby points, taken in one batched call. That needs no
    second derivatives, so any likelihood will do.
    """
    size = guess.mean.shape[-1]
    eye = torch.eye(size, dtype=guess.mean.dtype, device=guess.mean.device)
    nearby = torch.cat([torch.zeros_like(eye[:1]), NUDGE * eye])
    for _ in range(MAX_STEPS):
        density, gradient = block.with_gradient(guess(nearby))
        gradient = gradient @ guess.scale
        if not (density.isfinite().all() and gradient.isfinite().all()):
            raise FitError(
                f"the likelihood of {listing(block.columns)} is not finite; look for extreme values, "
                "or choose another family"
            )
        curvature = (gradient[..., :1, :] - gradient[..., 1:, :]) / NUDGE
        values, vectors = torch.linalg.eigh(curvature + curvature.mT)
        whitener = (vectors * (values.abs() / 2).clamp(min=0.01).rsqrt()[..., None, :]) @ vectors.mT
        guess = Normal(guess.mean, guess.scale @ whitener)
        step = gradient[..., :1, :] @ whitener
        if step.norm(dim=-1).max() < CLOSE_ENOUGH:
            return Normal(guess(step)[..., 0, :], guess.scale)
        moved = _line_search(block, guess, step, density[..., 0])
        if torch.equal(moved, guess.mean):
            break
        guess = Normal(moved, guess.scale)
    return guess


def _line_search(block: Block, guess: Normal, step: Tensor, density: Tensor) -> Tensor:
    best = guess.mean
    for fractions in ([3.0, 1.0, 0.5], [0.25**power for power in range(1, 10)]):
        candidates = guess(step * step.new_tensor(fractions)[:, None])
        highest, which = block.log_density(candidates).nan_to_num(-torch.inf).max(-1)
        chosen = candidates.take_along_dim(which[..., None, None], dim=-2)[..., 0, :]
        improved = highest > density
        best, density = chosen.where(improved[..., None], best), highest.maximum(density)
        if improved.all():
            break
    return best

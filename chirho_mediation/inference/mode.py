"""A target's posterior mode and its Laplace approximation, by damped Newton steps."""

import torch
from torch import Tensor

from chirho_mediation.errors import FitError, listing
from chirho_mediation.inference.heavy_weights import heavy_weights
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.stack import Stack
from chirho_mediation.numerics.curvature import FORWARD, map_eigenvalues
from chirho_mediation.numerics.newton import Derivatives, maximise

MAX_MODE_STEPS = 200
MAX_ADAPTATIONS = 12
MODE_TOLERANCE = 0.5  # posterior standard deviations
DRAWS_REACH = 3.0  # likewise. Integration nodes serve all the draws, and so any mode that lies among them
MODE_TRUST_RADIUS = 0.3  # the longest step with cluster effects, in prior standard deviations
CLOSE_ENOUGH = 0.05  # the length of a Newton step, in posterior standard deviations; SVI takes it from there
CLOSE_IN_A_STACK = 1.0  # where the slowest analysis holds up all the others
MIN_CURVATURE = 0.01  # in the whitened space, so one step widens the scale at most tenfold
# The multiples of a Newton step that the line search tries, a batch at a time.
STEP_LENGTHS = ([3.0, 1.0, 0.5], [0.25**power for power in range(1, 10)])


def find_mode(
    target: Target,
    earlier: Parameters = {},
    start: Normal | None = None,
    close_enough: float = CLOSE_ENOUGH,
    nodes_reach: float = MODE_TOLERANCE,
) -> Normal:
    """Where the likelihood has integration nodes, place them and climb in turn, until both settle.

    The search begins at `start`, or else at `earlier` draws and the modes of the simpler targets. The nodes are placed
    again after a climb that goes farther than `nodes_reach`, in posterior sds.
    """
    guess = _start_of(target, earlier) if start is None else start
    for _ in range(MAX_ADAPTATIONS):
        adaptive = target.likelihood.adapt(target.parameters_at(guess.mean[:, None]))
        before = guess.mean
        guess = _climb(target, guess, close_enough)
        if not adaptive:
            break
        move = torch.linalg.solve(guess.scale, (guess.mean - before)[..., None])
        if move.abs().max() < nodes_reach:
            break
    return guess


def mode_near(target: Target, other: Normal) -> Normal:
    """Start from the mode of another imputation. A last Newton step this short leaves next to no error."""
    return find_mode(target, start=other, close_enough=MODE_TOLERANCE, nodes_reach=DRAWS_REACH)


def _start_of(target: Target, earlier: Parameters = {}) -> Normal:
    simpler = [part for part in target.simpler if part.priors.keys() - earlier.keys()]
    modes = {site: margin for part in simpler for site, margin in part.by_site(find_mode(part)).items()}
    return target.start(modes, earlier)


def _climb(target: Target, guess: Normal, close_enough: float) -> Normal:
    tolerance = CLOSE_IN_A_STACK if isinstance(target.data, Stack) else close_enough
    search = _Search(target, guess.scale)
    maximum = maximise(
        search.derivatives,
        guess.mean,
        max_steps=MAX_MODE_STEPS,
        has_converged=lambda _, derivatives: derivatives.gradient.norm(dim=-1).max() < tolerance,
        control=search.line_search,
        solve=lambda scale, gradient: (gradient @ scale.mT)[..., 0, :],
    )
    return Normal(maximum.point, search.scale)


class _Search:
    """Each step works in the space that the last one whitened, so units and collinearity do not matter.

    Points and steps are [analyses, size]. `scale`, [analyses, size, size], is a root of the inverse curvature.
    """

    def __init__(self, target: Target, scale: Tensor) -> None:
        self.target = target
        self.scale = scale
        self.identity = torch.eye(scale.shape[-1], dtype=scale.dtype, device=scale.device)
        self.offsets = FORWARD.offsets(self.identity)

    def derivatives(self, point: Tensor) -> Derivatives:
        """Whiten the space again. Return the gradient in it, [analyses, 1, size], and the new scale."""
        target = self.target
        densities, gradients = target.with_gradient(Normal(point, self.scale)(self.offsets))
        gradients = gradients @ self.scale
        if not (densities.isfinite().all() and gradients.isfinite().all()):
            raise FitError(
                f"the likelihood of {listing(target.columns)} is not finite. "
                + (heavy_weights(target.data.sampling) or "Look for extreme values, or choose another family")
            )
        whitener = self._whitener(FORWARD.curvature(gradients))
        self.scale = self.scale @ whitener
        self.density = densities[..., 0]
        return Derivatives(gradients[..., :1, :] @ whitener, self.scale)

    def line_search(self, point: Tensor, step: Tensor) -> Tensor | None:
        """Move each analysis to the highest of several points along its step. Return None if none of them rises."""
        target = self.target
        # Far away, the expansion in the cluster effects fails, and so do its digits.
        if target.clusters:
            step_length = torch.linalg.solve(target.start().scale, step[..., None]).abs().max()
            step = step / (step_length / MODE_TRUST_RADIUS).clamp(min=1)
        moved = point
        density = self.density
        for lengths in STEP_LENGTHS:
            candidates = point[:, None] + step[:, None] * step.new_tensor(lengths)[:, None]
            highest, index = self._densities(candidates).max(-1)
            chosen = candidates.take_along_dim(index[..., None, None], dim=-2)[..., 0, :]
            improved = highest > density
            moved = chosen.where(improved[..., None], moved)
            density = highest.maximum(density)
            if improved.all():
                break
        return None if torch.equal(moved, point) else moved

    def _densities(self, candidates: Tensor) -> Tensor:
        """Map [analyses, candidates, size] to log posteriors, [analyses, candidates]."""
        densities = self.target.log_prob(candidates)
        remainder = self.target.likelihood.remainder
        if remainder:  # far away, an approximation may promise too much
            parameters = self.target.parameters_at(candidates)
            densities = densities + remainder(parameters).clamp(max=0)
        return densities.nan_to_num(-torch.inf)

    def _whitener(self, curvature: Tensor) -> Tensor:
        """A stack takes Cholesky factors if it can, because many small eigendecompositions are slow."""
        if len(curvature) > 1:
            factor, faults = torch.linalg.cholesky_ex(curvature)
            if not faults.any() and factor.diagonal(dim1=-2, dim2=-1).min() > MIN_CURVATURE**0.5:
                return torch.linalg.solve_triangular(factor.mT, self.identity, upper=True)
        # With absolute values, the step still climbs where the posterior bends upwards.
        return map_eigenvalues(curvature, lambda values: values.abs().clamp(min=MIN_CURVATURE).rsqrt())

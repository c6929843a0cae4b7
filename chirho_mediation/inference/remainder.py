"""From draws under an approximate likelihood to draws under the whole one.

The draws are weighed by the remainder. Where the guide shows that the weights would be uneven, a quadratic fitted to
the remainder's gradients first moves into the approximation, and there are more draws to make up for the rest.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from math import ceil

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from chirho_mediation.inference.diagnostics import Sampled
from chirho_mediation.inference.importance import NEARLY_EXACT, PILOT, efficiency_of, resampled
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.marginal import SumLikelihood
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.model.node import Parameters
from chirho_mediation.numerics.quasi_random import antithetic
from chirho_mediation.numerics.tensor_least_squares import weighted_least_squares
from chirho_mediation.progress import tick

GOOD = 0.8  # the efficiency of the weights at which the approximation is left as it is
MIN_WORTH = 0.45  # what the weighed draws must be worth, as a share of those wanted
MAX_SURPLUS = 3  # how many times the draws wanted may be taken, to make up for uneven weights
SURPLUS_MARGIN = 1.6  # the guide's draws overstate the efficiency, since they lack the posterior's tails
GUIDE_PILOT = 100  # draws
MIN_REMAINDER_DRAWS = 400
FITTED_A_PARAMETER = 4  # draws, to fit a quadratic to
MAX_FLATTENING = 0.75  # of the curvature
MAX_DISTANCE = 3.5  # in posterior sds: hardly any of the draws that a quadratic was fitted to lie farther out


class _Quadratic(Likelihood):
    """Fitted to a remainder over some draws, and level beyond where they lie."""

    def __init__(self, target: Target, remainder: Callable[[Tensor], Tensor], points: Tensor) -> None:
        """`remainder` maps `points`, [draws, size], to [draws]."""
        size = points.shape[1]
        self.priors = target.priors
        self.cost = 0
        self.mean = points.mean(0)
        self.scale = torch.linalg.cholesky(points.T.cov().view(size, size))
        self.whitener = torch.linalg.inv(self.scale)
        fitted = points[: FITTED_A_PARAMETER * max(size, 16)]
        with torch.enable_grad():
            leaves = fitted.clone().requires_grad_()
            (gradients,) = torch.autograd.grad(remainder(leaves).sum(), leaves)
        gradients = gradients.nan_to_num(0, 0, 0) @ self.scale
        # Regressing the gradients on the whitened points gives the slope and the Hessian, averaged over the draws.
        design = pad((fitted - self.mean) @ self.whitener.T, (1, 0), value=1.0)
        coefficients, _ = weighted_least_squares(design.T, gradients.T, design.new_ones(len(design)))
        self.slope, hessian = coefficients.T.split([1, size])
        eigenvalues, self.directions = torch.linalg.eigh((hessian + hessian.T) / 2)
        self.eigenvalues = eigenvalues.clamp(max=MAX_FLATTENING)

    def __call__(self, parameters: Parameters) -> Tensor:
        points = torch.cat([prior.transform.inv(parameters[site]) for site, prior in self.priors.items()], -1)
        z = ((points - self.mean) @ self.whitener.T).clamp(-MAX_DISTANCE, MAX_DISTANCE)
        return z @ self.slope[0] + 0.5 * (z @ self.directions).square() @ self.eigenvalues

    @property
    def guide(self) -> Normal:
        """What it would make of the draws, if they were normal."""
        root = self.directions * (1 - self.eigenvalues).rsqrt()
        return Normal(self.mean + self.slope @ root @ root.T @ self.scale.T, (self.scale @ root)[None])


def sample_whole(
    target: Target,
    guide: Normal,
    draws: int,
    sample: Callable[[Target, Normal, int], Sampled],
    rng: np.random.Generator,
) -> Sampled:
    """`sample` gives checked draws of a target. There is one analysis."""
    remainder = target.likelihood.remainder
    size = guide.mean.shape[-1]
    wanted = max(draws, MIN_REMAINDER_DRAWS, FITTED_A_PARAMETER * size)
    assert remainder is not None

    def log_weights(taken: list[_Quadratic], points: Tensor) -> Tensor:
        parameters = target.parameters_at(points[None])
        tick()
        left_out = remainder(parameters) - sum(quadratic(parameters) for quadratic in taken)
        return left_out[0].nan_to_num(-1e300, neginf=-1e300)

    def pilot_of(normal: Normal, count: int) -> Tensor:
        return normal(
            normal.mean.new_tensor(rng.permutation(antithetic(rng.standard_normal((count // 2, size)))))
        )[0]

    def attempt(taken: list[_Quadratic], surplus: float) -> tuple[Sampled | None, Tensor]:
        """Return the weighed draws if they are worth enough, and the draws before weighing."""
        rough = replace(target, likelihood=SumLikelihood([target.likelihood, *taken]))
        (points,), (diagnostics,) = sample(rough, taken[-1].guide if taken else guide, ceil(surplus * wanted))
        weights = log_weights(taken, points[:PILOT])
        if efficiency_of(weights) >= NEARLY_EXACT:
            diagnostics = replace(diagnostics, effective=min(diagnostics.effective, draws))
            return Sampled(points[None, :draws], [diagnostics]), points
        weights = torch.cat([weights, *(log_weights(taken, chunk) for chunk in points[PILOT:].split(PILOT))])
        efficiency = efficiency_of(weights).item()
        if efficiency * surplus < MIN_WORTH:
            return None, points
        mean = points.mean(0)
        sd = points.std(0)
        kept = resampled((points - mean) / sd, weights.softmax(-1)[None], draws, rng)[0]
        # The variance that the weights add comes on top of the sampler's own.
        effective = 1 / (1 / diagnostics.effective + (1 / efficiency - 1) / len(points))
        diagnostics = replace(diagnostics, effective=min(effective, draws), resampled=True)
        return Sampled(mean + sd * kept, [diagnostics]), points

    taken = []
    pilot = pilot_of(guide, wanted)
    efficiency = efficiency_of(log_weights([], pilot[:GUIDE_PILOT])).item()
    if efficiency < GOOD:
        taken = [_Quadratic(target, partial(log_weights, []), pilot)]
        efficiency = efficiency_of(log_weights(taken, pilot_of(taken[0].guide, GUIDE_PILOT))).item()
    sampled, points = attempt(taken, np.clip(SURPLUS_MARGIN * MIN_WORTH / efficiency, 1, MAX_SURPLUS))
    if sampled is None:  # the posterior's own draws reach farther than the guide's
        sampled, _ = attempt([_Quadratic(target, partial(log_weights, []), points)], MAX_SURPLUS)
    return sampled or sample(
        replace(target, likelihood=SumLikelihood([target.likelihood, remainder])), guide, draws
    )

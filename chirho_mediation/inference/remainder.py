"""From draws under an approximate likelihood to draws under the whole one.

The draws are weighed by the remainder. If the weights are uneven, a quadratic fitted to the remainder's gradients moves
into the approximation, and they are drawn again. If no round is good, the best makes up for it with more draws.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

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
from chirho_mediation.numerics.tensor_least_squares import weighted_least_squares

ROUNDS = 3
GOOD = 0.65  # the efficiency of the weights at which a round is taken as it is
USABLE = 0.15  # the efficiency at which more draws can make up for it
MIN_REMAINDER_DRAWS = 400
MAX_FLATTENING = 0.75  # of the curvature, in one round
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
        fitted = points[: max(64, 2 * size)]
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
    count = max(draws, MIN_REMAINDER_DRAWS, 4 * guide.mean.shape[-1])
    assert remainder is not None

    def log_weights(taken: list[_Quadratic], points: Tensor) -> Tensor:
        parameters = target.constrain(points[None])[0]
        left_out = remainder(parameters) - sum(quadratic(parameters) for quadratic in taken)
        return left_out[0].nan_to_num(-1e300, neginf=-1e300)

    def attempt(
        taken: list[_Quadratic], count: int, min_efficiency: float
    ) -> tuple[Sampled | None, float, Tensor]:
        """Return the weighed draws if they are efficient enough, their efficiency, and the draws before weighing."""
        rough = replace(target, likelihood=SumLikelihood([target.likelihood, *taken]))
        (points,), (diagnostics,) = sample(rough, taken[-1].guide if taken else guide, count)
        weights = log_weights(taken, points[:PILOT])
        efficiency = efficiency_of(weights).item()
        if efficiency >= NEARLY_EXACT:
            diagnostics = replace(diagnostics, effective=min(diagnostics.effective, draws))
            return Sampled(points[None, :draws], [diagnostics]), 1.0, points
        if efficiency >= min_efficiency:
            others = [log_weights(taken, chunk) for chunk in points[PILOT:].split(PILOT)]
            weights = torch.cat([weights, *others])
            efficiency = efficiency_of(weights).item()
        if efficiency < min_efficiency:
            return None, efficiency, points
        mean = points.mean(0)
        sd = points.std(0)
        kept = resampled((points - mean) / sd, weights.softmax(-1)[None], draws, rng)[0]
        diagnostics = replace(
            diagnostics, effective=min(diagnostics.effective * efficiency, draws), resampled=True
        )
        return Sampled(mean + sd * kept, [diagnostics]), efficiency, points

    taken: list[_Quadratic] = []
    efficiencies: list[float] = []
    while len(taken) < ROUNDS and efficiencies == sorted(efficiencies):  # while the rounds improve
        sampled, efficiency, points = attempt(taken, count, GOOD)
        if sampled:
            return sampled
        efficiencies.append(efficiency)
        taken = [*taken, _Quadratic(target, partial(log_weights, taken), points)]
    if max(efficiencies) >= USABLE:
        sampled, _, _ = attempt(taken[: np.argmax(efficiencies)], 3 * count, USABLE)
        if sampled:
            return sampled
    return sample(replace(target, likelihood=SumLikelihood([target.likelihood, remainder])), guide, draws)

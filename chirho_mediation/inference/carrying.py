"""Carrying a checked posterior from one filled copy of a table to another.

Copies differ in few values, so their posteriors differ in place and scale, and hardly in shape. Each copy has its own
mode and Laplace covariance. What SVI and its check, or MCMC, found the first copy's posterior to have beyond its
Laplace approximation is carried over, and importance weights say whether it suits.
"""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from chirho_mediation.inference.diagnostics import Sampled
from chirho_mediation.inference.importance import MIN_EFFICIENCY, efficiency_of
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.mode import mode_near

PILOT_DRAWS = 32  # that are weighed, to see whether the first copy's shape suits another


class Shape:
    """A guide and checked draws, in the space that their Laplace approximation whitens."""

    def __init__(self, target: Target, mode: Normal, guide: Normal, sampled: Sampled) -> None:
        whitener = torch.linalg.inv(mode.scale)
        self.z = (sampled.points - mode.mean[:, None]) @ whitener.mT
        self.guide = Normal(((guide.mean - mode.mean)[:, None] @ whitener.mT)[:, 0], whitener @ guide.scale)
        self.log_density = target.log_prob(sampled.points[:, :PILOT_DRAWS])
        self.diagnostics = sampled.diagnostics

    def carried_to(self, target: Target, mode: Normal) -> tuple[Normal, Sampled]:
        """The diagnostics of an analysis whose posterior has another shape say that it has not passed."""
        points = mode(self.z)
        suits = _suit(target, points[:, :PILOT_DRAWS], self.log_density).tolist()
        diagnostics = [
            diagnostic if is_suited else replace(diagnostic, passed=False)
            for diagnostic, is_suited in zip(self.diagnostics, suits, strict=True)
        ]
        guide = Normal(mode(self.guide.mean[:, None])[:, 0], mode.scale @ self.guide.scale)
        return guide, Sampled(points, diagnostics)


def shifts_to(copies: Sequence[Target], first: Target, mode: Normal, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return how far each copy's mode lies from the `first` one's, [analyses, 1 + copies, size].

    Also mark the analyses whose `points`, moved by that, suit every copy.
    """
    pilot = points[:, :PILOT_DRAWS]
    log_density = first.log_prob(pilot)
    shifts = [mode_near(copy, mode).mean - mode.mean for copy in copies]
    suit = [
        _suit(copy, pilot + shift[:, None], log_density) for copy, shift in zip(copies, shifts, strict=True)
    ]
    return torch.stack([torch.zeros_like(mode.mean), *shifts], 1), torch.stack(suit).all(0)


def _suit(target: Target, pilot: Tensor, first_log_density: Tensor) -> Tensor:
    log_weights = (target.log_prob(pilot) - first_log_density).nan_to_num(-1e300, neginf=-1e300)
    return efficiency_of(log_weights) >= MIN_EFFICIENCY

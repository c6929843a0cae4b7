"""Likelihoods that never read a row again."""

import torch
from torch import Tensor

from chirho_mediation.families.normal import HALF_LOG_TAU
from chirho_mediation.likelihood.base import Likelihood, Thetas


class GaussianLikelihood(Likelihood):
    """`roots` holds each arm's triangular factor of [X 1 y], [..., arms, width + 2, width + 2]."""

    def __init__(self, site: str, roots: Tensor) -> None:
        self.site, self.cost, self.arms = site, roots.shape[-1], roots.shape[-3]
        self.rows = roots[..., -2].square().sum(-1)[..., None, :]
        self.x, self.y = roots[..., :-2].flatten(-3, -2).mT, roots[..., -1].flatten(-2)[..., None, :]

    def __call__(self, thetas: Thetas) -> Tensor:
        coefficients, log_sd = thetas[self.site][..., : -self.arms], thetas[self.site][..., -self.arms :]
        squares = (coefficients @ self.x - self.y).square().unflatten(-1, (self.arms, -1)).sum(-1)
        return -(0.5 * squares * (-2 * log_sd).exp() + self.rows * (log_sd + HALF_LOG_TAU)).sum(-1)


class Quadratic(Likelihood):
    """Another likelihood's expansion to second order.

    It stands for the complete rows of an equation that only models gaps. Such equations can have hundreds
    of parameters whose skewness barely touches the effects, and would fail the check of the whole fit.
    """

    def __init__(self, site: str, exact: Likelihood, scale: Tensor) -> None:
        self.site, self.exact, self.cost = site, exact, len(scale)
        self.scale, self.whiten = scale, torch.linalg.inv(scale)

    def adapt(self, thetas: Thetas) -> bool:
        self.centre, nudge = thetas[self.site], 1e-6
        with torch.enable_grad():
            nearby = torch.cat([self.centre, self.centre + nudge * self.scale.T]).requires_grad_()
            gradient = torch.autograd.grad(self.exact({self.site: nearby}).sum(), nearby)[0] @ self.scale
        curvature = (gradient[0] - gradient[1:]) / nudge
        values, vectors = torch.linalg.eigh((curvature + curvature.T) / 2)
        self.gradient, self.root = gradient[0], vectors * values.abs().sqrt()
        return True

    def __call__(self, thetas: Thetas) -> Tensor:
        z = (thetas[self.site] - self.centre) @ self.whiten.T
        return z @ self.gradient - 0.5 * (z @ self.root).square().sum(-1)

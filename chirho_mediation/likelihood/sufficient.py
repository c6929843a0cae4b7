"""Likelihoods that never read a row again."""

import torch
from torch import Tensor

from chirho_mediation.families.normal import HALF_LOG_TAU
from chirho_mediation.likelihood.base import Likelihood, Thetas


class GaussianLikelihood(Likelihood):
    """`root` is the triangular factor of [X y]."""

    def __init__(self, site: str, root: Tensor, rows: float) -> None:
        self.site, self.root, self.rows, self.cost = site, root, rows, root.shape[-1]

    def __call__(self, thetas: Thetas) -> Tensor:
        coefficients, log_sd = thetas[self.site][..., :-1], thetas[self.site][..., -1]
        residuals = coefficients @ self.root[..., :-1].mT - self.root[..., None, :, -1]
        return -0.5 * residuals.square().sum(-1) * (-2 * log_sd).exp() - self.rows * (log_sd + HALF_LOG_TAU)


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

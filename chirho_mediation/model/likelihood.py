"""Fused log-likelihoods: all the rows of an equation as one number for each particle.

Each maps `theta` [..., particles, size] to [..., particles]. Its data may have the same leading axes.
"""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from chirho_mediation.families.gaussian import HALF_LOG_TAU
from chirho_mediation.model.chunks import summed
from chirho_mediation.model.mechanism import Form


class Likelihood(ABC):
    cost: int  # about how many densities one particle takes

    @abstractmethod
    def __call__(self, theta: Tensor) -> Tensor: ...


class GaussianLikelihood(Likelihood):
    """From sufficient statistics: `root` is the triangular factor of [X y], so no row is read again."""

    def __init__(self, root: Tensor, rows: float) -> None:
        self.root, self.rows, self.cost = root, rows, root.shape[-1]

    def __call__(self, theta: Tensor) -> Tensor:
        coefficients, log_sd = theta[..., :-1], theta[..., -1]
        residuals = coefficients @ self.root[..., :-1].mT - self.root[..., None, :, -1]
        return -0.5 * residuals.square().sum(-1) * (-2 * log_sd).exp() - self.rows * (log_sd + HALF_LOG_TAU)


class RowLikelihood(Likelihood):
    """Row by row, for any family. `matrix` is [..., rows, width]; `y` and `counts` are [..., rows]."""

    def __init__(self, form: Form, matrix: Tensor, y: Tensor, counts: Tensor) -> None:
        self.form, self.matrix, self.y, self.counts = form, matrix, y, counts
        self.cost = y.shape[-1] * form.family.predictors

    def __call__(self, theta: Tensor) -> Tensor:
        return summed(self._part, theta, self.y.shape[-1], self.form.family.predictors)

    def _part(self, theta: Tensor, rows: slice) -> Tensor:
        coefficients, extra = self.form.split(theta)
        eta = torch.einsum("...kep,...np->...ken", coefficients, self.matrix[..., rows, :]).mT
        density = self.form.family.log_prob(eta, extra[..., None, :], self.y[..., None, rows])
        return (density @ self.counts[..., rows, None])[..., 0]

"""Log-likelihoods that are quadratic in the cluster effects, which integrate out in closed form.

Small matrices have their own axes first, so that each step of a factorisation is one operation on all clusters.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from chirho_mediation.inference.likelihood.layout import EffectLayout
from chirho_mediation.model.node import Parameters


def whiten(matrix: Tensor, right: Tensor) -> tuple[Tensor, Tensor]:
    """With L L' = `matrix`, [k, k, ...], return L^-1 `right`, [k, any, ...], and the log-determinant of L."""
    rows = []
    pivots = []
    for remaining in reversed(range(len(matrix))):
        column, matrix = matrix.split([1, remaining], 1)
        pivot, column = column.split([1, remaining])
        first, right = right.split([1, remaining])
        root = pivot.rsqrt()
        rows.append(first * root)
        pivots.append(root)
        if remaining:
            column = column * root
            matrix = matrix[1:].addcmul(column, column.transpose(0, 1), value=-1)
            right = right.addcmul(column, rows[-1], value=-1)
    return torch.cat(rows), -torch.cat(pivots).log().sum((0, 1))


def inverted(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Invert positive definite matrices, [k, k, ...], by Gauss-Jordan sweeps. Also return their log-determinants."""
    swept = matrix.clone(memory_format=torch.contiguous_format)
    pivots = []
    for number in range(len(swept)):
        column = swept[number].clone()
        pivot = column[number]
        row = column / pivot
        swept.addcmul_(column[:, None], row, value=-1)
        row[number] = pivot.reciprocal().neg_()
        swept[number] = row
        swept[:, number] = row
        pivots.append(pivot)
    return swept.neg_(), torch.stack(pivots).log_().sum(0)


class _NormalIntegral(torch.autograd.Function):
    """The log of the integral of exp(e'r - e'Pe / 2) over e, but for a constant, summed over the clusters.

    It takes P, [k, k, clusters, particles], and r, [k, clusters, particles]. The gradient is the first two moments
    of e, which cost a fifth of differentiating a factorisation.
    """

    @staticmethod
    def forward(context: Any, precision: Tensor, shift: Tensor) -> Tensor:
        covariance, log_determinant = inverted(precision)
        mean = (covariance * shift[:, None]).sum(0)
        context.save_for_backward(covariance.addcmul_(mean[:, None], mean), mean)
        return 0.5 * ((mean * shift).sum(0) - log_determinant).sum(0)

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, Tensor]:
        second_moments, mean = context.saved_tensors
        return second_moments * (-0.5 * upstream), mean * upstream


class Quadratic:
    """The sum over rows of e'Cf - e'He / 2, where e holds a row's effects and f some features of the parameters."""

    def __init__(self, layout: EffectLayout, features: int, like: Tensor) -> None:
        self.layout = layout
        inner = layout.inner
        slots = layout.slots
        clusters = layout.clusters
        self.inner = like.new_zeros(inner, inner, clusters)
        self.across = like.new_zeros(inner, slots, clusters)
        self.outer = like.new_zeros(layout.components, slots, slots)
        self.inner_shift = like.new_zeros(inner, features, clusters)
        self.outer_shift = like.new_zeros(layout.components, slots, features)

    def add(self, rows: Tensor, curvature: Tensor, cross: Tensor) -> None:
        """Add H, [entries, entries, rows], and C, [entries, features, rows], for these rows of the table."""
        layout = self.layout
        inner = self.layout.inner
        cluster = layout.cluster[rows]
        self.inner.index_add_(-1, cluster, curvature[:inner, :inner])
        self.inner_shift.index_add_(-1, cluster, cross[:inner])
        component = layout.component[cluster]
        slots = layout.slot[rows].T
        for entry, slot in enumerate(slots, inner):
            self.across.permute(1, 2, 0).index_put_(
                (slot, cluster), curvature[:inner, entry].T, accumulate=True
            )
            self.outer.index_put_((component, slot, slots), curvature[inner:, entry], accumulate=True)
            self.outer_shift.index_put_((component, slot), cross[entry].T, accumulate=True)


class Quadratics:
    """Several, each to be taken with a weight."""

    def __init__(self, parts: Sequence[Quadratic]) -> None:
        self.layout = parts[0].layout
        self.inner = torch.stack([part.inner for part in parts], -1)
        self.across = torch.stack([part.across for part in parts], -2)
        self.outer = torch.stack([part.outer for part in parts], -1)
        self.inner_shift = torch.cat([part.inner_shift.mT for part in parts], -1)
        self.outer_shift = torch.cat([part.outer_shift for part in parts], -1)

    def log_integral(self, weights: Tensor, features: Tensor, parameters: Parameters) -> Tensor:
        """Integrate the effects out under their prior. The arguments are those of `EffectPosterior`."""
        if self.layout.slots or not torch.is_grad_enabled():
            return EffectPosterior(self, weights, features, parameters).log_integral
        prior, _, log_volume = self.layout.precisions(parameters)
        precision = (self.inner @ weights.T).add_(prior.movedim(0, -1).contiguous()[:, :, None])
        return _NormalIntegral.apply(precision, self.inner_shift @ features.T) - log_volume


class EffectPosterior:
    """The normal distribution of the effects under a quadratic log-likelihood and their prior."""

    def __init__(
        self, quadratics: Quadratics, weights: Tensor, features: Tensor, parameters: Parameters
    ) -> None:
        """`weights` is [particles, parts]. `features` is [particles, features], and already weighted."""
        layout = quadratics.layout
        self.layout = layout
        prior, outer_prior, log_volume = layout.precisions(parameters)
        self.precision = weights @ quadratics.inner.mT + prior.movedim(0, -1)[..., None]
        right = (features @ quadratics.inner_shift.mT)[:, None]
        right = torch.cat([right, weights @ quadratics.across], 1) if layout.slots else right
        self.whitened, log_determinant = whiten(self.precision, right)
        by_cluster = 0.5 * self.whitened[:, 0].square().sum(0) - log_determinant
        self.log_integral = by_cluster.sum(-1) - log_volume
        self.outer_mean = weights.new_zeros(len(weights), layout.components, 0)
        if layout.slots:
            explained = self._by_component(self.whitened)
            precision = (
                (quadratics.outer @ weights.T).movedim(-1, 0) + outer_prior[:, None] - explained[..., 1:, 1:]
            )
            shift = (quadratics.outer_shift @ features.T).movedim(-1, 0) - explained[..., 1:, 0]
            factor, failed = torch.linalg.cholesky_ex(precision)
            self.outer_factor = factor.where(failed[..., None, None] == 0, torch.nan)
            white = torch.linalg.solve_triangular(self.outer_factor, shift[..., None], upper=False)
            self.outer_mean = self._outer(white)
            terms = 0.5 * white[..., 0].square() - self.outer_factor.diagonal(dim1=-2, dim2=-1).log()
            self.log_integral = self.log_integral + terms.sum((-2, -1))

    def inner(self, outer: Tensor) -> tuple[Tensor, Tensor]:
        """Given the outer effects, return the inner ones' mean, and R [inner, inner, ...] with R'R their covariance."""
        white = self.whitened[:, 0]
        if self.layout.slots:
            by_cluster = outer[:, self.layout.component].movedim(-1, 0)
            white = white - (self.whitened[:, 1:] * by_cluster).sum(1)
        eye = white.new_ones(len(white)).diag()[..., None, None]
        root = whiten(self.precision, eye)[0]
        return (root * white[:, None]).sum(0), root

    def draw(self, inner_noise: Tensor, outer_noise: Tensor) -> tuple[Tensor, Tensor]:
        """Map noise, [inner, particles, clusters] and [particles, components, slots], to effects of those shapes."""
        outer = self.outer_mean + self._outer(outer_noise[..., None]) if self.layout.slots else outer_noise
        mean, root = self.inner(outer)
        return mean + (root * inner_noise[:, None]).sum(0), outer

    def _outer(self, white: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(self.outer_factor.mT, white, upper=True)[..., 0]

    def _by_component(self, x: Tensor) -> Tensor:
        """Sum the outer products of [inner, any, particles, clusters] into [particles, components, any, any]."""
        if self.layout.components == 1:
            x = x.permute(2, 1, 0, 3).flatten(-2)
            return (x @ x.mT)[:, None]
        products = (x[:, :, None] * x[:, None]).sum(0)
        totals = x.new_zeros(*products.shape[:-1], self.layout.components)
        return totals.index_add(-1, self.layout.component, products).permute(2, 3, 0, 1)

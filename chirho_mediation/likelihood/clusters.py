"""Integrating out cluster effects, by adaptive Gauss-Hermite quadrature.

At a reference point, each cluster's likelihood is summed up as a normal in its effects, whose centre moves
linearly with the parameters. That places the nodes for any nearby parameters with no inner optimisation.
"""

from collections.abc import Sequence
from itertools import accumulate, product
from math import log

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from chirho_mediation.likelihood.base import Likelihood, Thetas
from chirho_mediation.likelihood.piece import Piece
from chirho_mediation.model.chunks import chunk_size, slices, summed
from chirho_mediation.model.regression import Regression

_ORDERS = (3, 5, 9, 15, 25)  # nodes for each effect
_MAX_NODES = 256
_TOLERANCE = 0.02  # in the log-likelihood's change over a generous step
_NUDGE = 1e-6


class Clustered(Likelihood):
    def __init__(self, mechanisms: Sequence[Regression], clusters: int) -> None:
        self.mechanisms, self.clusters = mechanisms, clusters
        self.ends = list(accumulate(mechanism.form.cluster_effects for mechanism in mechanisms))
        like = mechanisms[0].prior_mean
        self.nodes, self.log_weights = map(like.new_tensor, _rule(self.ends[-1], _ORDERS[0]))
        self.eye = torch.eye(self.ends[-1], dtype=like.dtype, device=like.device)
        self.modes = like.new_zeros(clusters, self.ends[-1])  # of the effects, in standard units
        self.pieces: Sequence[Piece] = ()

    @property
    def cost(self) -> int:  # type: ignore[override]
        return len(self.nodes) * sum(piece.cost for piece in self.pieces)

    def by_column(self, effects: Tensor) -> dict[str, Tensor]:
        parts = effects.tensor_split(self.ends[:-1], -1)
        return {mechanism.form.column: part for mechanism, part in zip(self.mechanisms, parts, strict=True)}

    def scale(self, thetas: Thetas) -> Tensor:
        """Return [particles, effects, effects]. Different equations' effects are independent."""
        rows = []
        for mechanism, end in zip(self.mechanisms, self.ends, strict=True):
            block = mechanism.form.cluster_scale(thetas[mechanism.site])
            rows.append(torch.nn.functional.pad(block, (end - block.shape[-1], self.ends[-1] - end)))
        return torch.cat(rows, -2)

    def __call__(self, thetas: Thetas) -> Tensor:
        width = self.cost // self.clusters + 1
        return summed(lambda some, which: self.by_cluster(some, which).sum(-1), thetas, self.clusters, width)

    def by_cluster(self, thetas: Thetas, which: slice) -> Tensor:
        """Return the marginal log-likelihood of some clusters, [particles, clusters]."""
        centre, spread, log_volume = self.conditional(thetas, which)
        standard = centre[:, None] + torch.einsum("kcij,nj->knci", spread, self.nodes)
        effects = torch.einsum("kij,kncj->knci", self.scale(thetas), standard)
        joint = self._given_effects(thetas, effects, which) - 0.5 * standard.square().sum(-1)
        return (joint + self.log_weights[:, None]).logsumexp(1) + log_volume

    def conditional(self, thetas: Thetas, which: slice) -> tuple[Tensor, Tensor, Tensor]:
        """Approximate the standardised effects given the data: mean, scale, and the scale's log-determinant."""
        scale = self.scale(thetas)
        moved = torch.cat([thetas[site] - self.reference[site] for site in self.reference], -1)
        pull = self.pull[which] + torch.einsum("kd,dci->kci", moved, self.pull_slope[:, which])
        precision = self.eye + torch.einsum("kia,cij,kjb->kcab", scale, self.information[which], scale)
        spread = _inverse_root(precision)
        whitened = (spread * torch.einsum("kia,kci->kca", scale, pull)[..., None]).sum(-2)
        return (
            (spread * whitened[..., None, :]).sum(-1),
            spread,
            spread.diagonal(dim1=-2, dim2=-1).log().sum(-1),
        )

    def summary(self) -> dict[str, np.ndarray]:
        """Return each column's standardised effects at the reference point, [mean and sd, clusters, effects]."""
        centre, spread, _ = self.conditional(self.reference, slice(0, self.clusters))
        return {
            name: x.cpu().numpy()
            for name, x in self.by_column(torch.cat([centre, spread.norm(dim=-1)])).items()
        }

    def adapt(self, thetas: Thetas) -> bool:
        self.reference, scale = dict(thetas), self.scale(thetas)[0]
        steps = _NUDGE * torch.cat([torch.zeros_like(self.eye[:1]), self.eye])[:, None]
        for _ in range(40):
            gradient = self._gradient(thetas, ((self.modes + steps) @ scale.T)[None])[0] @ scale
            curvature = ((gradient[0] - gradient[1:]) / _NUDGE).transpose(0, 1)
            values, vectors = torch.linalg.eigh((curvature + curvature.mT) / 2)
            information = (vectors * values.clamp(min=0)[:, None]) @ vectors.mT
            step = torch.linalg.solve(self.eye + information, gradient[0] - self.modes)
            if step.abs().max() < 1e-3:
                break
            self.modes = self.modes + step / step.norm(dim=-1, keepdim=True).clamp(min=1)
        inverse, effects = torch.linalg.inv(scale), self.modes @ scale.T
        self.information = inverse.T @ information @ inverse
        self.pull_slope, gradient = self._slopes(thetas, effects)
        self.pull = gradient + (self.information @ effects[..., None])[..., 0]
        self._choose_rule(thetas)
        return True

    def _choose_rule(self, thetas: Thetas) -> None:
        """Take the fewest nodes that more would not improve on. Small clusters with large effects need many."""
        pair = {site: theta.repeat(2, 1) for site, theta in thetas.items()}
        for mechanism in self.mechanisms:  # the extras and the log sds
            form = mechanism.form
            pair[mechanism.site][
                1, form.coefficients : form.coefficients + form.extras + form.cluster_effects
            ] += 0.1
        orders = [order for order in _ORDERS if order ** self.ends[-1] <= _MAX_NODES] or [_ORDERS[0]]
        last = None
        for order in orders:
            simpler = self.nodes, self.log_weights
            self.nodes, self.log_weights = map(self.eye.new_tensor, _rule(self.ends[-1], order))
            change = self(pair).diff().item()
            if last is not None and abs(change - last) < _TOLERANCE:
                self.nodes, self.log_weights = simpler
                return
            last = change

    def _slopes(self, thetas: Thetas, effects: Tensor) -> tuple[Tensor, Tensor]:
        """Return how the gradient in the effects moves with each parameter, and that gradient."""
        flat = torch.cat(list(thetas.values()), -1)
        nudges = _NUDGE * (flat[0].abs() + 1e-3 * flat.abs().max())
        nearby = torch.cat([flat, flat + nudges.diag_embed()])
        ends = list(accumulate(theta.shape[-1] for theta in thetas.values()))[:-1]
        gradients = []
        for some in slices(len(nearby), 16 * chunk_size(flat.device) * len(self.nodes) // self.cost):
            moved = dict(zip(thetas, nearby[some].tensor_split(ends, -1), strict=True))
            gradients.append(self._gradient(moved, effects.expand(some.stop - some.start, 1, -1, -1))[:, 0])
        gradient = torch.cat(gradients)
        return (gradient[1:] - gradient[0]) / nudges[:, None, None], gradient[0]

    def _gradient(self, thetas: Thetas, effects: Tensor) -> Tensor:
        with torch.enable_grad():
            effects = effects.clone().requires_grad_()
            return torch.autograd.grad(
                self._given_effects(thetas, effects, slice(0, self.clusters)).sum(), effects
            )[0]

    def _given_effects(self, thetas: Thetas, effects: Tensor, which: slice) -> Tensor:
        """Map effects [particles, nodes, clusters, effects] to log-likelihoods [particles, nodes, clusters]."""
        total = effects.new_zeros(effects.shape[:-1])
        thetas = {site: theta[:, None] for site, theta in thetas.items()}
        for piece in self.pieces:
            assert piece.rows.cluster is not None
            rows = slice(*np.searchsorted(piece.rows.cluster, [which.start, which.stop]).tolist())
            if rows.start < rows.stop:
                cluster = torch.as_tensor(piece.rows.cluster[rows] - which.start, device=effects.device)
                by_row = effects.mT.index_select(-1, cluster).mT
                density = piece.by_row(thetas, rows, self.by_column(by_row)) * piece.counts[rows]
                total = total.index_add(-1, cluster, density.expand(*total.shape[:2], -1))
        return total


def _inverse_root(precision: Tensor) -> Tensor:
    """Return upper triangular S with S S' the inverse."""
    if precision.shape[-1] == 1:
        return precision.rsqrt()
    eye = torch.eye(precision.shape[-1], dtype=precision.dtype, device=precision.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(precision).L.mT, eye, upper=True)


def _rule(dimensions: int, order: int) -> tuple[np.ndarray, np.ndarray]:
    """Return nodes for a standard normal, and log-weights that undo its density."""
    if order**dimensions <= _MAX_NODES:
        points, weights = np.polynomial.hermite_e.hermegauss(order)
        nodes = np.array(list(product(points, repeat=dimensions)))
        log_weights = np.array(list(product(np.log(weights / weights.sum()), repeat=dimensions))).sum(1)
    else:
        half = ndtri(qmc.Sobol(dimensions, rng=0).random_base2(int(np.log2(max(64, 4 * dimensions)))))
        half = np.linalg.qr(half).Q * np.sqrt(len(half))
        nodes, log_weights = np.vstack([half, -half]), np.full(2 * len(half), -log(2 * len(half)))
    return nodes, log_weights + 0.5 * (nodes**2).sum(1)

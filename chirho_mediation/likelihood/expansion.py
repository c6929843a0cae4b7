"""Rows whose log-likelihood is not quadratic in the cluster effects: its expansion, and the quadrature of the rest.

The derivatives are averaged over the effects' posterior, as in a Gaussian variational approximation. That leaves a
remainder which is small even for pairs of binary rows. It depends only on the effects that these rows read, so the
quadrature has that many dimensions, however many equations are correlated.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from scipy.special import ndtri
from scipy.stats import qmc
from torch import Tensor

from chirho_mediation.likelihood.by_row import RowLikelihood
from chirho_mediation.likelihood.frame import NUDGE, Frame
from chirho_mediation.likelihood.layout import Layout
from chirho_mediation.likelihood.quadratic import Quadratic, whiten
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.correlated import CorrelatedEquation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Parameters

ORDERS = (3, 5, 9, 15, 25)  # Gauss-Hermite nodes for each effect
MAX_NODES = 256
MAX_RISE = 10.0  # in the log-likelihood
Rule = tuple[np.ndarray, np.ndarray]  # nodes for a standard normal, [nodes, dimensions], and their weights


def entries_read(part: RowLikelihood, layout: Layout) -> set[int]:
    equations = [node.equation for node in part.nodes if isinstance(node.equation, FormulaEquation)]
    equations += [equation.mediator for equation in equations if isinstance(equation, CorrelatedEquation)]
    spans = ((layout.starts[terms.node], e.entries(terms)) for e in equations for terms in e.varying)
    return {start + entry for start, span in spans for entry in range(span.start, span.stop)}


def rules(dimensions: int) -> Iterator[Rule]:
    """Yield ever finer rules. The first has two nodes on each axis."""
    if not dimensions:
        yield np.zeros((1, 0)), np.ones(1)
        return
    axes = np.sqrt(dimensions) * np.eye(dimensions)
    yield np.vstack([axes, -axes]), np.full(2 * dimensions, 0.5 / dimensions)
    for order in (order for order in ORDERS if order**dimensions <= MAX_NODES):
        points, weights = np.polynomial.hermite_e.hermegauss(order)
        nodes, weights = (
            np.array(list(product(x, repeat=dimensions))) for x in (points, weights / weights.sum())
        )
        yield nodes, weights.prod(1)
    if ORDERS[0] ** dimensions > MAX_NODES:
        half = np.linalg.qr(ndtri(qmc.Sobol(dimensions, rng=0).random(64))).Q * 8
        yield np.vstack([half, -half]), np.full(128, 1 / 128)


class Expansion:
    def __init__(self, parts: Sequence[RowLikelihood], layout: Layout) -> None:
        self.parts, self.layout = parts, layout
        self.entries = sorted(set().union(*(entries_read(part, layout) for part in parts)))
        self.inner = [entry for entry in self.entries if entry < layout.inner]
        self.rule = next(rules(len(self.inner)))
        self.rows = [torch.as_tensor(part.patterns.example, device=layout.cluster.device) for part in parts]
        self.sites = {site for part in parts for node in part.nodes for site in node.priors}

    @property
    def cost(self) -> int:
        return len(self.rule[0]) * sum(part.cost for part in self.parts)

    def expand(
        self, frame: Frame, mean: Tensor, root: Tensor | None, outer: Tensor, in_parameters: bool
    ) -> Quadratic:
        """Expand around the effects' posterior at the frame's centre, which has one particle.

        The features are the coordinates on `axes` and then 1. Without `in_parameters` there are no axes.
        """
        self.axes = frame.axes_of(self.sites) if in_parameters else []
        layout, count, like = self.layout, len(self.entries), frame.centre
        typical = np.concatenate([np.exp(n.priors[n.equation.site("sd")].mean) for n in layout.latents])
        nudges = NUDGE * like.new_tensor(typical)
        # The particles are the centre, a nudge to each effect, and a nudge along each axis.
        of_effects = like.new_zeros(layout.entries, 1 + count + len(self.axes), 1)
        of_effects[self.entries, range(1, 1 + count), 0] = nudges[self.entries]
        x = like.new_zeros(of_effects.shape[1], len(frame))
        x[range(1 + count, len(x)), self.axes] = NUDGE
        nodes, weights = map(like.new_tensor, next(rules(len(self.inner) * (root is not None))))
        spread = self._at_nodes(torch.zeros_like(mean), root, nodes)
        found, slopes = Quadratic(layout, len(self.axes) + 1, like), torch.zeros_like(x)
        for part, some, rows in self._chunks(len(x) * len(nodes)):
            centre, offsets = layout.by_row(mean, outer, rows), layout.by_row(spread, 0 * outer, rows)
            with torch.enable_grad():
                effects, point = (centre + of_effects).requires_grad_(), x.clone().requires_grad_()
                density = part.by_row(
                    frame.parameters(point), some, layout.by_node(effects[:, None] + offsets)
                )
                total = (weights[:, None] * (density @ part.counts[some])).sum()
                gradient, slope = torch.autograd.grad(total, [effects, point])
            changes, slopes = gradient[:, 1:] - gradient[:, :1], slopes + slope
            curvature = like.new_zeros(layout.entries, layout.entries, len(rows))
            curvature[:, self.entries] = -changes[:, :count] / nudges[self.entries, None]
            curvature = (curvature + curvature.transpose(0, 1)) / 2
            shift = gradient[:, :1] + (curvature * centre[:, 0]).sum(1, keepdim=True)
            found.add(rows, curvature, torch.cat([changes[:, count:] / NUDGE, shift], 1))
        in_axes = (slopes[0] - slopes[1 + count :])[:, self.axes].nan_to_num() / NUDGE
        self.bends, self.directions = torch.linalg.eigh((in_axes + in_axes.T) / 2)
        self.quadratic = _concave(found, mean[:, 0])
        return found

    def features(self, x: Tensor) -> Tensor:
        return torch.nn.functional.pad(x[:, self.axes], (0, 1), value=1.0)

    def in_parameters(self, x: Tensor) -> Tensor:
        """The quadratic term in the parameters alone. Extra zeros can bend it upwards, which must not go on."""
        terms = -0.5 * self.bends * (x[:, self.axes] @ self.directions).square()
        return terms.where(self.bends > 0, MAX_RISE * (terms / MAX_RISE).tanh()).sum(-1)

    def rest(self, parameters: Parameters, x: Tensor, mean: Tensor, root: Tensor, outer: Tensor) -> Tensor:
        """Return the log of the posterior mean of the likelihood over its expansion in the effects, [particles]."""
        layout, quadratic, features = self.layout, self.quadratic, self.features(x)
        nodes, weights = map(x.new_tensor, self.rule)
        effects = self._at_nodes(mean, root, nodes)
        shift, shared = features @ quadratic.inner_shift, x.new_zeros(())
        if layout.slots:
            shift = shift - (quadratic.across[:, :, None] * outer[:, layout.component].movedim(-1, 0)).sum(1)
            pull = (quadratic.outer_shift @ features.T).movedim(-1, 0) - 0.5 * (
                quadratic.outer @ outer[..., None]
            )[..., 0]
            shared = (outer * pull).sum((-2, -1))
        total = weights.log()[:, None, None].expand(effects.shape[1:])
        for entry in self.inner:
            pull = sum(
                (-0.5 * quadratic.inner[entry, other] * effects[other] for other in self.inner), shift[entry]
            )
            total = total.addcmul(effects[entry], pull, value=-1)
        for part, some, rows in self._chunks(len(x) * len(nodes)):
            density = part.by_row(parameters, some, layout.by_node(layout.by_row(effects, outer, rows)))
            total = total.index_add(-1, layout.cluster[rows], density * part.counts[some])
        return total.logsumexp(0).sum(-1) - shared

    def _at_nodes(self, mean: Tensor, root: Tensor | None, nodes: Tensor) -> Tensor:
        """Return the inner effects, [inner, nodes, particles, clusters], of which only its own are spread out."""
        effects = mean[:, None].repeat(1, len(nodes), 1, 1)
        if root is not None and self.inner:
            own = root[:, self.inner]
            covariance = (own[:, :, None] * own[:, None]).sum(0)
            effects[self.inner] += torch.einsum("nj,jipc->inpc", nodes, whiten(covariance, covariance)[0])
        return effects

    def _chunks(self, copies: int) -> Iterator[tuple[RowLikelihood, slice, Tensor]]:
        for part, rows in zip(self.parts, self.rows, strict=True):
            for some in slices(len(rows), max(chunk_size(rows.device) // (copies * part.width), 16)):
                yield part, some, rows[some]


def _concave(quadratic: Quadratic, mean: Tensor) -> Quadratic:
    """Take out any upward bend, as extra zeros can give a cluster, and keep the gradient at the mean."""
    values, vectors = torch.linalg.eigh(quadratic.inner.movedim(-1, 0).nan_to_num())
    lift = ((vectors * (-values).clamp(min=0)[:, None]) @ vectors.mT).movedim(0, -1)
    quadratic.inner += lift
    quadratic.inner_shift[:, -1] += (lift * mean).sum(1)
    return quadratic

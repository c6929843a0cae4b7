"""Rows whose log-likelihood is not quadratic in the cluster effects: its expansion, and the quadrature of the rest.

The derivatives are averaged over the effects' posterior, as in a Gaussian variational approximation. That leaves a
remainder which is small even for pairs of binary rows. It depends only on the effects that these rows read, so the
quadrature has that many dimensions, however many equations are correlated.
"""

from collections.abc import Iterator, Sequence
from itertools import product

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.likelihood.by_row import RowLikelihood
from chirho_mediation.inference.likelihood.frame import Frame
from chirho_mediation.inference.likelihood.layout import EffectLayout
from chirho_mediation.inference.likelihood.quadratic import Quadratic, whiten
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.correlated import CorrelatedEquation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.node import Parameters
from chirho_mediation.numerics.curvature import FORWARD, eigh, map_eigenvalues
from chirho_mediation.numerics.quasi_random import SobolNormal, antithetic

ORDERS = (3, 5, 9, 15, 25)  # Gauss-Hermite nodes for each effect
MAX_NODES = 256
SOBOL_PAIRS = 64  # of nodes, where the effects are too many for any Gauss-Hermite rule
MAX_RISE = 10.0  # in the log-likelihood
Rule = tuple[np.ndarray, np.ndarray]  # nodes for a standard normal, [nodes, dimensions], and their weights


def entries_read(part: RowLikelihood, layout: EffectLayout) -> set[int]:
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
    yield antithetic(axes), np.full(2 * dimensions, 0.5 / dimensions)
    for order in ORDERS:
        if order**dimensions > MAX_NODES:
            break
        points, weights = np.polynomial.hermite_e.hermegauss(order)
        nodes = np.array(list(product(points, repeat=dimensions)))
        weights = np.array(list(product(weights / weights.sum(), repeat=dimensions)))
        yield nodes, weights.prod(1)
    if ORDERS[0] ** dimensions > MAX_NODES:
        noise = SobolNormal(dimensions, rng=0).draw(SOBOL_PAIRS)
        half = np.linalg.qr(noise).Q * np.sqrt(SOBOL_PAIRS)  # with exactly unit covariance
        yield antithetic(half), np.full(2 * SOBOL_PAIRS, 0.5 / SOBOL_PAIRS)


class Expansion:
    def __init__(self, parts: Sequence[RowLikelihood], layout: EffectLayout) -> None:
        self.parts = parts
        self.layout = layout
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

        `mean` is [inner, 1, clusters], `root` is [inner, inner, 1, clusters], and `outer` is [1, components, slots].
        The features are the coordinates on `axes` and then 1. Without `in_parameters` there are no axes.
        """
        self.axes = frame.axes_of(self.sites) if in_parameters else []
        layout = self.layout
        count = len(self.entries)
        like = frame.centre
        prior_sds = np.concatenate([np.exp(n.priors[n.equation.site("sd")].mean) for n in layout.latents])
        units = like.new_tensor(prior_sds[self.entries])
        effect_offsets, x = self._offsets(frame, units)
        first_rule = next(rules(0 if root is None else len(self.inner)))
        nodes, weights = map(like.new_tensor, first_rule)
        spread = self._at_nodes(torch.zeros_like(mean), root, nodes)
        quadratic = Quadratic(layout, len(self.axes) + 1, like)
        parameter_gradients = torch.zeros_like(x)
        for part, chunk, rows in self._chunks(len(x) * len(nodes)):
            centre = layout.by_row(mean, outer, rows)
            node_offsets = layout.by_row(spread, 0 * outer, rows)
            with torch.enable_grad():
                effects = (centre + effect_offsets).requires_grad_()
                point = x.clone().requires_grad_()
                at_nodes = layout.by_node(effects[:, None] + node_offsets)
                density = part.by_row(frame.parameters(point), chunk, at_nodes)
                total = (weights[:, None] * (density @ part.counts[chunk])).sum()
                effect_gradients, point_gradients = torch.autograd.grad(total, [effects, point])
            parameter_gradients = parameter_gradients + point_gradients
            slopes = FORWARD.slopes(effect_gradients, axis=1)  # [entries, directions, rows]
            curvature = like.new_zeros(layout.entries, layout.entries, len(rows))
            curvature[:, self.entries] = slopes[:, :count] / -units[:, None]
            curvature = (curvature + curvature.transpose(0, 1)) / 2
            shift = effect_gradients[:, :1] + (curvature * centre[:, 0]).sum(1, keepdim=True)
            quadratic.add(rows, curvature, torch.cat([slopes[:, count:], shift], 1))
        along_axes = torch.cat([parameter_gradients[:1], parameter_gradients[1 + count :]])[:, self.axes]
        self.curvatures, self.directions = eigh(FORWARD.curvature(along_axes).nan_to_num())
        self.quadratic = _concave(quadratic, mean[:, 0])
        return quadratic

    def features(self, x: Tensor) -> Tensor:
        """Map the frame's coordinates, [particles, size], to [particles, axes + 1]."""
        return torch.nn.functional.pad(x[:, self.axes], (0, 1), value=1.0)

    def in_parameters(self, x: Tensor) -> Tensor:
        """The quadratic term in the parameters alone. Extra zeros can bend it upwards, which must not go on."""
        terms = -0.5 * self.curvatures * (x[:, self.axes] @ self.directions).square()
        return terms.where(self.curvatures > 0, MAX_RISE * (terms / MAX_RISE).tanh()).sum(-1)

    def rest(self, parameters: Parameters, x: Tensor, mean: Tensor, root: Tensor, outer: Tensor) -> Tensor:
        """Return the log of the posterior mean of the likelihood over its expansion in the effects, [particles]."""
        layout = self.layout
        quadratic = self.quadratic
        features = self.features(x)
        nodes, weights = map(x.new_tensor, self.rule)
        effects = self._at_nodes(mean, root, nodes)
        shift = features @ quadratic.inner_shift
        shared = x.new_zeros(())
        if layout.slots:
            by_cluster = outer[:, layout.component].movedim(-1, 0)
            shift = shift - (quadratic.across[:, :, None] * by_cluster).sum(1)
            outer_shift = (quadratic.outer_shift @ features.T).movedim(-1, 0)
            coefficient = outer_shift - 0.5 * (quadratic.outer @ outer[..., None])[..., 0]
            shared = (outer * coefficient).sum((-2, -1))
        total = weights.log()[:, None, None].expand(effects.shape[1:])
        for entry in self.inner:
            terms = (-0.5 * quadratic.inner[entry, other] * effects[other] for other in self.inner)
            coefficient = sum(terms, shift[entry])
            total = total.addcmul(effects[entry], coefficient, value=-1)
        for part, chunk, rows in self._chunks(len(x) * len(nodes)):
            density = part.by_row(parameters, chunk, layout.by_node(layout.by_row(effects, outer, rows)))
            total = total.index_add(-1, layout.cluster[rows], density * part.counts[chunk])
        return total.logsumexp(0).sum(-1) - shared

    def _offsets(self, frame: Frame, units: Tensor) -> tuple[Tensor, Tensor]:
        """The particles are the centre, a nudge to each effect in its `units`, and a nudge along each axis.

        Return their offsets in the effects, [entries, particles, 1], and in the frame, [particles, size].
        """
        count = len(self.entries)
        entries = self.layout.entries
        directions = units.new_zeros(count + len(self.axes), entries + len(frame))
        directions[range(count), self.entries] = units
        directions[range(count, len(directions)), [entries + axis for axis in self.axes]] = 1.0
        offsets = FORWARD.offsets(directions)
        return offsets[:, :entries].T.contiguous()[..., None], offsets[:, entries:].contiguous()

    def _at_nodes(self, mean: Tensor, root: Tensor | None, nodes: Tensor) -> Tensor:
        """Return the inner effects, [inner, nodes, particles, clusters], of which only its own are spread out."""
        effects = mean[:, None].repeat(1, len(nodes), 1, 1)
        if root is not None and self.inner:
            inner_root = root[:, self.inner]
            covariance = (inner_root[:, :, None] * inner_root[:, None]).sum(0)
            effects[self.inner] += torch.einsum("nj,jipc->inpc", nodes, whiten(covariance, covariance)[0])
        return effects

    def _chunks(self, copies: int) -> Iterator[tuple[RowLikelihood, slice, Tensor]]:
        for part, rows in zip(self.parts, self.rows, strict=True):
            rows_at_once = max(chunk_size(rows.device) // (copies * part.width), 16)
            for chunk in slices(len(rows), rows_at_once):
                yield part, chunk, rows[chunk]


def _concave(quadratic: Quadratic, mean: Tensor) -> Quadratic:
    """Take out any upward bend, as extra zeros can give a cluster, and keep the gradient at the mean."""
    by_cluster = quadratic.inner.movedim(-1, 0).nan_to_num()
    lift = map_eigenvalues(by_cluster, lambda values: (-values).clamp(min=0)).movedim(0, -1)
    quadratic.inner += lift
    quadratic.inner_shift[:, -1] += (lift * mean).sum(1)
    return quadratic

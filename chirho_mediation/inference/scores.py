"""Each sampling unit's score, by central differences in the space that a guide whitens.

`nearby` holds the centre nudged up each direction, and then down each: [analyses, 2 x size, size].
"""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.dataset import ALL
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.stack import Stack
from chirho_mediation.numerics.curvature import CENTRAL
from chirho_mediation.study.clusters import is_nested


class _NoRows(Likelihood):
    def __call__(self, parameters: Parameters) -> Tensor:
        return next(iter(parameters.values())).new_zeros(1)


def nearby_points(guide: Normal) -> Tensor:
    eye = guide.mean.new_ones(guide.mean.shape[-1]).diag()
    return guide(CENTRAL.offsets(eye))


def places_of(target: Target, name: str) -> list[int]:
    """Where an equation's parameters are in a point. With cluster effects, only the coefficients have units' scores."""
    node = target.model.nodes[name]
    sites = [node.equation.site("coefficients")] if node.equation.cluster_nodes else node.priors
    owners = (site for site, prior in target.priors.items() for _ in range(prior.size))
    return [place for place, site in enumerate(owners) if site in sites]


def prior_precision(target: Target, nearby: Tensor, guide: Normal) -> Tensor:
    """Return [analyses, size, size]."""
    if target.normal_prior is not None:
        root = target.normal_prior.whitener @ guide.scale
        return root.mT @ root
    gradients = target.with_gradient(nearby, _NoRows())[1]
    return CENTRAL.curvature(gradients @ guide.scale)


def unit_scores(target: Target, nearby: Tensor, bootstrap: Bootstrap, weights: Tensor) -> Tensor:
    """Return [analyses, units, size], for each row's weight, [1 or analyses, rows]."""
    if isinstance(target.data, Stack):
        return _of_stack(target, nearby, bootstrap, weights)
    return nearby.new_tensor(_of_patterns(target, nearby, bootstrap, weights.cpu().numpy()))


def _of_stack(target: Target, nearby: Tensor, bootstrap: Bootstrap, weights: Tensor) -> Tensor:
    analyses, _, size = nearby.shape
    parameters = target.parameters_at(nearby)
    (part,) = target.complete
    assert part.weights is not None
    weights = (weights[:, None] * (part.weights > 0)).expand(analyses, -1, -1)
    scores = nearby.new_zeros(analyses, size, len(bootstrap.mass))
    unit = torch.as_tensor(bootstrap.unit, device=nearby.device)
    for chunk in slices(analyses, chunk_size(nearby.device) // (2 * size * part.cost)):
        chunk_parameters = {site: x[chunk, :, None] for site, x in parameters.items()}
        densities = part.nodes[0].log_prob(chunk_parameters, part.values.part(ALL, {}, chunk))
        scores[chunk].index_add_(-1, unit, CENTRAL.slopes(densities, axis=1) * weights[chunk])
    return scores.mT


def _of_patterns(target: Target, nearby: Tensor, bootstrap: Bootstrap, weights: np.ndarray) -> np.ndarray:
    """Equal rows have equal scores, so score each pattern once, and share that out among the units."""
    analyses, _, size = nearby.shape
    parameters = target.parameters_at(nearby)
    sampling = target.data.sampling
    units = len(bootstrap.mass)
    scores = np.zeros((analyses, units, size))
    effects = _effects(target, {site: x[0] for site, x in parameters.items()})
    for part in target.by_row:
        patterns = part.patterns
        row_weights = weights
        if part.nodes[0].equation.per_cluster and sampling.clusters is not None:
            row_weights = weights / np.bincount(sampling.clusters)[sampling.clusters]
        cells = (bootstrap.unit[patterns.members], patterns.pattern)
        shares = [sparse.csc_array((w[patterns.members], cells), (units, len(patterns))) for w in row_weights]
        for chunk in slices(len(patterns), 4 * chunk_size(nearby.device) // (analyses * size * part.width)):
            row_effects = {name: x[:, index[patterns.example[chunk]]] for name, (x, index) in effects.items()}
            densities = part.by_row(parameters, chunk, row_effects)
            slopes = CENTRAL.slopes(densities, axis=1).mT.cpu().numpy()
            scores += np.stack(
                [shares[number % len(shares)][:, chunk] @ x for number, x in enumerate(slopes)]
            )
    return scores


def _effects(target: Target, parameters: Parameters) -> dict[str, tuple[Tensor, np.ndarray]]:
    """Return each node's cluster effects, [particles or 1, clusters, effects], and each row's cluster.

    With a unit's own effects held at their modes, its rows' scores for the coefficients add up to its score. Effects
    that several units share must follow the parameters, or a row would seem to tell what only their clusters can.
    """
    clusters = target.clusters
    sampling = target.data.sampling
    if not clusters or sampling.clusters is None:
        return {}
    centre = {site: x.mean(0, keepdim=True) for site, x in parameters.items()}
    at_centre = clusters.draw(centre, None)
    effects = {}
    for latent in clusters.layout.latents:
        name = latent.equation.name
        index = sampling.groupings[latent.equation.grouping]
        is_own = is_nested(index, sampling.clusters)
        standardised = at_centre if is_own else clusters.draw(parameters, None)
        effects[name] = standardised[name] @ latent.scale(centre if is_own else parameters).mT, index
    return effects

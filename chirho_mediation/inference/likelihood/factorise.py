"""Splitting a model's posterior into independent targets, each with the cheapest likelihood that is right for it."""

from collections.abc import Iterable, Mapping

import numpy as np
from torch import Tensor

from chirho_mediation.inference.likelihood.by_row import RowLikelihood
from chirho_mediation.inference.likelihood.cluster_integral import ClusterLikelihood
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.incomplete_rows import IncompleteRows, latent_rows
from chirho_mediation.inference.likelihood.joined_noise import Partners, joined_partners, with_partner_sites
from chirho_mediation.inference.likelihood.latent_block import ROW, LatentBlock, Proposer
from chirho_mediation.inference.likelihood.marginal import MarginalLikelihood, SumLikelihood
from chirho_mediation.inference.likelihood.normal_rows import ResidualProduct, residual_products
from chirho_mediation.inference.likelihood.sufficient import (
    CorrelatedNormalLikelihood,
    NormalLikelihood,
)
from chirho_mediation.inference.likelihood.target import Target
from chirho_mediation.model.cluster_effects import ClusterEffects
from chirho_mediation.model.correlated import Correlated
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.node import Node
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.stack import Stack
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.sets import connected


def factorise(model: StructuralModel, data: Dataset, seed: int) -> list[Target]:
    """Nodes are tied together by the parameters that they share, and by the gaps and latent nodes that they read."""
    joined = joined_partners(model)
    model = with_partner_sites(model, joined)
    nodes = [node for name, node in model.nodes.items() if name not in model.moving_means]
    if model.latent:
        nodes, data = _with_block(model, nodes, data, joined)
    latent = latent_rows([node for node in nodes if node.equation.name in data.values], data)
    unseen = latent.keys() | model.nodes.keys() - data.values.keys()

    def ties(node: Node) -> set[str]:
        return {*node.priors, *unseen.intersection((node.equation.name, *node.equation.inputs))}

    return [_target(model, group, latent, data, seed) for group in connected(nodes, ties)]


def of_analyses(target: Target, index: Tensor) -> Target:
    """The same target for some of a stack's analyses."""
    assert isinstance(target.data, Stack)
    nodes = [target.model.nodes[name] for name in target.nodes]
    return on_complete_rows(target.model, nodes, target.data.of_analyses(index))


def _with_block(
    model: StructuralModel, nodes: list[Node], data: Dataset, joined: Mapping[str, Partners]
) -> tuple[list[Node], Dataset]:
    """Put one node in place of all that touch a continuous latent variable. One with levels is a gap in every row."""
    summed = [name for name in model.latent if model.nodes[name].equation.support]
    data = data.with_values(
        {ROW: np.arange(data.rows, dtype=float), **dict.fromkeys(summed, np.full(data.rows, np.nan))}
    )
    latent = [name for name in model.latent if name not in summed]
    incomplete = {*latent_rows(nodes, data), *(name for name in joined if data.gaps[name].any())}
    members = [
        node
        for node in nodes
        if node.equation.name in joined or set(node.equation.columns).intersection(latent)
    ]
    kept = [
        Proposer(node) if node in members else node
        for node in nodes
        if node not in members or node.equation.name in incomplete
    ]
    if latent:
        kept.append(LatentBlock(members, latent, data, incomplete, joined))
    return kept, data


def _target(
    model: StructuralModel, nodes: list[Node], latent: Mapping[str, np.ndarray], data: Dataset, seed: int
) -> Target:
    names = _names(model, nodes)
    clusters = [node for node in nodes if isinstance(node, ClusterEffects)]
    latent = {name: rows for name, rows in latent.items() if name in names}
    nodes = [n for n in nodes if n not in clusters]
    if not latent and not clusters:
        return on_complete_rows(model, nodes, data)
    scored = [node for node in nodes if not isinstance(node, Proposer)]
    groups = connected(scored, lambda node: set(node.priors))
    targets = [on_complete_rows(model, group, data) for group in groups]
    simpler = [target for target in targets if target.complete]
    plain: list[Likelihood] = []
    clustered: list[RowLikelihood] = []
    normal: list[ResidualProduct] = []
    for target in simpler:
        equations = [model.nodes[name].equation for name in target.nodes]
        if not any(equation.cluster_nodes for equation in equations):
            plain.append(target.likelihood)
            continue
        for rows in target.complete:
            (node,) = rows.nodes
            sufficient = _from_sufficient_statistics(node, data)
            if sufficient and isinstance(node, Regression):
                plain.append(sufficient)
                normal += residual_products(node)
            else:
                clustered.append(rows)
    likelihood = MarginalLikelihood(
        plain,
        clustered,
        IncompleteRows(nodes, latent, data, seed) if latent else None,
        ClusterLikelihood(clusters, normal, nodes, data) if clusters else None,
        data.sampling.groupings,
    )
    complete = [rows for target in simpler for rows in target.complete]
    return Target(model, names, data, likelihood, 1, complete, simpler)


def on_complete_rows(model: StructuralModel, nodes: list[Node], data: Dataset) -> Target:
    """The nodes share their parameters. Any cluster effects are left out."""
    seen = [node for node in nodes if len(data.complete(node.equation)[0])]
    complete = [RowLikelihood.of_complete_rows(node, data) for node in seen]
    parts = [
        _from_sufficient_statistics(node, data) or rows for node, rows in zip(seen, complete, strict=True)
    ]
    analyses = max(data.analyses, *(len(node.rho) if isinstance(node, Correlated) else 1 for node in nodes))
    return Target(
        model,
        _names(model, nodes),
        data,
        parts[0] if len(parts) == 1 else SumLikelihood(parts),
        analyses,
        complete,
    )


def _from_sufficient_statistics(node: Node, data: Dataset) -> Likelihood | None:
    if not (isinstance(node, Regression) and node.equation.traits.normal):
        return None
    if not isinstance(node, Correlated):
        return NormalLikelihood(node.equation, data)
    mediator = node.equation.mediator
    if mediator.traits.normal and not mediator.point_masses:
        return CorrelatedNormalLikelihood(node, data)
    return None


def _names(model: StructuralModel, nodes: Iterable[Node]) -> tuple[str, ...]:
    """In the model's order."""
    names = {
        name
        for node in nodes
        for name in (node.members if isinstance(node, LatentBlock) else [node.equation.name])
    }
    return tuple(name for name in model.nodes if name in names)

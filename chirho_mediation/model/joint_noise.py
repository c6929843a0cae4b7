"""The correlation between the noises of mediators that stand side by side."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import torch

from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.node import Node
from chirho_mediation.model.regression import Regression

SHRINKAGE = 1e-6  # towards independence, so that the matrix stays positive definite


def with_correlated_noise(nodes: Sequence[Node], mediators: Collection[str], data: Dataset) -> list[Node]:
    """Give each normal mediator the correlations of its least-squares residuals with those of the earlier ones."""
    own = [
        node
        for node in nodes
        if isinstance(node, Regression)
        and node.equation.name in mediators
        and node.equation.traits.normal
        and not node.equation.point_masses
    ]
    if len(own) < 2:
        return list(nodes)
    residuals = np.array([_residuals(node, data) for node in own])
    covariance = np.cov(residuals, aweights=data.sampling.weights)
    correlations = (1 - SHRINKAGE) * covariance / np.sqrt(np.outer(*[np.diag(covariance)] * 2))
    changed: dict[Node, Node] = {
        node: Regression(replace(node.equation, correlations=(*row[:number].tolist(), 1.0)), node.priors)
        for number, (node, row) in enumerate(zip(own, correlations, strict=True))
    }
    return [changed.get(node, node) for node in nodes]


def _residuals(node: Regression, data: Dataset) -> np.ndarray:
    patterns, values = data.complete(node.equation)
    first = {
        site: p.transform(torch.as_tensor(p.first, device=data.device))[None]
        for site, p in node.priors.items()
    }
    noise = node.forward(first, values).noise_range(values[node.equation.name])[0]
    return noise.cpu().numpy().ravel()[patterns.pattern]

"""The likelihood of several sites together, with their gaps and cluster effects integrated out."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import add

import numpy as np
from torch import Tensor

from chirho_mediation.inference.likelihood.by_row import RowLikelihood
from chirho_mediation.inference.likelihood.cluster_integral import ClusterLikelihood
from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.inference.likelihood.incomplete_rows import IncompleteRows
from chirho_mediation.model.node import Parameters


class SumLikelihood(Likelihood):
    def __init__(self, parts: Sequence[Likelihood]) -> None:
        self.parts = parts
        self.cost = sum(part.cost for part in parts)

    def __call__(self, parameters: Parameters) -> Tensor:
        return reduce(add, (part(parameters) for part in self.parts))

    def adapt(self, parameters: Parameters) -> bool:
        has_nodes = [part.adapt(parameters) for part in self.parts]  # a list, so that every one adapts
        return any(has_nodes)

    def minibatch(self, number: int, count: int) -> "SumLikelihood":
        return SumLikelihood([part.minibatch(number, count) for part in self.parts])


class MarginalLikelihood(Likelihood):
    """`plain` parts read no cluster effects. The `clustered` ones may. Only a model without any has incomplete rows.

    Its integration nodes are placed for one analysis, so the analyses' axis has length 1.
    """

    def __init__(
        self,
        plain: Sequence[Likelihood],
        clustered: Sequence[RowLikelihood],
        incomplete: IncompleteRows | None,
        clusters: ClusterLikelihood | None,
        groupings: Mapping[str, np.ndarray],
    ) -> None:
        self.plain = plain
        self.clustered = clustered
        self.incomplete = incomplete
        self.clusters = clusters
        self.groupings = groupings
        self.completed: list[RowLikelihood] = []
        self.gradient_correction: dict[str, Tensor] = {}

    @property
    def parts(self) -> list[Likelihood]:
        rows = [part for part in self.clustered if not _reads_effects(part)]
        parts = [*self.plain, *rows, *self.completed]
        return [*parts, self.clusters] if self.clusters else parts

    @property
    def cost(self) -> int:  # type: ignore[override]
        return sum(part.cost for part in self.parts)

    @property
    def cluster_modes(self) -> dict[str, Tensor]:
        """The likeliest standardised effects of each row's clusters, [rows, effects], by node."""
        if not self.clusters:
            return {}
        modes = self.clusters.modes()
        equations = (latent.equation for latent in self.clusters.layout.latents)
        return {e.name: modes[e.name][self.groupings[e.grouping]] for e in equations}

    @property
    def remainder(self) -> Likelihood | None:
        remainder = self.clusters.remainder if self.clusters else None
        return MarginalLikelihood([remainder], (), None, None, {}) if remainder else None

    def __call__(self, parameters: Parameters) -> Tensor:
        parameters = {site: x.squeeze(0) for site, x in parameters.items()}
        # The few completions that are kept get the curvature right; this puts their slope right too.
        slopes = [
            (parameters[site] - self.reference[site]) @ x[0] for site, x in self.gradient_correction.items()
        ]
        return reduce(add, [part(parameters) for part in self.parts] + slopes)[None]

    def adapt(self, parameters: Parameters) -> bool:
        parameters = {site: x.squeeze(0) for site, x in parameters.items()}
        self.reference = parameters
        has_nodes = [part.adapt(parameters) for part in self.plain]
        if self.incomplete and not (self.incomplete.is_exact and self.completed):
            self.completed, correction = self.incomplete.complete(parameters)
            self.gradient_correction = {} if self.incomplete.is_exact else correction
        if self.clusters:
            self.clusters.adapt_to(list(filter(_reads_effects, self.clustered)), parameters)
        return any(has_nodes) or bool(self.clusters or self.gradient_correction)


def _reads_effects(part: RowLikelihood) -> bool:
    return any(node.equation.cluster_nodes for node in part.nodes)

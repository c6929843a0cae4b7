"""The likelihood of rows that have the same shape, summed a chunk at a time."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from chirho_mediation.inference.likelihood.handler import Likelihood
from chirho_mediation.model.chunks import by_analyses, summed
from chirho_mediation.model.dataset import ALL, Dataset, Observed, Patterns
from chirho_mediation.model.node import Node, Parameters
from chirho_mediation.model.stack import Stack
from chirho_mediation.model.transforms import Values


@dataclass(frozen=True, eq=False)
class RowLikelihood(Likelihood):
    """Complete rows or, with `log_weights`, rows that are each a weighted set of ways to fill their gaps."""

    nodes: Sequence[Node]
    patterns: Patterns
    values: Observed  # [..., rows x completions]
    masks: Mapping[str, Tensor] = field(default_factory=dict)  # [rows], for the nodes that count in only some
    log_weights: Tensor | None = None  # [rows, completions]
    filled: Values = field(default_factory=dict)  # [rows, completions], NaN where not filled
    stride: tuple[int, int] = (0, 1)  # a minibatch takes every so many rows, from some first one
    weights: Tensor | None = None  # in a stack, each analysis's own counts, [1 or analyses, 1, rows]

    @classmethod
    def of_complete_rows(cls, node: Node, data: Dataset) -> "RowLikelihood":
        weights = data.counts(node.equation) if isinstance(data, Stack) else None
        return cls([node], *data.complete(node.equation), weights=weights)

    @property
    def completions(self) -> int:
        return 1 if self.log_weights is None else self.log_weights.shape[-1]

    @cached_property
    def width(self) -> int:
        return self.completions * sum(node.equation.width for node in self.nodes)

    @cached_property
    def cost(self) -> int:  # type: ignore[override]
        return len(self.patterns) * self.completions * sum(node.equation.cost for node in self.nodes)

    @cached_property
    def counts(self) -> Tensor:
        return torch.as_tensor(self.patterns.counts, device=next(iter(self.values.values())).device)

    def by_completion(self, parameters: Parameters, rows: slice, effects: Values) -> Tensor:
        """Return each completion's log-density and weight, [..., particles, rows, completions].

        `effects` are the cluster effects of those rows, [..., particles, rows, effects].
        """
        count = self.completions
        parts = [] if self.log_weights is None else [self.log_weights[rows]]
        if count == 1:
            values = self.values.part(rows, effects)
        else:
            effects = {name: x.repeat_interleave(count, -2) for name, x in effects.items()}
            values = self.values.part(slice(rows.start * count, rows.stop * count), effects)
        parameters = {site: x[..., None, :] for site, x in parameters.items()}
        for node in self.nodes:
            density = node.log_prob(parameters, values).unflatten(-1, (-1, count))
            mask = self.masks.get(node.equation.name)
            parts.append(density if mask is None else density.where(mask[rows, None], 0.0))
        return reduce(add, parts)

    def by_row(self, parameters: Parameters, rows: slice, effects: Values) -> Tensor:
        """Return each row's log-density, summed over its completions, [..., particles, rows]."""
        densities = self.by_completion(parameters, rows, effects)
        return densities.squeeze(-1) if self.completions == 1 else densities.logsumexp(-1)

    def __call__(self, parameters: Parameters) -> Tensor:
        first, step = self.stride
        parameters = {site: parameters[site] for node in self.nodes for site in node.priors}

        def total(particles: Parameters, chunk: slice) -> Tensor:
            rows = slice(first + step * chunk.start, first + step * chunk.stop, step)
            return self.by_row(particles, rows, {}) @ (step * self.counts[rows])

        if self.weights is not None:
            return by_analyses(self._of_analyses, parameters, self.cost)
        return summed(total, parameters, len(range(first, len(self.patterns), step)), self.width)

    def _of_analyses(self, parameters: Parameters, analyses: slice) -> Tensor:
        """Map some analyses' parameters, [analyses, particles, size], to [analyses, particles]."""
        assert self.weights is not None
        values = self.values.part(ALL, analyses=analyses)
        counts = self.weights[analyses if len(self.weights) > 1 else ALL]
        (node,) = self.nodes
        parameters = {site: x[..., None, :] for site, x in parameters.items()}
        return (node.log_prob(parameters, values) @ counts.mT)[..., 0]

    def adapt(self, parameters: Parameters) -> bool:
        has_nodes = [node.adapt(parameters) for node in self.nodes]  # a list, so that every one adapts
        return any(has_nodes)

    def minibatch(self, number: int, count: int) -> "RowLikelihood":
        if self.completions == 1 and len(self.patterns) >= count:
            return replace(self, stride=(number, count))
        return self

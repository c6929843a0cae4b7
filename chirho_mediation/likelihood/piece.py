"""Rows whose likelihood has the same shape, and their sum."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, reduce
from operator import add

import torch
from torch import Tensor

from chirho_mediation.likelihood.base import Likelihood, Thetas
from chirho_mediation.model.chunks import summed
from chirho_mediation.model.mechanism import Mechanism, Observations
from chirho_mediation.model.rows import Rows

Effects = Mapping[str, Tensor]  # by column, the cluster effects of some rows, [..., particles, rows, effects]


@dataclass(frozen=True, eq=False)
class Term:
    mechanism: Mechanism
    observations: Observations
    applies: Tensor | None = None  # [rows]: where it counts, if not everywhere


@dataclass(frozen=True, eq=False)
class Piece(Likelihood):
    """Complete rows or, with `log_weights`, rows that are each a weighted set of ways to fill their gaps."""

    terms: Sequence[Term]
    rows: Rows
    log_weights: Tensor | None = None  # [rows, completions]
    filled: Mapping[str, Tensor] = field(default_factory=dict)  # [rows, completions], NaN where not filled

    @property
    def completions(self) -> int:
        return 1 if self.log_weights is None else self.log_weights.shape[-1]

    @cached_property
    def width(self) -> int:
        return self.completions * sum(term.mechanism.form.predictors for term in self.terms)

    @cached_property
    def cost(self) -> int:  # type: ignore[override]
        return len(self.rows) * self.width

    @cached_property
    def counts(self) -> Tensor:
        return torch.tensor(self.rows.counts, device=self.terms[0].mechanism.blind.device)

    def by_completion(self, thetas: Thetas, rows: slice, effects: Effects) -> Tensor:
        """Return each completion's log-density and weight, [..., particles, rows, completions]."""
        count, parts = self.completions, [] if self.log_weights is None else [self.log_weights[rows]]
        for term in self.terms:
            own = effects.get(term.mechanism.form.column)
            own = own if own is None or count == 1 else own.repeat_interleave(count, -2)
            flat = slice(rows.start * count, rows.stop * count)
            density = term.observations.log_prob(thetas[term.mechanism.site], flat, own).unflatten(
                -1, (-1, count)
            )
            parts.append(density if term.applies is None else density.where(term.applies[rows, None], 0.0))
        return reduce(add, parts)

    def by_row(self, thetas: Thetas, rows: slice, effects: Effects) -> Tensor:
        densities = self.by_completion(thetas, rows, effects)
        return densities.squeeze(-1) if self.completions == 1 else densities.logsumexp(-1)

    def __call__(self, thetas: Thetas) -> Tensor:
        own = {term.mechanism.site: thetas[term.mechanism.site] for term in self.terms}
        return summed(
            lambda some, rows: self.by_row(some, rows, {}) @ self.counts[rows],
            own,
            len(self.rows),
            self.width,
        )

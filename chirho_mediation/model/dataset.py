"""The observed rows that a model is conditioned on."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.equation import Equation
from chirho_mediation.model.transforms import Values
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.patterns import equal_rows

ALL = slice(None)


class Observed(dict[str, Tensor]):
    """Columns that stay the same throughout a fit, so that a design matrix is built from them only once."""

    def __init__(
        self, values: Values, whole: "Observed | None" = None, rows: slice = ALL, analyses: slice = ALL
    ) -> None:
        super().__init__(values)
        self.whole = whole
        self.rows = rows
        self.analyses = analyses
        self.known: dict[object, Any] = {}

    def part(self, rows: slice, more: Values = {}, analyses: slice = ALL) -> "Observed":
        values = {name: x[analyses, :, rows] if x.dim() > 2 else x[..., rows] for name, x in self.items()}
        return Observed(values | dict(more), self, rows, analyses)

    def remember(self, key: object, compute: Callable[[Values], Tensor]) -> Tensor:
        """`compute` gives [..., rows, any]."""
        if self.whole is not None:
            matrix = self.whole.remember(key, compute)
            return matrix[self.analyses, :, self.rows] if matrix.dim() > 3 else matrix[..., self.rows, :]
        if key not in self.known:
            self.known[key] = compute(self)
        return self.known[key]


@dataclass(frozen=True, eq=False)
class Patterns:
    """Some rows, with equal ones taken together."""

    members: np.ndarray  # the table's rows
    pattern: np.ndarray  # of each member
    example: np.ndarray  # a row of the table for each pattern
    counts: np.ndarray  # each pattern's total weight

    def __len__(self) -> int:
        return len(self.example)


class Dataset:
    """Each variable's values, [rows], with NaN for a gap."""

    analyses = 1

    def __init__(self, values: Mapping[str, np.ndarray], sampling: Sampling, device: torch.device) -> None:
        self.values = values
        self.sampling = sampling
        self.device = device
        self.gaps = {name: np.isnan(x) for name, x in values.items()}
        self.rows = len(next(iter(self.gaps.values())))
        self._complete: dict[tuple[str, ...], tuple[Patterns, Observed]] = {}

    @classmethod
    def of(cls, table: Table, sampling: Sampling, device: torch.device) -> "Dataset":
        return cls({name: column.values for name, column in table.columns.items()}, sampling, device)

    def with_values(self, values: Mapping[str, np.ndarray]) -> "Dataset":
        return Dataset({**self.values, **values}, self.sampling, self.device)

    def observed(self, names: Iterable[str]) -> np.ndarray:
        """Mark the rows with no gap in any of these variables."""
        return ~np.any([self.gaps[name] for name in names], axis=0)

    def columns(self, names: Iterable[str], rows: np.ndarray | slice = slice(None)) -> Observed:
        return Observed(
            {name: torch.as_tensor(self.values[name][..., rows], device=self.device) for name in names}
        )

    def complete(self, equation: Equation) -> tuple[Patterns, Observed]:
        """Return the rows that have all of an equation's columns, and in which it is no constant."""
        if equation.columns not in self._complete:
            seen = self.observed(equation.columns)
            sampling = self.sampling
            for treatment, arm, _ in equation.point_masses:
                seen &= self.values[treatment] != arm
            if equation.per_cluster and sampling.clusters is not None:
                sampling = replace(sampling, weights=1 / np.bincount(sampling.clusters)[sampling.clusters])
            patterns = self.patterns(equation.columns, np.flatnonzero(seen), sampling)
            self._complete[equation.columns] = patterns, self.columns(equation.columns, patterns.example)
        return self._complete[equation.columns]

    def counts(self, equation: Equation) -> Tensor:
        """The weight of each of those patterns, [..., patterns]."""
        return torch.as_tensor(self.complete(equation)[0].counts, device=self.device)

    def patterns(self, names: Iterable[str] | None, members: np.ndarray, sampling: Sampling) -> Patterns:
        """Take together the members that agree in `names` and in their clusters. With None, keep all apart."""
        example = np.arange(len(members))
        pattern = example
        if names is not None:
            keys = [*sampling.groupings.values(), *(self.values[name] for name in names)]
            of_members = (key if len(members) == self.rows else key[members] for key in keys)
            example, pattern = equal_rows(of_members, len(members))
        counts = np.bincount(pattern, sampling.weights_of(members)).astype(float)
        return Patterns(members, pattern, members[example], counts)

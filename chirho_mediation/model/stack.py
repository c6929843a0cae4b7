"""The rows of many analyses that share one model."""

from collections.abc import Iterable, Mapping
from functools import reduce
from operator import and_

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.chunks import in_order
from chirho_mediation.model.dataset import Dataset, Observed, Patterns
from chirho_mediation.model.equation import Equation
from chirho_mediation.study.sampling import Sampling


class Stack(Dataset):
    """A column is [rows] where the analyses share it, and [analyses, 1, rows] where each has its own.

    All analyses have as many rows. One that lacks a row, or has a gap in it, gives that row a count of 0.
    """

    def __init__(
        self, columns: Mapping[str, Tensor], seen: Mapping[str, Tensor], weights: Tensor, sampling: Sampling
    ) -> None:
        """`seen` marks the observed values of the columns that have gaps. `weights` are [1 or analyses, 1, rows]."""
        self.tensors = columns
        self.seen = seen
        self.weights = weights
        self.sampling = sampling
        self.device = weights.device
        self.rows = weights.shape[-1]
        self.analyses = max(len(x) for x in (weights, *columns.values()) if x.dim() > 1)
        self.values = dict.fromkeys(columns, np.empty(0))
        self.gaps = dict.fromkeys(columns, np.zeros(self.rows, dtype=bool))
        self._complete = {}
        every_row = np.arange(self.rows)
        self._patterns = Patterns(every_row, every_row, every_row, np.ones(self.rows))

    @classmethod
    def with_gaps(cls, columns: Mapping[str, Tensor], weights: Tensor, sampling: Sampling) -> "Stack":
        """Put an observed value in each gap, so that every density stays finite."""
        filled = dict(columns)
        seen = {}
        for name, x in columns.items():
            gaps = x.isnan()
            if gaps.any():
                any_value = x.nan_to_num(-torch.inf).amax(-1, keepdim=True)
                filled[name] = any_value.where(gaps, x)
                seen[name] = ~gaps
        return cls(filled, seen, weights, sampling)

    def of_analyses(self, index: Tensor) -> "Stack":
        columns, seen = (
            {name: x[index] if x.dim() > 1 else x for name, x in part.items()}
            for part in (self.tensors, self.seen)
        )
        return Stack(columns, seen, self.weights.expand(self.analyses, -1, -1)[index], self.sampling)

    def columns(self, names: Iterable[str], rows: np.ndarray | slice = slice(None)) -> Observed:
        return Observed({name: self.tensors[name][..., rows] for name in names})

    def complete(self, equation: Equation) -> tuple[Patterns, Observed]:
        if equation.columns not in self._complete:
            self._complete[equation.columns] = self._patterns, self.columns(equation.columns)
        return self._complete[equation.columns]

    def is_seen(self, names: Iterable[str]) -> Tensor:
        return reduce(and_, (self.seen[name] for name in names if name in self.seen), self.weights > 0)

    def counts(self, equation: Equation) -> Tensor:
        known = self.complete(equation)[1].known
        if "counts" not in known:
            known["counts"] = self.weights * self.is_seen(equation.columns)
            for treatment, arm, _ in equation.point_masses:
                known["counts"] = known["counts"] * (self.tensors[treatment] != arm)
        return known["counts"]


def distinct_values(x: Tensor, most: int) -> Tensor:
    """Map [analyses, rows] to each one's observed values in order, [analyses, most], padded with infinity.

    An analysis with more than `most` has nothing but padding.
    """
    ordered = torch.nn.functional.pad(in_order(x.nan_to_num(torch.inf, torch.inf)), (0, 1), value=torch.inf)
    ranks = torch.nn.functional.pad(ordered[:, 1:] > ordered[:, :-1], (1, 0)).cumsum(-1)
    wanted = torch.arange(most + 1, device=x.device).repeat(len(x), 1)
    values = ordered.gather(-1, torch.searchsorted(ranks, wanted).clamp(max=x.shape[-1]))
    return values[:, :-1].where(values[:, -1:].isinf(), torch.inf)


def slice_of_analyses(x: Tensor, analyses: slice) -> Tensor:
    """Cut a tensor [analyses, 1, ...] down to some analyses, unless they all share it."""
    return x[analyses] if x.dim() > 2 and len(x) > 1 else x

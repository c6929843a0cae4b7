"""Some rows of a table, with equal ones taken together."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.patterns import equal_rows


@dataclass(frozen=True, eq=False)
class Rows:
    """Patterns of values, sorted by cluster."""

    members: np.ndarray  # the table's rows
    pattern: np.ndarray  # of each member
    example: np.ndarray  # a row of the table for each pattern
    counts: np.ndarray  # each pattern's total weight
    cluster: np.ndarray | None

    def __len__(self) -> int:
        return len(self.example)

    def values(self, table: Table, names: Iterable[str], device: torch.device) -> dict[str, Tensor]:
        return {name: torch.as_tensor(table[name].values[self.example], device=device) for name in names}


def rows_of(table: Table, names: Iterable[str] | None, members: np.ndarray, sampling: Sampling) -> Rows:
    """Take together the members that agree in `names` and in their cluster. With None, keep all apart."""
    clusters = sampling.clusters
    if clusters is not None:
        members = members[np.argsort(clusters[members], kind="stable")]
    example = pattern = np.arange(len(members))
    if names is not None:
        keys = [*([] if clusters is None else [clusters]), *(table[name].values for name in names)]
        example, pattern = equal_rows(
            (key if len(members) == len(key) and clusters is None else key[members] for key in keys),
            len(members),
        )
    counts = np.bincount(pattern, sampling.weights_of(members)).astype(float)
    return Rows(
        members, pattern, members[example], counts, None if clusters is None else clusters[members[example]]
    )

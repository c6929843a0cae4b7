"""The people that effects average over, and the uncertainty about who they are."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from chirho_mediation.tables.column import Table
from chirho_mediation.tables.patterns import equal_rows

MAX_UNITS = 2048


@dataclass(frozen=True, eq=False)
class Population:
    """Distinct covariate rows with their shares.

    `members` says how much of each pattern each unit of the Bayesian bootstrap holds. A unit is a row
    or, in a large table, a random group of rows, whose total varies as its rows' would. It is None
    when the average is over the sample itself.
    """

    given: dict[str, Tensor]  # each [patterns]
    share: np.ndarray  # [patterns], summing to 1
    members: sparse.csr_array | None  # [units, patterns]

    def __len__(self) -> int:
        return len(self.share)

    def rows(self, which: np.ndarray) -> dict[str, Tensor]:
        index = torch.as_tensor(which, device=next(iter(self.given.values())).device)
        return {name: values[index] for name, values in self.given.items()}


def population_of(
    table: Table,
    treatment: str,
    covariates: Sequence[str],
    uncertain: bool,
    rng: np.random.Generator,
    device: torch.device,
) -> Population:
    rows = len(table)
    example, pattern = equal_rows((table[name].values for name in covariates), rows)
    given = {
        name: torch.tensor(table[name].values[example], device=device) for name in (treatment, *covariates)
    }
    members = None
    if uncertain and len(example) > 1:
        unit = rng.permutation(rows) % MAX_UNITS
        members = sparse.csr_array((np.ones(rows), (unit, pattern)))
    return Population(given, np.bincount(pattern) / rows, members)

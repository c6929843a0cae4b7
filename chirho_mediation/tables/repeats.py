"""Rows that repeat an observation, as stacked imputations and a person's visits do. They are no further evidence."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from chirho_mediation.tables.cells import Cells


@dataclass(frozen=True, eq=False)
class Repeats:
    imputation: Cells | None  # the column that numbers the imputations
    clusters: tuple[Cells, ...]  # those that name clusters or groups

    def each_once(self, values: np.ndarray) -> np.ndarray:
        """Return the values of one imputation, and one value a cluster if they are constant within clusters."""
        rows = ~np.isnan(values)
        if self.imputation is not None:
            imputation = _group_index(self.imputation)
            fullest = np.bincount(imputation[rows]).argmax()
            rows &= imputation == fullest
        observations = values[rows]
        for cells in self.clusters:
            by_cluster = pd.Series(values[rows]).groupby(_group_index(cells)[rows])
            if (by_cluster.min() == by_cluster.max()).all():
                observations = min(observations, by_cluster.first().to_numpy(), key=len)
        return observations


def _group_index(cells: Cells) -> np.ndarray:
    frame = pd.DataFrame({"number": cells.numbers, "word": cells.words})
    return frame.groupby(["number", "word"], dropna=False).ngroup().to_numpy()

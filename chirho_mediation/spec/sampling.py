"""How the rows were sampled: in clusters, with weights, or as cases and controls."""

from dataclasses import dataclass

import numpy as np

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.spec.contrast import choose_levels
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table

MIN_CLUSTERS = 3


@dataclass(frozen=True, eq=False)
class Sampling:
    """Each array has an entry for each row."""

    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None  # numbered from 0
    cases: np.ndarray | None = None

    @property
    def cluster_count(self) -> int:
        return 0 if self.clusters is None else int(self.clusters.max()) + 1

    def weights_of(self, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def clusters_of(self, rows: np.ndarray) -> np.ndarray:
        assert self.clusters is not None
        return self.clusters[rows]


def plan_sampling(table: Table, roles: Roles, options: Options) -> Sampling:
    weights = clusters = cases = None
    if roles.cluster:
        column = table[roles.cluster]
        clusters = np.searchsorted(column.distinct, column.values)
        if not MIN_CLUSTERS <= len(column.distinct) < len(table):
            raise DataError(
                f"the cluster column {column.name!r} has {len(column.distinct):,} values in {len(table):,} rows; "
                f"it needs at least {MIN_CLUSTERS} clusters, and some with several rows. Make a few groups a covariate"
            )
    if roles.weights:
        # The weighted likelihood must outweigh the prior in lightly weighted groups too.
        weights = table[roles.weights].values / np.quantile(table[roles.weights].values, 0.1)
        weights = weights.astype(np.float32).astype(float)  # the same digits whatever the weights' units
    if options.prevalence is not None:
        outcome = table[roles.outcome]
        if len(outcome.distinct) != 2:
            raise OptionError(
                f"prevalence needs an outcome with two values, but {outcome.name!r} has {outcome.describe_values()}"
            )
        (level,) = choose_levels(outcome, True, options) or ()
        cases = outcome.values == outcome.distinct[level]
        weights = np.ones(len(table)) if weights is None else weights
        factors = np.array(
            [(1 - options.prevalence) / weights[~cases].sum(), options.prevalence / weights[cases].sum()]
        )
        weights = weights * (factors / factors.min())[cases.astype(int)]
    return Sampling(weights, clusters, cases)

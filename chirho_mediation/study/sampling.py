"""How the rows were sampled: in clusters and strata, with weights, or as cases and controls."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import combined_column, level_index
from chirho_mediation.study.contrast import choose_levels
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table

MIN_CLUSTERS_FOR_A_VARIANCE = 3  # fewer show next to nothing of the variance between clusters
MIN_DESIGN_FREEDOM = 3  # degrees of freedom: sampling units less strata
# So few sampling units, with so many rows each, are almost surely numbered anew within each stratum.
FEW_UNITS = 7
ROWS_OF_A_LARGE_UNIT = 100


@dataclass(frozen=True, eq=False)
class Sampling:
    """Each array but `empty_units` has an entry for each row."""

    weights: np.ndarray | None = None
    clusters: np.ndarray | None = None  # numbered from 0
    cases: np.ndarray | None = None
    # For each grouping that has cluster effects, each row's cluster, numbered from 0.
    groupings: Mapping[str, np.ndarray] = field(default_factory=dict)
    strata: np.ndarray | None = None
    # The strata of any sampling units that the design has, but none of whose rows is used.
    empty_units: np.ndarray | None = None
    # With an instrument, `design_weights` are the sampling weights alone. `weights` are those times each row's chance
    # of being a complier, and `kappa` those times Abadie's kappa, which can be negative.
    kappa: np.ndarray | None = None
    design_weights: np.ndarray | None = None
    # The scores of the instrument's regression, [rows, coefficients], if rows are independent and equally weighted.
    offer_scores: np.ndarray | None = None

    @property
    def cluster_count(self) -> int:
        return 0 if self.clusters is None else int(self.clusters.max()) + 1

    def weights_of(self, rows: np.ndarray) -> np.ndarray:
        return np.ones(len(rows)) if self.weights is None else self.weights[rows]

    def clusters_of(self, rows: np.ndarray) -> np.ndarray:
        assert self.clusters is not None
        return self.clusters[rows]

    @property
    def unit_strata(self) -> np.ndarray:
        """The stratum of each sampling unit, the empty ones last."""
        assert self.strata is not None
        first_rows = slice(None) if self.clusters is None else np.unique(self.clusters, return_index=True)[1]
        parts = [self.strata[first_rows]]
        if self.empty_units is not None:
            parts.append(self.empty_units)
        return np.concatenate(parts)

    @property
    def design_freedom(self) -> int:
        """The design degrees of freedom: the number of sampling units less the number of strata."""
        return len(self.unit_strata) - len(np.unique(self.unit_strata))


def plan_sampling(table: Table, read: Table, roles: Roles, options: Options) -> Sampling:
    """Describe how the rows of `table` were sampled. `read` also has the rows that are not used."""
    clusters = cases = strata = empty_units = None
    weights = np.ones(len(table)) if options.is_weighted else None
    if roles.cluster:
        clusters = level_index(combined_column(table, [*filter(None, [roles.strata]), roles.cluster]))
        if not roles.strata:
            _refuse_units_without_strata(roles.cluster, clusters, options)
            _check_count(roles.cluster, clusters)
    groupings = {":".join(by): level_index(combined_column(table, by)) for by in roles.groupings}
    for name, index in groupings.items():
        _check_count(name, index)
    if options.cluster and clusters is not None and not options.is_weighted:
        groupings[table.resolve(options.cluster)] = clusters
    if roles.strata:
        strata, empty_units = _strata(table, read, roles.strata, roles.cluster)
        if not (roles.cluster or roles.subpopulation):
            empty_units = None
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
        control_factor = (1 - options.prevalence) / weights[~cases].sum()
        case_factor = options.prevalence / weights[cases].sum()
        factors = np.array([control_factor, case_factor])
        weights = weights * (factors / factors.min())[cases.astype(int)]
    sampling = Sampling(weights, clusters, cases, groupings, strata, empty_units)
    if roles.strata and sampling.design_freedom < MIN_DESIGN_FREEDOM:
        raise DataError(
            f"{roles.strata!r} has {len(np.unique(sampling.unit_strata)):,} strata for "
            f"{len(sampling.unit_strata):,} sampling units, "
            "which leaves too few to tell a variance; check that strata and cluster are not swapped, or merge strata"
        )
    return sampling


def deal_folds(treatment: np.ndarray, sampling: Sampling, folds: int, rng: np.random.Generator) -> np.ndarray:
    """Return each row's fold. Clusters stay whole, and the folds get similar shares of each arm."""
    unit = np.arange(len(treatment)) if sampling.clusters is None else sampling.clusters
    share_treated = np.bincount(unit, treatment) / np.bincount(unit)
    ranks = np.lexsort((rng.random(len(share_treated)), share_treated)).argsort()  # ties fall at random
    return (ranks % folds)[unit]


def _check_count(name: str, index: np.ndarray) -> None:
    count = index.max() + 1
    if MIN_CLUSTERS_FOR_A_VARIANCE <= count == len(index):
        raise DataError(
            f"the cluster column {name!r} has {count:,} values in the {len(index):,} rows to analyse, so no cluster "
            "has several rows. Leave it out, and write on these rows anything that only a cluster's other rows have"
        )
    if count < MIN_CLUSTERS_FOR_A_VARIANCE:
        raise DataError(
            f"the cluster column {name!r} has {count:,} values in {len(index):,} rows; "
            f"it needs at least {MIN_CLUSTERS_FOR_A_VARIANCE} clusters, and some with several rows. "
            "Make a few groups a covariate"
        )


def _refuse_units_without_strata(name: str, clusters: np.ndarray, options: Options) -> None:
    count = clusters.max() + 1
    is_survey = options.weights or re.search("psu", name, re.IGNORECASE)
    are_large = len(clusters) >= ROWS_OF_A_LARGE_UNIT * count
    if is_survey and 1 < count <= FEW_UNITS and (count < MIN_CLUSTERS_FOR_A_VARIANCE or are_large):
        raise DataError(
            f"{name!r} has only {count} sampling units for {len(clusters):,} rows, so it almost surely numbers them "
            "within each stratum. Name the survey's strata with strata=. If they really are so few, make "
            "them a covariate"
        )


def _strata(table: Table, read: Table, strata: str, cluster: str | None) -> tuple[np.ndarray, np.ndarray]:
    """Return each row's stratum, and those of the units that lost all their rows. Those are still in the design."""
    known = read.observed([strata, *filter(None, [cluster])])
    used = np.isin(read.places, table.places)[known]
    read = read.take(known)
    stratum = level_index(read[strata])
    if cluster is None:
        return stratum[used], stratum[~used]
    units = level_index(combined_column(read, [strata, cluster]))
    numbers, first = np.unique(units, return_index=True)
    return stratum[used], stratum[first[~np.isin(numbers, units[used])]]


def lone_unit_notes(sampling: Sampling, roles: Roles, table: Table) -> list[Note]:
    if sampling.strata is None or roles.strata is None:
        return []
    column = table[roles.strata]
    lone = np.bincount(sampling.unit_strata)[sampling.strata] == 1
    if not lone.any():
        return []
    message = (
        f"These strata of {column.name} have one sampling unit: "
        f"{listing(map(column.label, np.unique(column.values[lone])))}. "
        "Each is compared with the mean of all units, which errs on the wide side."
    )
    return [Note("lone_units", message)]

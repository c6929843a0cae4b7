"""The rows to fit, with their roles and the design by which they were sampled."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from chirho_mediation.notes import Note
from chirho_mediation.study.compliance import among_compliers
from chirho_mediation.study.lags import as_lag
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table


@dataclass(frozen=True, eq=False)
class Study:
    roles: Roles
    table: Table  # the rows used
    sampling: Sampling
    rows_read: int
    gaps: Mapping[str, int]  # by column, among the rows read
    notes: tuple[Note, ...] = ()
    source: Table | None = None  # the table as it was read, unless `table` has all of it
    others: tuple[Table, ...] = ()  # the imputations after the first, which is `table`
    filled: Mapping[str, np.ndarray] = field(default_factory=dict)  # marks the gaps that we filled, by column
    imputation: str | None = None  # the column that numbers the user's own imputations
    drops_incomplete: bool = False
    prevalence: float | None = None  # in a case-control study, the population's share at the second level

    @property
    def tables(self) -> tuple[Table, ...]:
        return (self.table, *self.others)

    @property
    def is_weighted(self) -> bool:
        """Whether its inference is design-based. Strata without weights weigh all rows alike."""
        return self.sampling.weights is not None

    @property
    def as_read(self) -> Table:
        """The rows and columns that were read, without those that the model computes."""
        table = self.source or self.table
        kept = table.columns.keys() - self.roles.latent.keys() if self.source else self.gaps
        return replace(table, columns={name: table[name] for name in table.columns if name in kept})

    def sampling_of(self, table: Table) -> Sampling:
        """Return one imputation's sampling. A row's chance of being a complier depends on its imputed values."""
        if self.sampling.kappa is None or table is self.table:
            return self.sampling
        by_design = replace(self.sampling, weights=self.sampling.design_weights)
        return among_compliers(by_design, table, self.roles)

    def with_tables(self, change: Callable[[Table], Table]) -> "Study":
        return replace(self, table=change(self.table), others=tuple(map(change, self.others)))

    @cached_property
    def lags(self) -> list[str]:
        """The covariates that hold the last wave's value of a mediator or of the outcome."""
        clusters = self.sampling.clusters
        if clusters is None:
            return []
        return [name for name in self.roles.covariates if as_lag(name, self.table, self.roles, clusters)]

    @property
    def guessed(self) -> dict[str, np.ndarray]:
        """By column, marks for the values that were filled in, here or by the user's own imputations."""
        marks = dict(self.filled)
        for name, column in self.table.columns.items():
            differs = [(other[name].values != column.values) & ~column.gaps for other in self.others]
            if np.any(differs):
                marks[name] = np.any([*differs, marks.get(name, differs[0])], 0)
        return marks

"""Tasks, which are the units of work that are run, sent to a worker, and kept. The simplest is one analysis."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch

from chirho_mediation.api.answering import analyse
from chirho_mediation.api.batches import outcomes
from chirho_mediation.api.batches.combinations import Series
from chirho_mediation.api.batches.path_tests import PathTests
from chirho_mediation.api.batches.screening import wald_p_values
from chirho_mediation.effects.query import Outline, Query
from chirho_mediation.errors import DataError, MediationError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.numerics.regressions import some_rows
from chirho_mediation.study.options.assign_roles import named_columns
from chirho_mediation.study.options.from_graph import follow_graph
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.patterns import with_matches
from chirho_mediation.study.rows import read_columns
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.study.subpopulation import as_if_alone
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose
from chirho_mediation.tables.raw import context_positions
from chirho_mediation.tables.read import Source
from chirho_mediation.user_paths import user_path


class Task(ABC):
    series: int

    @property
    @abstractmethod
    def members(self) -> Sequence[str]: ...

    @abstractmethod
    def run(self) -> Iterator["pd.DataFrame | Task"]:
        """Yield its members' outcomes, and a task for each one that it leaves."""

    def apart(self) -> list["Task"]:
        """Return a task for each member."""
        return [self]

    def for_sending(self) -> "Task":
        return self


@dataclass(frozen=True, eq=False)
class Alone(Task):
    series: int
    member: str
    data: Source
    options: Options
    is_tested: bool
    by: str | None = None
    group: str | None = None

    @classmethod
    def of(cls, number: int, series: Series, member: str) -> "Alone":
        group = member if series.varies == "group" else series.group
        return cls(number, member, series.data, series.options_of(member), series.is_tested, series.by, group)

    @property
    def members(self) -> list[str]:
        return [self.member]

    def run(self) -> Iterator[pd.DataFrame]:
        try:
            data = (
                self.data
                if self.by is None
                else of_group(read(self.data, self.options, self.by), self.by, self.group)
            )
            fit, answer = analyse(data, with_matches(data, self.options))
            notes = outcomes.codes((*fit.notes, *answer.notes))
            figures = outcomes.figures_of(list(answer.effects.values()))
            table = outcomes.fitted(self.series, self.members, figures, [len(fit.table)], [notes])
            if (
                self.is_tested
                and fit.model.regressions
                and len(fit.roles.mediators) == 1
                and not fit.roles.pooled
            ):
                table = outcomes.with_tests(table, self._tests(fit, Query(Outline.of(fit), answer.question)))
        except (MediationError, MemoryError, RuntimeError) as error:
            table = outcomes.refused(self.series, self.members, str(error) or type(error).__name__)
        yield table

    def _tests(self, fit: Fit, query: Query) -> pd.DataFrame:
        keys, p_values = own_tests(fit, query, fit.table, fit.sampling)
        # The tests take the rows as independent and as all that there is, which only the posterior does not.
        if keys and (fit.model.cluster_effects or fit.stacked or fit.roles.instrument):
            values = fit.values(fit.table.columns, some_rows(fit.table.observed(fit.roles.columns), 2000))
            units = fit.sampling.cluster_count or len(fit.table)
            wald = [
                wald_p_values(fit.model, fit.posterior.draws, values, arms, units) for arms in query.contrasts
            ]
            p_values = np.maximum(p_values, np.repeat(wald, p_values.shape[1] // len(wald), 0))
        return outcomes.tested(self.series, self.members, keys, p_values)

    def for_sending(self) -> "Alone":
        """Cut a DataFrame down to the columns that it reads, and make a path absolute."""
        data, names = self.data, [*_names(self.options), *filter(None, [self.by])] * (not self.options.graph)
        if not isinstance(data, pd.DataFrame | Table):
            return replace(self, data=user_path(str(data)).resolve())
        if isinstance(data, Table) or not names or any("*" in name for name in names):
            return self
        wanted, context = set(map(loose, names)), context_positions(data.shape[1], len(data))
        kept = [
            position in context or loose(str(name)) in wanted for position, name in enumerate(data.columns)
        ]
        return replace(self, data=data.loc[:, kept])


def own_tests(fit: Fit, query: Query, table: Table, sampling: Sampling) -> tuple[dict[str, int], np.ndarray]:
    """Test the table's own mediator, [1, tests, 2]. One with several levels is tested a level at a time."""
    column = table[fit.roles.mediators[0]]
    values = column.values[None]
    if len(column.levels) > 2 and not column.ordered:
        values = np.where(column.gaps, np.nan, values == column.distinct[:, None])
    with isolated():
        tests = PathTests(fit, query, table, sampling)
        return tests.keys, (tests(torch.tensor(values)).amin(0, keepdim=True) * len(values)).clamp(
            max=1
        ).numpy()


def _names(options: Options) -> list[str]:
    about = (name for entry in options.missing_values if isinstance(entry, dict) for name in entry)
    return [*named_columns(options), *about, *options.types]


def read(data: Source, options: Options, by: str | None, but: str = "") -> Table:
    """Read what some options name, and the column of the groups."""
    options = with_matches(data, options) if not but else options
    names = [*_names(follow_graph(options)[0] if options.graph else options), *filter(None, [by])]
    return read_columns(data, [name for name in dict.fromkeys(names) if name != but], options, by=by)


def of_group(table: Table, by: str, group: str | None) -> Table:
    column = table[by]
    if not (values := [value for value in column.distinct if column.label(value) == group]):
        raise DataError(f"no row has {by} = {group}")
    return as_if_alone(table, np.isin(column.values, values))

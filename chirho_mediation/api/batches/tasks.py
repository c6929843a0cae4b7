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
from chirho_mediation.numerics.regressions import sampled_rows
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
        """Yield its members' results, and a further task for each member that it could not finish."""

    def apart(self) -> list["Task"]:
        """Return a task for each member."""
        return [self]

    def for_sending(self) -> "Task":
        return self


@dataclass(frozen=True, eq=False)
class Alone(Task):
    """One analysis, fitted as `mediate` would fit it."""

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
            data = self.data
            if self.by is not None:
                data = of_group(read(data, self.options, self.by), self.by, self.group)
            fit, answer = analyse(data, with_matches(data, self.options))
            notes = outcomes.codes((*fit.notes, *answer.notes))
            figures = outcomes.stacked_figures(list(answer.effects.values()))
            table = outcomes.results_table(self.series, self.members, figures, [len(fit.table)], [notes])
            has_one_mediator = len(fit.roles.mediators) == 1 and not fit.roles.pooled
            if self.is_tested and fit.model.regressions and has_one_mediator:
                table = outcomes.with_tests(table, self._tests(fit, Query(Outline.of(fit), answer.question)))
        except (MediationError, MemoryError, RuntimeError) as error:
            table = outcomes.refused(self.series, self.members, str(error) or type(error).__name__)
        yield table

    def _tests(self, fit: Fit, query: Query) -> pd.DataFrame:
        keys, p_values = mediator_tests(fit, query, fit.table, fit.sampling)
        # The score tests ignore cluster effects, imputations and instruments. The posterior allows for them, so then
        # its Wald test must agree.
        if keys and (fit.model.cluster_effects or fit.stacked or fit.roles.instrument):
            values = fit.values(fit.table.columns, sampled_rows(fit.table.observed(fit.roles.columns), 2000))
            units = fit.sampling.cluster_count or len(fit.table)
            wald = [
                wald_p_values(fit.model, fit.posterior.draws, values, arms, units) for arms in query.contrasts
            ]
            p_values = np.maximum(p_values, np.repeat(wald, p_values.shape[1] // len(wald), 0))
        return outcomes.tested(self.series, self.members, keys, p_values)

    def for_sending(self) -> "Alone":
        """Cut a DataFrame down to the columns that it reads, and make a path absolute."""
        data = self.data
        # A graph may name any column, so with one all are sent.
        names = [] if self.options.graph else _column_names(self.options, self.by)
        if not isinstance(data, pd.DataFrame | Table):
            return replace(self, data=user_path(str(data)).resolve())
        if isinstance(data, Table) or not names or any("*" in name for name in names):
            return self
        wanted = set(map(loose, names))
        context = context_positions(data.shape[1], len(data))
        kept = [
            position in context or loose(str(name)) in wanted for position, name in enumerate(data.columns)
        ]
        return replace(self, data=data.loc[:, kept])


def mediator_tests(
    fit: Fit, query: Query, table: Table, sampling: Sampling
) -> tuple[dict[str, int], np.ndarray]:
    """Test the paths of the table's mediator. Return the keys of `PathTests`, and p-values, [1, tests, 2].

    A mediator with unordered levels is tested a level at a time, with Bonferroni's correction.
    """
    column = table[fit.roles.mediators[0]]
    values = column.values[None]
    if len(column.levels) > 2 and not column.ordered:
        values = np.where(column.gaps, np.nan, values == column.distinct[:, None])
    with isolated():
        tests = PathTests(fit, query, table, sampling)
        smallest = tests(torch.tensor(values)).amin(0, keepdim=True)
        return tests.keys, (smallest * len(values)).clamp(max=1).numpy()


def _column_names(options: Options, by: str | None) -> list[str]:
    with_missing_codes = (
        name for entry in options.missing_values if isinstance(entry, dict) for name in entry
    )
    names = [*named_columns(options), *with_missing_codes, *options.types]
    if by:
        names.append(by)
    return names


def read(data: Source, options: Options, by: str | None, but: str = "") -> Table:
    """Read the columns that the options name and that of the groups, `but` for a screen's placeholder."""
    if not but:
        options = with_matches(data, options)
    names = _column_names(follow_graph(options)[0] if options.graph else options, by)
    return read_columns(data, [name for name in dict.fromkeys(names) if name != but], options, by=by)


def of_group(table: Table, by: str, group: str | None) -> Table:
    column = table[by]
    values = [value for value in column.distinct if column.label(value) == group]
    if not values:
        raise DataError(f"no row has {by} = {group}")
    return as_if_alone(table, np.isin(column.values, values))

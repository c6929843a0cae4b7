"""Simulated studies, which are generated on a device and stay there unless one is needed as a table."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyro
import torch
from torch import Tensor

from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.stack import distinct_values
from chirho_mediation.model.user.program import Program
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.options.assign_roles import named_columns, written_formulas
from chirho_mediation.study.options.options import Options
from chirho_mediation.tables.column import Column, Table


@dataclass(frozen=True, eq=False)
class Studies:
    values: Mapping[str, Tensor]  # each [studies, rows]
    like: Table  # its columns have their kinds and levels

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    @property
    def rows(self) -> int:
        return next(iter(self.values.values())).shape[1]

    def by_shape(self, options: Options) -> dict[bytes, np.ndarray]:
        """Return the numbers of the studies that can share a model, which depends on the columns with few values."""
        few_values = [
            distinct_values(x, max(_most_levels(name, options, self.like), len(self.like[name].levels)))
            for name, x in self.values.items()
        ]
        shapes = torch.cat(few_values, -1).add_(0.0).cpu().numpy()  # adding 0 turns -0 into 0
        numbers: dict[bytes, list[int]] = {}
        for number, shape in enumerate(shapes):
            numbers.setdefault(shape.tobytes(), []).append(number)
        return {shape: np.array(alike) for shape, alike in numbers.items()}

    def tables(self, numbers: Sequence[int] | np.ndarray) -> Iterator[Table]:
        """Each forgets the levels that none of its rows has."""
        values = {name: x[numbers].cpu().numpy() for name, x in self.values.items()}
        rows = np.arange(self.rows)
        for place in range(len(numbers)):
            columns = {
                name: replace(self.like[name], values=x[place]).take(rows) for name, x in values.items()
            }
            yield Table(columns, rows + 1, aliases=self.like.aliases)

    def stacked(self, numbers: np.ndarray, coded_like: Table) -> dict[str, Tensor]:
        """Return the columns of studies of one shape, [studies, 1, rows], with the levels of a table of that shape."""
        columns = {}
        for name, column in coded_like.columns.items():
            x = self.values[name][numbers]
            if column.kind == "text":
                x = _recoded(x, self.like[name], column.levels)
            columns[name] = x[:, None]
        return columns


def _recoded(x: Tensor, source: Column, levels: Sequence[str]) -> Tensor:
    """Turn values of the `source` column into positions among these levels. Any other value gets -1."""
    codes = torch.full_like(x, -1)
    for code, level in enumerate(levels):
        codes.masked_fill_(x == (source.levels.index(level) if source.levels else float(level)), code)
    return codes


def _most_levels(name: str, options: Options, table: Table) -> int:
    """A number with two values is binary. One with a few more is coded by level only where the options call for it."""
    families = {table.resolve(column): equation.family for column, equation in options.equations.items()}
    is_by_group = options.moderator or options.at or options.among or options.subgroups
    has_levels = name == table.resolve(options.treatment) or families.get(name) in ("ordinal", "categorical")
    return MAX_ARMS if has_levels or is_by_group or written_formulas(options) else 2


Simulate = Callable[[int, int, torch.device], Studies]  # takes the numbers of studies and of their rows


def from_fit(fit: Fit) -> Simulate:
    """The truth is its posterior mean, and its rows of treatment and covariates are resampled."""
    given = (fit.roles.treatment, *fit.roles.covariates, *fit.roles.subpopulation)
    people = fit.values(given, np.arange(len(fit.table)))

    def simulate(count: int, rows: int, device: torch.device) -> Studies:
        home = fit.device if fit.analysis.program else device  # a result's module stays where it is
        chosen = torch.randint(len(fit.table), (count * rows,), device=home)
        at_truth = pyro.condition(
            fit.model, data={site: x.to(home) for site, x in fit.posterior_mean.items()}
        )
        values = at_truth({name: x.to(home)[chosen] for name, x in people.items()})
        return Studies({name: x.to(device).reshape(count, rows) for name, x in values.items()}, fit.table)

    return simulate


def from_program(program: Program, options: Options) -> Simulate:
    names = named_columns(options)
    for name in names:
        if name not in program.sites:
            raise OptionError(f"the model has no site {name!r}; {suggestion(name, program.sites, 'sites')}")
    if program.priors:
        raise OptionError("power needs a model with known parameters, not PyroSample priors")
    like = Table({name: Column(name, "number", np.empty(0)) for name in names}, np.empty(0, dtype=int))

    def simulate(count: int, rows: int, device: torch.device) -> Studies:
        program.move(device)
        values = program.simulate(names, count * rows, device)
        return Studies({name: x.reshape(count, rows) for name, x in values.items()}, like)

    return simulate

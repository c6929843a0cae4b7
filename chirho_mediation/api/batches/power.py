"""Power, by simulating studies and analysing each."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Unpack

import numpy as np
import pandas as pd
import torch

from chirho_mediation.api.answering import analyse
from chirho_mediation.api.batches.combinations import MIN_STACK
from chirho_mediation.api.batches.groups import fit_columns, template_of
from chirho_mediation.api.batches.outcomes import stacked_figures
from chirho_mediation.api.batches.simulation import Simulate, Studies, from_fit, from_program
from chirho_mediation.api.keywords import PowerKeywords
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.api.result import Result
from chirho_mediation.api.signatures import takes
from chirho_mediation.defaults.equations.plan import plan_equations
from chirho_mediation.errors import MediationError
from chirho_mediation.estimators.answer import require
from chirho_mediation.estimators.stacks.effects import Figures
from chirho_mediation.estimators.stacks.templates import Template, could_stack
from chirho_mediation.estimators.support import refuse_conflicts
from chirho_mediation.inference.devices import choose_device, tensor_work
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.chunks import slices, stack_size
from chirho_mediation.model.user.program import Program, seeded
from chirho_mediation.progress import progress_bar
from chirho_mediation.study.contrast import choose_contrasts
from chirho_mediation.study.features import features_of
from chirho_mediation.study.moderator import listed_values, moderator_values
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import PowerOptions
from chirho_mediation.tables.column import Table

ROWS_SIMULATED_AT_ONCE = 2**20  # which bounds the memory. A GPU takes as many more as its own allows
EXAMPLE_ROWS = 10_000  # of a model's table from which the doses and a moderator's values are taken


@takes("Power")
def power(model: Any, **given: Unpack[PowerKeywords]) -> pd.DataFrame:
    """Estimate the chance that each effect's interval leaves out 0 (or 1, for a ratio), at several sample sizes.

    The options after `studies` are those of `mediate`, for the analysis. A `Result` supplies its own.

    Parameters
    ----------
    model
        A `Result`, whose posterior mean is taken as the truth and whose rows of treatment and covariates are
        resampled; or a Pyro model with known parameters, as for `decompose`.

    Returns
    -------
    DataFrame
        For each size and effect: `power`, its standard error, and how many studies were `refused`. Those
        count as misses. If the outcome's equation is the default, `power_without_interaction` is the power of the
        same studies under `interaction=False`.
    """
    options: dict[str, Any] = dict(given)
    asked = PowerOptions.checked(
        {name: options.pop(name) for name in PowerOptions.model_fields if name in options}
    )
    earlier: dict[str, Any] = {}
    if isinstance(model, Result):
        require(model._fit.analysis, "power()")
        earlier = dict(model._options)
    planned = Options.checked(earlier | options)
    refuse_conflicts(features_of(planned) | {"power()"})
    with isolated(), seeded(planned.seed):
        if isinstance(model, Result):
            simulate = from_fit(model._fit)
            example = model._fit.table
        else:
            simulate = from_program(Program(model), planned)
            (example,) = simulate(1, EXAMPLE_ROWS, torch.device("cpu")).tables([0])
    analyses = {"power": _with_fixed_values(planned, example)}
    outcome = planned.equations.get(planned.outcome)
    if planned.interaction is None and planned.estimator == "model" and not (outcome and outcome.formula):
        analyses["power_without_interaction"] = analyses["power"].changed(interaction=False)

    rows: dict[str, list[_Row]] = {column: [] for column in analyses}
    with isolated(), progress_bar("Studies", asked.studies * len(asked.rows) * len(analyses)) as bar:
        work = len(analyses) * asked.studies * _work_of_one(simulate, asked.rows, analyses["power"])
        device = choose_device(planned.device, work)
        torch.empty(0, device=device)  # a GPU has no generator to seed until it has started
        with seeded(planned.seed):
            for size in asked.rows:
                tallies = {column: _Tally(analysis, asked.studies) for column, analysis in analyses.items()}
                at_once = max(ROWS_SIMULATED_AT_ONCE // size, stack_size(device, size * len(example.columns)))
                for block in slices(asked.studies, at_once):
                    studies = simulate(block.stop - block.start, size, device)
                    for tally in tallies.values():
                        for count in tally.add(studies, block.start):
                            bar.update(count)
                for column, tally in tallies.items():
                    rows[column] += tally.rows(size)
    table = pd.DataFrame(rows.pop("power"))
    for column, other in rows.items():
        powers = pd.DataFrame(other)[["rows", "effect", "power"]]
        table = table.merge(powers.rename(columns={"power": column}), how="left")
    return table


def _work_of_one(simulate: Simulate, sizes: Sequence[int], options: Options) -> int:
    """Return the tensor work of one study of each size, in a stack. Studies that are fitted singly have none."""
    if options.device != "auto" or not _could_stack(options):
        return 0
    with suppress(MediationError), seeded(options.seed):
        (table,) = simulate(1, max(sizes), torch.device("cpu")).tables([0])
        plans = plan_equations(before_equations(table, options))
        return sum(tensor_work(plans, size, options.draws) for size in sizes)
    return 0


def _could_stack(options: Options) -> bool:
    return could_stack(features_of(options), len(options.mediators))


def _with_fixed_values(options: Options, table: Table) -> Options:
    """Fix the doses and a moderator's values. Otherwise each study would choose its own, and report other effects."""
    has_percentiles = options.moderator and not listed_values(options)
    if options.treated == "all" and table[options.treatment].kind == "number":
        treatment = table[options.treatment]
        doses = tuple(treatment.label(arms.treated) for arms in choose_contrasts(treatment, options))
        options = options.changed(treated=doses)
    if not (has_percentiles and options.moderator and table.resolve(options.moderator) in table.columns):
        return options
    values = moderator_values(table[options.moderator], options)
    others = options.at[0] if options.at else {}
    return options.changed(at=[others | {options.moderator: value} for value in values])


class _Row(NamedTuple):
    rows: int
    effect: str
    power: float
    se: float
    refused: int


@dataclass(eq=False)
class _Tally:
    """Counts how often one analysis finds each effect, in studies of one size."""

    options: Options
    count: int  # of all the studies
    rejections: Counter[str] = field(default_factory=Counter)
    refusals: list[MediationError] = field(default_factory=list)
    templates: dict[bytes, Template | None] = field(default_factory=dict)  # by the studies' shape

    def add(self, studies: Studies, first_number: int) -> Iterator[int]:
        """Analyse studies in stacks where that is possible, and otherwise singly. Yield how many at each step."""
        is_done = np.zeros(len(studies), dtype=bool)
        for numbers, figures in self._stacked(studies):
            is_done[numbers] = True
            self._count(figures)
            yield len(numbers)
        left = np.flatnonzero(~is_done).tolist()
        for number, table in zip(left, studies.tables(left), strict=True):
            try:
                _, answer = analyse(
                    table, self.options.changed(seed=self.options.seed + first_number + number)
                )
                self._count(stacked_figures(list(answer.effects.values())))
            except MediationError as error:
                self.refusals.append(error)
            yield 1

    def rows(self, size: int) -> Iterator[_Row]:
        if not self.rejections:
            raise self.refusals[0]
        for effect, rejections in self.rejections.items():
            share = rejections / self.count
            yield _Row(size, effect, share, np.sqrt(share * (1 - share) / self.count), len(self.refusals))

    def _count(self, figures: Figures) -> None:
        mean, _, _, lower, upper, _, meaningful = np.moveaxis(figures.values, -1, 0)  # [studies, effects]
        null = np.where(figures.is_ratio, 1.0, 0.0)
        rejects = (meaningful > 0) & ((lower > null) | (upper < null))
        for key, count, has_mean in zip(figures.keys, rejects.sum(0), np.isfinite(mean).any(0), strict=True):
            if has_mean:
                self.rejections[str(key)] += count

    def _stacked(self, studies: Studies) -> Iterator[tuple[np.ndarray, Figures]]:
        """Yield the numbers of the studies that a stack has fitted, and their figures."""
        if not _could_stack(self.options):
            return
        for shape, numbers in studies.by_shape.items():
            if len(numbers) < MIN_STACK:
                continue
            with suppress(MediationError):
                if shape not in self.templates:
                    self.templates[shape] = self._template(*studies.tables(numbers[:1]))
                template = self.templates[shape]
                if template is None:
                    continue
                places = np.arange(len(numbers))
                if template.is_by_group:
                    places = np.flatnonzero(list(map(template.has_groups_of, studies.tables(numbers))))
                columns = studies.stacked(numbers, template.fit.table)
                weights = next(iter(columns.values())).new_ones(1, 1, studies.rows)
                for stack in fit_columns(template, columns, weights, places, self.count):
                    yield numbers[stack.tables], stack.figures

    def _template(self, table: Table) -> Template | None:
        first = before_equations(table, self.options)
        if first.roles.subpopulation:  # a stack would be fitted to the other rows too
            return None
        template = template_of(first)
        return template and replace(template, independent_draws=True)

"""Fitting stacks of analyses that have the same options but different rows, such as groups or simulated studies."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from chirho_mediation.api.batches import outcomes
from chirho_mediation.api.batches.combinations import MIN_STACK
from chirho_mediation.api.batches.tasks import Alone, Task, mediator_tests
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.checks.overlap import overlap_notes
from chirho_mediation.defaults.equations.plan import plan_equations
from chirho_mediation.effects.answer import question_notes
from chirho_mediation.effects.keys import Key, Tag, comparison_tag
from chirho_mediation.effects.query import Outline, Query
from chirho_mediation.errors import MediationError
from chirho_mediation.estimators.stacks.effects import Figures, moderator_column
from chirho_mediation.estimators.stacks.fitting import fit_stack
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.estimators.stacks.terms import ANALYSES_AT_USUAL_THRESHOLDS
from chirho_mediation.inference.devices import choose_device, tensor_work
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.build import build_equation
from chirho_mediation.model.chunks import even_slices, stack_size
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.study.contrast import MAX_ARMS, choose_contrasts
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table


class FittedTables(NamedTuple):
    template: Template
    tables: np.ndarray  # the positions of those that were fitted
    figures: Figures

    def take(self, marks: np.ndarray) -> "FittedTables":
        return FittedTables(self.template, self.tables[marks], self.figures.take(marks))


def template_of(first: Analysis, placeholders: Sequence[str] = ()) -> Template | None:
    """Return the template for analyses of other rows with the columns of the `first`, if they can share one.

    The `placeholders` choose no terms. By default they are the treatment and all that it moves.
    """
    try:
        template = Template.of(first, placeholders or [first.roles.treatment, *first.roles.modelled])
        return template if template.is_usable else None
    except MediationError:
        return None


def fit_columns(
    template: Template, columns: Mapping[str, Tensor], weights: Tensor, places: np.ndarray, count: int
) -> Iterator[FittedTables]:
    """Fit the analyses at these `places` that suit the template. `count` analyses are being run in all.

    Columns are [analyses, 1, rows], and the rows' weights [1 or analyses, 1, rows].
    """
    places = places[template.has_levels_of(columns).cpu().numpy()[places]]
    numbers_an_analysis = max(weights.shape[-1], template.settings.draws) * (len(columns) + 8)
    strictness = max(count / ANALYSES_AT_USUAL_THRESHOLDS, 1)
    for part in even_slices(len(places), stack_size(weights.device, numbers_an_analysis)):
        index = torch.as_tensor(places[part], device=weights.device)
        part_columns = {name: x[index] for name, x in columns.items()}
        part_weights = weights[index] if len(weights) > 1 else weights
        for done, figures in fit_stack(template, part_columns, part_weights, Sampling(), strictness):
            yield FittedTables(template, places[part][done], figures)


def _fit_tables(first: Analysis, tables: Sequence[Table], count: int) -> Iterator[FittedTables]:
    """The tables have the columns of the `first` analysis, which has the most rows."""
    template = template_of(first)
    if template is None:
        return
    places = np.flatnonzero([template.has_groups_of(table) for table in tables])
    if not len(places):
        return
    rows = len(first.table)
    work = count * tensor_work(template.fit.analysis.equations, rows, first.settings.draws)
    device = choose_device(first.settings.device, work)
    members = [tables[place] for place in places.tolist()]
    sizes = torch.tensor([len(table) for table in members], device=device)
    is_present = torch.arange(rows, device=device) < sizes[:, None, None]
    columns = _padded(template, members, list(first.table.columns), rows, device)
    for stack in fit_columns(template, columns, is_present.double(), np.arange(len(places)), count):
        yield stack._replace(tables=places[stack.tables])


def _padded(
    template: Template, tables: Sequence[Table], names: Sequence[str], rows: int, device: torch.device
) -> dict[str, Tensor]:
    """Return the columns, each [analyses, 1, rows]. A table with fewer rows repeats them."""
    columns = {name: np.array([np.resize(table[name].values, rows) for table in tables]) for name in names}
    if template.question.moderator:
        by_group = np.array([template.moderator_values(table) for table in tables]).T
        columns |= {
            moderator_column(number): np.repeat(values[:, None], rows, 1)
            for number, values in enumerate(by_group)
        }
    return {name: torch.as_tensor(x[:, None], device=device) for name, x in columns.items()}


def _shape_of(table: Table) -> tuple[object, ...]:
    """What tables must have in common to share a model. A column with few values may be coded by level."""
    return tuple(
        (c.kind, c.levels, tuple(c.distinct.tolist()) if len(c.distinct) <= MAX_ARMS else None)
        for c in table.columns.values()
    )


def coding_of(analysis: Analysis, plans: Sequence[EquationPlan]) -> tuple[object, ...]:
    """All that the equations take from their rows: levels, knots, and the means and sds of `center` and `scale`."""
    codings = []
    for plan in plans:
        equation = build_equation(plan, analysis.roles.treatment, analysis.table)
        factors = tuple((factor.expression, factor.levels) for factor in equation.factors)
        codings.append(
            (
                equation.formula,
                equation.family,
                equation.support,
                equation.arms,
                equation.point_masses,
                factors,
            )
        )
    return tuple(codings)


@dataclass(frozen=True, eq=False)
class Groups(Task):
    """Analyses of the groups of `by`. Those that are alike are fitted in stacks, and the rest one at a time."""

    series: int
    tables: dict[str, Table]
    options: Options
    is_tested: bool
    count: int  # of the whole series

    @property
    def members(self) -> list[str]:
        return list(self.tables)

    def apart(self) -> list[Task]:
        return [
            Alone(self.series, name, table, self.options, self.is_tested)
            for name, table in self.tables.items()
        ]

    def run(self) -> Iterator[pd.DataFrame | Task]:
        alike: dict[object, dict[str, Analysis]] = {}
        done: set[str] = set()
        for name, table in self.tables.items():
            try:
                analysis = before_equations(table, self.options)
                plans = plan_equations(analysis)
                coding = coding_of(analysis, plans)
            except MediationError as error:
                done.add(name)
                yield outcomes.refused(self.series, [name], str(error))
                continue
            if any(plan.times for plan in plans):  # each group needs its own baseline hazard
                continue
            contrasts = tuple(choose_contrasts(analysis.table[analysis.roles.treatment], analysis.question))
            # A stack pads its tables to the longest, so their lengths are kept within a factor of 4.
            size_class = len(analysis.table).bit_length() // 2
            kind = (coding, contrasts, analysis.demands.groups, _shape_of(analysis.table), size_class)
            alike.setdefault(kind, {})[name] = analysis
        for analyses in alike.values():
            if len(analyses) >= MIN_STACK:
                for members, table in self._stacked(analyses):
                    done.update(members)
                    yield table
        yield from (task for task in self.apart() if task.members[0] not in done)

    def _stacked(self, by_name: Mapping[str, Analysis]) -> Iterator[tuple[list[str], pd.DataFrame]]:
        names = list(by_name)
        largest = max(by_name.values(), key=lambda analysis: len(analysis.table))
        tables = [analysis.table for analysis in by_name.values()]
        for stack in _fit_tables(largest, tables, self.count):
            # A stack only sketches the tests for terms. A few groups can afford the search itself.
            if self.count <= ANALYSES_AT_USUAL_THRESHOLDS and largest.stated.flexible:
                analyses = [by_name[names[place]] for place in stack.tables]
                stack = stack.take(np.array([stack.template.has_terms_of(a) for a in analyses], dtype=bool))
            members = [names[place] for place in stack.tables]
            if members:
                yield members, self._outcomes(stack, members, [by_name[name].study for name in members])

    def _outcomes(self, stack: FittedTables, members: list[str], studies: list[Study]) -> pd.DataFrame:
        template = stack.template
        keys = []
        notes = []
        tests = []
        for study in studies:
            fit = replace(template.fit, table=study.table, imputed={}, stacked={}, filled_columns=())
            query = Query(Outline.of(fit), template.question)
            keys += _relabelled(stack.figures.keys, template.query, query)
            about_rows = [*study.notes, *fit.analysis.notes, *overlap_notes(fit, query.contrasts)]
            notes.append(outcomes.codes([*about_rows, *question_notes(query, template.settings.draws)]))
            if self.is_tested and len(fit.roles.mediators) == 1:
                tests.append(mediator_tests(fit, query, study.table, study.sampling))
        rows = [len(study.table) for study in studies]
        table = outcomes.results_table(self.series, members, stack.figures, rows, notes).assign(effect=keys)
        return outcomes.with_member_tests(table, self.series, members, tests) if tests else table


def _relabelled(keys: Sequence[Key], of_template: Query, query: Query) -> list[str]:
    """Write the template's keys with a group's own values of the moderator."""
    labels = {}
    for template_group, group in zip(of_template.people, query.people, strict=True):
        labels[Tag("group", template_group.label)] = Tag("group", group.label)
        compared = Tag("comparison", comparison_tag(template_group.label, of_template.people[0].label))
        labels[compared] = Tag("comparison", comparison_tag(group.label, query.people[0].label))
    return [str(replace(key, tags=tuple(labels.get(tag, tag) for tag in key.tags))) for key in keys]

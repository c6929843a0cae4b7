"""Analyses with the same options and rows of their own, such as groups or simulated studies, in stacks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch

from chirho_mediation.batches import outcomes
from chirho_mediation.batches.combinations import MIN_STACK
from chirho_mediation.batches.stacked import fit_stack
from chirho_mediation.batches.stacked_effects import Figures
from chirho_mediation.batches.tasks import Alone, Task, own_tests
from chirho_mediation.batches.templates import Template
from chirho_mediation.checks.overlap import overlap_notes
from chirho_mediation.equations.plan import EquationPlan, plan_equations
from chirho_mediation.errors import MediationError
from chirho_mediation.model.build import build_equation
from chirho_mediation.model.chunks import slices, stack_size
from chirho_mediation.spec.contrast import MAX_ARMS, choose_contrasts
from chirho_mediation.spec.options import Options
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.study import Study, study_of
from chirho_mediation.tables.column import Table
from chirho_mediation.worlds.query import Outline, Query

FEW = 10  # analyses: among more, a term must be that much clearer to send one to be fitted on its own


class Fitted(NamedTuple):
    template: Template
    tables: np.ndarray  # the positions of those that were fitted
    figures: Figures


def fit_tables(
    first: Study, tables: Sequence[Table], count: int, device: torch.device, own_noise: bool = False
) -> Iterator[Fitted]:
    """The tables have the columns and levels of the `first` study. `count` analyses are being run in all."""
    options, names = first.options, list(first.table.columns)
    try:
        template = replace(
            Template.of(first, [first.roles.treatment, *first.roles.modelled]), own_noise=own_noise
        )
        if not template.is_usable:
            return
    except MediationError:
        return
    places = np.flatnonzero([template.suits(table) for table in tables])
    rows, sampling = max(map(len, tables)), Sampling()
    for some in slices(len(places), stack_size(device, max(rows, options.draws) * (len(names) + 8))):
        members = [tables[place] for place in places[some]]
        padded = {name: np.array([np.resize(t[name].values, rows) for t in members]) for name in names}
        columns = {name: torch.as_tensor(x[:, None], device=device) for name, x in padded.items()}
        sizes = torch.tensor([len(table) for table in members], device=device)
        present = torch.arange(rows, device=device) < sizes[:, None, None]
        for done, figures in fit_stack(template, columns, present.double(), sampling, max(count / FEW, 1)):
            yield Fitted(template, places[some][done], figures)


def shape_of(table: Table) -> tuple[object, ...]:
    """What tables must share, to share a model. A few whole numbers may be levels by default."""
    return tuple(
        (c.kind, c.levels, tuple(c.distinct.tolist()) if len(c.distinct) <= MAX_ARMS else None)
        for c in table.columns.values()
    )


def coding_of(study: Study, plans: Sequence[EquationPlan]) -> tuple[object, ...]:
    """All that the equations take from their rows: levels, knots, and the means and sds of `center` and `scale`."""
    equations = [build_equation(plan, study.roles.treatment, study.table) for plan in plans]
    return tuple(
        (
            e.formula,
            e.family,
            e.support,
            e.arms,
            e.point_masses,
            *((f.expression, f.levels) for f in e.factors),
        )
        for e in equations
    )


@dataclass(frozen=True, eq=False)
class Groups(Task):
    series: int
    tables: dict[str, Table]
    options: Options
    is_tested: bool
    count: int  # of the whole series
    device: str

    @property
    def members(self) -> list[str]:
        return list(self.tables)

    def apart(self) -> list[Task]:
        return [
            Alone(self.series, name, table, self.options, self.is_tested)
            for name, table in self.tables.items()
        ]

    def run(self) -> Iterator[pd.DataFrame | Task]:
        alike: dict[object, dict[str, Study]] = {}
        done: set[str] = set()
        for name, table in self.tables.items():
            try:
                study = study_of(table, self.options)
                plans = plan_equations(study.options, study.roles, study.table)
                contrasts = tuple(choose_contrasts(study.table[study.roles.treatment], study.options))
                coding = coding_of(study, plans)
            except MediationError as error:
                done.add(name)
                yield outcomes.refused(self.series, [name], str(error))
                continue
            if not any(plan.times for plan in plans):  # a baseline hazard is each group's own
                size = len(study.table).bit_length() // 2
                alike.setdefault((coding, contrasts, shape_of(study.table), size), {})[name] = study
        for studies in (studies for studies in alike.values() if len(studies) >= MIN_STACK):
            names, own = list(studies), list(studies.values())
            largest = max(own, key=lambda study: len(study.table))
            for found in fit_tables(
                largest, [study.table for study in own], self.count, torch.device(self.device)
            ):
                if len(found.tables):
                    done.update(members := [names[place] for place in found.tables])
                    yield self._outcomes(found, members, [own[place] for place in found.tables])
        yield from (task for task in self.apart() if task.members[0] not in done)

    def _outcomes(self, found: Fitted, members: list[str], studies: list[Study]) -> pd.DataFrame:
        template, notes, tests = found.template, [], []
        general = [
            note
            for note in template.fit.notes
            if note.code in ("terms_added", "covariate_unused", "mediator_unused")
        ]
        for study in studies:
            fit = replace(template.fit, table=study.table, imputed={}, stacked={}, filled_columns=())
            asked = replace(template, fit=fit, query=Query(Outline.of(fit), self.options))
            own = overlap_notes(fit, template.query.contrasts)
            notes.append(outcomes.codes([*study.notes, *general, *own, *asked.question_notes]))
            if self.is_tested and len(fit.roles.mediators) == 1:
                tests.append(own_tests(fit, asked.query, study.table, study.sampling))
        table = outcomes.fitted(
            self.series, members, found.figures, [len(study.table) for study in studies], notes
        )
        if not tests:
            return table
        p_values = np.concatenate([own for _, own in tests])
        return outcomes.with_tests(table, outcomes.tested(self.series, members, tests[0][0], p_values))

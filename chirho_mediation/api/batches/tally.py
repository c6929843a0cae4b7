"""Analysing simulated studies, in stacks where that is possible, and counting the effects that they find."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from chirho_mediation.api.answering import analyse
from chirho_mediation.api.batches.combinations import MIN_STACK
from chirho_mediation.api.batches.groups import fit_columns, template_of
from chirho_mediation.api.batches.outcomes import stacked_figures
from chirho_mediation.api.batches.simulation import Studies
from chirho_mediation.api.resolve import before_equations
from chirho_mediation.errors import MediationError
from chirho_mediation.estimators.stacks.effects import Figures
from chirho_mediation.estimators.stacks.templates import Template, could_stack, searched
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.study.features import features_of
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.study.options.options import Options

# If the truth has a curve, most studies lack it. A few are then searched in full, and the rest get a stack with the
# terms of the most typical. That costs about three single fits, which a handful of studies would not repay.
MIN_LEFT_OVER = 12
PROBED_STUDIES = 9


def can_stack(options: Options) -> bool:
    return could_stack(features_of(options), len(options.mediators))


class Row(NamedTuple):
    rows: int
    effect: str
    power: float
    se: float
    refused: int


@dataclass(eq=False)
class Tally:
    """Counts how often one analysis finds each effect, in studies of one size."""

    options: Options
    studies: int  # in all
    rejections: Counter[str] = field(default_factory=Counter)
    refusals: list[MediationError] = field(default_factory=list)
    templates: dict[bytes, list[Template]] = field(default_factory=dict)  # by the studies' shape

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

    def rows(self, size: int) -> Iterator[Row]:
        if not self.rejections:
            raise self.refusals[0]
        for effect, rejections in self.rejections.items():
            share = rejections / self.studies
            yield Row(size, effect, share, np.sqrt(share * (1 - share) / self.studies), len(self.refusals))

    def _count(self, figures: Figures) -> None:
        mean, _, _, lower, upper, _, meaningful = np.moveaxis(figures.values, -1, 0)  # [studies, effects]
        null = np.where(figures.is_ratio, 1.0, 0.0)
        rejects = (meaningful > 0) & ((lower > null) | (upper < null))
        for key, rejections, has_mean in zip(
            figures.keys, rejects.sum(0), np.isfinite(mean).any(0), strict=True
        ):
            if has_mean:
                self.rejections[str(key)] += rejections

    def _stacked(self, studies: Studies) -> Iterator[tuple[np.ndarray, Figures]]:
        """Yield the numbers of the studies that a stack has fitted, and their figures."""
        if not can_stack(self.options):
            return
        for shape, numbers in studies.by_shape(self.options).items():
            with suppress(MediationError):
                yield from self._of_one_shape(studies, numbers, self.templates.setdefault(shape, []))

    def _of_one_shape(
        self, studies: Studies, numbers: np.ndarray, templates: list[Template]
    ) -> Iterator[tuple[np.ndarray, Figures]]:
        """Try each of the `templates` on the studies that are left, and add to them while that helps."""
        for turn in count():
            if len(numbers) < MIN_STACK:
                return
            if turn == len(templates):
                template = self._next_template(studies, numbers, templates)
                if template is None:
                    return
                templates.append(replace(template, independent_draws=True))
            template = templates[turn]
            places = np.arange(len(numbers))
            if template.is_by_group:
                places = np.flatnonzero(list(map(template.has_groups_of, studies.tables(numbers))))
            columns = studies.stacked(numbers, template.fit.table)
            weights = next(iter(columns.values())).new_ones(1, 1, studies.rows)
            is_left = np.ones(len(numbers), dtype=bool)
            for stack in fit_columns(template, columns, weights, places, self.studies):
                is_left[stack.tables] = False
                yield numbers[stack.tables], stack.figures
            numbers = numbers[is_left]

    def _next_template(
        self, studies: Studies, left: np.ndarray, tried: Sequence[Template]
    ) -> Template | None:
        """The first has no terms that the data call for. Each later one has those of a typical study that is `left`."""
        if not tried:
            (table,) = studies.tables(left[:1])
            first = before_equations(table, self.options)
            # A stack would be fitted to the rows outside a subpopulation too.
            return None if first.roles.subpopulation else template_of(first)
        if len(left) < MIN_LEFT_OVER:
            return None
        probes = []
        for table in studies.tables(left[:PROBED_STUDIES]):
            with suppress(MediationError):
                analysis = before_equations(table, self.options)
                # As in any stack, the treatment calls for no terms. Resampled rows would make it seem to follow many.
                analysis = analysis.with_roles(placeholders=(analysis.roles.treatment,))
                chosen = searched(analysis)
                if tried[0].differs_only_in_terms(chosen):
                    probes.append((analysis, _terms_of(chosen)))
        if not probes:
            return None
        differences = [sum(len(terms ^ other) for _, other in probes) for _, terms in probes]
        tried_terms = [_terms_of(template.fit.analysis) for template in tried]
        # Terms that are there by chance differ between the studies, and then what has been tried is nearer to them.
        if min(differences) >= sum(min(len(terms ^ other) for other in tried_terms) for _, terms in probes):
            return None
        typical, _ = probes[np.argmin(differences)]
        return template_of(typical, typical.roles.placeholders)


def _terms_of(analysis: Analysis) -> set[Hashable]:
    """Return each equation's terms and the columns that it bends, so that two curves in a column are partly alike."""
    terms: set[Hashable] = set()
    for plan in analysis.equations:
        terms |= {(plan.column, term) for term in plan.formula.terms}
        bent = (factor for factor in plan.formula.factors if factor[0] != "column")
        terms |= {(plan.column, name) for name in columns_of(*bent)}
    return terms

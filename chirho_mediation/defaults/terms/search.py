"""Forward selection, by score tests, of the terms that are worth fitting."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from math import sqrt
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from chirho_mediation.defaults.terms.additions import KNOTS, Addition, by_level
from chirho_mediation.defaults.terms.candidates import (
    ADMISSION_LEVEL,
    ANY_CUT,
    Candidate,
    Parents,
    candidates,
    curves,
)
from chirho_mediation.defaults.terms.columns import Columns
from chirho_mediation.defaults.terms.patterns import Pattern, single_resolutions, strongest_pattern
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.working_model import WorkingModel
from chirho_mediation.model.chunks import slices
from chirho_mediation.model.optional import PROBABLE, log_bayes_factor
from chirho_mediation.numerics.least_squares import by_normal_equations
from chirho_mediation.numerics.score_test import ScoreTest
from chirho_mediation.progress import tick

# Divides the thresholds for a formula that was written, which leaves about 1% of false alarms.
WRITTEN_STRICTNESS = 100
# A confounder's term biases an effect by about its chi-square over the root of the rows, in sds, if it is as strong in
# another equation. A term that could not add this much is left out, however significant it is.
NEGLIGIBLE_BIAS = 0.1
MIN_VALUES_FOR_A_STEP = 7  # fewer have their levels
MAX_SMOOTH_SHARE = 0.75  # of what a mediator's levels explain, if they name kinds
MAX_CHUNK_NUMBERS = 2**19  # in the columns that are tested at once


class Tested(NamedTuple):
    addition: Addition
    equation: str
    p_value: float
    prior_odds: float
    log_odds: float  # after the data
    is_admitted: bool

    @property
    def probability(self) -> float:
        return float(expit(self.log_odds))

    @property
    def candidate(self) -> Candidate:
        return Candidate(self.addition, self.prior_odds)


class Search:
    def __init__(
        self,
        sample: Sample,
        parents: Parents,
        strictness: float,
        guessed: Mapping[str, np.ndarray],
        columns: Columns | None = None,
    ) -> None:
        """`strictness` divides every term's odds, and `guessed` marks the values that were filled in.

        Searches on the same rows may share their `columns`.
        """
        self.guessed = {name: marks[sample.rows] for name, marks in guessed.items()}
        self.sample = sample
        self.parents = parents
        self.strictness = strictness
        self.columns = columns or Columns(sample.whole, sample.rows)
        self.levels = by_level(sample.plan.formula)
        self.x = sample.design(sample.plan.formula)[1]
        self.added: set[Addition] = set()

    @cached_property
    def models(self) -> list[WorkingModel]:
        return self.sample.models(self.x)

    def _models_without_guesses(self, names: Iterable[str]) -> list[WorkingModel]:
        """A donor's value is given to rows that are alike, so filled values show fine patterns that are not there."""
        is_guessed = np.any([self.guessed[name] for name in names if name in self.guessed], 0)
        return self.sample.models(self.x, among=~is_guessed)

    def admitted(self) -> Iterator[Tested]:
        """Each step admits the most probable term, but a plain logarithm, or a mediator's kinds, before a curve.

        Until the terms that passed together are used up, only they are tested again.
        """
        passed: dict[Addition, Tested] = {}
        while True:
            passed = _admitted(self._tested([test.candidate for test in passed.values()]))
            passed = passed or self._full_round()
            if not passed:
                return
            best = max(passed.values(), key=attrgetter("log_odds"))
            columns = best.addition.columns
            best = passed.get(best.addition.logarithm, best)
            if columns[0] in self.parents.mediators:
                best = passed.get(Addition(columns, "levels"), best)
            yield best
            del passed[best.addition]
            self._add(best.addition)

    def _full_round(self) -> dict[Addition, Tested]:
        """Fine curves are tried once nothing coarser passes, or as rivals to steps, of which a wave would take many."""
        passed = _admitted(self.tests())
        if not passed or any(addition.is_fine for addition in passed):
            passed |= _admitted(self._tested(list(self._fine_curves())))
        return passed

    def pattern(self) -> Pattern | None:
        """Return the clearest pattern that is left in the residuals, of whatever shape."""
        if self.parents.is_approximate:
            return None
        names = [name for name in self.parents.shape_odds if name not in self.parents.latent]
        equation = self.sample.plan.column
        pattern = strongest_pattern(equation, self.models, self.columns, names, self._strength)
        if pattern and pattern.is_fault and not self.guessed.keys().isdisjoint(pattern.columns):
            models = self._models_without_guesses(pattern.columns)
            return strongest_pattern(equation, models, self.columns, pattern.columns, self._strength)
        return pattern

    def tests(self) -> list[Tested]:
        if not self.models:
            return []
        menu = candidates(self.parents, self.sample.whole, self.levels, self._strength)
        return self._tested([*menu, *self._steps()])

    def _add(self, addition: Addition) -> None:
        if addition.shape == "levels":
            self.levels |= set(addition.columns)
        margins = [margin for margin in addition.margins if margin not in self.added]
        self.added.update(margins)
        self.x = np.vstack([self.x, *(self.columns(margin, self.levels) for margin in margins)])
        del self.models

    def _numbers(self) -> Iterator[tuple[str, float]]:
        """Yield the measured columns that have values enough for any shape, with their odds."""
        if self.parents.is_approximate:
            return
        for name, odds in self.parents.shape_odds.items():
            is_number = not (
                name in self.levels or self.sample.whole[name].levels or name in self.parents.latent
            )
            if is_number and len(self.columns.levels(name)[0]) >= MIN_VALUES_FOR_A_STEP:
                yield name, odds

    def _steps(self) -> Iterator[Candidate]:
        for name, odds in self._numbers():
            steps = dict.fromkeys(self.columns.step(name, model.scores) for model in self.models)
            yield from (Candidate(step, odds * ANY_CUT) for step in steps)

    def _fine_curves(self) -> Iterator[Candidate]:
        """Many knots are costly to test, so they are tried only where the residuals differ between a column's bins."""
        if not self.models:
            return
        resolutions = single_resolutions(self.sample.count)
        for name, odds in self._numbers():
            cells = np.array([self.columns.bins(name, count) for count in resolutions])
            p_value = min(model.cell_test(cells).p_value.min() for model in self.models)
            if p_value < ADMISSION_LEVEL * odds / self.strictness:
                of_column = curves(self.sample.whole[name], self.parents)
                yield from (curve for curve in of_column if curve.addition.is_fine)

    def _tested(self, offered: Sequence[Candidate]) -> list[Tested]:
        tested = []
        for test in self._tested_in(self.models, offered) if offered else ():
            addition = test.addition
            name = addition.columns[-1]
            if test.is_admitted and addition.shape == "levels" and name in self.parents.mediators:
                # Kinds change the mediator's family, which cannot be averaged over.
                test = test._replace(is_admitted=test.probability >= PROBABLE and self._names_kinds(name))
            if test.is_admitted and addition.is_fine and name in self.guessed:
                tested += self._tested_in(self._models_without_guesses(addition.columns), [test.candidate])
            else:
                tested.append(test)
        return tested

    def _names_kinds(self, mediator: str) -> bool:
        """Whether a line and one bend leave much of what a mediator's levels explain. If not, it is a quantity."""
        _, x = self.sample.design(self.sample.plan.formula.without(mediator))
        values, cells = self.columns.levels(mediator)
        shapes = [Addition((mediator,))]
        if len(values) > KNOTS[0]:  # else the bend would be the levels
            shapes.append(Addition((mediator,), "curve", KNOTS[0]))
        smooth = np.vstack([self.columns(shape, set()) for shape in shapes])
        models = self.sample.models(x)
        by_level = sum(model.cell_test(cells[None]).statistic[0] for model in models)
        return bool(
            sum(model.test(smooth[None]).statistic[0] for model in models) < MAX_SMOOTH_SHARE * by_level
        )

    def _tested_in(self, models: Sequence[WorkingModel], offered: Sequence[Candidate]) -> list[Tested]:
        room = max((model.room for model in models), default=0)
        alike: dict[tuple[int, bool, bool], list[Candidate]] = defaultdict(list)
        for candidate in offered:
            addition = candidate.addition
            is_covered = addition.shape != "line" and addition.columns[-1] in self.levels
            if addition not in self.added and not is_covered and 0 < self._width(addition) <= room:
                alike[self._width(addition), addition.shape == "levels", addition.is_fine].append(candidate)
        in_order = []
        tests: list[list[ScoreTest]] = []  # by chunk and response
        for (width, _, _), of_width in alike.items():
            for chunk in slices(len(of_width), MAX_CHUNK_NUMBERS // (width * self.sample.count + 1)):
                tick()
                in_order += of_width[chunk]
                tests.append(self._score_tests(models, [addition for addition, _ in of_width[chunk]]))
        if not in_order:
            return []
        by_response = [
            ScoreTest(*map(np.concatenate, zip(*parts, strict=True))) for parts in zip(*tests, strict=True)
        ]
        return self._judged(in_order, by_response)

    def _score_tests(self, models: Sequence[WorkingModel], additions: Sequence[Addition]) -> list[ScoreTest]:
        """The additions are alike in width and in kind."""
        if additions[0].shape == "levels":  # they may be too many to write out as columns
            cells = np.array([self.columns.levels(addition.columns[0])[1] for addition in additions])
            return [model.cell_test(cells, spanned=2) for model in models]
        groups = np.array([self.columns(addition, self.levels) for addition in additions])
        return [model.test(groups, additions[0].is_fine) for model in models]

    def _judged(self, offered: Sequence[Candidate], by_response: Sequence[ScoreTest]) -> list[Tested]:
        """A term counts by the response in which it is clearest, with Bonferroni's correction."""
        rows = self.sample.count
        responses = len(by_response)
        p_values = np.min([test.p_value for test in by_response], 0) * responses
        evidence = np.max([log_bayes_factor(*test, rows) for test in by_response], 0) - np.log(responses)
        excess = np.max([test.statistic - test.degrees_of_freedom for test in by_response], 0)
        tested = []
        for (addition, odds), p_value, log_factor, beyond_chance in zip(
            offered, p_values.tolist(), evidence.tolist(), excess.tolist(), strict=True
        ):
            is_negligible = self._is_detail(addition) and beyond_chance < NEGLIGIBLE_BIAS * sqrt(rows)
            is_admitted = p_value < ADMISSION_LEVEL * odds / self.strictness and not is_negligible
            log_odds = log_factor + np.log(odds / self.strictness)
            tested.append(
                Tested(addition, self.sample.plan.column, min(p_value, 1.0), odds, log_odds, is_admitted)
            )
        return tested

    def _is_detail(self, addition: Addition) -> bool:
        """Whether it could bias an effect only through its likeness to something in another equation."""
        return addition.is_fine or set(addition.columns) <= set(self.parents.covariates)

    def _width(self, addition: Addition) -> int:
        width = addition.knots - 2 if addition.shape == "curve" else 0
        if addition.origin is not None:  # the logarithm itself is a column too
            width += 1
        width = max(width, 1)
        for name in addition.columns:
            column = self.sample.whole[name]
            if column.levels or column.name in self.levels or addition.shape == "levels":
                width *= len(column.distinct) - 1
        return width

    def _strength(self, name: str) -> float:
        """The share of the response's variance that a column explains on its own."""
        x = self.columns(Addition((name,)), self.levels)
        y = self.sample.responses[0].y
        y = y - y.mean()
        return float((x @ y) @ by_normal_equations(x.T, y))


def _admitted(tests: Iterable[Tested]) -> dict[Addition, Tested]:
    return {test.addition: test for test in tests if test.is_admitted}


def p_words(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"

"""Forward selection by score tests."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.terms.additions import SPLINE_KNOTS, Addition, Columns, by_level
from chirho_mediation.defaults.terms.candidates import Parents, candidates
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.working_model import WorkingModel
from chirho_mediation.model.chunks import slices
from chirho_mediation.numerics.least_squares import by_normal_equations

# Divides the thresholds for a formula that was written, which leaves about 1% of false alarms.
WRITTEN_STRICTNESS = 100
MAX_ADMITTED = 12  # additions, in one search
MAX_CHUNK_NUMBERS = 2**19  # in the columns that are tested at once


class Tested(NamedTuple):
    addition: Addition
    equation: str
    p_value: float
    threshold: float

    @property
    def is_admitted(self) -> bool:
        return self.p_value < self.threshold


class Search:
    def __init__(
        self, sample: Sample, parents: Parents, strictness: float, columns: Columns | None = None
    ) -> None:
        """`strictness` divides every threshold. Searches on the same rows may share their `columns`."""
        self.sample = sample
        self.parents = parents
        self.strictness = strictness
        self.columns = columns or Columns(sample.whole, sample.rows)
        self.levels = by_level(sample.plan.formula)
        self.x = sample.design(sample.plan.formula)[1]
        self.responses = [response for response in sample.responses if response.max_columns > len(self.x)]
        self.added: set[Addition] = set()

    def admitted(self) -> Iterator[Tested]:
        """Each step admits what lies furthest below its threshold, but a plain logarithm before a curve in it."""
        for _ in range(MAX_ADMITTED):
            passed = {test.addition: test for test in self.tests() if test.is_admitted}
            if not passed:
                return
            strongest = min(passed.values(), key=lambda test: test.p_value / test.threshold)
            strongest = passed.get(strongest.addition._replace(shape="log"), strongest)
            yield strongest
            if strongest.addition.shape == "levels":
                self.levels |= set(strongest.addition.columns)
            self.added.update(strongest.addition.margins)
            new_columns = [self.columns(margin, self.levels) for margin in strongest.addition.margins]
            self.x = np.vstack([self.x, *new_columns])

    def tests(self) -> list[Tested]:
        sample = self.sample
        tested = []
        models = [WorkingModel(response, self.x, sample.sampling) for response in self.responses]
        if not models:
            return []
        columns_left = max(response.max_columns for response in self.responses) - len(models[0].basis)
        by_width: dict[int, list[tuple[Addition, float]]] = defaultdict(list)
        for addition, threshold in candidates(self.parents, sample.whole, self.levels, self._strength):
            if addition not in self.added:
                threshold = threshold / self.strictness / self.parents.strictness(addition)
                by_width[self._width(addition)].append((addition, threshold))
        for width, of_width in by_width.items():
            if not 0 < width <= columns_left:
                continue
            for chunk in slices(len(of_width), MAX_CHUNK_NUMBERS // (width * sample.count + 1)):
                groups = np.array([self.columns(addition, self.levels) for addition, _ in of_width[chunk]])
                # Bonferroni's correction for the responses.
                p_values = np.min([model.p_values(groups) for model in models], 0) * len(models)
                tested += [
                    Tested(addition, sample.plan.column, min(float(p), 1.0), threshold)
                    for (addition, threshold), p in zip(of_width[chunk], p_values, strict=True)
                ]
        return tested

    def _width(self, addition: Addition) -> int:
        width = SPLINE_KNOTS.get(addition.shape, 2) - 2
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
        y = self.responses[0].y - self.responses[0].y.mean()
        return float((x @ y) @ by_normal_equations(x.T, y))


def p_words(p_value: float) -> str:
    return "p < 0.001" if p_value < 0.001 else f"p = {p_value:.2g}"

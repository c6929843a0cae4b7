"""The additions that are tested for an equation, each with the p-value that admits it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from chirho_mediation.defaults.terms.additions import Addition, Shape
from chirho_mediation.tables.column import Column, Table

SIGNIFICANCE = 0.05  # the conventional level, which each kind of addition shares out among its tests
MEDIATOR_CURVE_LEVEL = 0.15  # lenient, because a missed bend in the mediator moves the indirect effect most
CURVE_BY_ARM_LEVEL = 0.01
LATENT_STRICTNESS = 200.0
MAX_CODED_LEVELS = 20  # whole numbers with more distinct values are not taken for codes
MAX_PAIRED = 10  # of more covariates or mediators, only the products of the strongest are tested
LONG_TAIL_RATIO = 5.0  # of the largest value to the median


@dataclass(frozen=True)
class Parents:
    """What an equation reads, by role, and what may be done with it."""

    treatment: str | None
    mediators: Sequence[str]
    covariates: Sequence[str]
    of_outcome: bool
    interaction: bool = True
    origins: Mapping[str, float] = field(default_factory=dict)  # of the mediators that stay above one
    as_numbers: Collection[str] = ()  # covariates that must not become levels
    latent: Collection[str] = ()

    def strictness(self, addition: Addition) -> float:
        """A score only hints at a bend in a latent variable, and a bend costs quadrature, so it must be very clear."""
        count = sum(name in self.latent for name in addition.columns)
        return LATENT_STRICTNESS if count > 1 or (count and addition.shape != "line") else 1.0


def candidates(
    parents: Parents, table: Table, levels: set[str], strength: Callable[[str], float]
) -> Iterator[tuple[Addition, float]]:
    """`levels` are the numbers that already enter by level. `strength` ranks the columns by what they explain."""
    treatment = parents.treatment
    mediators = parents.mediators
    covariates = parents.covariates
    covariate_level = SIGNIFICANCE / max(len(covariates), 1)
    mediator_share = 1 / max(len(mediators), 1)
    # The treatment, if it may interact with the mediators.
    crossed = treatment if parents.interaction else None

    def curves(name: str) -> list[Addition]:
        return [] if name in levels else _curves(name, table[name], parents)

    for name in covariates:
        for curve in curves(name):
            yield curve, covariate_level
        if name not in (*levels, *parents.as_numbers) and _could_be_codes(table[name]):
            yield Addition((name,), "levels"), covariate_level
        if treatment:
            yield Addition((treatment, name)), covariate_level
        for mediator in mediators:
            yield Addition((mediator, name)), covariate_level * mediator_share
            if crossed and parents.of_outcome:
                yield Addition((crossed, mediator, name)), covariate_level * mediator_share

    covariate_pairs = _strongest_pairs(covariates, strength)
    for pair in covariate_pairs:
        yield Addition(pair), SIGNIFICANCE / len(covariate_pairs)
    mediator_pairs = _strongest_pairs(mediators, strength)
    for pair in mediator_pairs:
        yield Addition(pair), SIGNIFICANCE / len(mediator_pairs) / len(mediators)

    # A bend in one of several mediators makes every world costly, so each must be clearer.
    simplest_curve_level = MEDIATOR_CURVE_LEVEL if parents.of_outcome else SIGNIFICANCE
    for name in mediators:
        mediator_curves = curves(name)
        if mediator_curves:
            simplest = mediator_curves[0]
            yield simplest, simplest_curve_level * mediator_share**2
            if crossed and parents.of_outcome:
                yield simplest._replace(columns=(crossed, name)), CURVE_BY_ARM_LEVEL * mediator_share
        for curve in mediator_curves[1:]:
            yield curve, SIGNIFICANCE * mediator_share**2
        if crossed:
            yield Addition((crossed, name)), SIGNIFICANCE * mediator_share

    if treatment:
        for curve in curves(treatment):
            yield curve, SIGNIFICANCE


def _curves(name: str, column: Column, parents: Parents) -> list[Addition]:
    """Return the curves that a column has values enough for, the simplest first."""
    if column.levels:
        return []
    distinct_values = len(column.distinct)
    origin = parents.origins.get(name)
    # On its own scale, a long tail would hold a curve's last piece by a few rows.
    may_take_logarithm = name in parents.covariates and name not in parents.as_numbers
    if may_take_logarithm and distinct_values > 5 and _spans_magnitudes(column):
        origin = 0.0
    # The fewest distinct values that each shape needs.
    min_values: dict[Shape, int] = {"small": 3, "large": 6}
    if origin is not None:
        min_values = {"log": 3, "small": 4, "large": 7}
    return [Addition((name,), shape, origin) for shape in min_values if distinct_values >= min_values[shape]]


def _strongest_pairs(names: Sequence[str], strength: Callable[[str], float]) -> list[tuple[str, str]]:
    if len(names) > MAX_PAIRED:
        strongest = set(sorted(names, key=strength)[-MAX_PAIRED:])
        names = [name for name in names if name in strongest]
    return list(combinations(names, 2))


def _could_be_codes(column: Column) -> bool:
    return (
        not column.levels and 2 < len(column.distinct) <= MAX_CODED_LEVELS and not (column.distinct % 1).any()
    )


def _spans_magnitudes(column: Column) -> bool:
    """Whether it has a true zero and a long tail, as incomes do."""
    return column.distinct[0] > 0 and column.distinct[-1] > LONG_TAIL_RATIO * np.median(column.distinct)

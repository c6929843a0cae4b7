"""The additions that are tested for an equation, each with the p-value that admits it."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from chirho_mediation.defaults.terms.additions import Addition, Shape
from chirho_mediation.tables.column import Column, Table

SIGNIFICANCE = 0.05  # the conventional level, which each kind of addition shares out among its tests
MEDIATOR_BEND = 0.15  # lenient, because a missed bend in the mediator moves the indirect effect most
BEND_BY_ARM = 0.01
LATENT_STRICTNESS = 200.0
MAX_LEVELS = 20
MAX_PAIRED = 10
LONG_TAIL = 5.0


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
    """`levels` are the numbers that already enter by level."""
    treatment = parents.treatment
    mediators = parents.mediators
    covariates = parents.covariates
    covariate_level = SIGNIFICANCE / max(len(covariates), 1)
    mediator_share = 1 / max(len(mediators), 1)
    crossed = treatment if parents.interaction else None

    def curves(name: str) -> list[Addition]:
        values = 0 if name in levels or table[name].levels else len(table[name].distinct)
        # On its own scale, a long tail would hold a curve's last piece by a few rows.
        is_long = (
            values > 5
            and name in covariates
            and name not in parents.as_numbers
            and _spans_magnitudes(table[name])
        )
        origin = 0.0 if is_long else parents.origins.get(name)
        # The fewest distinct values that each shape needs.
        min_values: dict[Shape, int] = {"small": 3, "large": 6}
        if origin is not None:
            min_values = {"log": 3, "small": 4, "large": 7}
        return [Addition((name,), shape, origin) for shape in min_values if values >= min_values[shape]]

    for name in covariates:
        yield from ((curve, covariate_level) for curve in curves(name))
        if name not in (*levels, *parents.as_numbers) and _could_be_codes(table[name]):
            yield Addition((name,), "levels"), covariate_level
        if treatment:
            yield Addition((treatment, name)), covariate_level
        for mediator in mediators:
            yield Addition((mediator, name)), covariate_level * mediator_share
            if crossed and parents.of_outcome:
                yield Addition((crossed, mediator, name)), covariate_level * mediator_share
    for names in (covariates, mediators):
        strongest = set(names if len(names) <= MAX_PAIRED else sorted(names, key=strength)[-MAX_PAIRED:])
        pairs = list(combinations([name for name in names if name in strongest], 2))
        yield from (
            (Addition(pair), SIGNIFICANCE / len(pairs) / (1 if names is covariates else len(names)))
            for pair in pairs
        )
    # A bend in one of several mediators makes every world costly, so each must be clearer.
    for name in mediators:
        first = (MEDIATOR_BEND if parents.of_outcome else SIGNIFICANCE) * mediator_share**2
        for number, curve in enumerate(curves(name)):
            yield curve, SIGNIFICANCE * mediator_share**2 if number else first
            if not number and crossed and parents.of_outcome:
                yield curve._replace(columns=(crossed, name)), BEND_BY_ARM * mediator_share
        if crossed:
            yield Addition((crossed, name)), SIGNIFICANCE * mediator_share
    if treatment:
        yield from ((curve, SIGNIFICANCE) for curve in curves(treatment))


def _could_be_codes(column: Column) -> bool:
    return not column.levels and 2 < len(column.distinct) <= MAX_LEVELS and not (column.distinct % 1).any()


def _spans_magnitudes(column: Column) -> bool:
    """Whether it has a true zero and a long tail, as incomes do."""
    return column.distinct[0] > 0 and column.distinct[-1] > LONG_TAIL * np.median(column.distinct)

"""The additions that are tested for an equation, each with its prior odds.

The terms of one kind, such as the covariates' curves, share their odds. The more a term asks, the less it gets of them.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations, product
from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.terms.additions import KNOTS, Addition
from chirho_mediation.tables.column import Column, Table

ADMISSION_LEVEL = 0.1  # a term is fitted if its p-value is under this times its prior odds
FINER = 1 / 2  # on the odds, for a product of two columns, and for each doubling of a curve's pieces
# On the odds too, for a product of three columns, a fine curve or one that differs by arm, and a mediator's levels.
RARE = 1 / 8
PRODUCT_ODDS = 2 / 3  # of treatment x mediator
MEDIATOR_CURVE_ODDS = 1 / 2  # less than a covariate's, which costs the effects no width if it is in by chance
# Of a curve in a dose that is shifted. That effect is an average slope, which a line nearly gives.
SHIFTED_DOSE_ODDS = 1 / 4
COMPARED_DOSE_ODDS = 1.0
ANY_CUT = 1 / 256  # for a step, whose place the data choose
# A score only hints at a bend in a latent variable, and a bend costs quadrature, so it must be very clear.
IN_LATENT = 1 / 400
SIGNIFICANCE = ADMISSION_LEVEL * FINER  # for the kinds of term that have tests of their own, each as a whole
MAX_PAIRED = 10  # of more covariates or mediators, only the products of the strongest are tested
LONG_TAIL_RATIO = 5.0  # of the largest value to the median


class Candidate(NamedTuple):
    addition: Addition
    odds: float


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
    modifiers: Collection[str] = ()  # covariates at whose values the effects are asked for
    latent: Collection[str] = ()
    is_approximate: bool = False  # its residuals only hint at its shape, so it takes no steps or fine curves
    dose_odds: float = SHIFTED_DOSE_ODDS

    @cached_property
    def shape_odds(self) -> dict[str, float]:
        """The prior odds of each column's simplest curve."""
        odds = {self.treatment: self.dose_odds} if self.treatment else {}
        odds |= {name: MEDIATOR_CURVE_ODDS / len(self.mediators) for name in self.mediators}
        odds |= {name: 1 / len(self.covariates) for name in self.covariates}
        return {name: share * IN_LATENT if name in self.latent else share for name, share in odds.items()}


def candidates(
    parents: Parents, table: Table, levels: set[str], strength: Callable[[str], float]
) -> Iterator[Candidate]:
    """Yield all but the steps and the fine curves, which only the residuals can suggest.

    `levels` are the numbers that already enter by level. `strength` ranks the columns by what they explain.
    """
    simplest_curves = {}
    for name in parents.shape_odds:
        if name in levels or table[name].levels:
            continue
        coarse_curves = [curve for curve in curves(table[name], parents) if not curve.addition.is_fine]
        yield from coarse_curves
        if coarse_curves:
            simplest_curves[name] = coarse_curves[0].addition
        if name not in (parents.treatment, *parents.latent) and table[name].is_whole:
            yield from _for_whole_numbers(table[name], parents)

    treatments = [parents.treatment] if parents.treatment else []
    crossed = treatments if parents.interaction else []  # it may interact with the mediators
    crossed_twice = crossed if parents.of_outcome else []
    mediators = parents.mediators
    covariates = parents.covariates
    by_arm = [
        simplest_curves[name]._replace(columns=(treatment, name))
        for treatment, name in product(crossed_twice, mediators)
        if name in simplest_curves
    ]
    bent_paths = [
        curve.addition._replace(columns=(cause, name))
        for name in covariates
        if name in parents.modifiers and name in simplest_curves
        for cause, curve in product([*treatments, *mediators], curves(table[name], parents))
        if not curve.addition.is_fine
    ]
    kinds = [
        (_products(product(crossed, mediators)), PRODUCT_ODDS),
        (_products(product(treatments, covariates)), FINER),
        (_products(product(mediators, covariates)), FINER),
        (_products(combinations(strongest(covariates, strength, MAX_PAIRED), 2)), FINER),
        (_products(combinations(strongest(mediators, strength, MAX_PAIRED), 2)), RARE),
        (_products(product(crossed_twice, mediators, covariates)), RARE),
        (by_arm, MEDIATOR_CURVE_ODDS * RARE),
        (bent_paths, FINER),
    ]
    for additions, shared_odds in kinds:
        for addition in additions:
            latent_factors = sum(name in parents.latent for name in addition.columns)
            is_bent = latent_factors > 1 or (latent_factors and addition.shape != "line")
            yield Candidate(addition, shared_odds / len(additions) * (IN_LATENT if is_bent else 1))


def _for_whole_numbers(column: Column, parents: Parents) -> Iterator[Candidate]:
    """Yield its levels and, where it may have to stay a number, a curve with as many knots as it has values."""
    name = column.name
    values = len(column.distinct)
    is_mediator = name in parents.mediators
    # The more values a number has, the likelier it is a quantity.
    odds = parents.shape_odds[name] * 2 / values * (RARE if is_mediator else 1)
    if name not in parents.as_numbers:
        yield Candidate(Addition((name,), "levels"), odds)
    max_knots = KNOTS[1] if is_mediator else KNOTS[-1]
    if (is_mediator or name in parents.as_numbers) and KNOTS[0] < values <= max_knots:
        yield Candidate(Addition((name,), "curve", values), odds * FINER)


def chance_of(odds: float) -> float:
    return odds / (1 + odds)


def _products(column_sets: Iterator[tuple[str, ...]]) -> list[Addition]:
    return [Addition(columns) for columns in column_sets]


def curves(column: Column, parents: Parents) -> list[Candidate]:
    """Return the curves that a number has values enough for, the simplest first."""
    name = column.name
    distinct_values = len(column.distinct)
    origin = parents.origins.get(name)
    # On its own scale, a long tail would hold a curve's last piece by a few rows.
    may_take_logarithm = name in parents.covariates and name not in parents.as_numbers
    if may_take_logarithm and distinct_values > 5 and _spans_magnitudes(column):
        origin = 0.0
    additions = []
    if origin is not None and distinct_values > 2:
        additions.append(Addition((name,), "log", origin=origin))
    # With a knot at every value, a curve would be the levels under another name. Only the simplest may be.
    spare_values = distinct_values - len(additions)
    usable = [knots for knots in KNOTS if knots < spare_values or knots == spare_values == KNOTS[0]]
    additions += [Addition((name,), "curve", knots, origin) for knots in usable]
    odds = parents.shape_odds[name]
    return [
        Candidate(addition, odds * FINER**number * (RARE if addition.is_fine else 1))
        for number, addition in enumerate(additions)
    ]


def strongest(names: Sequence[str], strength: Callable[[str], float], count: int) -> Sequence[str]:
    if len(names) <= count:
        return names
    kept = set(sorted(names, key=strength)[-count:])
    return [name for name in names if name in kept]


def _spans_magnitudes(column: Column) -> bool:
    """Whether it has a true zero and a long tail, as incomes do."""
    return column.distinct[0] > 0 and column.distinct[-1] > LONG_TAIL_RATIO * np.median(column.distinct)

"""What can be added to a formula, and how it is written there."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from math import prod
from typing import Literal, NamedTuple

from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula, quote, term_in_words
from chirho_mediation.study.formula.tokens import substitute
from chirho_mediation.tables.column import Table

SURE = 1.0  # the prior chance of a term that is not optional
EVEN = 0.5
KNOTS = (3, 5, 9, 17, 33, 65)  # each curve has twice the pieces of the one before
Shape = Literal["line", "log", "curve", "step", "levels"]


class Addition(NamedTuple):
    """The product of some columns, of which the last takes a shape."""

    columns: tuple[str, ...]
    shape: Shape = "line"
    knots: int = 0  # of a curve
    origin: float | None = None  # if it has one, its curve is in the logarithm of its distance from this
    cut: float = 0.0  # of a step

    def __str__(self) -> str:
        levels = self.columns if self.shape == "levels" else ()
        return term_in_words(parse_formula(self.written(levels), "").terms[-1])

    @property
    def margins(self) -> list["Addition"]:
        """The lower terms that it needs, and then itself."""
        *others, last = self.columns
        margins = []
        for size in range(2, len(self.columns) + 1):
            margins += [Addition(subset) for subset in combinations(self.columns, size)]
        shapes = [] if self.shape == "line" else [self]
        if self.shape == "curve" and self.origin is not None:
            shapes.insert(0, self.logarithm)
        for shaped in shapes:
            for size in range(len(others) + 1):
                margins += [shaped._replace(columns=(*subset, last)) for subset in combinations(others, size)]
        return margins

    @property
    def is_fine(self) -> bool:
        """Whether it can follow more detail than a smooth bend or two."""
        return self.shape in ("step", "levels") or self.knots > KNOTS[1]

    @property
    def can_be_optional(self) -> bool:
        """Levels replace their line. And one size for all of a fine curve's columns would shrink its broad shape."""
        is_fine_curve = self.knots > KNOTS[1] and len(self.columns) == 1
        return self.shape != "levels" and not is_fine_curve

    @property
    def logarithm(self) -> "Addition":
        return Addition(self.columns, "log", origin=self.origin)

    def written(self, levels: Collection[str]) -> str:
        """`levels` are the numbers that enter by level, which leaves them no other shape."""
        *others, last = (written_factor(name, levels) for name in self.columns)
        if self.columns[-1] not in levels:
            if self.origin is not None:
                last = f"log({last}{_minus(self.origin)})"
            if self.shape == "curve":
                last = f"rcs({last}, {self.knots})"
            elif self.shape == "step":
                last = f"I({last} > {self.cut:.15g})"
        return ":".join([*others, last])


def written_factor(name: str, levels: Collection[str]) -> str:
    """Write a column as a formula takes it. `levels` are the numbers that enter by level."""
    return f"C({quote(name)})" if name in levels else quote(name)


def _minus(origin: float) -> str:
    if not origin:
        return ""
    return f" - {origin:.15g}" if origin > 0 else f" + {-origin:.15g}"


def by_level(formula: Formula) -> set[str]:
    """Return the columns that the formula wraps in C()."""
    return {factor[1][1] for factor in formula.factors if factor[0] == "C"}


def width(formula: Formula, table: Table, reading: str | None = None) -> int:
    """Count the design's columns, or those that read a column."""

    def columns(factor: tuple) -> int:
        if factor[0] == "C":
            return len(table[factor[1][1]].distinct) - 1
        if factor[0] == "column" and table[factor[1]].levels:
            return len(table[factor[1]].distinct) - 1
        return 1

    terms = (term for term in formula.terms if reading is None or reading in Formula("", (term,)).columns)
    return sum(prod(map(columns, term)) for term in terms)


def extended(plan: EquationPlan, chances: Mapping[tuple[Addition, ...], float], table: Table) -> EquationPlan:
    """Write additions after the formula, but for those that it holds or that others cover.

    Each key has additions that are in or out together, and comes after their margins. Its value is their prior chance.
    """

    def terms_of(text: str) -> set[frozenset]:
        return set(map(frozenset, parse_formula(text, plan.column, table.resolve).terms))

    def with_levels(text: str) -> str:
        for name in sorted(new_levels):
            text = substitute(text, name, f"C({quote(name)})", table.resolve, in_calls=False)
        return text

    additions = [addition for group in chances for addition in group]
    levels = by_level(plan.formula)
    new_levels = {addition.columns[0] for addition in additions if addition.shape == "levels"} - levels
    levels |= new_levels
    text = with_levels(plan.formula.text)
    optional = {with_levels(part): chance for part, chance in plan.optional.items()}
    present_terms = terms_of(text)
    for group, chance in chances.items():
        parts = []
        finest = list(_at_their_finest(group, additions))
        for addition in finest:
            part = addition.written(levels)
            new_terms = terms_of(f"0 + {part}") - present_terms
            if new_terms:
                parts.append(part)
                present_terms |= new_terms
        text = " + ".join([text, *parts])
        if parts and chance < SURE and finest[0].can_be_optional:
            optional[" + ".join(parts)] = float(f"{chance:.2g}")  # rounded, so that it can be written
    return replace(plan.with_formula(text, table), optional=optional)


def _at_their_finest(group: Sequence[Addition], additions: Sequence[Addition]) -> Iterator[Addition]:
    """A column has one curve, with the most knots that any addition gives it."""
    for addition in group:
        alike = (
            other
            for other in additions
            if (other.columns[-1], other.shape, other.origin)
            == (addition.columns[-1], addition.shape, addition.origin)
        )
        yield addition._replace(knots=max(other.knots for other in alike))

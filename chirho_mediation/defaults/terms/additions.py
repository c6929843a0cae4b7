"""What can be added to a formula: how it is written, said and computed."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from functools import reduce
from itertools import combinations
from math import prod
from typing import Literal, NamedTuple

import numpy as np

from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.splines import knots_of
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula, quote
from chirho_mediation.study.formula.tokens import substitute
from chirho_mediation.tables.column import Table

SPLINE_KNOTS = {"small": 3, "large": 5}
Shape = Literal["line", "small", "large", "log", "levels"]


class Addition(NamedTuple):
    """The product of some columns, of which the last takes a shape."""

    columns: tuple[str, ...]
    shape: Shape = "line"
    origin: float | None = None  # if it has one, its curve is in the logarithm of its distance from this

    def __str__(self) -> str:
        *others, last = self.columns
        shaped = {"line": last, "log": f"the logarithm of {last}", "levels": f"the levels of {last}"}
        return " x ".join([*others, shaped.get(self.shape, f"a curve in {last}")])

    @property
    def margins(self) -> list["Addition"]:
        """The lower terms that it needs, and then itself."""
        *others, last = self.columns
        margins = []
        for size in range(2, len(self.columns) + 1):
            margins += [Addition(subset) for subset in combinations(self.columns, size)]
        if self.shape != "line":
            for size in range(len(others) + 1):
                margins += [self._replace(columns=(*subset, last)) for subset in combinations(others, size)]
        return margins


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


def extended(plan: EquationPlan, additions: Iterable[Addition], table: Table) -> EquationPlan:
    """Write the additions after the formula, but for those that it holds or that others cover."""
    additions = list(dict.fromkeys(margin for addition in additions for margin in addition.margins))
    if not additions:
        return plan

    def terms_of(text: str) -> set[frozenset]:
        return set(map(frozenset, parse_formula(text, plan.column, table.resolve).terms))

    levels = by_level(plan.formula)
    levels |= {addition.columns[0] for addition in additions if addition.shape == "levels"}
    text = plan.formula.text
    for name in sorted(levels - by_level(plan.formula)):
        text = substitute(text, name, f"C({quote(name)})", table.resolve, in_calls=False)
    present_terms = terms_of(text)
    for addition in additions:
        is_small_curve = addition.shape == "small" and len(addition.columns) == 1
        if is_small_curve and addition._replace(shape="large") in additions:
            continue
        term = _written(addition, levels)
        new_terms = terms_of(f"0 + {term}") - present_terms
        if new_terms:
            text = f"{text} + {term}"
            present_terms |= new_terms
    return replace(plan, formula=parse_formula(text, plan.column, table.resolve))


def written_factor(name: str, levels: Collection[str]) -> str:
    """Write a column as a formula takes it. `levels` are the numbers that enter by level."""
    return f"C({quote(name)})" if name in levels else quote(name)


def _written(addition: Addition, levels: Collection[str]) -> str:
    *others, last = (written_factor(name, levels) for name in addition.columns)
    if addition.shape != "line" and addition.columns[-1] not in levels:
        if addition.origin is not None:
            last = f"log({last}{_minus(addition.origin)})"
        if addition.shape in SPLINE_KNOTS:
            last = f"rcs({last}, {SPLINE_KNOTS[addition.shape]})"
    return ":".join([*others, last])


def _minus(origin: float) -> str:
    if not origin:
        return ""
    return f" - {origin:.15g}" if origin > 0 else f" + {-origin:.15g}"


class Columns:
    """Computes additions on some rows, [columns, rows], centred so that a product stands apart from its factors."""

    def __init__(self, table: Table, rows: np.ndarray) -> None:
        self.table = table
        self.rows = rows
        self.known: dict[Addition, np.ndarray] = {}

    def __call__(self, addition: Addition, levels: set[str]) -> np.ndarray:
        factors = [Addition((name,)) for name in addition.columns[:-1]]
        factors.append(addition._replace(columns=addition.columns[-1:]))
        by_factor = []
        for factor in factors:
            (name,) = factor.columns
            if name in levels or self.table[name].levels:
                factor = factor._replace(shape="levels")
            by_factor.append(self._shaped(factor))
        return reduce(_all_products, by_factor)

    def _shaped(self, single: Addition) -> np.ndarray:
        if single not in self.known:
            column = self.table[single.columns[0]]
            x = column.values[self.rows]
            seen = column.values[~column.gaps]
            if single.shape == "levels":
                columns = 1.0 * (x == column.distinct[1:, None])
            elif single.origin is not None:
                x = np.log(x - single.origin)
                seen = np.log(seen - single.origin)
                columns = np.vstack([x, *_bends(x, seen, single.shape)])
            else:
                columns = _bends(x, seen, single.shape) if single.shape in SPLINE_KNOTS else x[None]
            columns = columns - columns.mean(1, keepdims=True)
            self.known[single] = columns / (np.sqrt(np.square(columns).mean()) or 1)
        return self.known[single]


def _all_products(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Multiply each column of one [columns, rows] by each of the other."""
    return (first[:, None] * second).reshape(-1, first.shape[-1])


def _bends(x: np.ndarray, seen: np.ndarray, shape: Shape) -> np.ndarray:
    """Truncated cubes that, with a line, span the restricted cubic spline whose knots come from the values `seen`."""
    if shape not in SPLINE_KNOTS:
        return np.empty((0, len(x)))
    knots = knots_of("rcs", seen, SPLINE_KNOTS[shape])
    beyond = (x - knots[:, None]).clip(min=0) / np.ptp(knots)
    cubes = beyond * beyond * beyond
    share = ((knots[-1] - knots[:-2]) / (knots[-1] - knots[-2]))[:, None]
    return cubes[:-2] - share * cubes[-2] + (share - 1) * cubes[-1]

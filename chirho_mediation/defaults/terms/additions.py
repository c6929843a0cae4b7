"""What can be added to a formula: how it is written, said and computed."""

from collections.abc import Iterable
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

KNOTS = {"small": 3, "large": 5}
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
        margins = [
            Addition(subset)
            for size in range(2, len(self.columns) + 1)
            for subset in combinations(self.columns, size)
        ]
        if self.shape != "line":
            margins += [
                self._replace(columns=(*subset, last))
                for size in range(len(others) + 1)
                for subset in combinations(others, size)
            ]
        return margins


def by_level(formula: Formula) -> set[str]:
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
    levels = by_level(plan.formula) | {a.columns[0] for a in additions if a.shape == "levels"}
    text = plan.formula.text
    for name in sorted(levels - by_level(plan.formula)):
        text = substitute(text, name, f"C({quote(name)})", table.resolve, in_calls=False)
    held = set(map(frozenset, parse_formula(text, plan.column, table.resolve).terms))
    for addition in additions:
        *others, last = (f"C({quote(name)})" if name in levels else quote(name) for name in addition.columns)
        if (
            addition.shape == "small"
            and len(addition.columns) == 1
            and addition._replace(shape="large") in additions
        ):
            continue
        if addition.shape != "line" and addition.columns[-1] not in levels:
            last = last if addition.origin is None else f"log({last}{_less(addition.origin)})"
            last = f"rcs({last}, {KNOTS[addition.shape]})" if addition.shape in KNOTS else last
        term = ":".join([*others, last])
        new = set(map(frozenset, parse_formula(f"0 + {term}", plan.column, table.resolve).terms)) - held
        if new:
            text = f"{text} + {term}"
            held |= new
    return replace(plan, formula=parse_formula(text, plan.column, table.resolve))


def _less(origin: float) -> str:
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
        parts = [Addition((name,)) for name in addition.columns[:-1]]
        parts.append(addition._replace(columns=addition.columns[-1:]))
        parts = [
            p._replace(shape="levels") if p.columns[0] in levels or self.table[p.columns[0]].levels else p
            for p in parts
        ]
        return reduce(lambda a, b: (a[:, None] * b).reshape(-1, a.shape[-1]), map(self._shaped, parts))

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
                columns = _bends(x, seen, single.shape) if single.shape in KNOTS else x[None]
            columns = columns - columns.mean(1, keepdims=True)
            self.known[single] = columns / (np.sqrt(np.square(columns).mean()) or 1)
        return self.known[single]


def _bends(x: np.ndarray, seen: np.ndarray, shape: Shape) -> np.ndarray:
    """Truncated cubes that, with a line, span the restricted cubic spline whose knots come from the values `seen`."""
    if shape not in KNOTS:
        return np.empty((0, len(x)))
    knots = knots_of("rcs", seen, KNOTS[shape])
    beyond = (x - knots[:, None]).clip(min=0) / np.ptp(knots)
    cubes = beyond * beyond * beyond
    share = ((knots[-1] - knots[:-2]) / (knots[-1] - knots[-2]))[:, None]
    return cubes[:-2] - share * cubes[-2] + (share - 1) * cubes[-1]

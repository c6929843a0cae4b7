"""Formulas in the probabilities of measured variables.

A sum binds its variables, and hides outer ones of the same name. An expression's `free` variables are those that
nothing in it binds or fixes.
"""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from operator import mul
from typing import TypeAlias

import numpy as np


@dataclass(frozen=True, eq=False)
class P:
    """The probability of some variables, given others."""

    of: tuple[str, ...]
    given: tuple[str, ...] = ()

    @cached_property
    def free(self) -> frozenset[str]:
        return frozenset((*self.of, *self.given))


@dataclass(frozen=True, eq=False)
class Product:
    factors: tuple["Expression", ...]

    @cached_property
    def free(self) -> frozenset[str]:
        return frozenset().union(*(factor.free for factor in self.factors))


@dataclass(frozen=True, eq=False)
class Sum:
    over: tuple[str, ...]
    body: "Expression"

    @cached_property
    def free(self) -> frozenset[str]:
        return self.body.free.difference(self.over)


@dataclass(frozen=True, eq=False)
class Ratio:
    top: "Expression"
    bottom: "Expression"

    @cached_property
    def free(self) -> frozenset[str]:
        return self.top.free | self.bottom.free


@dataclass(frozen=True, eq=False)
class At:
    """Its body with some variables at named values, such as x and x*."""

    body: "Expression"
    symbols: Mapping[str, str]

    @cached_property
    def free(self) -> frozenset[str]:
        return self.body.free.difference(self.symbols)


Expression: TypeAlias = P | Product | Sum | Ratio | At


def factors_of(expression: Expression) -> tuple[Expression, ...]:
    return expression.factors if isinstance(expression, Product) else (expression,)


def product(parts: Iterable[Expression]) -> Expression:
    factors = tuple(factor for part in parts for factor in factors_of(part))
    return factors[0] if len(factors) == 1 else Product(factors)


def ratio(top: Expression, bottom: Expression) -> Expression:
    """Cancel the factors that both share."""
    above = factors_of(top)
    below = factors_of(bottom)
    numerator = product(factor for factor in above if factor not in below)
    denominator = [factor for factor in below if factor not in above]
    return Ratio(numerator, product(denominator)) if denominator else numerator


def total(over: Iterable[str], body: Expression) -> Expression:
    """Drop the probabilities that sum to 1, and move what does not vary out of the sum."""
    over = list(over)
    if isinstance(body, Sum) and over:
        return total([*over, *body.over], body.body)
    factors = list(factors_of(body))
    while True:
        dropped = next((factor for factor in factors if _sums_to_one(factor, over, factors)), None)
        if dropped is None:
            break
        factors.remove(dropped)
        over = [name for name in over if name not in _bare(dropped).of]  # type: ignore[union-attr]
    inside = [factor for factor in factors if factor.free.intersection(over)]
    outside = [factor for factor in factors if factor not in inside]
    if not over:
        return product(outside)
    return product([*outside, Sum(tuple(over), product(inside))])


def _bare(factor: Expression) -> Expression:
    return factor.body if isinstance(factor, At) else factor


def _sums_to_one(factor: Expression, over: Collection[str], factors: list[Expression]) -> bool:
    bare = _bare(factor)
    return (
        isinstance(bare, P)
        and all(name in over and name in factor.free for name in bare.of)
        and not any(other.free.intersection(bare.of) for other in factors if other is not factor)
    )


def variables_of(expression: Expression) -> frozenset[str]:
    """Every variable that it reads, bound or free."""
    names: frozenset[str] = frozenset()
    seen = set()
    waiting = [expression]
    while waiting:
        part = waiting.pop()
        if part not in seen:
            seen.add(part)
            names |= part.free
            waiting += _parts(part)
    return names


def _parts(expression: Expression) -> tuple[Expression, ...]:
    match expression:
        case Product():
            return expression.factors
        case Ratio():
            return expression.top, expression.bottom
        case Sum() | At():
            return (expression.body,)
    return ()


def evaluate_on_table(
    expression: Expression, joint: np.ndarray, axes: Mapping[str, int], symbols: Mapping[str, int]
) -> np.ndarray:
    """`joint` is a probability table with a negative axis for each variable.

    `symbols` gives each named value's position. The result has the same axes, of length 1 for the variables
    that are not free.
    """
    known: dict[Expression, np.ndarray] = {}

    def margin(names: Collection[str]) -> np.ndarray:
        return joint.sum(tuple(axis for name, axis in axes.items() if name not in names), keepdims=True)

    def value(part: Expression) -> np.ndarray:
        if part not in known:
            match part:
                case P():
                    known[part] = margin(part.free) / margin(part.given)
                case Product():
                    known[part] = reduce(mul, map(value, part.factors), np.ones((1,) * joint.ndim))
                case Sum():
                    known[part] = value(part.body).sum(tuple(axes[name] for name in part.over), keepdims=True)
                case Ratio():
                    known[part] = value(part.top) / value(part.bottom)
                case At():
                    known[part] = value(part.body)
                    for name in part.body.free.intersection(part.symbols):
                        known[part] = known[part].take([symbols[part.symbols[name]]], axes[name])
        return known[part]

    return value(expression)

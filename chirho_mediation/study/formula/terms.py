"""What a formula says, as nested tuples that are plain JSON.

An expression is `("column", name)`, `("number", value)`, or an operator or function followed by
its arguments: `log(x + 1)` is `("log", ("+", ("column", "x"), ("number", 1.0)))`. A term is the
product of its factors, and each factor is an expression. The empty term is the intercept.

All that is computed over a cluster's rows has the head "mean": `first(x)` is the mean over its earliest row,
`("mean", ("first", ("column", "x")))`, and `size()` is `("mean", ("size",))`.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

Expression = tuple[Any, ...]
Term = tuple[Expression, ...]

ELEMENTWISE = ("log", "log2", "log10", "log1p", "sqrt", "exp", "abs")
SPLINES = ("ns", "bs", "rcs")  # (kind, variable, degrees of freedom or for rcs knots, which column)
COMPARISONS = (">", ">=", "<", "<=", "==", "!=")


class Varying(NamedTuple):
    """The terms left of the bar in (1 + m | school), and the columns that together name a cluster."""

    by: tuple[str, ...]
    terms: tuple[Term, ...]

    @property
    def grouping(self) -> str:
        return ":".join(self.by)


@dataclass(frozen=True)
class Formula:
    text: str
    terms: tuple[Term, ...]
    offset: Expression | None = None
    varying: tuple[Varying, ...] = ()

    @property
    def factors(self) -> list[Expression]:
        varying_terms = [term for group in self.varying for term in group.terms]
        factors = [factor for term in (*self.terms, *varying_terms) for factor in term]
        return [*factors, self.offset] if self.offset else factors

    @property
    def columns(self) -> tuple[str, ...]:
        return columns_of(*self.factors)

    @property
    def row_level_columns(self) -> tuple[str, ...]:
        """The columns that its terms read in the row itself, and not only in a cluster's mean."""
        return columns_of(*(factor for term in self.terms for factor in term if factor[0] != "mean"))

    @property
    def means(self) -> tuple[Expression, ...]:
        return means_in(*self.factors)

    def without(self, column: str) -> "Formula":
        """Take out the factors that read only this column, as if it were constant."""

        def reduced(terms: tuple[Term, ...]) -> tuple[Term, ...]:
            kept = (tuple(factor for factor in term if columns_of(factor) != (column,)) for term in terms)
            distinct = {frozenset(term): term for term in sorted(kept, key=len)}
            return tuple(distinct.values())

        varying = tuple(group._replace(terms=reduced(group.terms)) for group in self.varying)
        return replace(self, terms=reduced(self.terms), varying=varying)


def columns_of(*expressions: Expression) -> tuple[str, ...]:
    """List the columns that expressions read, in order of appearance."""
    names: list[str] = []
    for head, *arguments in expressions:
        if head == "column":
            names += arguments
        elif head != "number":
            names += columns_of(*arguments)
    return tuple(dict.fromkeys(names))


def means_in(*expressions: Expression) -> tuple[Expression, ...]:
    """List the calls of mean()."""
    means: list[Expression] = []
    for expression in expressions:
        head, *arguments = expression
        if head == "mean":
            means.append(expression)
        elif head not in ("column", "number"):
            means += means_in(*arguments)
    return tuple(dict.fromkeys(means))


def is_plain_mean(call: Expression) -> bool:
    return call[1][0] not in ("first", "size")


def quote(name: str) -> str:
    """Write a column's name as a formula needs it."""
    return name if re.fullmatch(r"[^\W\d][\w.]*", name) else "`" + name.replace("`", "``") + "`"


def spell(expression: Expression) -> str:
    """Write an expression for a message or a table."""
    head, *arguments = expression
    if head == "column":
        return quote(arguments[0])
    if head == "number":
        short = f"{arguments[0]:g}"
        return short if float(short) == arguments[0] else repr(arguments[0])
    if head == "mean" and not is_plain_mean(expression):
        return spell(arguments[0])
    if head in SPLINES:
        return f"{head}({spell(arguments[0])}, {spell(arguments[1])})[{spell(arguments[2])}]"
    if head.isidentifier():
        return f"{head}({', '.join(spell(argument) for argument in arguments)})"
    return head.join(map(_spell_operand, arguments))


def _spell_operand(expression: Expression) -> str:
    is_operation = not expression[0].isidentifier()
    return f"({spell(expression)})" if is_operation else spell(expression)


def term_in_words(term: Term) -> str:
    """Say what a term is, as in "arm x a curve in age"."""
    if len(term) == 1 and term[0][0] == "C":
        return f"the levels of {columns_of(*term)[0]}"
    return " x ".join(map(_factor_in_words, term))


def _factor_in_words(factor: Expression) -> str:
    head = factor[0]
    columns = " and ".join(columns_of(factor))
    if head in ("column", "C"):
        return columns
    if head in SPLINES:
        return f"a curve in {columns}"
    if head == "log":
        return f"the logarithm of {columns}"
    if head in COMPARISONS and factor[1][0] == "column" and not columns_of(factor[2]):
        cut = spell(factor[2]).replace("-1*", "-")  # a negative number is read as a product
        return f"a step in {columns} at {cut}"
    return spell(factor)


def write_terms(terms: Iterable[Term]) -> list[str]:
    """Write terms so that they can be parsed again. A spline's columns are written once, as the whole spline."""

    def written(factor: Expression) -> str:
        text = spell(factor)
        if factor[0] in SPLINES:
            return text.rpartition("[")[0]
        return text if factor[0].isidentifier() else f"I({text})"

    return list(dict.fromkeys(":".join(map(written, term)) for term in terms if term))

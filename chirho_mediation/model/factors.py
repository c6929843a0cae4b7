"""One factor of a term, coded as numeric columns."""

from dataclasses import dataclass
from functools import cached_property
from math import sqrt
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import DataError, FormulaError
from chirho_mediation.model.families.contrasts import sum_to_zero
from chirho_mediation.model.transforms import Bases, Values, evaluate, freeze
from chirho_mediation.study.clusters import means_of
from chirho_mediation.study.formula.terms import Expression, columns_of, spell
from chirho_mediation.tables.column import Table

MAX_FACTOR_LEVELS = 1_000


@dataclass(frozen=True)
class Factor:
    """A frozen expression with its coding.

    A factor has two forms. The reduced one (a centred number, or sum-to-zero contrasts) is for
    terms whose lower-order terms are in the formula; the full one (the number, or an indicator for
    each level) is for the others. Either way the formula spans what it says.
    """

    label: str
    expression: Expression
    levels: tuple[float, ...] = ()
    centre: float = 0.0
    scale: float = 1.0
    discrete: bool = False  # it has levels, or is a number with two values

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return columns_of(self.expression)

    @property
    def is_linear(self) -> bool:
        """Whether its columns are linear in one raw variable."""
        return len(self.levels) <= 2 and _is_linear(self.expression)

    def width(self, reduced: bool) -> int:
        if not self.levels:
            return 1
        return len(self.levels) - 1 if reduced else len(self.levels)

    def code(self, values: Values, reduced: bool, bases: Bases | None = None) -> tuple[Tensor, ...]:
        """Return `width` tensors, each of the shape of the variables that it reads."""
        x = evaluate(self.expression, values, bases)
        if not self.levels:
            intercept = -self.centre / self.scale if reduced else 0.0
            return (torch.add(x.new_full((), intercept), x, alpha=1 / self.scale),)
        coding = sum_to_zero(len(self.levels)) if reduced else np.eye(len(self.levels))
        if len(self.levels) == 2:  # as a line through both, so that a probability may stand in for the level
            second = (x - self.levels[0]) / (self.levels[1] - self.levels[0])
            return tuple(second * (high - low) + low for low, high in coding.T.tolist())
        position = torch.searchsorted(x.new_tensor(self.levels), x.contiguous())
        position = position.clamp(max=len(self.levels) - 1)
        return tuple(x.new_tensor(column)[position] for column in coding.T)


def _is_linear(expression: Expression) -> bool:
    head, *arguments = expression
    if head in ("+", "-", "*", "/") and arguments[1][0] == "number":
        return _is_linear(arguments[0])
    return head == "column"


# The search for terms builds each factor many times over.
_BUILT: WeakKeyDictionary[Table, dict[Expression, Factor]] = WeakKeyDictionary()


def build_factor(written: Expression, table: Table) -> Factor:
    built = _BUILT.setdefault(table, {})
    if written not in built:
        built[written] = _coded(written, table)
    return built[written]


def _coded(written: Expression, table: Table) -> Factor:
    label = written[1][1] if written[0] == "share" else spell(written)
    written = _reading_means(written, table)
    names = columns_of(written)
    text = [name for name in names if table[name].kind == "text"]
    if written[0] == "C" or (text and written[0] == "column"):
        column = table[names[0]]
        if len(column.distinct) > MAX_FACTOR_LEVELS:
            raise DataError(
                f"{label} has {len(column.distinct):,} levels, past the limit of {MAX_FACTOR_LEVELS:,}; "
                "group them, or leave the column out"
            )
        return Factor(label, ("column", column.name), tuple(column.distinct.tolist()), discrete=True)
    if text:
        raise FormulaError(
            f"{label} needs numbers, but {text[0]!r} has {table[text[0]].describe_values()}; "
            "use the column without a transform"
        )
    values = {name: torch.from_numpy(table[name].values) for name in names}
    expression = freeze(written, values)
    rows = np.flatnonzero(table.observed(names))
    if not len(rows):
        raise DataError(f"{label} has no value in any row, because its columns are never observed together")
    x = evaluate(expression, values).numpy()[rows]
    if not np.isfinite(x).all():
        row = rows[np.argmin(np.isfinite(x))]
        where = ", ".join(f"{name} is {table[name].values[row]:g}" for name in names)
        raise FormulaError(
            f"{label} has no finite value on {table.place(row)}, where {where}; "
            "change the transform, for instance from log(x) to log(x + 1)"
        )
    low = float(x.min())
    high = float(x.max())
    if low == high:
        return Factor(label, expression, centre=low, scale=abs(low) or 1.0)
    if ((x == low) | (x == high)).all():  # coded as two levels would be, so 0/1 and text share a prior
        return Factor(label, expression, (), (low + high) / 2, (high - low) / sqrt(2), discrete=True)
    if expression[0] == "spline":
        return Factor(label, expression, centre=float(x.mean()), scale=float(x.std()))
    subsample = x[:: len(x) // 20_000 + 1]
    centre = float(np.median(subsample))
    deviations = np.abs(subsample[subsample != centre] - centre)
    # An sd that outliers do not inflate.
    scale = 1.5 * float(np.median(deviations)) if len(deviations) else float(x.std())
    return Factor(label, expression, centre=centre, scale=scale)


def _reading_means(written: Expression, table: Table) -> Expression:
    """A cluster's mean is a column of the table."""
    head, *arguments = written
    if head == "mean":
        mean, *others = means_of(written, table)
        if others:
            raise FormulaError(
                f"{spell(written)} is a share for each level, so it cannot stand inside a transform"
            )
        return ("column", mean.name)
    if head in ("column", "number", "share"):
        return arguments[0] if head == "share" else written
    return (head, *(_reading_means(argument, table) for argument in arguments))

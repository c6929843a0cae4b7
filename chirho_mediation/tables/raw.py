"""Columns as their source holds them, before they are typed. Every reader returns these."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from numbers import Integral, Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.tables.numbers import DAYS, MIGHT_BE_GROUPED

EXACT_BELOW = 10**15  # a float or a spreadsheet keeps every digit of a smaller whole number
# Columns that the model does not use are read for the labels of summary rows, up to so many columns and cells.
_CONTEXT_COLUMNS = 40
_CONTEXT_CELLS = 200_000


@dataclass(frozen=True)
class Reading:
    """The options that say how to read a table. Columns are named as the user typed them."""

    sheet: str | int | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    letter_case: Literal["keep", "merge"] | None = None
    missing_values: Mapping[str | None, tuple[Any, ...]] = field(default_factory=dict)  # None: in any column
    types: Mapping[str, Literal["number", "text"]] = field(default_factory=dict)
    skip_lines: tuple[tuple[int, int], ...] = ()  # first and last, numbered as in messages
    identifiers: tuple[str, ...] = ()  # the columns whose values name clusters or groups
    imputation: str | None = None  # the identifier that numbers stacked imputations
    weights: str | None = None  # the column of weights, where an 8 beside 1 and 2 is not a missing-value code

    def kind_of(self, name: str) -> str | None:
        """Return 'number', 'text', 'identifier' or 'weights' if the options say what a column is, and else None."""
        if name in self.types:
            return self.types[name]
        if name in self.identifiers:
            return "identifier"
        return "weights" if name == self.weights else None

    def skips(self, place: int) -> bool:
        return any(first <= place <= last for first, last in self.skip_lines)

    def check_skips(self, end: int, word: str) -> None:
        for first, _ in self.skip_lines:
            if first > end:
                raise OptionError(f"skip_lines names {word} {first}, but the table ends at {word} {end}")


@dataclass(frozen=True, eq=False)
class RawColumn:
    cells: pa.Array | np.ndarray  # text, or float64 with NaN for gaps
    labels: Mapping[float, str] = field(default_factory=dict)  # value labels, for numbers
    categories: tuple[str, ...] = ()  # the source's own list of levels, for text
    ordered: bool = False
    proves_point: bool = False  # the numbers were written with a decimal point
    replaced: Mapping[str, str] = field(default_factory=dict)  # value labels that replaced text codes
    units: np.ndarray | None = None  # each cell's, where its format or its type gives one

    def take(self, keep: np.ndarray) -> "RawColumn":
        cells = self.cells[keep] if isinstance(self.cells, np.ndarray) else self.cells.filter(keep)
        return replace(self, cells=cells, units=None if self.units is None else self.units[keep])


def in_days(days: np.ndarray) -> RawColumn:
    return RawColumn(days, units=np.full(len(days), DAYS, dtype=object))


@dataclass(frozen=True, eq=False)
class RawTable:
    header: list[str]
    positions: dict[str, int]  # of each name asked for
    columns: dict[int, RawColumn]  # those positions, and those of `context_positions`; -1 is an index
    places: np.ndarray
    place_word: str = "row"
    point_is_decimal: bool = True  # whether 1.234 may be taken for a fraction with no other evidence
    blank_places: tuple[int, ...] = ()  # of the blank rows, which the reader has left out
    footnote_places: tuple[int, ...] = ()  # of the lines of prose, likewise
    descriptions: Mapping[str, str | None] = field(default_factory=dict)  # variable labels, by title

    def take(self, keep: np.ndarray) -> "RawTable":
        if keep.all():
            return self
        columns = {position: column.take(keep) for position, column in self.columns.items()}
        return replace(self, columns=columns, places=self.places[keep])

    def describe(self, rows: np.ndarray) -> tuple[str, str]:
        """Name some rows for a message: 'lines 3, 7-9', and the value of `skip_lines` that leaves them out."""
        places = self.places[rows]
        runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
        ranges = listing((f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs), 40)
        noun = f"{self.place_word}s" if len(places) > 1 else self.place_word
        return f"{noun} {ranges}", f"skip_lines={ranges!r}"


def context_positions(columns: int, rows: int) -> range:
    """The columns that are read besides the model's, for their labels: the first and, in a small table, more."""
    affordable = max(1, _CONTEXT_CELLS // max(rows, 1))
    return range(min(columns, _CONTEXT_COLUMNS, affordable))


def as_text(cells: Iterable[Any]) -> pa.Array:
    return pa.array([cell if isinstance(cell, str) else cell_text(cell) for cell in cells], pa.large_string())


def cell_text(cell: Any) -> str:
    """Write a cell of any type as text.

    A number gets an exponent if its point could be taken for grouped thousands, or if its last digits may be lost.
    """
    if isinstance(cell, bool | np.bool_):
        return str(bool(cell))
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, timedelta):
        cell = cell / timedelta(days=1)
    if isinstance(cell, Integral) or not isinstance(cell, Real):
        return str(cell)
    number = float(cell)
    if abs(number) >= EXACT_BELOW or (not number.is_integer() and re.match(MIGHT_BE_GROUPED, repr(number))):
        return np.format_float_scientific(number)
    return f"{number:.0f}" if number.is_integer() else repr(number)

"""Columns as their source holds them, before they are typed. Every reader returns these."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, Literal

import numpy as np
import pandas as pd
import pyarrow as pa


@dataclass(frozen=True)
class Reading:
    """The options that say how to read a table. Columns are named as the user typed them."""

    sheet: str | int | None = None
    encoding: str | None = None
    decimal: Literal[".", ","] | None = None
    letter_case: Literal["keep", "merge"] | None = None
    missing_values: Mapping[str | None, tuple[Any, ...]] = field(default_factory=dict)  # None: in any column
    types: Mapping[str, Literal["number", "text"]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class RawColumn:
    cells: pa.Array | np.ndarray  # text, or float64 with NaN for gaps
    labels: Mapping[float, str] = field(default_factory=dict)  # value labels, for numbers
    categories: tuple[str, ...] = ()  # the source's own list of levels, for text
    ordered: bool = False
    proves_point: bool = False  # the numbers were written with a decimal point


@dataclass(frozen=True, eq=False)
class RawTable:
    header: list[str]
    positions: dict[str, int]  # of each name asked for
    columns: dict[int, RawColumn]  # those positions and, where rows may be labelled, the first
    places: np.ndarray
    place_word: str = "row"
    point_is_decimal: bool = True  # whether 1.234 may be taken for a fraction with no other evidence
    all_names: list[str] | None = None  # if the header is only of the columns read


def as_text(cells: Iterable[Any]) -> pa.Array:
    return pa.array([cell if isinstance(cell, str) else cell_text(cell) for cell in cells], pa.large_string())


def cell_text(cell: Any) -> str:
    """Spell a cell of any type. A fraction gets an exponent, so that its point is never read as grouping."""
    if isinstance(cell, bool | np.bool_):
        return str(bool(cell))
    if pd.isna(cell) is True:
        return ""
    if isinstance(cell, Real):
        number = float(cell)
        return f"{number:.0f}" if number.is_integer() else np.format_float_scientific(number)
    return str(cell)

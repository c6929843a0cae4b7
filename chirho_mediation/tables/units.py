"""Units that a source keeps beside its numbers: a cell's format, or the type of a duration."""

import re
from collections.abc import Callable

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.errors import DataError
from chirho_mediation.notes import Note
from chirho_mediation.tables.cells import Cells
from chirho_mediation.tables.numbers import CURRENCY, DAYS, clashing_rows, read_numbers

_NAMES = {"": "a plain number", "%": "a percentage", DAYS: "a duration"}


def unit_of_format(code: str) -> str:
    """Return '%' or the currency of a spreadsheet's number format, or '' if it has neither."""
    code = re.sub(r"[_*].", "", code)  # padding, as wide as a sign that is not shown
    if "%" in re.sub(r'"[^"]*"|\\.', "", code):  # in quotes it is only text, and scales nothing
        return "%"
    named = re.search(r"\[\$([^\]-]+)", code)
    if named:
        return named[1].strip()
    shown = re.sub(r'\[[^\]]*\]|["\\]', "", code)
    match = pc.extract_regex(pa.scalar(shown), f"(?P<unit>{CURRENCY})").as_py()
    return match["unit"] if match else ""


def check_units(name: str, cells: Cells, place: Callable[[int], str]) -> list[Note]:
    """Refuse a column whose cells are in two units, and say that a duration became days."""
    units = cells.source.units
    if units is None:
        return []
    if not isinstance(cells.source.cells, np.ndarray):  # a cell of text spells its unit
        spelt = read_numbers(cells.source.cells).units.to_numpy(zero_copy_only=False)
        units = np.where(spelt == "", units, spelt)
    rows = clashing_rows(units, cells.numbers)
    if rows:
        first, second = (f"{_NAMES.get(units[row], f'in {units[row]}')} on {place(row)}" for row in rows)
        raise DataError(
            f"{name!r} is {first}, but {second}, in another unit; give the column's cells one format and one "
            "unit or, if the row is not data, name it in skip_lines"
        )
    if DAYS in pd.unique(units):
        return [Note("units_read", f"{name} holds durations, which are read as numbers of days.")]
    return []

"""Units that a source keeps beside its numbers: a cell's format, or the type of a duration."""

import re
from collections.abc import Callable
from locale import windows_locale

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.errors import DataError
from chirho_mediation.notes import Note
from chirho_mediation.tables.cells import Cells
from chirho_mediation.tables.numbers import CURRENCY, DAYS, clashing_rows, read_numbers

_UNIT_PHRASES = {"": "a plain number", "%": "a percentage", DAYS: "a duration"}
_LITERAL = r'"[^"]*"|\\.'
_SHARED_SIGNS = ("$", "£", "¥", "kr", "Rs")


def unit_of_format(code: str) -> str:
    """Return '%', or the currency or other unit that a spreadsheet's number format shows, or ''."""
    code = re.sub(r"[_*].", "", code)  # padding, as wide as a sign that is not shown
    if "%" in re.sub(_LITERAL, "", code):  # in quotes it is only text, and scales nothing
        return "%"
    named = re.search(r"\[\$([^\]-]+)-?([^\]]*)", code)
    if named:
        return _with_country(named[1].strip(" ."), named[2])
    code = re.sub(r"\[[^\]]*\]", "", code)
    match = pc.extract_regex(pa.scalar(_unquoted(code)), f"(?P<unit>{CURRENCY})").as_py()
    if match:
        return match["unit"]
    positive = code.partition(";")[0]
    if re.search(r"[0#],(?![0#])", positive):  # it shows thousands or millions, and its K or M is no unit
        return ""
    literal_text = _unquoted("".join(re.findall(_LITERAL, positive)))
    return " ".join(re.findall(r"[^\W\d]+", literal_text))


def _unquoted(code: str) -> str:
    return re.sub(r'["\\]', "", code)


def _with_country(sign: str, locale: str) -> str:
    """Many currencies are written $ or kr, and the format's locale, such as 409 or en-US, tells which."""
    if re.fullmatch(r"[0-9A-Fa-f]+", locale):
        locale = windows_locale.get(int(locale[-4:], 16), "")
    country = re.search(r"[-_]([A-Z]{2})\b", locale)
    return f"{sign} ({country[1]})" if country and sign in _SHARED_SIGNS else sign


def check_units(name: str, cells: Cells, place: Callable[[int], str]) -> list[Note]:
    """Refuse a column whose cells are in two units, and say that a duration became days."""
    units = cells.source.units
    if units is None:
        return []
    if not isinstance(cells.source.cells, np.ndarray):  # a cell of text spells its unit
        spelt = read_numbers(cells.source.cells).units.to_numpy(zero_copy_only=False)
        units = np.where(spelt == "", units, spelt)
    # A bare $ may be any country's.
    parts = pc.extract_regex(pa.array(units, pa.string()), r"(?P<sign>[^(]*?)(?P<country> \(.*|)$")
    signs = pc.struct_field(parts, "sign").to_numpy(zero_copy_only=False)
    countries = pc.struct_field(parts, "country").to_numpy(zero_copy_only=False)
    rows = clashing_rows(signs, cells.numbers) or clashing_rows(countries, cells.numbers)
    if rows:
        first = _describe_cell(units[rows[0]], place(rows[0]))
        second = _describe_cell(units[rows[1]], place(rows[1]))
        raise DataError(
            f"{name!r} is {first}, but {second}, in another unit; give the column's cells one format and one "
            "unit or, if the row is not data, name it in skip_lines"
        )
    if DAYS in pd.unique(units):
        return [Note("units_read", f"{name} holds durations, which are read as numbers of days.")]
    return []


def _describe_cell(unit: str, place: str) -> str:
    phrase = _UNIT_PHRASES.get(unit, f"in {unit}")
    return f"{phrase} on {place}"

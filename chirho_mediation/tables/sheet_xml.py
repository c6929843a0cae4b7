"""What the workbook library does not tell, read from the sheets' XML before it loads them."""

import posixpath
import re
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree
from zipfile import ZipFile, is_zipfile

from chirho_mediation.tables.gaps import UNCALCULATED
from chirho_mediation.tables.limits import check_size, unpacked_limit
from chirho_mediation.tables.units import unit_of_format

Cell = tuple[int, int]  # row and column, from 0
Units = dict[int, list[tuple[int, int, str]]]  # by column: a first row, a last row and their unit

_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s(?:[^>]*?\s)?r=["']([A-Z]+)([0-9]+)["'][^>/]*>(?!</)""")
_FORMULA_CELL = re.compile(
    rb'<(?:\w+:)?c\s(?![^>]*t="str"[^>]*><f[^>]*>[^<]*(?:</f>)?<v(?: ?/>|></))(?:[^>]*?\s)?r="([A-Z]+)([0-9]+)"[^>/]*>'
    rb"\s*<(?:\w+:)?f\b[^>]*>[^<]*(?:</(?:\w+:)?f>)?\s*(?:<(?:\w+:)?v\b[^>]*>([^<]*))?"
)
_STYLED_CELL = (
    rb"""<(?:\w+:)?c(?=[^>]*?\ss=["'](%s)["'])\s(?:[^>]*?\s)?r=["']([A-Z]+)([0-9]+)["'][^>/]*>(?!</)"""
)
_BUILT_IN_FORMATS = {"9": "0%", "10": "0%", **dict.fromkeys(("5", "6", "7", "8", "42", "44"), "$0")}
_MAX_COLUMNS = 2**14  # of any spreadsheet program
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"
_CALC = "{urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0}"


@dataclass
class SheetFacts:
    """The extent of the filled cells, and ranges of cells, each by its first and last."""

    rows: int = 0
    columns: int = 0
    errors: list[tuple[Cell, Cell, str]] = field(default_factory=list)  # that would be read as empty
    merged: list[tuple[Cell, Cell]] | None = None  # None if the library knows them
    units: Units = field(default_factory=dict)  # of the cells shown as percentages, money or other amounts


def sheet_facts(path: Path) -> dict[str, SheetFacts]:
    if not is_zipfile(path):
        return {}
    limit = unpacked_limit(path.stat().st_size)
    with ZipFile(path) as archive:
        check_size(sum(part.file_size for part in archive.infolist()), limit)
        if "content.xml" in archive.namelist():
            return _open_document(archive, limit)
        return _excel(archive) if "xl/workbook.xml" in archive.namelist() else {}


def _excel(archive: ZipFile) -> dict[str, SheetFacts]:
    book = ElementTree.fromstring(archive.read("xl/workbook.xml"))
    links = ElementTree.fromstring(archive.read("xl/_rels/workbook.xml.rels"))
    parts = {link.get("Id"): posixpath.join("/xl", link.get("Target", ""))[1:] for link in links}
    # Programs that cannot calculate store nothing or 0, and ask for a recalculation.
    awaits_calculation = any(
        settings.get("fullCalcOnLoad") in ("1", "true") for settings in book.iterfind("{*}calcPr")
    )
    units = _units_of_styles(archive)
    facts = {}
    for sheet in book.iterfind("{*}sheets/{*}sheet"):
        link_id = next((value for key, value in sheet.items() if key.endswith("}id")), None)
        part = parts.get(link_id)
        xml = archive.read(part) if part in archive.namelist() else b""
        facts[sheet.get("name", "")] = _excel_sheet(xml, units, awaits_calculation)
    return facts


def _excel_sheet(xml: bytes, units: dict[bytes, str], awaits_calculation: bool) -> SheetFacts:
    facts = SheetFacts()
    letters = {b"A"}
    for cell in _FILLED_CELL.finditer(xml):
        facts.rows = max(facts.rows, int(cell[2]))
        letters.add(cell[1])
    facts.columns = max(map(_column_number, letters))
    has_formulas = re.search(rb"[<:]f[ >]", xml)
    if has_formulas:
        for cell in _FORMULA_CELL.finditer(xml):
            column_letters, row_number, stored = cell.groups()
            if not stored or (awaits_calculation and stored == b"0"):
                position = (int(row_number) - 1, _column_number(column_letters) - 1)
                facts.errors.append((position, position, UNCALCULATED))
    if units:
        for cell in re.finditer(_STYLED_CELL % b"|".join(units), xml):
            style, column_letters, row_number = cell.groups()
            row = int(row_number) - 1
            facts.units.setdefault(_column_number(column_letters) - 1, []).append((row, row, units[style]))
    return facts


def _units_of_styles(archive: ZipFile) -> dict[bytes, str]:
    """By the style's number, for the styles that show a percentage, a currency or another unit."""
    if "xl/styles.xml" not in archive.namelist():
        return {}
    styles = ElementTree.fromstring(archive.read("xl/styles.xml"))
    codes = _BUILT_IN_FORMATS | {
        entry.get("numFmtId", ""): entry.get("formatCode", "")
        for entry in styles.iterfind("{*}numFmts/{*}numFmt")
    }
    units = {key: unit_of_format(code) for key, code in codes.items()}
    formats = (style.get("numFmtId", "") for style in styles.iterfind("{*}cellXfs/{*}xf"))
    return {b"%d" % number: units[key] for number, key in enumerate(formats) if units.get(key)}


def _column_number(letters: bytes) -> int:
    """A is 1, Z is 26 and AA is 27."""
    return sum((letter - ord("A") + 1) * 26**place for place, letter in enumerate(reversed(letters)))


def _open_document(archive: ZipFile, limit: int) -> dict[str, SheetFacts]:
    sheets = {}
    facts = SheetFacts(merged=[])
    row = 0
    size = 0
    with archive.open("content.xml") as stream:
        for _, element in ElementTree.iterparse(stream):
            if element.tag == f"{_TABLE}table-row":
                size += _scan_row(element, row, facts)
                check_size(size, limit)
                row += _count(element, "rows-repeated")
                element.clear()
            elif element.tag == f"{_TABLE}table":
                sheets[element.get(f"{_TABLE}name", "")] = facts
                facts = SheetFacts(merged=[])
                row = 0
    return sheets


def _scan_row(element: ElementTree.Element, row: int, facts: SheetFacts) -> int:
    """Add a row's facts, and return the size of its text with its repeats written out."""
    rows = _count(element, "rows-repeated")
    column = 0
    size = 0
    for cell in element:
        columns = _count(cell, "columns-repeated")
        has_value = f"{_OFFICE}value-type" in cell.attrib
        first = (row, column)
        last = (row + rows - 1, column + columns - 1)
        is_filled = (
            has_value
            or len(cell) > 0
            or any(key.startswith(_OFFICE) or key.endswith("}formula") for key in cell.attrib)
        )
        if is_filled:
            facts.rows = row + rows
            facts.columns = max(facts.columns, column + columns)
            text = "".join(cell.itertext()).strip()
            size += max(len(text) - 8, 0) * rows * columns
            if cell.get(f"{_CALC}value-type") == "error":
                facts.errors.append((first, last, text or "#ERROR!"))
            elif f"{_TABLE}formula" in cell.attrib and not has_value and not len(cell):
                facts.errors.append((first, last, UNCALCULATED))
            is_percentage = cell.get(f"{_OFFICE}value-type") == "percentage"
            unit = "%" if is_percentage else cell.get(f"{_OFFICE}currency")
            if unit:
                for position in range(column, min(column + columns, _MAX_COLUMNS)):
                    facts.units.setdefault(position, []).append((row, last[0], unit))
                size += 64 * columns  # about what each entry takes
            end = (row + _count(cell, "rows-spanned") - 1, column + _count(cell, "columns-spanned") - 1)
            if end != first and facts.merged is not None:
                facts.merged.append((first, end))
        column += columns
    return size


def _count(element: ElementTree.Element, what: str) -> int:
    return max(1, int(element.get(f"{_TABLE}number-{what}", 1)))

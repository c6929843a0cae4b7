"""A workbook's column has one unit, as a text file's must."""

from zipfile import ZipFile

import numpy as np
import openpyxl
import pytest

from chirho_mediation.errors import DataError
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import read_table


def workbook(path, cells, merged=None):
    book = openpyxl.Workbook()
    book.active.append(["A title"])
    book.active.append(["id", "y"])
    for number, (value, style) in enumerate(cells):
        book.active.append([f"P{number}", value])
        book.active.cell(number + 3, 2).number_format = style
    if merged:
        book.active.merge_cells(merged)
    book.save(path / "a.xlsx")
    return path / "a.xlsx"


@pytest.mark.parametrize(
    ("first", "second", "message"),
    [
        ((0.53, "0%"), (47, "General"), "a percentage on row 3, but a plain number on row 5"),
        ((53, '0"%"'), (0.47, "0.0%"), "a plain number on row 3, but a percentage on row 5"),
        ((53, '"$"#,##0.00'), (47, "#,##0.00\\ [$€-407]"), r"in \$ on row 3, but in € on row 5"),
        ((53, "[$kr-414] 0"), (47, "[$£-809]0"), r"in kr \(NO\) on row 3, but in £ \(GB\) on row 5"),
        ((53, '"CHF" #,##0.00'), (47, '#,##0.00 "kr"'), "in CHF on row 3, but in kr on row 5"),
        ((53, "0\\ \\z\\ł"), (47, '0 "Kč";-0 "Kč"'), "in zł on row 3, but in Kč on row 5"),
        ((53, '0.0" kg"'), (47, '0.0" lb"'), "in kg on row 3, but in lb on row 5"),
        ((53, "[$$-409]0.00"), (47, "[$$-1009]0.00"), r"in \$ \(US\) on row 3, but in \$ \(CA\) on row 5"),
        ((53, "[$kr-sv-SE] 0"), (47, "[$kr.-406] 0"), r"in kr \(SE\) on row 3, but in kr \(DK\) on row 5"),
        ((53, '"$"#,##0_);("$"#,##0)'), ("47 €", "General"), r"in \$ on row 3, but in € on row 5"),
    ],
)
def test_two_units_are_refused(tmp_path, first, second, message):
    with pytest.raises(DataError, match=message):
        read_table(workbook(tmp_path, [first, first, second]), ["y"])


@pytest.mark.parametrize(
    "cells",
    [
        [(0.53, "0%"), (0.471, "0.0%"), (0, "General"), (-99, "General"), (None, "0")],
        [(53, '"$"0'), (47, "[$$-409]0.00"), (12, "General"), (3, "#,##0\\ _€"), (8, "[$-409]0")],
        [(53, '0"%"'), (47, "0\\%"), (12, "General")],
        [(53, "[$$-1009]0"), (47, "0 [$$-C0C]"), (12, "[$$-en-CA]0"), (3, '"$"0')],
        [(53, "0 [$€-407]"), (47, "0 [$€-40C]"), (12, "[$€-2] 0")],
        [(53, '0 "kr"'), (47, '"kr." 0;"minus" 0'), (12, "[$kr-414] 0"), (3, "0.0E+00")],
        [(5300, '0.0,"K"'), (4_700_000, '0.0,,"M"')],
    ],
)
def test_one_unit_is_read_as_it_is_stored(tmp_path, cells):
    table = read_table(workbook(tmp_path, cells), ["y"], Reading(missing_values={None: (-99,)}))
    stored = [np.nan if value in (None, -99) else value for value, _ in cells]
    np.testing.assert_array_equal(table["y"].values, stored)


def test_merged_and_skipped_cells_are_in_no_other_unit(tmp_path):
    path = workbook(tmp_path, [(0.5, "0%"), (None, "0"), (0.25, "0%"), (40, "0")], merged="B3:B4")
    assert read_table(path, ["y"], Reading(skip_lines=((6, 6),)))["y"].values.tolist() == [0.5, 0.5, 0.25]


def open_document(path, kinds):
    rows = "".join(
        f'<table:table-row><table:table-cell office:value-type={kind} office:value="{number + 1}"/></table:table-row>'
        for number, kind in enumerate(kinds)
    )
    spaces = " ".join(
        f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"'
        for name in ("office", "table", "text")
    )
    with ZipFile(path / "a.ods", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {spaces}><office:body><office:spreadsheet><table:table table:name="S">'
            '<table:table-row><table:table-cell office:value-type="string"><text:p>y</text:p></table:table-cell>'
            f"</table:table-row>{rows}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path / "a.ods"


@pytest.mark.parametrize(
    ("first", "second"),
    [('"percentage"', '"float"'), ('"currency" office:currency="EUR"', '"currency" office:currency="USD"')],
)
def test_open_document(tmp_path, first, second):
    assert read_table(open_document(tmp_path, [first, first]), ["y"])["y"].values.tolist() == [1, 2]
    with pytest.raises(DataError, match="on row 2, but .* on row 4, in another unit"):
        read_table(open_document(tmp_path, [first, first, second]), ["y"])

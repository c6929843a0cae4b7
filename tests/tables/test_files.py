"""Workbooks, archives, SAS files, and files that are too large or are no table."""

import bz2
import gzip
import lzma
import tracemalloc
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest

from chirho_mediation.errors import DataError
from chirho_mediation.tables import delimited, limits, read
from chirho_mediation.tables.read import read_table

TEXT = b"a,b\n1,2.5\n0,4\n"


def workbook(path, rows, merged=()):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    for cells in merged:
        book.active.merge_cells(cells)
    book.save(path)
    return path


def open_document(path, *rows):
    """A row is its cells, or its whole XML; a cell is a value, or its whole XML."""

    def cell(value):
        if not isinstance(value, str):
            return f'<table:table-cell office:value-type="float" office:value="{value}"/>'
        text = f'<table:table-cell office:value-type="string"><text:p>{value}</text:p></table:table-cell>'
        return value if value.startswith("<") else text

    spaces = {
        name: f"urn:oasis:names:tc:opendocument:xmlns:{name}:1.0" for name in ("office", "table", "text")
    }
    spaces["calcext"] = "urn:org:documentfoundation:names:experimental:calc:xmlns:calcext:1.0"
    declared = " ".join(f'xmlns:{name}="{uri}"' for name, uri in spaces.items())
    body = "".join(
        r if isinstance(r, str) else f"<table:table-row>{''.join(map(cell, r))}</table:table-row>"
        for r in rows
    )
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content {declared}><office:body><office:spreadsheet><table:table table:name="s">'
            f"{body}</table:table></office:spreadsheet></office:body></office:document-content>",
        )
    return path


def test_merged_cells_hold_their_value(tmp_path):
    rows = [
        ["Trial of 2020"],
        ["a", "b"],
        [7, 1],
        [None, 2],
        [None, 3],
        [8, 4],
        [None, 5],
        ["Source: our notes"],
    ]
    excel = workbook(tmp_path / "t.xlsx", rows, ["A1:B1", "A3:A5", "A8:B8"])
    spanning = '<table:table-cell table:number-rows-spanned="3" office:value-type="float" office:value="7"/>'
    covered = "<table:covered-table-cell/>"
    ods = open_document(
        tmp_path / "t.ods",
        ["a", "b"],
        [spanning, 1],
        [covered, 2],
        [covered, 3],
        [8, 4],
        ["<table:table-cell/>", 5],
    )
    for path in (excel, ods):
        np.testing.assert_array_equal(read_table(path, ["a", "b"])["a"].values, [7, 7, 7, 8, np.nan])


def test_a_header_of_two_rows(tmp_path):
    rows = [
        ["arm", "Before", None, "After", None],
        [None, "pain", "mood", "pain", "sleep"],
        [0, 5, 2, 3, 9],
        [1, 7, 6, 4, 8],
    ]
    path = workbook(tmp_path / "t.xlsx", rows, ["A1:A2", "B1:C1", "D1:E1"])
    table = read_table(path, ["arm", "mood", "After pain"])
    assert [column.values.tolist() for column in table.columns.values()] == [[0, 1], [2, 6], [3, 4]]
    assert read_table(path, ["arm"])["arm"].values.tolist() == [0, 1]


@pytest.mark.parametrize(
    ("cell", "message"), [("#DIV/0!", "error #DIV/0! on row 3"), ("=A3*2", "no stored value on row 3")]
)
def test_an_error_or_a_bare_formula_is_no_gap(tmp_path, cell, message):
    in_ods = {
        "#DIV/0!": '<table:table-cell table:formula="of:=1/0" office:value-type="string" office:string-value="" '
        'calcext:value-type="error"><text:p>#DIV/0!</text:p></table:table-cell>',
        "=A3*2": '<table:table-cell table:formula="of:=[.A3]*2"/>',
    }
    for path in (
        workbook(tmp_path / "t.xlsx", [["a", "b"], [5, 2], [3, cell]]),
        open_document(tmp_path / "t.ods", ["a", "b"], [5, 2], [3, in_ods[cell]]),
    ):
        with pytest.raises(DataError, match=f"'b' .*{message}"):
            read_table(path, ["a", "b"])
        assert read_table(path, ["a"])["a"].values.tolist() == [5, 3]


@pytest.mark.parametrize(
    ("stored", "value"),
    [
        ("><f>A2</f><v>6</v>", 6),
        (' t="str"><f>IF(A2,"",1)</f><v></v>', np.nan),
        ("><f>A2</f><v>0</v>", None),
        ('><f t="shared" si="0"/>', None),
    ],
)
def test_a_formula_s_stored_value(tmp_path, stored, value):
    plain = workbook(tmp_path / "plain.xlsx", [["a", "b"], [5, 2], [3, 777]])  # it asks to be recalculated
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "t.xlsx", "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name).replace(b' t="n"><v>777</v>', stored.encode()))
    if value is None:
        with pytest.raises(DataError, match="no stored value"):
            read_table(tmp_path / "t.xlsx", ["b"])
    else:
        np.testing.assert_array_equal(read_table(tmp_path / "t.xlsx", ["b"])["b"].values, [2, value])


def test_a_far_cell_in_an_open_document(tmp_path):
    empty = '<table:table-cell table:number-columns-repeated="999"/>'
    gap = f'<table:table-row table:number-rows-repeated="999998">{empty}</table:table-row>'
    assert len(read_table(open_document(tmp_path / "t.ods", ["a"], [4], gap), ["a"])) == 1
    far = ['<table:table-cell table:number-columns-repeated="16383"/>', 1]
    with pytest.raises(DataError, match="reaches XFD1000000"):
        read_table(open_document(tmp_path / "t.ods", ["a"], gap, far), ["a"])


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("XZ", lzma)])
def test_packed_files(tmp_path, monkeypatch, suffix, module):
    (path := tmp_path / f"t.csv.{suffix}").write_bytes(module.compress(TEXT))
    assert read_table(path, ["b"])["b"].values.tolist() == [2.5, 4]
    path.write_bytes(TEXT)
    with pytest.raises(DataError, match="cannot read"):
        read_table(path, ["b"])
    monkeypatch.setattr(limits, "_ALWAYS_UNPACKED", 1000)
    path.write_bytes(module.compress(TEXT * 100_000))
    with pytest.raises(DataError, match="limit"):
        read_table(path, ["b"])


def test_a_zip_holds_one_table_of_any_format(tmp_path):
    pd.DataFrame({"b": [2.5, 4]}).to_stata(tmp_path / "t.dta")
    with zipfile.ZipFile(tmp_path / "t.zip", "w") as archive:
        archive.write(tmp_path / "t.dta", "study/t.dta")
        archive.writestr("__MACOSX/study/._t.dta", b"\0")
    assert read_table(tmp_path / "t.zip", ["b"])["b"].values.tolist() == [2.5, 4]
    with zipfile.ZipFile(tmp_path / "t.zip", "a") as archive:
        archive.writestr("other.csv", TEXT)
    with pytest.raises(DataError, match="one file, but holds study/t.dta, other.csv"):
        read_table(tmp_path / "t.zip", ["b"])


@pytest.mark.parametrize("version", [5, 8])
def test_sas_transport(tmp_path, monkeypatch, version):
    frame = pd.DataFrame({"A": [0, 1, np.nan], "B": ["left", "right", "left"]})
    pyreadstat.write_xport(frame, str(tmp_path / "T.XPT"), file_format_version=version)
    table = read_table(tmp_path / "T.XPT", ["a", "b"])
    np.testing.assert_array_equal(table["a"].values, frame.A)
    assert table["b"].levels == ("left", "right")
    monkeypatch.setattr(limits, "MAX_TABLE_ROWS", 2)
    with pytest.raises(DataError, match="limit of 2 rows"):
        read_table(tmp_path / "T.XPT", ["a"])


@pytest.mark.parametrize("start", [b"", b"%PDF-1.7\n" + b"obj secret endobj\n" * 200, b"secret,\x01\n"])
@pytest.mark.parametrize("name", ["t.csv", "t.rds", "t.sas7bdat", "t.xls"])
def test_a_binary_file_is_not_quoted(tmp_path, start, name):
    (tmp_path / name).write_bytes(start + np.random.default_rng(0).bytes(3000))
    with pytest.raises(DataError, match="not a text table|cannot read") as refusal:
        read_table(tmp_path / name, ["a"])
    assert str(refusal.value).isascii()
    assert "secret" not in str(refusal.value)


def test_encodings_that_may_split_a_level_are_refused(tmp_path):
    (tmp_path / "t.csv").write_bytes("a,b\n1,Łódź\n".encode() + "0,Łódź\n".encode("cp1250"))
    with pytest.raises(DataError, match="mixes encodings: line 3"):
        read_table(tmp_path / "t.csv", ["a", "b"])


@pytest.mark.parametrize("footer", ["", "\nSource: made up\n"])
def test_a_wide_file_is_never_held_whole(tmp_path, monkeypatch, footer):
    monkeypatch.setattr(delimited, "BLOCK_BYTES", 2**16)
    rest = "," + ",".join(["x" * 40] * 50) + "\n"
    header = "a," + ",".join(f"c{i}" for i in range(50)) + "\n"
    (tmp_path / "t.csv").write_text(header + "".join(f"{i % 97}{rest}" for i in range(25_000)) + footer)
    monkeypatch.setattr("chirho_mediation.tables.raw._CONTEXT_CELLS", 1)
    tracemalloc.start()
    try:
        table = read_table(tmp_path / "t.csv", ["a"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    np.testing.assert_array_equal(table["a"].values, np.arange(25_000) % 97)
    assert peak < (tmp_path / "t.csv").stat().st_size / 4


def test_running_out_of_memory_is_called_that(tmp_path, monkeypatch):
    def exhausted(*_):
        raise MemoryError

    monkeypatch.setattr(read, "read_delimited", exhausted)
    (tmp_path / "t.csv").write_bytes(TEXT)
    with pytest.raises(DataError, match="not enough memory"):
        read_table(tmp_path / "t.csv", ["a"])

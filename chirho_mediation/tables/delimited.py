"""Text files: comma, semicolon, tab or pipe."""

import csv
import gzip
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from bs4 import UnicodeDammit
from pyarrow import csv as arrow_csv

from chirho_mediation.errors import DataError
from chirho_mediation.tables.grid import HEAD_ROWS, gather_rows, header_score, width_of
from chirho_mediation.tables.limits import MAX_BYTES, check_rows, check_size, unpacked_limit
from chirho_mediation.tables.names import locate
from chirho_mediation.tables.numbers import MIGHT_BE_GROUPED
from chirho_mediation.tables.raw import RawColumn, RawTable, Reading

SEPARATORS = ",;\t|"
_NULLS = ["", "NA", "N/A", "NaN", "NULL", ".", "#N/A"]
_BLANK_LINE = re.compile(rb'\n[,;|" \t\r]*(?:\n|\Z)')
_LINE = re.compile(r"[^\r\n]*(?:\r*\n|\r)|[^\r\n]+")


class _Layout(NamedTuple):
    separator: str
    header: list[str]
    lines: int  # up to and including the header
    offset: int  # where the data begin, in characters


def read_delimited(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    text = decode(_unpack(path), reading.encoding)
    if not text or text.isspace():
        raise DataError(f"{path} is empty")
    if text[:1000].count("\0") > 20:
        raise DataError(
            f"{path} is not a text table; give it its format's suffix, or name its encoding with encoding="
        )
    layout = _find_header(text, names)
    locate(layout.header, names)  # a misspelt name is the cause, whatever else looks wrong
    first = [row for _, row in islice(_records(text, layout), HEAD_ROWS) if width_of(row) > 1]
    if _has_row_names(first, layout, text):
        layout = layout._replace(header=["", *layout.header])
    table = _read_regular(text, layout, names, first, reading) or gather_rows(
        layout.header, _records(text, layout), names, "line", len(layout.header)
    )
    return replace(table, point_is_decimal=layout.separator == ",")


def _unpack(path: Path) -> bytes:
    packed = path.stat().st_size
    check_size(packed, MAX_BYTES)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    with gzip.open(path) as stream:
        raw = stream.read(unpacked_limit(packed) + 1)
    check_size(len(raw), unpacked_limit(packed))
    return raw


def decode(raw: bytes, encoding: str | None) -> str:
    if encoding:
        return raw.decode(encoding)
    # A byte order mark, else UTF-8 if the bytes are valid in it. Statistical detectors garble short UTF-8 files.
    return UnicodeDammit(raw, user_encodings=["utf-8", "cp1252"]).unicode_markup or ""


def _find_header(text: str, names: Sequence[str]) -> _Layout:
    """The separator is the one that makes a row of the names asked for; a title row cannot mislead that."""
    lines = list(islice(_LINE.finditer(text), HEAD_ROWS))
    best, layout = (-1, -1), _Layout(",", [], 0, 0)
    for number in range(len(lines)):
        for separator in SEPARATORS:
            reader = csv.reader(
                (line[0] for line in lines[number:]), delimiter=separator, skipinitialspace=True
            )
            try:
                row = next(reader)
            except csv.Error:  # a wide line under the wrong separator is one overlong field
                continue
            if (score := header_score(row, names)) > best:
                end = number + reader.line_num
                best, layout = score, _Layout(separator, row, end, lines[end - 1].end())
        if best[0] == len(names):
            break
    return layout


def _records(text: str, layout: _Layout) -> Iterator[tuple[int, list[str]]]:
    lines = (line[0] for line in _LINE.finditer(text, layout.offset))
    reader = csv.reader(lines, delimiter=layout.separator, skipinitialspace=True)
    line = layout.lines + 1
    try:
        for row in reader:
            if layout.lines + reader.line_num > line and _swallows_rows(row, layout):
                raise csv.Error("a quoted value runs on over what look like whole rows")
            yield line, row
            line = layout.lines + reader.line_num + 1
    except csv.Error as error:
        raise DataError(
            f"line {line} cannot be read ({error}); look there for a quote that is not closed"
        ) from None


def _swallows_rows(row: list[str], layout: _Layout) -> bool:
    later = layout.separator.join(row).splitlines()[1:]
    full = [line.count(layout.separator) == len(layout.header) - 1 for line in later]
    return (
        sum(full) > len(full) / 2
        and sum(cell.count(layout.separator) for cell in row) >= len(layout.header) - 1
    )


def _has_row_names(rows: list[list[str]], layout: _Layout, text: str) -> bool:
    """R's write.table gives its row names no title. With commas, only their quotes tell them from a split value."""
    return (
        all(len(row) == len(layout.header) + 1 for row in rows)
        and any(row[-1].strip() for row in rows)
        and len({row[0] for row in rows}) == len(rows)
        and (layout.separator != "," or text.startswith('"', layout.offset))
    )


def _read_regular(
    text: str, layout: _Layout, names: Sequence[str], first: list[list[str]], reading: Reading
) -> RawTable | None:
    """Read at Arrow's speed if every line is one full row, which it is in most large files."""
    content, start = text.encode(), len(text[: layout.offset].encode())
    end = len(content) - len(content[-256:]) + len(content[-256:].rstrip(b"\r\n"))
    lines = content.count(b"\n", start, end) + 1
    check_rows(lines)
    padded = f'{layout.separator} "'.encode() in content[start : start + 2**16]
    if padded or content.count(b'"', content.rfind(b"\n", 0, end) + 1) % 2 or end <= start:
        return None
    positions = locate(layout.header, names)
    as_text = {str(position): pa.large_string() for position in {0, *positions.values()}}
    guessed = {key: _likely_type([row[int(key)] for row in first if int(key) < len(row)]) for key in as_text}
    attempts = [as_text] if reading.types or reading.decimal == "," else [guessed, as_text]
    for types in attempts:
        try:
            table = arrow_csv.read_csv(
                pa.py_buffer(content)[start:end],
                arrow_csv.ReadOptions(column_names=list(map(str, range(len(layout.header))))),
                arrow_csv.ParseOptions(delimiter=layout.separator, newlines_in_values=b'"' in content),
                arrow_csv.ConvertOptions(include_columns=list(types), column_types=types, null_values=_NULLS),
            )
        except pa.ArrowInvalid:
            continue
        if table.num_rows != lines or (_may_be_blank(table) and _BLANK_LINE.search(content, start - 1, end)):
            return None
        columns = {int(key): _raw(table[key]) for key in types}
        return RawTable(layout.header, positions, columns, np.arange(lines) + layout.lines + 1, "line")
    return None


def _likely_type(cells: list[str]) -> pa.DataType:
    """Guess from the first rows. A later cell that does not fit fails the attempt, so nothing is misread."""
    cells = [cell for cell in cells if cell not in _NULLS]
    if all(re.fullmatch(r"-?[0-9]+", cell) for cell in cells):
        return pa.int64()
    if all(re.fullmatch(r"[0-9.eE+-]+", cell) for cell in cells):
        proves_point = any("." in cell and not re.match(MIGHT_BE_GROUPED, cell) for cell in cells)
        return pa.float64() if proves_point else pa.large_string()
    return (
        pa.dictionary(pa.int32(), pa.large_string())
        if len(set(cells)) < len(cells) / 2
        else pa.large_string()
    )


def _may_be_blank(table: pa.Table) -> bool:
    numeric = [column for column in table.columns if pa.types.is_primitive(column.type)]
    return not numeric or bool(pc.any(reduce(pc.and_, map(pc.is_null, numeric))).as_py())


def _raw(column: pa.ChunkedArray) -> RawColumn:
    if pa.types.is_primitive(column.type):
        numbers = np.concatenate(
            [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks], dtype=float
        )
        return RawColumn(numbers, proves_point=pa.types.is_floating(column.type))
    return RawColumn(column.combine_chunks())

"""Text files. They are read in blocks, so that memory follows the columns used."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv as arrow_csv

from chirho_mediation.errors import DataError
from chirho_mediation.tables.encodings import BYTES, decode, decode_column, transcoded
from chirho_mediation.tables.grid import gather_rows, width_of
from chirho_mediation.tables.layout import Layout, find_layout, head_of, is_binary, records
from chirho_mediation.tables.limits import BLOCK_BYTES, MAX_LINE_BYTES, check_rows
from chirho_mediation.tables.names import locate
from chirho_mediation.tables.numbers import MIGHT_BE_GROUPED
from chirho_mediation.tables.raw import RawColumn, RawTable, Reading, context_positions

_NULLS = ["", "NA", "N/A", "NaN", "NULL", ".", "#N/A"]
_VERY_WIDE = 20_000  # columns, at which Arrow spends longer on the names of a block than on its cells
_BLANK_LINE = re.compile(rb'\n[,;|" \t\r]*(?:\n|\Z)')


def read_delimited(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    with transcoded(path, reading.encoding) as plain:
        if is_binary(plain):
            raise DataError(
                "the file is not a text table; give it its format's suffix, save it as CSV, "
                "or name its encoding with encoding="
            )
        head = head_of(plain)
        if not decode("".join(head).encode(BYTES)[:BLOCK_BYTES]).strip():
            raise DataError("the file is empty")
        layout = find_layout(head, names, reading)
        positions = locate(layout.header, names)  # a misspelt name is the cause, whatever else looks wrong
        lines = sum(block.count(b"\n") + 1 for block in _blocks(plain, layout))
        table = _read_regular(plain, layout, positions, head, lines, reading)
        if table is None:
            table = _read_irregular(plain, layout, names, lines, reading)
    columns = {position: _decoded(table, position) for position in table.columns}
    return replace(table, columns=columns, point_is_decimal=layout.separator in ", ")


def _decoded(table: RawTable, position: int) -> RawColumn:
    column = table.columns[position]
    if isinstance(column.cells, np.ndarray):
        return column
    place = (lambda row: f"line {table.places[row]}") if position in table.positions.values() else None
    return RawColumn(decode_column(column.cells, place))


def _read_irregular(
    path: Path, layout: Layout, names: Sequence[str], lines: int, reading: Reading
) -> RawTable:
    with records(path, layout, reading) as rows:
        table = gather_rows(layout.header, rows, names, "line", lines)
    return replace(table, columns={key: RawColumn(_as_bytes(c.cells)) for key, c in table.columns.items()})


def _as_bytes(cells: pa.Array) -> pa.Array:
    if pc.all(pc.string_is_ascii(cells)).as_py():
        return cells
    return pa.array([cell.encode(BYTES) for cell in cells.to_pylist()], pa.large_binary())


def _blocks(path: Path, layout: Layout) -> Iterator[bytes]:
    """Give the data as blocks of whole lines, each without its last line's end. Trailing blank lines are dropped."""
    with path.open("rb") as stream:
        stream.seek(layout.offset)
        for block in iter(lambda: stream.read(BLOCK_BYTES) + stream.readline(MAX_LINE_BYTES), b""):
            yield block.removesuffix(b"\n") if stream.peek(1) else block.rstrip(b"\r\n")


def _read_regular(
    path: Path, layout: Layout, positions: dict[str, int], head: list[str], lines: int, reading: Reading
) -> RawTable | None:
    """Read at Arrow's speed if every line is one full row, which it is in most large files."""
    check_rows(lines)
    if layout.separator == " ":
        padded = "" in layout.header
    else:
        padded = any(f'{layout.separator} "' in line for line in head[layout.lines :])
    if padded or not lines or reading.skip_lines or len(layout.header) > _VERY_WIDE:
        return None
    wanted = {*context_positions(width_of(layout.header), lines), *positions.values()}
    as_text = {str(position): pa.large_binary() for position in wanted}
    with records(path, layout, reading) as rows:
        first_rows = [row for _, row in islice(rows, len(head)) if width_of(row) > 1]
    guessed = {
        str(position): _likely_type([row[position] for row in first_rows if position < len(row)])
        for position in wanted
    }
    for name in (*reading.types, *reading.identifiers):
        guessed[str(positions[name])] = pa.large_binary()
    attempts = [as_text] if reading.decimal == "," else [guessed, as_text]
    for types in attempts:
        try:
            parts = [_read_block(block, layout, types) for block in _blocks(path, layout)]
        except pa.ArrowInvalid:
            continue
        except _Irregular:
            return None
        table = pa.concat_tables(parts)
        columns = {int(key): _raw(table[key]) for key in types}
        if table.num_rows != lines:
            return None
        places = np.arange(lines) + layout.lines + 1
        return RawTable(layout.header, positions, columns, places, "line")
    return None


class _Irregular(Exception):
    """Some line is not one full row."""


def _read_block(block: bytes, layout: Layout, types: dict[str, pa.DataType]) -> pa.Table:
    width = len(layout.header)
    table = arrow_csv.read_csv(
        pa.py_buffer(block),
        arrow_csv.ReadOptions(column_names=list(map(str, range(width))), block_size=max(2**20, 200 * width)),
        arrow_csv.ParseOptions(delimiter=layout.separator, newlines_in_values=b'"' in block),
        arrow_csv.ConvertOptions(include_columns=list(types), column_types=types, null_values=_NULLS),
    )
    ends_inside_quotes = block.count(b'"', block.rfind(b"\n") + 1) % 2 == 1
    if ends_inside_quotes or (_may_be_blank(table) and _BLANK_LINE.search(b"\n" + block)):
        raise _Irregular
    return table


def _likely_type(cells: list[str]) -> pa.DataType:
    """Guess from the first rows. A later cell that does not fit fails the attempt, so nothing is misread."""
    cells = [cell for cell in cells if cell not in _NULLS]
    if all(re.fullmatch(r"-?[0-9]+", cell) for cell in cells):
        return pa.int64()
    if all(re.fullmatch(r"[0-9.eE+-]+", cell) for cell in cells):
        proves_point = any("." in cell and not re.match(MIGHT_BE_GROUPED, cell) for cell in cells)
        return pa.float64() if proves_point else pa.large_binary()
    repeats = len(set(cells)) < len(cells) / 2
    return pa.dictionary(pa.int32(), pa.large_binary()) if repeats else pa.large_binary()


def _may_be_blank(table: pa.Table) -> bool:
    """Whether some row has no number, as a blank line would not. It saves searching most blocks for one."""
    numeric = [column for column in table.columns if pa.types.is_primitive(column.type)]
    return not numeric or bool(pc.any(reduce(pc.and_, map(pc.is_null, numeric))).as_py())


def _raw(column: pa.ChunkedArray) -> RawColumn:
    if pa.types.is_primitive(column.type):
        numbers = np.concatenate(
            [chunk.to_numpy(zero_copy_only=False) for chunk in column.chunks], dtype=float
        )
        return RawColumn(numbers, proves_point=pa.types.is_floating(column.type))
    return RawColumn(column.combine_chunks())

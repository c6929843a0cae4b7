"""Very many columns of plain numbers, a block at a time, for the rows of a table that has already been read.

Whatever is less than plain is marked, and left to the full reader.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from operator import itemgetter
from pathlib import Path
from tempfile import TemporaryFile

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pandas.api import types

from chirho_mediation.errors import MediationError
from chirho_mediation.paths import user_path
from chirho_mediation.tables.archives import unpacked
from chirho_mediation.tables.cells import GAP_SIGNS, GAP_WORDS
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.encodings import transcoded
from chirho_mediation.tables.frames import read_parquet
from chirho_mediation.tables.layout import find_layout, head_of, records
from chirho_mediation.tables.names import loose, tidy
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import READERS, Source, read_table
from chirho_mediation.tables.strays import may_hold_codes, stray_codes

MANY = 2_000  # columns: the full reader takes fewer at once
Block = tuple[np.ndarray, np.ndarray]  # values [columns, rows], and a mark for each column that is plain
Read = Callable[[np.ndarray], Block]  # takes positions in the names


@contextmanager
def number_columns(source: Source, names: Sequence[str], table: Table, reading: Reading) -> Iterator[Read]:
    codes = pd.to_numeric(
        pd.Series(reading.missing_values.get(None, ()), dtype=object), errors="coerce"
    ).dropna()
    with ExitStack() as stack:
        read = _reader(source, names, table, reading, stack)
        special = {loose(name) for name in (*reading.types, *reading.missing_values) if name}
        is_usual = np.array([not special or loose(name) not in special for name in names])

        def block(which: np.ndarray) -> Block:
            values, plain = read(which)
            if len(codes):
                values = np.where(np.isin(values, [*codes, *codes.astype(np.float32)]), np.nan, values)
            plain = plain & is_usual[which]
            for column in np.flatnonzero(plain & may_hold_codes(values)):
                plain[column] = not stray_codes(values[column])
            return values, plain

        yield block


def _reader(source: Source, names: Sequence[str], table: Table, reading: Reading, stack: ExitStack) -> Read:
    if isinstance(source, pd.DataFrame):
        positions = _positions(list(map(str, source.columns)), names)
        return lambda which: _numbers(source.iloc[:, positions[which]], positions[which] >= 0, table)
    if not isinstance(source, Table):
        path = stack.enter_context(unpacked(user_path(source)))
        if READERS.get(path.suffix.lower()) is read_parquet:
            return _of_parquet(path, names, table, stack)
        if path.suffix.lower() not in READERS and len(names) > MANY and reading.decimal != ",":
            text = stack.enter_context(transcoded(path, reading.encoding))
            return _of_text(text, names, table, reading, stack)
    values, plain = _in_full(source, names, table, reading)
    return lambda which: (values[which], plain[which])


def _positions(header: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """It is -1 for a name that is not spelt exactly, or stands twice."""
    titles = pd.Index([tidy(title) for title in header])
    once = pd.Series(np.arange(len(titles)), titles)[~titles.duplicated(keep=False)]
    return once.reindex(names, fill_value=-1).to_numpy()


def _numbers(frame: pd.DataFrame, found: np.ndarray, table: Table) -> Block:
    kinds = frame.dtypes
    usual = {kind for kind in set(kinds) if types.is_float_dtype(kind) or types.is_integer_dtype(kind)}
    plain = found & np.array([kind in usual for kind in kinds])
    numbers = (frame if plain.all() else frame.iloc[:, plain]).to_numpy(dtype=float, na_value=np.nan).T
    numbers = numbers if len(frame) == len(table) else numbers[:, table.places - 1]
    if plain.all():
        return np.array(numbers, order="C"), plain
    values = np.full((len(plain), len(table)), np.nan)
    values[plain] = numbers
    return values, plain


def _of_parquet(path: Path, names: Sequence[str], table: Table, stack: ExitStack) -> Read:
    from pyarrow.parquet import ParquetFile

    file = stack.enter_context(ParquetFile(path))
    header = file.schema_arrow.names
    positions = _positions(header, names)

    def read(which: np.ndarray) -> Block:
        values, plain = np.full((len(which), len(table)), np.nan), positions[which] >= 0
        columns = file.read([header[position] for position in positions[which][plain]], use_threads=False)
        for number, column in zip(np.flatnonzero(plain), columns.columns, strict=True):
            plain[number] = pa.types.is_floating(column.type) or pa.types.is_integer(column.type)
            if plain[number]:
                values[number] = column.to_numpy()[table.places - 1]
        return values, plain

    return read


def _of_text(path: Path, names: Sequence[str], table: Table, reading: Reading, stack: ExitStack) -> Read:
    """One pass turns the rows into numbers on disk, from which any columns can then be had."""
    layout = find_layout(head_of(path), [column.title for column in table.columns.values()], reading)
    positions, places = _positions(layout.header, names), set(table.places.tolist())
    plain, pick = positions >= 0, itemgetter(*positions.tolist())
    gaps = pa.array(
        [*GAP_SIGNS, *GAP_WORDS, *(str(code).lower() for code in reading.missing_values.get(None, ()))]
    )
    has_point, proves_point = np.zeros((2, len(names)), dtype=bool)
    spool = stack.enter_context(TemporaryFile())  # noqa: SIM115
    rows = stack.enter_context(records(path, layout, reading))
    for row in (row for place, row in rows if place in places):
        cells = pc.ascii_lower(pc.ascii_trim_whitespace(pa.array(pick(row), pa.string())))
        cells = pc.if_else(pc.or_(pc.is_in(cells, gaps), ~plain), None, cells)
        try:
            numbers = cells.cast(pa.float64()).to_numpy(zero_copy_only=False)
        except pa.ArrowInvalid:
            numbers = pd.to_numeric(cells.to_pandas(), errors="coerce").to_numpy(dtype=float, na_value=np.nan)
            plain &= ~np.isnan(numbers) | cells.is_null().to_numpy(zero_copy_only=False)
        if layout.separator not in ", " and not reading.decimal:  # there, 1.234 may be a thousand
            has_point |= np.asarray(pc.match_substring(cells, ".").fill_null(False))
            proves_point |= np.asarray(
                pc.match_substring_regex(cells, r"^-?0?\.|\.(\d{1,2}|\d{4,})$").fill_null(False)
            )
        spool.write(numbers.tobytes())
    plain &= proves_point | ~has_point

    def read(which: np.ndarray) -> Block:
        first, values = which.min(), np.empty((len(which), len(table)))
        for row in range(len(table)):
            spool.seek(8 * (row * len(names) + first))
            values[:, row] = np.frombuffer(spool.read(8 * (which.max() + 1 - first)))[which - first]
        return values, plain[which]

    return read


def _in_full(source: Source, names: Sequence[str], table: Table, reading: Reading) -> Block:
    """A column that cannot be read is found by halves."""
    with suppress(MediationError):
        read = read_table(source, [*table.columns, *names], reading)
        if np.isin(table.places, read.places).all():
            rows = np.searchsorted(read.places, table.places)
            columns = [read[name] for name in names]
            return np.array([c.values[rows] for c in columns]), np.array(
                [c.kind == "number" for c in columns]
            )
    if len(names) == 1:
        return np.full((1, len(table)), np.nan), np.zeros(1, dtype=bool)
    halves = [
        _in_full(source, part, table, reading)
        for part in (names[: len(names) // 2], names[len(names) // 2 :])
    ]
    return np.concatenate([values for values, _ in halves]), np.concatenate([plain for _, plain in halves])

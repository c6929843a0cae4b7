"""Very many columns of plain numbers, a block at a time, for the rows of a table that has already been read.

A column that may hold anything else, such as words or missing-value codes, is marked and left to the full reader.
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
from chirho_mediation.tables.archives import unpacked
from chirho_mediation.tables.cells import GAP_SIGNS, GAP_WORDS, codes_to_gaps
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.encodings import transcoded
from chirho_mediation.tables.frames import read_parquet
from chirho_mediation.tables.layout import find_layout, head_of, records
from chirho_mediation.tables.names import loose, tidy
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import READERS, Source, read_table
from chirho_mediation.tables.strays import may_hold_codes, stray_codes
from chirho_mediation.user_paths import user_path

MAX_COLUMNS_READ_WHOLE = 2_000  # columns: the full reader takes fewer at once
Block = tuple[np.ndarray, np.ndarray]  # values [columns, rows], and a mark for each column that is plain
Read = Callable[[np.ndarray], Block]  # takes positions in the names
_FLOAT_BYTES = 8


@contextmanager
def number_columns(source: Source, names: Sequence[str], table: Table, reading: Reading) -> Iterator[Read]:
    """Give a function that reads some of the named columns, for the rows of `table`."""
    given_codes = pd.Series(reading.missing_values.get(None, ()), dtype=object)
    codes = pd.to_numeric(given_codes, errors="coerce").dropna()
    with ExitStack() as stack:
        read = _reader(source, names, table, reading, stack)
        with_options = {loose(name) for name in (*reading.types, *reading.missing_values) if name}
        has_no_options = np.array([not with_options or loose(name) not in with_options for name in names])

        def block(which: np.ndarray) -> Block:
            values, plain = read(which)
            if len(codes):
                values = codes_to_gaps(values, codes)
            plain = plain & has_no_options[which]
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
        if (
            path.suffix.lower() not in READERS
            and len(names) > MAX_COLUMNS_READ_WHOLE
            and reading.decimal != ","
        ):
            text = stack.enter_context(transcoded(path, reading.encoding))
            return _of_text(text, names, table, reading, stack)
    values, plain = _in_full(source, names, table, reading)
    return lambda which: (values[which], plain[which])


def _positions(header: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Return each name's position in the header, or -1 if it is not spelt exactly or stands twice."""
    titles = pd.Index([tidy(title) for title in header])
    once = pd.Series(np.arange(len(titles)), titles)[~titles.duplicated(keep=False)]
    return once.reindex(names, fill_value=-1).to_numpy()


def _numbers(frame: pd.DataFrame, in_header: np.ndarray, table: Table) -> Block:
    kinds = frame.dtypes
    numeric = {kind for kind in set(kinds) if types.is_float_dtype(kind) or types.is_integer_dtype(kind)}
    plain = in_header & np.array([kind in numeric for kind in kinds])
    if not plain.all():
        frame = frame.iloc[:, plain]
    numbers = frame.to_numpy(dtype=float, na_value=np.nan).T
    if len(frame) != len(table):
        numbers = numbers[:, table.places - 1]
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
        values = np.full((len(which), len(table)), np.nan)
        plain = positions[which] >= 0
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
    positions = _positions(layout.header, names)
    places = set(table.places.tolist())
    plain = positions >= 0
    pick = itemgetter(*positions.tolist())
    gaps = pa.array(
        [*GAP_SIGNS, *GAP_WORDS, *(str(code).lower() for code in reading.missing_values.get(None, ()))]
    )
    has_point = np.zeros(len(names), dtype=bool)
    proves_point = np.zeros(len(names), dtype=bool)
    spool = stack.enter_context(TemporaryFile())  # noqa: SIM115
    rows = stack.enter_context(records(path, layout, reading))
    for place, row in rows:
        if place not in places:
            continue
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
        first = which.min()
        span = which.max() + 1 - first
        values = np.empty((len(which), len(table)))
        for row in range(len(table)):
            spool.seek(_FLOAT_BYTES * (row * len(names) + first))
            values[:, row] = np.frombuffer(spool.read(_FLOAT_BYTES * span))[which - first]
        return values, plain[which]

    return read


def _in_full(source: Source, names: Sequence[str], table: Table, reading: Reading) -> Block:
    """Use the full reader. If it refuses, halve the names until the columns that cannot be read are found."""
    with suppress(MediationError):
        read = read_table(source, [*table.columns, *names], reading)
        if np.isin(table.places, read.places).all():
            rows = np.searchsorted(read.places, table.places)
            columns = [read[name] for name in names]
            values = np.array([column.values[rows] for column in columns])
            plain = np.array([column.kind == "number" for column in columns])
            return values, plain
    if len(names) == 1:
        return np.full((1, len(table)), np.nan), np.zeros(1, dtype=bool)
    middle = len(names) // 2
    first_values, first_plain = _in_full(source, names[:middle], table, reading)
    second_values, second_plain = _in_full(source, names[middle:], table, reading)
    return np.concatenate([first_values, second_values]), np.concatenate([first_plain, second_plain])

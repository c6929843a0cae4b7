"""From a file or a DataFrame to a table of the model's columns, typed."""

import lzma
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import TypeAlias
from xml.etree.ElementTree import ParseError
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.archives import unpacked
from chirho_mediation.tables.cells import Cells, sort_cells
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.delimited import read_delimited
from chirho_mediation.tables.frames import (
    LABELLED_READERS,
    read_feather,
    read_frame,
    read_labelled,
    read_parquet,
)
from chirho_mediation.tables.header_rows import find_header_rows
from chirho_mediation.tables.kinds import type_column
from chirho_mediation.tables.names import locate, tidy
from chirho_mediation.tables.profiles import Profile, profile_columns
from chirho_mediation.tables.raw import RawTable, Reading
from chirho_mediation.tables.repeats import Repeats
from chirho_mediation.tables.summary_rows import find_summary_rows
from chirho_mediation.tables.workbook import read_workbook
from chirho_mediation.user_paths import user_path

Source: TypeAlias = str | PathLike[str] | pd.DataFrame | Table


def _read_r(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    from chirho_mediation.tables.r_files import read_r  # its library is slow to load, and seldom needed

    return read_r(path, names, reading)


READERS: dict[str, Callable[[Path, Sequence[str], Reading], RawTable]] = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    **dict.fromkeys(LABELLED_READERS, read_labelled),
    **dict.fromkeys((".parquet", ".pq"), read_parquet),
    **dict.fromkeys((".feather", ".arrow"), read_feather),
    **dict.fromkeys((".rds", ".rdata", ".rda"), _read_r),
}
# What libraries raise for a damaged file, a wrong encoding, or an archive with a password.
_DAMAGE = (
    ValueError,
    LookupError,
    EOFError,
    RuntimeError,
    zlib.error,
    lzma.LZMAError,
    BadZipFile,
    ParseError,
)


def read_table(source: Source, names: Sequence[str], reading: Reading | None = None) -> Table:
    """Read the named columns and no others. Each keeps the first spelling that `names` gives it."""
    if isinstance(source, Table):  # already read, with more columns
        return _select_columns(source, names)
    try:
        return _read_typed(source, names, reading or Reading())
    except MemoryError:
        raise DataError(
            "there is not enough memory to read the table; analyse a random sample of its rows, or fewer columns"
        ) from None


def _select_columns(table: Table, names: Sequence[str]) -> Table:
    other_spellings = [
        alias for alias, name in table.aliases.items() if alias != name and name in table.columns
    ]
    known = [*table.columns, *other_spellings]
    aliases = {name: table.resolve(known[position]) for name, position in locate(known, names).items()}
    columns = {name: table.columns[name] for name in aliases.values()}
    return replace(table, columns=columns, aliases={**table.aliases, **aliases})


def _refuse_empty(raw: RawTable) -> None:
    if not len(raw.places):
        raise DataError("the table is empty: it has a header and no rows")


def _read_typed(source: Source, names: Sequence[str], reading: Reading) -> Table:
    in_options = [
        name for name in (*reading.types, *reading.missing_values, *reading.identifiers) if name is not None
    ]
    raw = read_raw(source, list(dict.fromkeys([*names, *in_options])), reading)
    _refuse_empty(raw)
    # Several spellings may name one column. From here on, the first of them stands for all.
    name_at: dict[int, str] = {}
    aliases = {name: name_at.setdefault(position, name) for name, position in raw.positions.items()}
    reading = replace(
        reading,
        types={aliases[name]: kind for name, kind in reading.types.items()},
        missing_values={name and aliases[name]: codes for name, codes in reading.missing_values.items()},
        identifiers=tuple(aliases[name] for name in reading.identifiers),
        imputation=reading.imputation and aliases[reading.imputation],
        weights=reading.weights and aliases[reading.weights],
    )
    positions = {aliases[name]: raw.positions[name] for name in names}
    raw, cells, notes = _people(raw, positions, reading)
    table = Table({}, raw.places, raw.place_word, aliases)
    repeats = Repeats(
        imputation=cells[reading.imputation] if reading.imputation else None,
        clusters=tuple(cells[name] for name in cells if name in reading.identifiers),
    )
    for name, position in positions.items():
        column, column_notes = type_column(name, cells.pop(name), reading, repeats, table.place)
        title = raw.header[position]
        description = raw.descriptions.get(title) or ""
        table = table.with_column(replace(column, title=tidy(title), description=tidy(description)))
        notes += column_notes
    return replace(
        table,
        notes=tuple(notes),
        header=tuple(map(tidy, raw.header)),
        origin=Path(source).name if isinstance(source, str | PathLike) else "",
    )


def _people(
    raw: RawTable, positions: dict[str, int], reading: Reading
) -> tuple[RawTable, dict[str, Cells], list[Note]]:
    """Leave out the rows that are not people, so that they have no say in how a column is read."""
    left_out = list(raw.footnote_places)
    cells, profiles = _cells_and_profiles(raw, positions, reading)
    for find in (find_header_rows, find_summary_rows):
        with np.errstate(all="ignore"):  # an infinity is refused later
            not_people = find(raw, profiles)
        if not_people.any():
            left_out += raw.places[not_people].tolist()
            raw = raw.take(~not_people)
            _refuse_empty(raw)
            cells, profiles = _cells_and_profiles(raw, positions, reading)
    if not left_out:
        return raw, cells, []
    places = listing(f"{raw.place_word} {place}" for place in sorted(left_out))
    message = f"Summaries, repeated headers or footnotes were left out: {places}."
    return raw, cells, [Note("summary_rows", message)]


def _cells_and_profiles(
    raw: RawTable, positions: dict[str, int], reading: Reading
) -> tuple[dict[str, Cells], dict[int, Profile]]:
    cells = sort_cells(raw, positions, reading)
    return cells, profile_columns(raw, {positions[name]: cells[name] for name in cells})


def read_header(source: Source, names: Sequence[str], reading: Reading) -> list[str]:
    """Return every column's name. `names` are some of them, which show which row is the header."""
    if isinstance(source, Table):
        return list(source.columns)
    return [tidy(name) for name in read_raw(source, names, reading).header]


def read_raw(source: Source, names: Sequence[str], reading: Reading) -> RawTable:
    if not isinstance(source, pd.DataFrame | str | PathLike):
        raise OptionError(
            f"data must be the path of a table or a pandas DataFrame, not a {type(source).__name__}"
        )
    if isinstance(source, pd.DataFrame):
        _check_options(None, reading)
        return read_frame(source, names, reading)
    path = user_path(source)
    try:
        with unpacked(path) as plain:
            reader = READERS.get(plain.suffix.lower(), read_delimited)
            _check_options(reader, reading)
            return reader(plain, names, reading)
    except OSError as error:
        raise DataError(f"cannot read {path}: {error.strerror or error}") from None
    except _DAMAGE as error:
        raise DataError(f"cannot read {path}: {error}") from error


def _check_options(reader: object, reading: Reading) -> None:
    if reading.sheet is not None and reader not in (read_workbook, _read_r):
        raise OptionError("sheet applies to workbooks and R files only; leave it out")
    if reading.encoding is not None and reader not in (read_delimited, read_labelled, _read_r):
        raise OptionError("encoding applies to text, R, Stata, SPSS and SAS files only; leave it out")

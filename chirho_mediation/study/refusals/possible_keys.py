"""The columns outside the model that may identify a person. They are only candidates, for the refusals to test."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from chirho_mediation.errors import MediationError
from chirho_mediation.study.refusals.comparable import NAMED_LIKE_AN_ID
from chirho_mediation.tables.cells import GAP_SIGNS, GAP_WORDS
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.tables.raw import RawColumn, Reading
from chirho_mediation.tables.read import Source, read_raw

FIRST_COLUMNS = 6  # an identifier comes early, though often after a study, a site or a date
NAMED_COLUMNS = 3  # of those that are named like an identifier, so many are read


def read_possible_keys(data: Source, table: Table, reading: Reading) -> dict[str, Column]:
    """Read the first unused columns, those named like an identifier, and a named index, for the rows of `table`.

    Only which cells are equal matters, so they are not typed, and one that is empty or untidy hides no other.
    """
    return {**_of_index(data, table), **_of_columns(data, table, reading)}


def _of_index(data: Source, table: Table) -> dict[str, Column]:
    if not isinstance(data, pd.DataFrame):
        return {}
    levels = {name: number for number, name in enumerate(data.index.names) if isinstance(name, str)}
    keys = {}
    for name in (name for name in levels if name not in table.columns):
        codes = pd.factorize(data.index.get_level_values(levels[name]))[0][table.places - 1]
        keys[name] = Column(name, "number", np.where(codes < 0, np.nan, codes))
    return keys


def _of_columns(data: Source, table: Table, reading: Reading) -> dict[str, Column]:
    used = [column.title for column in table.columns.values()]
    taken = {"", *used, *table.columns, *table.aliases}
    unused = [name for name, count in Counter(table.header).items() if count == 1 and name not in taken]
    named = list(filter(NAMED_LIKE_AN_ID.search, unused))
    names = tuple(dict.fromkeys([*named[:NAMED_COLUMNS], *unused[:FIRST_COLUMNS]]))
    if not names or isinstance(data, Table):
        return {}
    try:
        raw = read_raw(data, [*table.columns, *names], replace(reading, identifiers=names))
    except MediationError:  # a column that the analysis does not use cannot stop it
        return {}
    if not np.isin(table.places, raw.places).all():
        return {}
    rows = np.searchsorted(raw.places, table.places)
    return {name: Column(name, "number", _codes(raw.columns[raw.positions[name]])[rows]) for name in names}


def _codes(column: RawColumn) -> np.ndarray:
    """Give equal cells equal numbers, and a gap NaN."""
    if isinstance(column.cells, np.ndarray):
        return column.cells
    text = pc.utf8_trim_whitespace(column.cells.cast(pa.large_string()))
    is_gap = pc.is_in(pc.utf8_lower(text), pa.array(GAP_SIGNS + GAP_WORDS, text.type))
    codes = pc.if_else(is_gap, None, text).dictionary_encode().indices
    return np.asarray(codes.cast(pa.float64()))

"""Sources whose columns already have types: DataFrames, Parquet, Feather, Stata, SPSS and SAS."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from chirho_mediation.errors import DataError
from chirho_mediation.tables import limits
from chirho_mediation.tables.column import number_label
from chirho_mediation.tables.names import locate
from chirho_mediation.tables.raw import (
    EXACT_BELOW,
    RawColumn,
    RawTable,
    Reading,
    as_text,
    context_positions,
    in_days,
)
from chirho_mediation.tables.value_labels import distinct_labels

LABELLED_READERS = {
    ".dta": "read_dta",
    ".sav": "read_sav",
    ".zsav": "read_sav",
    ".xpt": "read_xport",
    ".sas7bdat": "read_sas7bdat",
}
_MAX_NAMEABLE_VALUES = 1000  # a column with more distinct values is a measurement, and no option names one
# What pandas calls a column of objects that are all numbers or gaps.
_INFERRED_NUMBERS = ("integer", "floating", "mixed-integer-float", "integer-na", "empty")


def read_frame(frame: pd.DataFrame, names: Sequence[str], reading: Reading) -> RawTable:
    header = [str(title) for title in frame.columns]

    # Walking the first columns is much quicker than indexing each.
    context = context_positions(len(header), len(frame))
    first = [cells for _, cells in islice(frame.items(), len(context))]

    def column(position: int) -> RawColumn:
        if position < 0:
            return raw_column(pd.Series(frame.index.to_flat_index()), {})
        return raw_column(first[position] if position < len(first) else frame.iloc[:, position], {})

    wanted = wanted_positions(header, names, len(frame))
    if not types.is_numeric_dtype(frame.index):  # `frame.loc["Total"] = ...` leaves its label there
        wanted.append(-1)
    return raw_table(header, names, wanted, column, len(frame), reading)


def wanted_positions(header: list[str], names: Sequence[str], rows: int) -> list[int]:
    limits.check_rows(rows)
    return sorted({*context_positions(len(header), rows), *locate(header, names).values()})


def raw_table(
    header: list[str],
    names: Sequence[str],
    wanted: list[int],
    column: Callable[[int], RawColumn],
    rows: int,
    reading: Reading,
) -> RawTable:
    reading.check_skips(rows, "row")
    keep = np.ones(rows, dtype=bool)
    for first, last in reading.skip_lines:
        keep[first - 1 : last] = False
    columns = {position: column(position) for position in wanted}
    return RawTable(header, locate(header, names), columns, np.arange(1, rows + 1)).take(keep)


def raw_column(cells: pd.Series, labels: Mapping[Any, str]) -> RawColumn:
    if not labels and isinstance(cells.dtype, np.dtype) and cells.dtype in (np.float64, np.int64):
        numbers = np.array(cells.values, dtype=float)
        if cells.dtype.kind == "f" or np.abs(numbers).max(initial=0) < EXACT_BELOW:
            return RawColumn(numbers)
    if cells.dtype.kind == "m" or (cells.dtype == object and types.infer_dtype(cells) == "timedelta"):
        days = pd.to_timedelta(cells) / pd.Timedelta(days=1)
        return in_days(days.to_numpy(dtype=float, na_value=np.nan, copy=True))
    replaced: Mapping[Any, str] = {}
    if labels and not types.is_numeric_dtype(cells):
        replaced = distinct_labels(labels, cells.dropna().unique())
        cells = cells.map(lambda code: replaced.get(code, code)).astype("category")
    if isinstance(cells.dtype, pd.CategoricalDtype):
        return _of_categories(cells, replaced)
    if types.is_numeric_dtype(cells) and not types.is_complex_dtype(cells):
        return _of_numbers(cells, labels)
    if isinstance(cells.dtype, pd.StringDtype):
        return _of_strings(cells)
    if types.is_datetime64_any_dtype(cells):
        return _of_strings(cells.astype("string"))
    # Arrow takes no stray surrogates, which Python's strings may hold.
    encodable = (
        cell.encode(errors="replace").decode() if isinstance(cell, str) and not cell.isascii() else cell
        for cell in cells
    )
    return RawColumn(as_text(encodable))


def _of_categories(cells: pd.Series, replaced: Mapping[Any, str]) -> RawColumn:
    categories = as_text([*map(_category_text, cells.cat.categories), ""])
    # A gap has the code -1, which wraps round to the empty text at the end.
    positions = cells.cat.codes.to_numpy().astype(np.int64) % len(categories)
    return RawColumn(
        categories.take(positions),
        categories=tuple(categories.to_pylist()[:-1]),
        ordered=cells.cat.ordered,
        replaced={str(code): label for code, label in replaced.items()},
    )


def _of_numbers(cells: pd.Series, labels: Mapping[Any, str]) -> RawColumn:
    numbers = cells.to_numpy(dtype=float, na_value=np.nan, copy=True)
    if types.is_bool_dtype(cells):
        return RawColumn(numbers, {0.0: "False", 1.0: "True"})
    if str(cells.dtype).lower() in ("float32", "float[pyarrow]"):
        numbers = _as_typed(numbers)
    if types.is_integer_dtype(cells) and (np.abs(numbers) >= EXACT_BELOW).any():
        return RawColumn(as_text(cells.astype(object)))  # a float would lose their last digits
    return RawColumn(
        numbers, {float(code): label for code, label in labels.items() if not isinstance(code, str)}
    )


def _of_strings(cells: pd.Series) -> RawColumn:
    text = pa.array(cells.array, pa.large_string())
    if text.null_count:
        text = text.fill_null("")
    if isinstance(text, pa.ChunkedArray):
        text = text.combine_chunks()
    return RawColumn(text)


def _as_typed(numbers: np.ndarray) -> np.ndarray:
    """In single precision, 0.1 is 0.10000000149. Undo that in a column whose values an option may name."""
    if len(pd.unique(numbers[: 2 * _MAX_NAMEABLE_VALUES])) > _MAX_NAMEABLE_VALUES:
        return numbers
    codes, distinct = pd.factorize(numbers, use_na_sentinel=False)
    shortest_texts = pa.array(distinct.astype(np.float32)).cast(pa.string())
    return np.asarray(shortest_texts.cast(pa.float64()))[codes]


def _category_text(category: object) -> str:
    return number_label(category) if isinstance(category, float) else str(category)


def read_parquet(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        metadata = file.metadata
        header = file.schema_arrow.names
        wanted = wanted_positions(header, names, metadata.num_rows)
        titles = {header[position] for position in wanted}
        leaves = [i for i in range(metadata.num_columns) if metadata.schema.column(i).path in titles]
        chunks = (
            metadata.row_group(group).column(i) for group in range(metadata.num_row_groups) for i in leaves
        )
        size = sum(chunk.total_uncompressed_size for chunk in chunks)
        limits.check_size(size, limits.unpacked_limit(path.stat().st_size))

        def column(position: int) -> RawColumn:
            return _of_arrow(file.read([header[position]]))

        return raw_table(header, names, wanted, column, metadata.num_rows, reading)


def read_feather(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    from pyarrow import feather

    table = feather.read_table(path, memory_map=False)
    header = table.column_names
    wanted = wanted_positions(header, names, table.num_rows)

    def column(position: int) -> RawColumn:
        return _of_arrow(table.select([position]))

    return raw_table(header, names, wanted, column, table.num_rows, reading)


def _of_arrow(one_column: pa.Table) -> RawColumn:
    exact = {pa.int64(): pd.Int64Dtype(), pa.uint64(): pd.UInt64Dtype()}  # or one gap would make them floats
    return raw_column(one_column.to_pandas(ignore_metadata=True, types_mapper=exact.get).iloc[:, 0], {})


def read_labelled(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    """Stata, SPSS and SAS. Values that the file declares missing are gaps."""
    try:
        import pyreadstat
    except ImportError:
        raise DataError(
            f"reading {path.suffix} files needs the 'labelled' extra; install it with: pip install pyreadstat"
        ) from None
    read = getattr(pyreadstat, LABELLED_READERS[path.suffix.lower()])
    try:
        _, metadata = read(str(path), metadataonly=True, encoding=reading.encoding)
        header = metadata.column_names
        limits.check_rows(metadata.number_rows or 0)
        # No other columns are read for their labels: a bad date or byte in one would stop the library.
        wanted = sorted({0, *locate(header, names).values()})
        frame, metadata = read(
            str(path),
            usecols=[header[position] for position in wanted],
            encoding=reading.encoding,
            row_limit=0
            if metadata.number_rows
            else limits.MAX_TABLE_ROWS + 1,  # some files do not state their rows
        )
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise ValueError(error) from None
    limits.check_rows(len(frame))

    def column(position: int) -> RawColumn:
        title = header[position]
        cells = frame[title]
        stored = metadata.readstat_variable_types[title]
        if stored != "string" and types.infer_dtype(cells) in _INFERRED_NUMBERS:
            # Whole numbers with a gap come as objects.
            cells = cells.astype(np.float32 if stored == "float" else float)
        return raw_column(cells, metadata.variable_value_labels.get(title, {}))

    return replace(
        raw_table(header, names, wanted, column, len(frame), reading),
        descriptions=metadata.column_names_to_labels,
    )

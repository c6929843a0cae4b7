"""Sources whose columns already have types: DataFrames, Parquet, Stata and SPSS."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.api import types

from chirho_mediation.errors import DataError
from chirho_mediation.tables.limits import check_rows
from chirho_mediation.tables.names import locate
from chirho_mediation.tables.raw import RawColumn, RawTable, Reading, as_text


def read_frame(
    frame: pd.DataFrame, names: Sequence[str], labels: Mapping[str, Mapping[float, str]] | None = None
) -> RawTable:
    check_rows(len(frame))
    header = [str(title) for title in frame.columns]
    positions = locate(header, names)
    columns = {
        position: _raw(frame.iloc[:, position], (labels or {}).get(header[position], {}))
        for position in {0, *positions.values()}
    }
    return RawTable(header, positions, columns, np.arange(1, len(frame) + 1))


def _raw(cells: pd.Series, labels: Mapping[float, str]) -> RawColumn:
    if isinstance(cells.dtype, pd.CategoricalDtype):
        categories = as_text([*map(_category_text, cells.cat.categories), ""])
        text = categories.take(cells.cat.codes.to_numpy().astype(np.int64) % len(categories))
        return RawColumn(text, categories=tuple(categories.to_pylist()[:-1]), ordered=cells.cat.ordered)
    if types.is_numeric_dtype(cells) and not types.is_complex_dtype(cells):
        numbers = cells.to_numpy(dtype=float, na_value=np.nan, copy=True)
        if types.is_bool_dtype(cells):
            return RawColumn(numbers, {0.0: "False", 1.0: "True"})
        return RawColumn(
            numbers, {float(code): label for code, label in labels.items() if not isinstance(code, str)}
        )
    if labels:
        cells = cells.replace(labels)
    if isinstance(cells.dtype, pd.StringDtype) or types.is_datetime64_any_dtype(cells):
        text = pa.array(cells.astype("string").fillna(""), pa.large_string())
        return RawColumn(text.combine_chunks() if isinstance(text, pa.ChunkedArray) else text)
    return RawColumn(as_text(cells))


def _category_text(category: object) -> str:
    return f"{category:.15g}" if isinstance(category, float) else str(category)


def read_parquet(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    from pyarrow.parquet import ParquetFile

    with ParquetFile(path) as file:
        check_rows(file.metadata.num_rows)
        header = file.schema_arrow.names
        wanted = dict.fromkeys(header[position] for position in locate(header, names).values())
        return replace(
            read_frame(file.read(list(wanted) or header[:1]).to_pandas(ignore_metadata=True), names),
            all_names=header,
        )


def read_labelled(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    """Stata and SPSS. Values that the file declares missing are gaps."""
    try:
        import pyreadstat
    except ImportError:
        raise DataError(
            f"reading {path.suffix} files needs the 'labelled' extra; install it with: pip install pyreadstat"
        ) from None
    read = pyreadstat.read_dta if path.suffix.lower() == ".dta" else pyreadstat.read_sav
    try:
        _, about = read(str(path), metadataonly=True, encoding=reading.encoding)
        check_rows(about.number_rows or 0)
        header = about.column_names
        wanted = {about.column_names[position] for position in locate(about.column_names, names).values()}
        frame, about = read(str(path), usecols=list(wanted), encoding=reading.encoding)
    except (pyreadstat.ReadstatError, pyreadstat.PyreadstatError) as error:
        raise DataError(f"cannot read {path}: {error}") from None
    return replace(read_frame(frame, names, about.variable_value_labels), all_names=header)

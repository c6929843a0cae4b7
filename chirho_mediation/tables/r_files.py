"""R's own files. The library parses them; only vectors are taken from the result, and no R code is run."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from rdata.conversion import convert_char
from rdata.parser import RObject, RObjectType, parse_file

from chirho_mediation.errors import DataError, listing
from chirho_mediation.tables.encodings import decode
from chirho_mediation.tables.frames import raw_column, raw_table, wanted_positions
from chirho_mediation.tables.grid import choose_table, header_score, named_tables
from chirho_mediation.tables.names import locate
from chirho_mediation.tables.raw import RawColumn, RawTable, Reading, in_days

_VECTORS = (RObjectType.LGL, RObjectType.INT, RObjectType.REAL, RObjectType.STR)
_IN_A_DAY = {"secs": 86_400, "mins": 1_440, "hours": 24, "days": 1, "weeks": 1 / 7}


class _Object:
    """An R object. Its attributes are converted only when asked for, since they may hold anything."""

    def __init__(self, parsed: RObject, encoding: str | None) -> None:
        self.parsed = parsed.referenced_object or parsed
        self.encoding = encoding
        self.type = self.parsed.info.type

    def values(self) -> Any:
        """A vector's values: a list of text with None for NA, or floats with NaN."""
        if self.type is RObjectType.STR:
            return [self._text(item) for item in self.parsed.value]
        numbers = np.ma.filled(self.parsed.value.astype(float), np.nan)
        return np.where(np.isnan(numbers), np.nan, numbers)  # R's NA is a NaN that makes arithmetic warn

    def attribute(self, name: str) -> "_Object | None":
        return self._pairs(self.parsed.attributes).get(name)

    def values_of(self, attribute: str) -> Any:
        vector = self.attribute(attribute)
        return vector.values() if vector and vector.type in _VECTORS else []

    def items(self) -> list[tuple[str, "_Object"]]:
        """The members of a workspace, a list or a data frame."""
        if self.type is RObjectType.LIST:
            return list(self._pairs(self.parsed).items())
        members = [_Object(member, self.encoding) for member in self.parsed.value]
        names = self.values_of("names") or [None] * len(members)
        return [(name or str(i + 1), members[i]) for i, name in enumerate(names)]

    def _pairs(self, link: RObject | None) -> dict[str, "_Object"]:
        pairs = {}
        while link is not None and link.info.type is RObjectType.LIST and link.tag is not None:
            symbol = link.tag.referenced_object or link.tag
            pairs[self._text(symbol.value) or ""] = _Object(link.value[0], self.encoding)
            link = link.value[1]
        return pairs

    def _text(self, item: RObject) -> str | None:
        text = convert_char(item, default_encoding="bytes")
        return decode(text, self.encoding) if isinstance(text, bytes) else text


def read_r(path: Path, names: Sequence[str], reading: Reading) -> RawTable:
    try:
        # It warns of a suffix that it does not need, and of an NA that it rightly takes for NaN.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            parsed = parse_file(path)
    except (AssertionError, LookupError, NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"it is damaged, or holds an R object that cannot be read ({error}); "
            "save the data frame alone, with saveRDS"
        ) from None
    frames = _data_frames(_Object(parsed.object, reading.encoding))
    headers = {
        name: [title for title, _ in frames[name].items()]
        for name in named_tables(list(frames), reading.sheet, "data frame")
    }
    scores = {name: header_score(header, names) for name, header in headers.items()}
    chosen = choose_table(scores, "data frame")
    header = headers[chosen]
    vectors = [vector for _, vector in frames[chosen].items()]
    rows = _row_count(frames[chosen])
    for name, position in locate(header, names).items():
        if not _is_column(vectors[position], rows):
            raise DataError(
                f"{name!r} holds more than one value a row, as a list, a matrix, a Surv or a Period does; "
                "in R, give each value a column of its own"
            )
    wanted = [
        position for position in wanted_positions(header, names, rows) if _is_column(vectors[position], rows)
    ]
    table = raw_table(header, names, wanted, lambda position: _column(vectors[position]), rows, reading)
    descriptions = {}
    for position in wanted:
        labels = vectors[position].values_of("label")
        if len(labels):
            descriptions[header[position]] = str(labels[0])
    return replace(table, descriptions=descriptions)


def _data_frames(top: _Object) -> dict[str, _Object]:
    """The object itself, or the data frames in a workspace or a plain list."""
    classes = top.values_of("class")
    is_collection = top.type in (RObjectType.LIST, RObjectType.VEC) and not classes
    members = top.items() if is_collection else [("1", top)]
    frames = {name: member for name, member in members if "data.frame" in member.values_of("class")}
    if not frames:
        held = f", only an object of class {listing(classes)}" if classes else ""
        raise DataError(
            f"the file holds no data frame{held}; in R, make one with as.data.frame and save that"
        )
    return frames


def _row_count(frame: _Object) -> int:
    row_names = frame.values_of("row.names")
    is_compact = len(row_names) == 2 and pd.isna(row_names[0])  # R writes 1 to n as NA, -n
    return int(abs(row_names[1])) if is_compact else len(row_names)


def _is_column(vector: _Object, rows: int) -> bool:
    is_vector = vector.type in _VECTORS and len(vector.parsed.value) == rows
    return is_vector and "Period" not in vector.values_of("class")


def _column(vector: _Object) -> RawColumn:
    classes = vector.values_of("class")
    values = vector.values()
    if "factor" in classes:
        levels = vector.values_of("levels")
        texts = np.array([None, *levels], dtype=object)[np.nan_to_num(values).astype(int)]
        categories = pd.Series(levels, dtype=object).dropna().unique()
        return raw_column(pd.Series(pd.Categorical(texts, categories, ordered="ordered" in classes)), {})
    if "difftime" in classes:
        return in_days(values / _IN_A_DAY[vector.values_of("units")[0]])
    if "Duration" in classes:
        return in_days(values / _IN_A_DAY["secs"])
    if vector.type is RObjectType.REAL or vector.type is RObjectType.INT:
        if "Date" in classes or "POSIXct" in classes:
            seconds_per_unit = _IN_A_DAY["secs"] if "Date" in classes else 1
            seconds = np.where(np.isfinite(values), values, np.nan) * seconds_per_unit
            return raw_column(pd.Series(seconds.astype("datetime64[s]")), {})
        if "integer64" in classes:  # its bits are kept in doubles
            whole = vector.parsed.value.astype(float).view(np.int64)
            is_gap = whole == np.iinfo(np.int64).min
            return raw_column(pd.Series(pd.arrays.IntegerArray(whole, is_gap)), {})
    if vector.type is RObjectType.LGL:
        return raw_column(pd.Series(values).astype("boolean"), {})
    return _labelled(vector, pd.Series(values, dtype="string" if vector.type is RObjectType.STR else float))


def _labelled(vector: _Object, cells: pd.Series) -> RawColumn:
    """Apply the value labels and the missing values that R's haven package keeps from Stata and SPSS files."""
    cells = cells.mask(cells.isin(vector.values_of("na_values")))
    ends = vector.values_of("na_range")
    if len(ends) == 2:
        cells = cells.mask(cells.between(*ends))
    codes = vector.attribute("labels")
    if codes is None or codes.type not in _VECTORS:
        return raw_column(cells, {})
    labels = zip(codes.values(), codes.values_of("names"), strict=False)
    return raw_column(cells, {code: label for code, label in labels if label and not pd.isna(code)})

"""From a CSV file or a DataFrame to a table of typed columns."""

from collections.abc import Sequence
from os import PathLike
from typing import TypeAlias

import numpy as np
import pandas as pd

from chirho_mediation.errors import DataError, suggestion
from chirho_mediation.tables.column import TRUTH, Column, Table

Source: TypeAlias = str | PathLike[str] | pd.DataFrame


def read_table(source: Source, names: Sequence[str]) -> Table:
    if not isinstance(source, pd.DataFrame):
        try:
            source = pd.read_csv(source, keep_default_na=False, na_values=["", "NA"])
        except (OSError, ValueError) as error:
            raise DataError(f"cannot read {source}: {error}") from None
    for name in names:
        if name not in source.columns:
            raise DataError(f"there is no column {name!r}; {suggestion(name, source.columns, 'columns')}")
    return Table({name: _typed(name, source[name]) for name in names}, np.arange(1, len(source) + 1))


def _typed(name: str, cells: pd.Series) -> Column:
    if pd.api.types.is_numeric_dtype(cells):
        return Column(name, "number", cells.to_numpy(dtype=float, na_value=np.nan, copy=True))
    codes, levels = pd.factorize(cells.astype("string"), sort=True)
    values = np.where(codes < 0, np.nan, codes)
    if [TRUTH.get(level.casefold()) for level in levels] == [0, 1]:
        return Column(name, "boolean", values, tuple(levels))
    return Column(name, "text", values, tuple(levels))

"""Finding equal rows, so that each is computed once."""

from collections.abc import Iterable

import numpy as np
import pandas as pd

_SCREENED_ROWS = 4096  # about this many show whether a column repeats its values
_NEARLY_ALL = 0.98  # where this share of them are distinct, finding the equal rows saves nothing


def equal_rows(columns: Iterable[np.ndarray], rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return one row's position for each pattern of values, and each row's pattern.

    A large table with a column that hardly repeats is left as it is, one pattern a row.
    """
    columns = list(columns)
    if rows > _SCREENED_ROWS:
        step = rows // _SCREENED_ROWS
        if any(len(pd.unique(values[::step])) > _NEARLY_ALL * _SCREENED_ROWS for values in columns):
            return np.arange(rows), np.arange(rows)
    pattern = np.zeros(rows, dtype=np.int64)
    for values in columns:
        codes, distinct = pd.factorize(values, sort=True, use_na_sentinel=False)
        pattern = pd.factorize(pattern * len(distinct) + codes, sort=True)[0]
    example = np.empty(pattern.max(initial=-1) + 1, dtype=np.int64)
    example[pattern] = np.arange(rows)
    return example, pattern

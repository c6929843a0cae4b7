"""What a linear regression on other columns leaves unexplained of a column."""

from collections.abc import Sequence

import numpy as np

from chirho_mediation.numerics.regressions import linear, with_constant
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table


def linear_residuals(table: Table, name: str, predictors: Sequence[str], rows: np.ndarray) -> np.ndarray:
    """Return the residuals, [rows], of an unweighted regression with an intercept."""
    x = with_constant(coded(table, predictors, rows))
    y = table[name].values[rows]
    return y - x @ linear(x, y, np.ones(len(rows)))

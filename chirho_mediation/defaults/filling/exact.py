"""Numbers that follow exactly from other columns, as a total does from its parts.

Filled by a regression, they would differ a little from that function. The analysis would take the difference for one
more covariate, and it would go with the outcome, which the regression read.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.filling.equations import Columns
from chirho_mediation.defaults.filling.predictors import Imputation
from chirho_mediation.defaults.filling.setting import Setting
from chirho_mediation.numerics.least_squares import least_squares

MAX_PARTS = 16  # the strongest predictors, which are tried
MAX_IDENTITY_ROWS = 1_000
SPARE_ROWS = 10
IDENTITY_TOLERANCE = 1e-9  # of the column's sd


class LinearFunction(NamedTuple):
    setting: Setting
    parts: Sequence[str]
    slopes: np.ndarray

    def __call__(self, values: Columns) -> np.ndarray:
        return self.slopes @ _design(self.setting, self.parts, values)


def exact_function(imputation: Imputation, setting: Setting, columns: Columns) -> LinearFunction | None:
    """Of a stack, only the columns that all analyses share are tried."""
    name = imputation.name
    parts = [other for other in imputation.predictors[:MAX_PARTS] if len(columns[other]) == 1]
    if not (parts and len(columns[name]) == 1 and len(setting.codings[name].knots)):
        return None
    rows = np.flatnonzero(~np.isnan(sum(columns[other][0] for other in (name, *parts))))[:MAX_IDENTITY_ROWS]
    x = _design(setting, parts, {other: columns[other][:, rows] for other in parts})[0]
    y = columns[name][0, rows]
    if len(np.unique(y)) < 3 or len(rows) < len(x) + SPARE_ROWS:
        return None
    slopes = least_squares(x.T, y)
    is_exact = np.abs(y - slopes @ x).max() < IDENTITY_TOLERANCE * setting.codings[name].sd
    return LinearFunction(setting, parts, slopes) if is_exact else None


def _design(setting: Setting, names: Sequence[str], values: Columns) -> np.ndarray:
    blocks = [setting.codings[name].standardised(values[name], max_sds=np.inf) for name in names]
    analyses = max(map(len, blocks))
    blocks.append(np.ones((1, 1, blocks[0].shape[-1])))
    return np.concatenate([np.broadcast_to(x, (analyses, *x.shape[1:])) for x in blocks], 1)

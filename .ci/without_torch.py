"""Run what needs no torch on the README's data: the reader and the learners.

The newest NumPy and scikit-learn need a newer Python than the tests use, and this tries them without torch's gigabytes.
"""

from importlib.metadata import version
from pathlib import Path

import numpy as np

from chirho_mediation.multiply_robust.learners import LEARNERS, learn
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.read import read_table

COVARIATES = ["sex", "race", "age", "weight_1971_kg"]
RESPONSES = ["quit_smoking", "systolic_bp"]

print(*(f"{name} {version(name)}" for name in ("numpy", "pandas", "scikit-learn")), sep=", ")
table = read_table(Path(__file__).parents[1] / "data/nhefs.csv", [*COVARIATES, *RESPONSES])
rows = np.flatnonzero(table.observed([*COVARIATES, *RESPONSES]))
x = coded(table, COVARIATES, rows)
for response in RESPONSES:
    y = table[response].values[rows]
    for learner in LEARNERS:
        assert np.square(y - learn(learner, x, y, None, 0)(x)).mean() < y.var(), (response, learner)

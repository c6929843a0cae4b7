"""Studies with many mediators, or with a continuous treatment, for the table of coverage."""

from functools import partial

import numpy as np
import pandas as pd

from benchmarks.designs import Linear
from benchmarks.hidden import ROLES, Rng, Study

ADJUSTED = ROLES | {"covariates": ["z"]}


def many_mediators(rng: Rng, rows: int, count: int, acting: int) -> Study:
    """They go together in runs of five. The treatment moves fifty at most, and the first of some runs act."""
    x = rng.integers(0, 2, rows)
    z = rng.normal(size=rows)
    noise = 0.6 * rng.normal(size=(rows, count // 5)).repeat(5, 1) + 0.8 * rng.normal(size=(rows, count))
    m = 0.5 * np.outer(x, np.arange(count) < 50) + 0.3 * z[:, None] + noise
    y = 0.3 * x + 0.4 * m[:, : 5 * acting : 5].mean(1) + z + 0.5 * rng.normal(size=rows)
    table = pd.DataFrame(m).add_prefix("m").assign(x=x, y=y, z=z)
    return table, ADJUSTED | {"mediators": "m*", "via": False}


def parallel(rng: Rng, rows: int = 400) -> Study:
    """Three mediators as in PROCESS's model 4, whose residuals correlate at 0.6."""
    x = rng.integers(0, 2, rows)
    z = rng.normal(size=rows)
    noise = np.sqrt(0.6) * rng.normal(size=(rows, 1)) + np.sqrt(0.4) * rng.normal(size=(rows, 3))
    m = (0.5 * x + 0.3 * z)[:, None] + noise
    y = 0.3 * x + 0.4 * m.mean(1) + z + 0.5 * rng.normal(size=rows)
    table = pd.DataFrame(m).add_prefix("m").assign(x=x, y=y, z=z)
    equations = {"m0": "x + z", "m1": "x + z", "m2": "x + z", "y": "x + m0 + m1 + m2 + z"}
    return table, ADJUSTED | {"mediators": "m*", "equations": equations}


def shifted(rng: Rng, rows: int = 500) -> Study:
    """The first path bends, and a shift of 1 from a mean of 0 moves the mediator by 0.5 on average."""
    z = rng.normal(size=rows)
    x = 0.5 * z + rng.normal(size=rows)
    m = 0.4 * x + 0.1 * x**2 + z + rng.normal(size=rows)
    return pd.DataFrame(
        {"x": x, "m": m, "y": 0.3 * x + 0.4 * m + z + rng.normal(size=rows), "z": z}
    ), ADJUSTED


MANY = {
    "ten-mediators": Linear(partial(many_mediators, rows=400, count=10, acting=2)),
    "sparse-two-of-500": Linear(partial(many_mediators, rows=300, count=500, acting=2), 100),
    "sparse-ten-weak-of-500": Linear(partial(many_mediators, rows=300, count=500, acting=10), 100),
    "shift": Linear(shifted, 500),
    "parallel-mediators": Linear(parallel, 500),
}

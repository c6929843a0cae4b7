"""Repeated measures whose total, direct and indirect effects are 0.5, 0.3 and 0.2."""

from typing import Any

import numpy as np
import pandas as pd

from benchmarks.designs import ROLES, Linear, Rng

Study = tuple[pd.DataFrame, dict[str, Any]]


def growth(rng: Rng, people: int = 200, waves: int = 6) -> Study:
    """Those whose mediator rises faster have an outcome that does too, for another reason."""
    person, wave = np.divmod(np.arange(people * waves), waves)
    x = person % 2
    pace, own_pace, level_m, level_y = rng.normal(size=(4, people))[:, person]
    m = 0.5 * x + 0.6 * level_m + 0.4 * pace * wave + rng.normal(size=len(x))
    y = 0.3 * x + 0.4 * m + 0.6 * level_y + (0.3 * pace + 0.2 * own_pace) * wave + rng.normal(size=len(x))
    table = pd.DataFrame({"person": person, "wave": wave, "x": x, "m": m, "y": y})
    return table, ROLES | {"covariates": ["wave"], "cluster": "person"}


def short_panel(rng: Rng, people: int = 400, waves: int = 3) -> Study:
    """Both variables carry over and share a hidden trait, and the last outcome sways the treatment."""
    trait = rng.normal(size=people)
    m = np.zeros(people)
    y = np.zeros(people)
    tables = []
    for _ in range(10 + waves):
        last = {"person": np.arange(people), "before_m": m, "before_y": y}
        x = 1 * (0.3 * (y - 0.5) + rng.normal(size=people) > 0)
        m = 0.5 * x + 0.3 * m + 0.7 * trait + rng.normal(size=people)
        y = 0.3 * x + 0.4 * m + 0.4 * y + 0.5 * trait + rng.normal(size=people)
        tables.append(pd.DataFrame(last | {"x": x, "m": m, "y": y}))
    table = pd.concat(tables[-waves:], ignore_index=True)
    return table, ROLES | {"covariates": ["before_m", "before_y"], "cluster": "person"}


def stepped_wedge(rng: Rng, sites: int = 30, periods: int = 6, rows_a_cell: int = 5) -> Study:
    """Nobody is treated in the first period, and everyone in the last. Each period has a shock of its own."""
    site, period = np.divmod(np.arange(sites * periods).repeat(rows_a_cell), periods)
    x = 1 * (period > site % (periods - 1))
    of_m, of_y = 0.6 * rng.normal(size=(2, sites))[:, site] + 0.5 * rng.normal(size=periods)[period]
    m = 0.5 * x + of_m + rng.normal(size=len(x))
    y = 0.3 * x + 0.4 * m + of_y + rng.normal(size=len(x))
    table = pd.DataFrame({"site": site, "period": period, "x": x, "m": m, "y": y})
    return table, ROLES | {"covariates": ["period"], "cluster": "site"}


PANELS = {
    "growth": Linear(growth, 100),
    "short-panel": Linear(short_panel, 100),
    "stepped-wedge": Linear(stepped_wedge, 100),
}

"""Simulated cohorts with censored times, whose effects are known."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.designs import ROLES, Array, Rng

Hazard = Callable[[Array], Array]
END = 6.0  # of follow-up
TIMES = np.linspace(0, END, 601)
SHAPES: dict[str, tuple[Hazard, Hazard]] = {  # each arm's cumulative hazard
    "constant": (lambda t: 0.25 * t, lambda t: 0.17 * t),
    "crossing": (lambda t: 0.1 * t**1.6, lambda t: 0.33 * t**0.6),
    "late": (lambda t: 0.3 * t, lambda t: 0.1 * t + 0.2 * np.minimum(t, 1.2)),
    "bathtub": (lambda t: 0.3 * t**0.25 + 0.005 * t**3, lambda t: 0.2 * t**0.25 + 0.004 * t**3),
    "cure": (lambda t: 1.1 * -np.expm1(-(t**1.4)), lambda t: 0.6 * -np.expm1(-(t**1.4))),
}


@dataclass(frozen=True)
class Cohort:
    """The time `y` ends in an `event`: 0 if it is censored, 1 for the one of interest, and 2 for a rival."""

    shape: str
    rows: int = 1000
    horizon: float = 3.0
    rival: float = 0.0  # the untreated's hazard of the competing event
    fades: bool = False  # the mediator's log hazard ratio falls from 0.9 towards 0
    late_entry: bool = False  # at a time that is unrelated to anything else
    step: float = 0.0  # times are rounded up to a multiple of this
    studies: int = 200

    def steps(self, x: Array, m: Array, z: Array) -> Array:
        """Return how much hazard builds up in each step of `TIMES`, [causes, rows, steps]."""
        baseline = np.array([np.diff(hazard(TIMES)) for hazard in SHAPES[self.shape]])[x]
        slope = 0.9 * np.exp(-TIMES[1:] / 1.5) if self.fades else 0.45
        other = self.rival * np.exp(0.6 * x - 0.3 * m + 0.2 * z)[:, None] * np.diff(TIMES)
        return np.array([baseline * np.exp(0.3 * z[:, None] + slope * m[:, None]), other])

    def study(self, rng: Rng) -> tuple[pd.DataFrame, dict[str, Any]]:
        z = rng.normal(size=self.rows)
        x = rng.binomial(1, expit(0.5 * z))
        m = 0.6 * x + 0.3 * z + rng.normal(size=self.rows)
        built = np.pad(self.steps(x, m, z).cumsum(-1), ((0, 0), (0, 0), (1, 0)))
        times = [[np.interp(rng.exponential(), row, TIMES, right=np.inf) for row in cause] for cause in built]
        end = rng.uniform(0.5, END, self.rows)
        times = np.array([end, *times])
        if self.step:  # follow-up ends at a visit, and an event is found at the next one
            times = np.ceil(times / self.step) * self.step + np.array([[1e-9], [0], [0]])
        table = pd.DataFrame({"x": x, "m": m, "z": z, "y": times.min(0).round(8), "event": times.argmin(0)})
        equation = {"event": "event"}
        if self.late_entry:
            table = table.assign(entry=rng.uniform(-0.5, 1.5, self.rows).clip(min=0)).query("entry < y")
            equation["entry"] = "entry"
        asked = {"horizon": self.horizon} | ({"outcome_level": 1} if self.rival else {})
        return table, ROLES | {"covariates": ["z"], "equations": {"y": equation}, **asked}

    def curves(self, a: int, b: int) -> tuple[Array, Array]:
        """Return the survival and the first cause's cumulative incidence in Y(a, M(b)), at `TIMES`."""
        nodes, weights = np.polynomial.hermite_e.hermegauss(20)
        z, noise = (grid.ravel() for grid in np.meshgrid(nodes, nodes))
        weights = np.outer(weights, weights).ravel() / weights.sum() ** 2
        steps = self.steps(np.full(len(z), a), 0.6 * b + 0.3 * z + noise, z)
        survival = np.exp(-np.pad(steps.sum(0).cumsum(-1), ((0, 0), (1, 0))))
        incidence = np.cumsum(-np.diff(survival) * steps[0] / (steps.sum(0) + 1e-300), -1)
        return weights @ survival, np.r_[0, weights @ incidence]

    def truth(self) -> Array:
        none, direct, both = (
            np.interp(self.horizon, TIMES, self.curves(*world)[bool(self.rival)])
            for world in ((0, 0), (1, 0), (1, 1))
        )
        return np.array([both - none, direct - none, both - direct])


COHORTS = {
    "crossing-hazards-late": Cohort("crossing", horizon=5),
    "crossing-hazards-200": Cohort("crossing", 200),
    "some-are-cured": Cohort("cure"),
    "competing-events": Cohort("crossing", rival=0.15),
    "mediator-fades": Cohort("constant", fades=True),
    "late-entry": Cohort("constant", late_entry=True),
    "yearly-visits": Cohort("constant", step=1),
}

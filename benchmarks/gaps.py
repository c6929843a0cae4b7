"""Simulated studies with many values missing at random, whose effects are known."""

from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.cohorts import Cohort
from benchmarks.designs import DESIGNS, Array, Linear, Rng, survey
from benchmarks.scenarios import Scenario


class Complete(Protocol):
    def study(self, rng: Rng) -> tuple[pd.DataFrame, dict[str, Any]]: ...

    def truth(self) -> Array: ...


@dataclass(frozen=True)
class WithGaps:
    """Each of some columns loses about its share of values, the more of them the higher the outcome is."""

    complete: Complete
    shares: dict[str, float]
    options: dict[str, Any] = field(default_factory=dict)
    studies: int = 200

    def study(self, rng: Rng) -> tuple[pd.DataFrame, dict[str, Any]]:
        table, options = self.complete.study(rng)
        lean = 2 * expit(3 * (table.y.rank(pct=True) - 0.5))
        for name, share in self.shares.items():
            table = table.assign(**{name: table[name].mask(rng.random(len(table)) < share * lean)})
        return table, options | self.options

    def truth(self) -> Array:
        return self.complete.truth()


def _strong_product(x: Array, m: Array, z: Array) -> Array:
    return 0.3 * x + 0.4 * m + x * m + 0.4 * z


def _dose(z: Array, rng: Rng) -> Array:
    return 0.4 * z + rng.normal(size=len(z))


def _symptoms(mean: Array, x: Array, m: Array, rng: Rng) -> Array:
    return rng.poisson(mean * rng.gamma(0.7, 1 / 0.7, len(x)))


def _symptom_rate(x: Array, m: Array, z: Array) -> Array:
    return np.exp(1 - 0.1 * x - 0.3 * m + 0.2 * z)


_DOSES = {"control": 0, "treated": 1}
_LINEAR_LEARNER = {"estimator": "multiply_robust", "learner": "linear"}
GAPS = {
    "product-gaps-500": WithGaps(Scenario(500, outcome=_strong_product), {"m": 0.4}),
    "dose-product-gaps": WithGaps(
        Scenario(500, outcome=_strong_product, treatment=_dose, options=_DOSES), {"m": 0.4}
    ),
    "symptoms-gaps": WithGaps(
        Scenario(1000, outcome=_symptom_rate, observed=_symptoms), {"m": 0.3, "z": 0.1}
    ),
    "diary-gaps": WithGaps(DESIGNS["diary"], {"m": 0.3}),
    "survey-gaps": WithGaps(Linear(survey), {"m": 0.3}),
    "competing-events-gaps": WithGaps(Cohort("constant", rival=0.1), {"m": 0.3, "z": 0.2}, studies=100),
    "multiply-robust-gaps": WithGaps(Scenario(1000), {"m": 0.2, "z": 0.1}, _LINEAR_LEARNER, studies=100),
}

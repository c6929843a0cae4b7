"""Simulated clustered, surveyed and imputed studies whose effects are known."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

Array = np.ndarray
Rng = np.random.Generator
ROLES = {"treatment": "x", "mediators": ["m"], "outcome": "y"}


@dataclass(frozen=True)
class Clustered:
    """Clusters `g` with their own intercepts and slopes. The paths are 0.5, 0.4 and 0.3 on average."""

    clusters: int
    size: int
    whole: bool = False  # whole clusters are treated
    trait: float = 0.0  # the sd of a hidden trait that raises the mediator and the outcome
    picks: float = 0.0  # its log odds on the treatment
    slopes: float = 0.0  # the sd of each; the two on the indirect path correlate at 0.6
    context: float = 0.0  # the slope on the cluster's mean mediator
    binary: bool = False
    unequal: bool = False
    gaps: bool = False  # in the mediator, given the outcome
    options: dict[str, Any] = field(default_factory=lambda: {"cluster": "g"})
    studies: int = 200

    def people(self, clusters: int, rng: Rng) -> tuple[pd.DataFrame, Callable[[Any, Any], Array]]:
        """Return a table, and each row's mean of Y(a, M(b))."""
        sizes = (
            np.ceil(self.size * rng.lognormal(-1.1, 1.5, clusters)).clip(max=30 * self.size)
            if self.unequal
            else self.size
        )
        g = np.repeat(np.arange(clusters), np.asarray(sizes, dtype=int))
        trait, of_m, of_y, a, b, direct = rng.normal(size=(6, clusters))[:, g]
        x = rng.binomial(1, expit(self.picks * trait))
        if self.whole:
            x = g % 2
        elif self.size == 2:
            x = np.arange(len(g)) % 2
        first = 0.5 + self.slopes * a
        second = 0.4 + self.slopes * (0.6 * a + 0.8 * b)
        noise = self.trait * trait + 0.5 * of_m + rng.normal(size=len(g))

        def world(outer: Any, inner: Any) -> Array:
            m = first * inner + noise
            eta = (0.3 + self.slopes * direct) * outer + second * m + self.trait * trait + 0.4 * of_y
            eta = eta + self.context * (np.bincount(g, m) / np.bincount(g))[g]
            return expit(eta - 0.5) if self.binary else eta

        mean = world(x, x)
        y = rng.binomial(1, mean) if self.binary else mean + rng.normal(size=len(g))
        return pd.DataFrame({"x": x, "m": first * x + noise, "y": y, "g": g}), world

    def truth(self, people: int = 4_000_000) -> Array:
        world = self.people(people // self.size, np.random.default_rng(0))[1]
        y00, y10, y11 = (world(outer, inner).mean() for outer, inner in ((0, 0), (1, 0), (1, 1)))
        return np.array([y11 - y00, y10 - y00, y11 - y10])

    def study(self, rng: Rng) -> tuple[pd.DataFrame, dict[str, Any]]:
        table = self.people(self.clusters, rng)[0]
        if self.gaps:
            table["m"] = table.m.where(rng.random(len(table)) > 0.6 * expit(table.y - 0.5))
        return table, ROLES | self.options


@dataclass(frozen=True)
class Linear:
    """A design whose total, direct and indirect effects are 0.5, 0.3 and 0.2."""

    study: Callable[[Rng], tuple[pd.DataFrame, dict[str, Any]]]
    studies: int = 200

    def truth(self, people: int = 0) -> Array:
        return np.array([0.5, 0.3, 0.2])


def _linear(x: Array, of_m: Array | float, of_y: Array | float, rng: Rng) -> pd.DataFrame:
    m = 0.5 * x + of_m + rng.normal(size=len(x))
    return pd.DataFrame({"x": x, "m": m, "y": 0.3 * x + 0.4 * m + of_y + rng.normal(size=len(x))})


def people_and_items(rng: Rng) -> tuple[pd.DataFrame, dict[str, Any]]:
    person, item = np.divmod(np.arange(40 * 20), 20)
    of_m, of_y = 0.6 * rng.normal(size=(2, 40))[:, person] + 0.4 * rng.normal(size=(2, 20))[:, item]
    effects = "(1 | person) + (1 | item)"
    table = _linear(item % 2, of_m, of_y, rng).assign(person=person, item=item)
    return table, ROLES | {"equations": {"m": f"x + {effects}", "y": f"x + m + {effects}"}}


def survey(rng: Rng, strata: int = 15) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Two units in each stratum, with the treatment common in some units, and a high outcome oversampled."""
    unit = np.repeat(np.arange(2 * strata), 150)
    lean, of_m, of_y = rng.normal(size=(3, 2 * strata))[:, unit]
    table = _linear(rng.binomial(1, expit(1.5 * lean)), 0.3 * of_m, 0.3 * of_y + 0.5 * np.sin(unit // 2), rng)
    chance = 0.1 + 0.5 * expit(table.y)
    table = table.assign(stratum=unit // 2, psu=unit % 2 + 1, w=1 / chance)[rng.random(len(unit)) < chance]
    return table, ROLES | {"weights": "w", "strata": "stratum", "cluster": "psu"}


def imputed(rng: Rng, imputations: int = 5, rows: int = 400) -> tuple[pd.DataFrame, dict[str, Any]]:
    """Nearly half of the mediator is missing, and is imputed by Bayesian regression, as mice's `norm` does."""
    table = _linear(rng.binomial(1, 0.5, rows), 0.0, 0.0, rng)
    seen = rng.random(rows) > expit(table.y - 0.6)
    x = np.c_[np.ones(rows), table.x, table.y, table.x * table.y]
    slopes, (squares,), *_ = np.linalg.lstsq(x[seen], table.m[seen])
    sets = [table.assign(m=table.m.where(seen))]
    for _ in range(imputations):
        sd = np.sqrt(squares / rng.chisquare(seen.sum() - 4))
        drawn = rng.multivariate_normal(slopes, sd**2 * np.linalg.inv(x[seen].T @ x[seen]))
        sets.append(table.assign(m=table.m.where(seen, x @ drawn + sd * rng.normal(size=rows))))
    numbered = [copy.assign(**{".imp": number, ".id": np.arange(rows)}) for number, copy in enumerate(sets)]
    stack = pd.concat(numbered, ignore_index=True)
    return stack, ROLES | {"imputation": ".imp"}


DESIGNS: dict[str, Clustered | Linear] = {
    "trait-picks-treatment": Clustered(80, 8, trait=0.7, picks=1.2),
    "trait-binary": Clustered(100, 10, trait=0.7, picks=1.2, binary=True, studies=100),
    "diary": Clustered(80, 20, slopes=0.35),
    "eight-sites": Clustered(8, 60, slopes=0.25),
    "pairs": Clustered(40, 2, trait=0.7),
    "unequal-sizes": Clustered(50, 20, trait=0.7, slopes=0.2, unequal=True),
    "classmates": Clustered(40, 20, whole=True, context=0.6),
    "eight-classes": Clustered(8, 30, whole=True, context=0.6),
    "people-and-items": Linear(people_and_items),
    "survey": Linear(survey),
    "imputed": Linear(imputed),
}

"""Studies of correlated genes whose outcome is binary or a time to an event, for the table of coverage."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd
from scipy.special import expit, ndtr

from benchmarks.hidden import ROLES, Rng, Study

PROGRAMMES = 10
HORIZON = 1.0
WEIBULL_SHAPE = 1.5
PEOPLE_A_CASE = 40  # in the population from which cases and controls are drawn


@dataclass(frozen=True)
class Genes:
    """Each gene follows about two of ten programmes. The treatment moves the first programme, and three genes besides.

    The outcome depends on those three or, if it `follows_programme`, on the programme that a fifth of the genes show.
    """

    outcome: Literal["binary", "time", "case-control"]
    rows: int
    genes: int = 300
    follows_programme: bool = False
    studies: int = 100

    def _people(self, x: np.ndarray, genes: int, rng: Rng) -> tuple[pd.DataFrame, np.ndarray]:
        """Return the table, and each row's linear predictor apart from the direct effect."""
        loadings = np.random.default_rng(0).normal(size=(genes, PROGRAMMES))
        loadings *= np.random.default_rng(1).random(loadings.shape) < 0.2
        z = rng.normal(size=len(x))
        programmes = rng.normal(size=(len(x), PROGRAMMES))
        programmes[:, 0] += x
        m = programmes @ loadings.T + rng.normal(size=(len(x), genes))
        m[:, :3] += 0.7 * x[:, None]
        through = 1.5 * programmes[:, 0] if self.follows_programme else 0.5 * m[:, :3].sum(1)
        return pd.DataFrame(m).add_prefix("m").assign(x=x, z=z), through + 0.3 * z

    def _mean(self, x: np.ndarray | int, rest: np.ndarray) -> np.ndarray:
        """The chance of the outcome or, for a time, of surviving to the horizon."""
        predictor = 0.4 * x + rest
        if self.outcome == "time":
            return np.exp(-np.exp(predictor - 1.2) * HORIZON**WEIBULL_SHAPE)
        return ndtr(predictor - 0.8) if self.outcome == "binary" else expit(predictor - 4.3)

    @cached_property
    def _worlds(self) -> np.ndarray:
        """Y(0, M(0)), Y(1, M(0)) and Y(1, M(1))."""
        control, treated = (self._people(np.full(10**6, x), 3, np.random.default_rng(2))[1] for x in (0, 1))
        return np.array([self._mean(0, control), self._mean(1, control), self._mean(1, treated)]).mean(1)

    def truth(self, people: int = 0) -> np.ndarray:
        control, crossed, treated = self._worlds
        return np.array([treated - control, crossed - control, treated - crossed])

    def study(self, rng: Rng) -> Study:
        people = PEOPLE_A_CASE * self.rows // 2 if self.outcome == "case-control" else self.rows
        x = rng.integers(0, 2, people)
        table, rest = self._people(x, self.genes, rng)
        mean = self._mean(x, rest)
        options: dict[str, Any] = ROLES | {"mediators": "m*", "covariates": ["z"], "via": False}
        if self.outcome == "time":
            ends = HORIZON * (rng.exponential(size=people) / -np.log(mean)) ** (1 / WEIBULL_SHAPE)
            leaves = rng.uniform(0.5, 3, people)
            table = table.assign(y=np.minimum(ends, leaves), event=1 * (ends < leaves))
            return table, options | {"equations": {"y": {"event": "event"}}, "horizon": HORIZON}
        table = table.assign(y=1 * (rng.random(people) < mean))
        if self.outcome == "binary":
            return table, options
        prevalence = float(self._worlds[[0, 2]].mean())
        return table.groupby("y").head(self.rows // 2), options | {"prevalence": prevalence}


OMICS = {
    "sparse-binary": Genes("binary", 120),
    "sparse-binary-programme": Genes("binary", 120, follows_programme=True),
    "sparse-survival": Genes("time", 200),
    "sparse-case-control": Genes("case-control", 240),
}

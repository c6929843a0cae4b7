"""Simulated studies whose effects are known. The columns are x, m and y, and the covariates."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

Array = np.ndarray
Rng = np.random.Generator


def normal_mediator(x: Array, z: Array, rng: Rng) -> Array:
    return 0.6 * x + 0.4 * z + rng.normal(size=len(z))


def binary_mediator(x: Array, z: Array, rng: Rng) -> Array:
    return 1.0 * (rng.random(len(z)) < expit(-0.6 + 1.2 * x + 0.4 * z))


def usual_outcome(x: Array, m: Array, z: Array) -> Array:
    return -0.5 + 0.4 * x + 0.6 * m + 0.4 * z


def normal_confounder(rows: int, rng: Rng) -> tuple[Array, dict[str, Array]]:
    z = rng.normal(size=rows)
    return z, {"z": z}


@dataclass(frozen=True)
class Scenario:
    """A confounder z acts on the treatment, the mediator and the outcome. The analyst sees the columns behind it."""

    rows: int = 500
    mediator: Callable[[Array, Array, Rng], Array] = normal_mediator
    outcome: Callable[[Array, Array, Array], Array] = usual_outcome  # the mean or, if `binary`, the log odds
    binary: bool = False
    confounder: Callable[[int, Rng], tuple[Array, dict[str, Array]]] = normal_confounder
    treatment: Callable[[Array, Rng], Array] = lambda z, rng: rng.binomial(1, expit(0.4 * z))
    observed: Callable[[Array, Array, Array, Rng], Array] = lambda mean, x, m, rng: (
        mean + rng.normal(size=len(x))
    )
    design: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    studies: int = 200

    def truth(self, people: int = 2_000_000) -> Array:
        """Return te, pnde and tnie."""
        z, _ = self.confounder(people, np.random.default_rng(0))
        means = []
        arms = self.options.get("control", 0), self.options.get("treated", 1)
        for outer, inner in ((0, 0), (1, 0), (1, 1)):
            eta = self.outcome(
                arms[outer] + 0 * z, self.mediator(arms[inner] + 0 * z, z, np.random.default_rng(1)), z
            )
            means.append((expit(eta) if self.binary else eta).mean())
        return np.array([means[2] - means[0], means[1] - means[0], means[2] - means[1]])

    def study(self, rng: Rng) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return a table, and the options to analyse it with."""
        z, covariates = self.confounder(self.rows, rng)
        x = self.treatment(z, rng)
        m = self.mediator(x, z, rng)
        eta = self.outcome(x, m, z)
        y = rng.binomial(1, expit(eta)) if self.binary else self.observed(eta, x, m, rng)
        table = pd.DataFrame({"x": x, "m": m, "y": y, **covariates})
        if self.design == "gaps":
            table["m"] = table.m.where(rng.random(self.rows) > expit(y - 1))
        if self.design == "covariate gaps":
            table["z"] = table.z.where(rng.random(self.rows) > 0.3)
        roles = {"treatment": "x", "mediators": ["m"], "outcome": "y", "covariates": list(covariates)}
        return table, roles | self.options


def _age(rows: int, rng: Rng) -> tuple[Array, dict[str, Array]]:
    age = rng.uniform(18, 85, rows)
    return 1.1 - ((age - 55) / 19) ** 2, {"age": age}


def _product(rows: int, rng: Rng) -> tuple[Array, dict[str, Array]]:
    income = rng.normal(size=rows)
    urban = rng.integers(0, 2, rows)
    return income * np.where(urban, 1.2, -0.8), {"income": income, "urban": urban}


def _codes(rows: int, rng: Rng) -> tuple[Array, dict[str, Array]]:
    race = rng.choice(5, rows, p=[0.45, 0.25, 0.15, 0.1, 0.05])
    return np.array([-0.5, 1.4, -1.2, 1.0, 0.2])[race], {"race": race + 1}


def _two_groups(rows: int, rng: Rng) -> tuple[Array, dict[str, Array]]:
    z = rng.integers(0, 2, rows)
    return z, {"z": z}


def _pack_years(rows: int, rng: Rng) -> tuple[Array, dict[str, Array]]:
    packs = (rng.random(rows) < 0.4) * np.ceil(rng.lognormal(2.8, 0.6, rows))
    return (packs - 8) / 5, {"z": packs}


def _forty(rows: int, rng: Rng) -> tuple[Array, dict[str, Array]]:
    columns = rng.standard_normal((40, rows), dtype=np.float32).astype(float)
    return columns[:8].sum(0) / 2, {f"z{number}": column for number, column in enumerate(columns)}


def _rate(x: Array, m: Array, z: Array) -> Array:
    return np.exp(0.3 + 0.3 * x + 0.3 * m + 0.2 * z)


def _costs(mean: Array, x: Array, m: Array, rng: Rng) -> Array:
    sd = 0.4 + 0.5 * x
    return mean * rng.lognormal(-(sd**2) / 2, sd)


BENT = {
    "effect-varies": Scenario(
        mediator=lambda x, z, rng: normal_mediator(x, z, rng) + 0.4 * x * z,
        outcome=lambda x, m, z: usual_outcome(x, m, z) + 0.4 * x * z,
        treatment=lambda z, rng: rng.binomial(1, expit(z - 1.4)),
    ),
    "paths-by-group": Scenario(
        mediator=lambda x, z, rng: 0.9 * x * z + rng.normal(size=len(z)),
        outcome=lambda x, m, z: 0.3 * x + (0.7 - 0.6 * z) * m,
        confounder=_two_groups,
    ),
    "age-curve": Scenario(confounder=_age),
    "confounders-interact": Scenario(confounder=_product),
    "coded-groups": Scenario(confounder=_codes),
    "biomarker": Scenario(
        mediator=lambda x, z, rng: np.exp(normal_mediator(x, z, rng)),
        outcome=lambda x, m, z: usual_outcome(x, np.log(m), z),
    ),
    "dose-levels-off": Scenario(
        mediator=lambda x, z, rng: normal_mediator(1.5 * np.log1p(x), z, rng),
        outcome=lambda x, m, z: usual_outcome(x / 3, m, z),
        treatment=lambda z, rng: rng.gamma(2, np.exp(0.2 * z)),
        options={"control": 0.5, "treated": 1.5},
    ),
    "spread-grows": Scenario(
        mediator=lambda x, z, rng: x + rng.exponential(size=len(z)),
        observed=lambda mean, x, m, rng: mean + (0.3 + 0.7 * (m - x)) * rng.normal(size=len(x)),
    ),
    "binary-age-curve": Scenario(mediator=binary_mediator, binary=True, confounder=_age),
    "mediator-saturates": Scenario(outcome=lambda x, m, z: usual_outcome(x, 2 * np.tanh(m), z)),
    "overdispersed": Scenario(
        outcome=_rate,
        observed=lambda mean, x, m, rng: rng.poisson(mean * rng.gamma(1.5, 1 / 1.5, len(x))),
        options={"equations": {"y": {"family": "poisson"}}},
    ),
    "costs": Scenario(outcome=_rate, observed=_costs, options={"equations": {"y": {"family": "lognormal"}}}),
    "pack-years-missing": Scenario(confounder=_pack_years, design="covariate gaps"),
    "skewed-and-missing": Scenario(
        observed=lambda mean, x, m, rng: mean + rng.gamma(1.2, 1.2, len(x)) - 1.44, design="gaps"
    ),
}
# What the random populations have seldom or never.
SCENARIOS = {
    "gaussian-50": Scenario(50),
    "binary-50": Scenario(50, binary_mediator, binary=True),
    "no-indirect": Scenario(mediator=lambda x, z, rng: normal_mediator(0 * x, z, rng)),
    "rare-outcome": Scenario(outcome=lambda x, m, z: usual_outcome(x, m, z) - 3.8, binary=True),
    "forty-covariates-150": Scenario(150, binary=True, confounder=_forty),
    **{
        name: BENT[name]
        for name in ("effect-varies", "paths-by-group", "confounders-interact", "spread-grows")
    },
    **{name: BENT[name] for name in ("dose-levels-off", "mediator-saturates", "costs", "pack-years-missing")},
    "mostly-zero": Scenario(
        mediator=lambda x, z, rng: 3 * np.exp(0.6 * normal_mediator(x, z, rng)) * (rng.random(len(z)) > 0.6),
        outcome=lambda x, m, z: usual_outcome(x, 3 * np.log1p(m), z),
    ),
    # A score from 1 to 5 has less room to vary where its mean lies near the top, and the outcome is curved in it.
    "bounded-score-5000": Scenario(
        5000,
        mediator=lambda x, z, rng: np.clip(3.6 + 0.6 * x + 0.8 * z + rng.normal(size=len(z)), 1, 5),
        outcome=lambda x, m, z: 0.3 * x + 0.4 * (m - 3) ** 2 + 0.3 * z,
    ),
}

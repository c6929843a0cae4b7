"""Populations drawn at random, each with several complications at once and effects that are known.

A seed fixes a population: what its columns are, how they act, and how it is sampled. `Population.study` draws one table
from it, and `Population.truth` finds the effects from many people whose every world is known.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit

Array = np.ndarray
Rng = np.random.Generator

# For each trait of a population, the chance of each of its kinds.
TRAITS: dict[str, dict[Any, float]] = {
    "rows": {100: 0.2, 250: 0.3, 800: 0.3, 3000: 0.2},
    "world": {"straight": 0.4, "bent": 0.2, "products": 0.2, "rough": 0.2},
    "treatment": {"randomised": 0.3, "confounded": 0.45, "dose": 0.25},
    "mediators": {1: 0.7, 2: 0.2, 4: 0.1},
    "mediator": {
        "normal": 0.35,
        "strong": 0.1,
        "lognormal": 0.1,
        "floored": 0.15,
        "yes/no": 0.15,
        "rating": 0.15,
    },
    "outcome": {"normal": 0.45, "yes/no": 0.3, "amount": 0.15, "count": 0.1},
    "sampling": {"simple": 0.7, "gaps": 0.12, "weights": 0.1, "sites": 0.08},
}
COVARIATE_KINDS = ("measurement", "age", "income", "yes/no", "region")
# What a standardised number does, besides its straight line.
BENDS: dict[str, list[Callable[[Array], Array]]] = {
    "bent": [
        lambda z: 1 - np.exp(-(z**2) / 2),
        lambda z: np.logaddexp(0, 3 * z) / 3,
        lambda z: np.arctan(2 * z),
    ],
    "rough": [lambda z: 1.0 * (z > 0.8), lambda z: np.sin(5 * z) / 2, lambda z: 1 - np.exp(-(z**2) / 2)],
}
REGIONS = 12
ROWS_A_SITE = 20
TRUTH_PEOPLE = 200_000


class People(NamedTuple):
    table: pd.DataFrame
    worlds: list[Array]  # each person's expected Y(0, M(0)), Y(1, M(0)) and Y(1, M(1))


@dataclass(frozen=True)
class Population:
    seed: int

    @property
    def traits(self) -> dict[str, Any]:
        rng = np.random.default_rng([self.seed, 0])
        return {
            name: list(kinds)[rng.choice(len(kinds), p=list(kinds.values()))]
            for name, kinds in TRAITS.items()
        }

    def truth(self) -> Array:
        """Return te, pnde and tnie."""
        people = self._people(TRUTH_PEOPLE, TRUTH_PEOPLE, np.random.default_rng([self.seed, 1]))
        control, crossed, treated = (world.mean() for world in people.worlds)
        return np.array([treated - control, crossed - control, treated - crossed])

    def study(self) -> tuple[pd.DataFrame, dict[str, Any]]:
        """Return a table, and the options that a user would give with it."""
        traits = self.traits
        rng = np.random.default_rng([self.seed, 2])
        sampling = traits["sampling"]
        rows = traits["rows"] * (3 if sampling == "weights" else 1)
        table = self._people(rows, max(rows // ROWS_A_SITE, 12), rng).table
        options = {"treatment": "x", "mediators": "m*", "outcome": "y", "covariates": "z*"}
        high_outcome = table["y"].rank(pct=True).to_numpy()
        if traits["treatment"] == "dose":
            options["shift"] = 1
        if sampling == "sites":
            options["cluster"] = "site"
        elif sampling == "gaps":
            table["m1"] = table["m1"].mask(rng.random(rows) < 0.05 + 0.3 * high_outcome)
        elif sampling == "weights":
            chance = 0.2 + 0.27 * high_outcome
            table = table.assign(weight=1 / chance)[rng.random(rows) < chance]
            options["weights"] = "weight"
        return table, options

    def _people(self, count: int, sites: int, rng: Rng) -> People:
        traits = self.traits
        laws = _Laws(traits["world"], np.random.default_rng([self.seed, 3]))
        columns, background = _covariates(count, laws, rng)
        site = np.arange(count) % sites
        site_sd = 0.5 if traits["sampling"] == "sites" else 0.0
        modifier = np.tanh(background[0]) if traits["world"] == "products" else 0.0

        confounding = 0.0 if traits["treatment"] == "randomised" else laws.mix(background)
        if traits["treatment"] == "dose":
            x = 0.6 * confounding + rng.normal(size=count)
            arms = [x, x + 1]
        else:
            x = 1.0 * (rng.random(count) < expit(confounding - 0.3))
            arms = [np.zeros(count), np.ones(count)]
        dose = laws.curve(0.3) if traits["treatment"] == "dose" else lambda arm: arm

        # Each list has the observed world, and then the two arms.
        carried = [np.zeros(count) for _ in range(3)]
        for number in range(1, traits["mediators"] + 1):
            kind = traits["mediator"] if number == 1 else "normal"
            move = laws.between(2, 3) if kind == "strong" else laws.between(0.25, 0.7)
            rest = laws.mix(background) + site_sd * rng.normal(size=sites)[site] + rng.normal(size=count)
            values = [_mediator(kind, move * (1 + 0.5 * modifier) * dose(arm) + rest) for arm in (x, *arms)]
            columns[f"m{number}"] = values[0]
            slope = laws.between(0.15, 0.5) / np.sqrt(traits["mediators"])
            curve = laws.curve(0.6)
            carried = [
                total + slope * curve(_acting(kind, m)) for total, m in zip(carried, values, strict=True)
            ]

        direct = laws.between(-0.1, 0.4) * (1 + modifier)
        product = laws.between(0, 0.6) if traits["world"] == "products" else 0.0
        rest = laws.mix(background) + site_sd * rng.normal(size=sites)[site]

        def mean(arm: Array, through_mediators: Array) -> Array:
            eta = rest + direct * arm + through_mediators * (1 + product * np.tanh(arm) + 0.4 * modifier)
            return _outcome_mean(traits["outcome"], eta)

        y = _outcome(traits["outcome"], mean(x, carried[0]), rng)
        worlds = [mean(arms[0], carried[1]), mean(arms[1], carried[1]), mean(arms[1], carried[2])]
        return People(pd.DataFrame({"x": x, "y": y, "site": site, **columns}), worlds)


class _Laws:
    """Draws what is the same for all of a population's people, so it must be called in the same order for them all."""

    def __init__(self, world: str, rng: Rng) -> None:
        self.world = world
        self.rng = rng

    def between(self, low: float, high: float) -> float:
        return self.rng.uniform(low, high)

    def curve(self, bend_size: float) -> Callable[[Array], Array]:
        bends = BENDS.get(self.world)
        if not bends or self.rng.random() < 0.4:
            return lambda z: z
        bend = bends[self.rng.integers(len(bends))]
        size = 3 * bend_size * self.rng.uniform(-1, 1)
        return lambda z: z + size * bend(z)

    def mix(self, background: list[Array]) -> Array:
        """The covariates mostly push the same way in every equation, so they confound."""
        weights = self.rng.normal(0.5, 0.4, len(background)) / np.sqrt(len(background))
        return 0.8 * weights @ np.array(background)


def _covariates(count: int, laws: _Laws, rng: Rng) -> tuple[dict[str, Array], list[Array]]:
    """Return the columns, and what each does."""
    columns = {}
    background = []
    common = rng.normal(size=count)
    for number in range(1, laws.rng.integers(2, 8)):
        kind = laws.rng.choice(COVARIATE_KINDS)
        z = 0.5 * common + np.sqrt(0.75) * rng.normal(size=count)
        if kind == "region":
            region = rng.integers(REGIONS, size=count)
            # Only a rough world gives its regions as numbers.
            values = region + 1 if laws.world == "rough" else np.array(list("ABCD"))[region % 4]
            effects = laws.rng.normal(size=REGIONS)
            acts = effects[region if laws.world == "rough" else region % 4]
        elif kind == "yes/no":
            values = 1 * (z > 0.4)
            acts = 2.0 * values - 0.7
        elif kind == "age":
            values = np.round(48 + 13 * z.clip(-2.3, 2.8))
            acts = laws.curve(0.6)((values - 48) / 13)
        else:
            values = np.exp(10 + 0.6 * z) if kind == "income" else z
            acts = (
                laws.curve(0.6)(z) if laws.world in BENDS or kind == "measurement" else values / 17_000 - 1.5
            )
        columns[f"z{number}"] = values
        background.append(acts)
    return columns, background


def _mediator(kind: str, signal: Array) -> Array:
    if kind == "lognormal":
        return np.exp(0.6 * signal)
    if kind == "floored":  # a symptom score or a week's drinks: skewed, and 0 for many
        return np.maximum(np.exp(0.6 * signal) - 0.7, 0)
    if kind == "yes/no":
        return 1.0 * (signal > 0.3)
    if kind == "rating":
        return np.round(4 + 1.2 * signal).clip(1, 7)
    return signal


def _acting(kind: str, values: Array) -> Array:
    """Put a mediator on a scale with an sd near 1, by a straight line."""
    centre, sd = {
        "lognormal": (1.4, 1.1),
        "floored": (0.8, 1.1),
        "yes/no": (0.5, 0.5),
        "rating": (4.2, 1.3),
    }.get(kind, (0.0, 1.0))
    return (values - centre) / sd


def _outcome_mean(kind: str, eta: Array) -> Array:
    if kind == "yes/no":
        return expit(1.5 * eta - 0.8)
    return eta if kind == "normal" else np.logaddexp(0, 2.5 + eta)


def _outcome(kind: str, mean: Array, rng: Rng) -> Array:
    if kind == "yes/no":
        return 1 * (rng.random(len(mean)) < mean)
    if kind == "amount":
        return mean * rng.gamma(5, 1 / 5, len(mean))
    return rng.poisson(mean) if kind == "count" else mean + rng.normal(size=len(mean))

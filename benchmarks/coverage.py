"""Bias and coverage of 95% intervals under default options: ``python -m benchmarks.coverage [SCENARIO ...]``."""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing import get_context
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit

import chirho_mediation as cm
from benchmarks.timing import markdown

KEYS = ["te", "pnde", "tnie"]
Array = np.ndarray
Rng = np.random.Generator


def normal_mediator(x: Array, z: Array, rng: Rng) -> Array:
    return 0.6 * x + 0.4 * z + rng.normal(size=len(z))


def binary_mediator(x: Array, z: Array, rng: Rng) -> Array:
    return 1.0 * (rng.random(len(z)) < expit(-0.6 + 1.2 * x + 0.4 * z))


def usual_outcome(x: Array, m: Array, z: Array) -> Array:
    return -0.5 + 0.4 * x + 0.6 * m + 0.4 * z


@dataclass(frozen=True)
class Scenario:
    """One covariate z, which confounds the treatment. `outcome` is the mean or, if `binary`, the log odds."""

    rows: int = 500
    mediator: Callable[[Array, Array, Rng], Array] = normal_mediator
    outcome: Callable[[Array, Array, Array], Array] = usual_outcome
    binary: bool = False
    treated_log_odds: float = 0.0
    treated_sd: float = 1.0  # of the outcome's noise
    design: str = ""
    options: dict[str, Any] = field(default_factory=dict)

    def truth(self) -> Array:
        z, means = np.random.default_rng(0).normal(size=4_000_000), []
        for outer, inner in ((0, 0), (1, 0), (1, 1)):
            eta = self.outcome(outer + 0 * z, self.mediator(inner + 0 * z, z, np.random.default_rng(1)), z)
            means.append((expit(eta) if self.binary else eta).mean())
        return np.array([means[2] - means[0], means[1] - means[0], means[2] - means[1]])

    def table(self, rng: Rng) -> pd.DataFrame:
        rows = self.rows * (3 if self.design == "weights" else 1)
        z, school = rng.normal(size=rows), np.arange(rows) % 40
        x = rng.binomial(1, expit(self.treated_log_odds + 0.4 * z))
        shared = rng.normal(size=(2, 40))[:, school] * 0.5 * (self.design == "clusters")
        x = school % 2 if self.design == "clusters" else x
        m = self.mediator(x, z, rng) + shared[0]
        eta = self.outcome(x, m, z) + shared[1]
        y = (
            rng.binomial(1, expit(eta))
            if self.binary
            else eta + np.where(x, self.treated_sd, 1) * rng.normal(size=rows)
        )
        table = pd.DataFrame({"x": x, "m": m, "y": y, "z": z, "school": school})
        if self.design == "gaps":
            return table.assign(m=table.m.where(rng.random(rows) > expit(y - 1)))
        chance = 0.1 + 0.5 * expit(2 * y)
        return table.assign(w=1 / chance)[rng.random(rows) < chance] if self.design == "weights" else table


SCENARIOS = {
    "gaussian-50": Scenario(50),
    "gaussian-500": Scenario(),
    "gaussian-5000": Scenario(5000),
    "binary-50": Scenario(50, binary_mediator, binary=True),
    "binary-500": Scenario(500, binary_mediator, binary=True),
    "binary-5000": Scenario(5000, binary_mediator, binary=True),
    "interaction": Scenario(
        mediator=lambda x, z, rng: normal_mediator(x, z, rng) + 2 * z,
        outcome=lambda x, m, z: usual_outcome(x, m, z) + x * m + 2 * z,
    ),
    "no-indirect": Scenario(mediator=lambda x, z, rng: normal_mediator(0 * x, z, rng)),
    "rare-outcome": Scenario(outcome=lambda x, m, z: usual_outcome(x, m, z) - 3.8, binary=True),
    "missing": Scenario(design="gaps"),
    "clusters": Scenario(design="clusters", options={"cluster": "school"}),
    "weights": Scenario(design="weights", options={"weights": "w"}),
    "unequal-variance": Scenario(
        mediator=lambda x, z, rng: 0.6 * x + 0.4 * z + (1 + 1.5 * x) * rng.normal(size=len(z)),
        treated_log_odds=-1.5,
        treated_sd=2.5,
    ),
    "skewed-mediator": Scenario(mediator=lambda x, z, rng: rng.lognormal(0.5 * x - 0.3, 0.9), binary=True),
    "count-mediator": Scenario(
        mediator=lambda x, z, rng: 1.0 * rng.negative_binomial(1, 1 / (1 + np.exp(0.6 * x))), binary=True
    ),
}


def one_study(task: tuple[str, int]) -> Array:
    name, number = task
    torch.set_num_threads(1)
    table = SCENARIOS[name].table(np.random.default_rng([list(SCENARIOS).index(name), number]))
    result = cm.mediate(
        table, treatment="x", mediators=["m"], outcome="y", covariates=["z"], **SCENARIOS[name].options
    )
    return result.effects.loc[KEYS, ["mean", "lower", "upper"]].to_numpy().T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}")
    parser.add_argument("--studies", type=int, default=500)
    parser.add_argument("--workers", type=int, default=2)
    arguments, rows = parser.parse_args(), []
    margin = 3 * np.sqrt(0.95 * 0.05 / arguments.studies)
    with get_context("spawn").Pool(arguments.workers) as pool:
        for name in arguments.names or SCENARIOS:
            tasks, truth = [(name, number) for number in range(arguments.studies)], SCENARIOS[name].truth()
            mean, lower, upper = np.stack(pool.map(one_study, tasks, 5), 1)
            covered, bias = (
                ((lower <= truth) & (truth <= upper)).mean(0),
                (mean - truth).mean(0) / mean.std(0),
            )
            may_exceed = (SCENARIOS[name].rows < 500) | (np.abs(truth) < 1e-3)
            within = (covered >= 0.95 - margin) & ((covered <= 0.95 + margin) | may_exceed)
            cells = {key: f"{c:.1%} ({b:+.2f})" for key, c, b in zip(KEYS, covered, bias, strict=True)}
            rows.append({"Scenario": name, **cells, "Within limits": "yes" if within.all() else "NO"})
            print(markdown(rows).splitlines()[-1] if len(rows) > 1 else markdown(rows), flush=True)


if __name__ == "__main__":
    main()

"""Simulated studies with something unmeasured, or with a network, whose effects are known."""

from typing import Any

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from scipy.special import expit

from benchmarks.designs import ROLES, Array, Linear, Rng

Study = tuple[pd.DataFrame, dict[str, Any]]


def items(name: str, values: Array, rng: Rng, gaps: float = 0.0) -> dict[str, Array]:
    """Three items with a reliability of about 0.67. The last is reversed."""
    complete = {
        f"{name}{n}": 3 + slope * values + rng.normal(size=len(values))
        for n, slope in enumerate((1, 0.7, -0.8))
    }
    return {item: np.where(rng.random(len(x)) < gaps, np.nan, x) for item, x in complete.items()}


def latent_mediator(rng: Rng, rows: int = 400) -> Study:
    x = rng.binomial(1, 0.5, rows)
    m = 0.5 * x + rng.normal(size=rows)
    measured = items("m", m, rng, gaps=0.05)
    table = pd.DataFrame({"x": x, "y": 0.3 * x + 0.4 * m + rng.normal(size=rows), **measured})
    return table, ROLES | {"latent": {"m": list(measured)}}


def latent_confounder(rng: Rng, rows: int = 500) -> Study:
    u = rng.normal(size=rows)
    x = rng.binomial(1, expit(0.7 * u))
    m = 0.5 * x + 0.6 * u + rng.normal(size=rows)
    measured = items("u", u, rng)
    table = pd.DataFrame(
        {"x": x, "m": m, "y": 0.3 * x + 0.4 * m + 0.6 * u + rng.normal(size=rows), **measured}
    )
    return table, ROLES | {"covariates": ["u"], "latent": {"u": list(measured)}}


def compliers(rng: Rng, rows: int = 1000, always: float = 0.15) -> Study:
    """The noise is skewed, and the other strata differ in their levels and in their slope on the mediator."""
    z = rng.normal(size=rows)
    offer = rng.binomial(1, expit(0.4 * z))
    kind = np.digitize(expit(0.6 * z + rng.logistic(size=rows)), [0.3, 1 - always])
    x = np.choose(kind, [0, offer, 1])
    m = 0.5 * x + 0.7 * (kind - 1) + 0.3 * z + rng.exponential(size=rows)
    y = (
        0.3 * x
        + np.choose(kind, [0.1, 0.4, 0.7]) * m
        + 0.5 * (kind - 1)
        + 0.3 * z
        + rng.exponential(size=rows)
    )
    return pd.DataFrame({"offer": offer, "x": x, "m": m, "y": y, "z": z}), ROLES | {
        "covariates": ["z"],
        "instrument": "offer",
    }


class Network(PyroModule):
    def __init__(self, units: int = 32) -> None:
        super().__init__()
        self.first, self.second = (
            torch.nn.Sequential(torch.nn.Linear(inputs, units), torch.nn.Tanh(), torch.nn.Linear(units, 1))
            for inputs in (2, 3)
        )

    def forward(self) -> None:
        z = pyro.sample("z", dist.Normal(0.0, 1.0))
        x = pyro.sample("x", dist.Bernoulli(0.5))
        m = pyro.sample("m", dist.Normal(self.first(torch.stack([z, x], -1))[..., 0], 1.0))
        pyro.sample("y", dist.Normal(self.second(torch.stack([z, x, m], -1))[..., 0], 1.0))


def network(rng: Rng, rows: int = 1000, units: int = 32) -> Study:
    z = rng.normal(size=rows)
    x = rng.binomial(1, expit(0.5 * z))
    m = 0.5 * x + np.sin(2 * z) + rng.normal(size=rows)
    with torch.random.fork_rng():
        torch.manual_seed(int(rng.integers(2**31)))
        module = Network(units)
    table = pd.DataFrame({"x": x, "m": m, "y": 0.3 * x + 0.4 * m + np.abs(z) + rng.normal(size=rows), "z": z})
    return table, ROLES | {"model": module}


HIDDEN = {
    "latent-mediator": Linear(latent_mediator),
    "latent-confounder": Linear(latent_confounder, 100),
    "compliers": Linear(compliers),
    "network": Linear(network, 100),
}

"""What is timed. A new case is a function that writes its table and an entry in `CASES`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from benchmarks.measure import HERE, Extrapolated, OnJobs, Ourselves, Peer, RMediation, export_from_r


@dataclass(frozen=True)
class Case:
    """One analysis, as `cm.mediate` options and, if there is one, as a peer states it."""

    write_table: Callable[[Path], None]
    options: Mapping[str, Any]
    peer: Peer | None = None
    target_speedup: float | None = None
    target_gigabytes: float | None = None


def write_jobs(path: Path) -> None:
    """JOBS II, as R's mediation package ships it."""
    export_from_r("jobs", path)


def write_logit(path: Path, rows: int = 10_000) -> None:
    """A confounded binary treatment, a gaussian mediator, a logit outcome and five covariates."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, 5))
    a = rng.binomial(1, expit(x @ [0.3, -0.2, 0.1, 0.0, 0.2]))
    m = 0.5 * a + x @ [0.2, 0.1, -0.3, 0.2, 0.0] + rng.normal(size=rows)
    y = rng.binomial(1, expit(-0.5 + 0.4 * a + 0.6 * m + x @ [0.3, -0.2, 0.0, 0.1, 0.2]))
    table = pd.DataFrame(x, columns=["x1", "x2", "x3", "x4", "x5"])
    table.assign(a=a, m=m, y=y).to_csv(path, index=False)


def write_family(path: Path) -> None:
    """As many rows of the simulated study as ChiRho's tutorial has, with a like share of gaps."""
    pd.read_csv(HERE.parent / "data" / "family_intervention.csv").head(553).to_csv(path, index=False)


def write_mediators(path: Path) -> None:
    """Twenty correlated gaussian mediators and a gaussian outcome, on 2,000 rows."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=2000)
    a = rng.binomial(1, 0.5, 2000)
    m = (0.3 * a + 0.3 * x + 0.5 * rng.normal(size=2000))[:, None] + rng.normal(size=(2000, 20))
    y = 0.5 * a + x + 0.1 * m.sum(1) + rng.normal(size=2000)
    pd.DataFrame(m).add_prefix("m").assign(x=x, a=a, y=y).to_csv(path, index=False)


FAMILY = {
    "treatment": "intervention",
    "mediators": ["deviant_peers", "substance_use"],
    "outcome": "disorder",
    "covariates": ["gender", "conflict"],
}
SCHOOLS = {
    "attachment": "catholic + gender + income + pared + (1 | SCH_ID)",
    "fight": "catholic * attachment + gender + income + pared + (1 | SCH_ID)",
}

CASES = {
    "jobs": Case(
        write_jobs,
        options={
            "treatment": "treat",
            "mediators": ["job_seek"],
            "outcome": "depress2",
            "covariates": ["econ_hard", "sex", "age"],
            "interaction": False,
        },
        peer=RMediation(
            treatment="treat",
            mediator_formula="job_seek ~ treat + econ_hard + sex + age",
            outcome_formula="depress2 ~ treat + job_seek + econ_hard + sex + age",
        ),
        target_speedup=50,
    ),
    "logit-10k": Case(
        write_logit,
        options={
            "treatment": "a",
            "mediators": ["m"],
            "outcome": "y",
            "covariates": ["x1", "x2", "x3", "x4", "x5"],
            "interaction": False,
        },
        peer=RMediation(
            treatment="a",
            mediator_formula="m ~ a + x1 + x2 + x3 + x4 + x5",
            outcome_formula="y ~ a + m + x1 + x2 + x3 + x4 + x5",
            outcome_family="binomial",
        ),
        target_speedup=100,
        target_gigabytes=1,
    ),
    "gaps": Case(
        write_family,
        FAMILY,
        Ourselves("ours, complete rows", FAMILY | {"missing": "drop"}),
        target_speedup=0.1,
    ),
    "schools": Case(
        lambda path: export_from_r("student", path),
        options={
            "treatment": "catholic",
            "mediators": ["attachment"],
            "outcome": "fight",
            "equations": SCHOOLS,
        },
        peer=RMediation(
            "catholic",
            *(f"{y} ~ {x}" for y, x in SCHOOLS.items()),
            "binomial",
            "binomial",
            "lme4 and R mediation",
        ),
        target_speedup=1,
    ),
    "20-mediators": Case(
        write_mediators,
        options={
            "treatment": "a",
            "mediators": [f"m{n}" for n in range(20)],
            "outcome": "y",
            "covariates": ["x"],
        },
        peer=RMediation("a", "m0 ~ a + x", "y ~ a * m0 + x", name="R mediation, one mediator"),
        target_speedup=1,
        target_gigabytes=2,
    ),
}
CASES |= {
    f"jobs-{peer}": replace(CASES["jobs"], peer=OnJobs(peer), target_speedup=None)
    for peer in ("statsmodels", "lavaan")
}
CASES["jobs-pyprocessmacro"] = Case(
    write_jobs, {**CASES["jobs"].options, "flexible": False}, OnJobs("pyprocessmacro"), target_speedup=1
)
_LOGIT = CASES["logit-10k"]
CASES["logit-100k"] = Case(partial(write_logit, rows=100_000), _LOGIT.options, Extrapolated(_LOGIT.peer), 150)
CASES["logit-1m"] = Case(partial(write_logit, rows=1_000_000), _LOGIT.options, target_gigabytes=2)

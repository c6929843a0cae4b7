"""Screening 1,000 mediators, a curve along rho, and a cold start: ``python -m benchmarks.screen``."""

import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import chirho_mediation as cm
from benchmarks.cases import CASES, write_jobs
from benchmarks.measure import RMediation, r_command
from benchmarks.timing import markdown, median_seconds

ROLES = {"treatment": "a", "outcome": "y", "covariates": ["x"]}


def candidates(count: int, rows: int = 1000) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    x = rng.normal(size=rows)
    a = rng.binomial(1, 0.5, rows)
    m = 0.5 * a[:, None] * (np.arange(count) < 20) + 0.3 * x[:, None] + rng.normal(size=(rows, count))
    return (
        pd.DataFrame(m)
        .add_prefix("m")
        .assign(x=x, a=a, y=a + x + 0.4 * m[:, :10].sum(1) + rng.normal(size=rows))
    )


def row(work: str, ours: float, against: str, theirs: float, target: str) -> dict[str, str]:
    times = {"Our time": f"{ours:.4g} s", "Against": against, "Its time": f"{theirs:.4g} s"}
    return {"Work": work, **times, "Ratio": f"{theirs / ours:.4g}x", "Target": target}


def seconds_a_candidate(table: pd.DataFrame) -> float:
    return (
        median_seconds(lambda: cm.batch(table, vary={"mediators": "m*"}, **ROLES, posteriors="all"), 1) / 1000
    )


def main() -> None:
    table = candidates(1000)
    work = "Screen of 1,000 mediators, each"
    harder = table.assign(y=table.y > 2, x=table.x.mask(table.index % 20 == 0))
    in_batch = seconds_a_candidate(table)
    harder_in_batch = seconds_a_candidate(harder)
    loop = median_seconds(lambda: [cm.mediate(table, mediators=f"m{n}", **ROLES) for n in range(20)], 1) / 20
    with tempfile.TemporaryDirectory() as folder:
        one = Path(folder) / "one.csv"
        jobs = Path(folder) / "jobs.csv"
        table[["a", "x", "m0", "y"]].to_csv(one, index=False)
        in_r = RMediation("a", "m0 ~ a + x", "y ~ a * m0 + x").measure(one, 1000).seconds
        harder[["a", "x", "m0", "y"]].dropna().astype(float).to_csv(one, index=False)
        harder_in_r = (
            RMediation("a", "m0 ~ a + x", "y ~ a * m0 + x", outcome_family="binomial")
            .measure(one, 1000)
            .seconds
        )
        write_jobs(jobs)
        options = CASES["jobs"].options
        grid = np.linspace(-0.9, 0.9, 19).round(1)
        plain, curve = (
            median_seconds(lambda rho=rho: cm.mediate(jobs, **options, rho=rho), 3) for rho in ([], grid)
        )
        flags = "-t treat -m job_seek -y depress2 -c econ_hard -c sex -c age --interaction false"
        formulas = [
            f"{left} treat + econ_hard + sex + age" for left in ("job_seek ~", "depress2 ~ job_seek +")
        ]
        commands = (
            [sys.executable, "-m", "chirho_mediation", "run", str(jobs), *flags.split()],
            r_command("time", str(jobs), "1000", "treat", formulas[0], "gaussian", formulas[1], "gaussian"),
        )
        cold = [
            median_seconds(lambda c=c: subprocess.run(c, check=True, capture_output=True), 3)
            for c in commands
        ]
    rows = [
        row(work, in_batch, "R mediation", in_r, "2,000x"),
        row(
            f"{work}, with a binary outcome and gaps",
            harder_in_batch,
            "R mediation, on the complete rows",
            harder_in_r,
            "300x",
        ),
        row(work, in_batch, "a loop of our mediate", loop, "5x"),
        row("JOBS II with 19 values of rho", curve, "one plain fit", plain, "0.1x"),
        row("JOBS II from a cold command line", cold[0], "Rscript", cold[1], "1x"),
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()

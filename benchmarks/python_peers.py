"""A Python peer's side of the JOBS II benchmark: ``python -m benchmarks.python_peers NAME TABLE DRAWS``."""

import json
import sys
import time
from collections.abc import Callable
from contextlib import redirect_stdout
from importlib.metadata import version

import pandas as pd

COVARIATES = ["econ_hard", "sex", "age"]


def statsmodels() -> Callable[[pd.DataFrame, int], float]:
    from statsmodels.api import OLS
    from statsmodels.stats.mediation import Mediation

    def indirect(table: pd.DataFrame, draws: int) -> float:
        rest = " + ".join(["treat", *COVARIATES])
        models = (
            OLS.from_formula(f"{left} {rest}", table) for left in ("depress2 ~ job_seek +", "job_seek ~")
        )
        return Mediation(*models, "treat", "job_seek").fit(n_rep=draws).ACME_tx.mean()

    return indirect


def pyprocessmacro() -> Callable[[pd.DataFrame, int], float]:
    from pyprocessmacro import Process

    def indirect(table: pd.DataFrame, draws: int) -> float:
        roles = {
            "x": "treat",
            "y": "depress2",
            "m": ["job_seek"],
            "controls": COVARIATES,
            "controls_in": "all",
        }
        return float(
            Process(table, model=4, boot=draws, **roles).indirect_model.estimation_results["effect"][0]
        )

    return indirect


def main(name: str, path: str, draws: str) -> None:
    indirect = {"statsmodels": statsmodels, "pyprocessmacro": pyprocessmacro}[name]()
    table = pd.read_csv(path)
    with redirect_stdout(sys.stderr):
        start = time.perf_counter()
        effect = indirect(table, int(draws))
    print(
        json.dumps(
            {
                "seconds": time.perf_counter() - start,
                "indirect": effect,
                "versions": f"{name} {version(name)}",
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])

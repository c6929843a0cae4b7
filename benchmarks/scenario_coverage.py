"""Bias and coverage in single scenarios: ``python -m benchmarks.scenario_coverage [SCENARIO ...]``."""

import argparse
from multiprocessing import get_context
from zlib import crc32

import numpy as np
import torch

import chirho_mediation as cm
from benchmarks import scenarios
from benchmarks.cohorts import COHORTS
from benchmarks.designs import DESIGNS
from benchmarks.gaps import GAPS
from benchmarks.hidden import HIDDEN
from benchmarks.many import MANY
from benchmarks.omics import OMICS
from benchmarks.panels import PANELS
from benchmarks.timing import markdown

SCENARIOS = scenarios.SCENARIOS | DESIGNS | PANELS | COHORTS | GAPS | HIDDEN | MANY | OMICS
KEYS = ["te", "pnde", "tnie"]
LEAST_COVERAGE = 0.9


def one_study(task: tuple[str, int]) -> np.ndarray:
    name, number = task
    torch.set_num_threads(1)
    table, options = SCENARIOS[name].study(np.random.default_rng([crc32(name.encode()), number]))
    return cm.mediate(table, **options).effects.loc[KEYS, ["mean", "lower", "upper"]].to_numpy().T


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="SCENARIO", help=f"any of {', '.join(SCENARIOS)}")
    parser.add_argument("--studies", type=int, help="for each scenario, in place of its own number")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()
    rows = []
    with get_context("spawn").Pool(arguments.workers) as pool:
        for name in arguments.names or SCENARIOS:
            scenario = SCENARIOS[name]
            studies = arguments.studies or scenario.studies
            truth = scenario.truth()
            mean, lower, upper = np.stack(pool.map(one_study, [(name, n) for n in range(studies)], 5), 1)
            covered = ((lower <= truth) & (truth <= upper)).mean(0)
            bias = (mean - truth).mean(0) / mean.std(0)
            cells = {key: f"{c:.1%} ({b:+.2f})" for key, c, b in zip(KEYS, covered, bias, strict=True)}
            verdict = "yes" if covered.min() >= LEAST_COVERAGE else "NO"
            rows.append({"Scenario": f"`{name}`", "Studies": str(studies), **cells, "90% or more": verdict})
            print(markdown(rows).splitlines()[-1] if len(rows) > 1 else markdown(rows), flush=True)


if __name__ == "__main__":
    main()

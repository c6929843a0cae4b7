"""Bias and coverage of 95% intervals under default options: ``python -m benchmarks.coverage [SCENARIO ...]``."""

import argparse
from multiprocessing import get_context

import numpy as np
import torch

import chirho_mediation as cm
from benchmarks import scenarios
from benchmarks.cohorts import COHORTS
from benchmarks.designs import DESIGNS
from benchmarks.gaps import GAPS
from benchmarks.hidden import HIDDEN
from benchmarks.many import MANY
from benchmarks.scenarios import STRAIGHT
from benchmarks.timing import markdown

# A scenario's position seeds its studies, so new ones go last.
SCENARIOS = scenarios.SCENARIOS | DESIGNS | COHORTS | HIDDEN | MANY | GAPS | scenarios.BOUNDED
KEYS = ["te", "pnde", "tnie"]
# For all but the straight-line scenarios.
LEAST_COVERAGE = 0.9
MOST_BIAS = 0.3


def one_study(task: tuple[str, int]) -> np.ndarray:
    name, number = task
    torch.set_num_threads(1)
    table, options = SCENARIOS[name].study(np.random.default_rng([list(SCENARIOS).index(name), number]))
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
            within = (covered >= LEAST_COVERAGE) & (np.abs(bias) < MOST_BIAS)
            if name in STRAIGHT:
                margin = 3 * np.sqrt(0.95 * 0.05 / studies)
                may_exceed = (STRAIGHT[name].rows < 500) | (np.abs(truth) < 1e-3)
                within = (covered >= 0.95 - margin) & ((covered <= 0.95 + margin) | may_exceed)
            cells = {key: f"{c:.1%} ({b:+.2f})" for key, c, b in zip(KEYS, covered, bias, strict=True)}
            rows.append({"Scenario": name, **cells, "Within limits": "yes" if within.all() else "NO"})
            print(markdown(rows).splitlines()[-1] if len(rows) > 1 else markdown(rows), flush=True)


if __name__ == "__main__":
    main()

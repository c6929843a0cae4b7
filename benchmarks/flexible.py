"""What the search for terms costs on straight-line data: ``python -m benchmarks.flexible``."""

from dataclasses import replace
from time import perf_counter

import numpy as np

import chirho_mediation as cm
from benchmarks.scenarios import Scenario
from benchmarks.timing import markdown

REPEATS = 3  # the fastest counts


def five_covariates(rows: int, rng: np.random.Generator) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    columns = rng.normal(size=(5, rows))
    return columns.sum(0) / np.sqrt(5), {f"z{number}": column for number, column in enumerate(columns)}


def main() -> None:
    table = []
    for binary in (False, True):
        for rows, studies in ((500, 40), (5000, 40), (100_000, 10)):
            scenario = replace(Scenario(rows, binary=binary), confounder=five_covariates)
            seconds = []
            for number in range(studies + 1):  # the first is discarded
                data, options = scenario.study(np.random.default_rng(number))
                for flexible in (True, False) * REPEATS:
                    start = perf_counter()
                    cm.mediate(data, **options, flexible=flexible)
                    seconds.append(perf_counter() - start)
            default, straight = np.reshape(seconds, (-1, REPEATS, 2))[1:].min(1).mean(0)
            times = {"Default": f"{default:.3f} s", "`flexible: false`": f"{straight:.3f} s"}
            case = {"Outcome": "binary" if binary else "gaussian", "Rows": f"{rows:,}"}
            table.append(case | times | {"Ratio": f"{default / straight:.2f}"})
    print(markdown(table))


if __name__ == "__main__":
    main()

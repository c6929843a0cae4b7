"""Identifying every effect in a 100-node graph, beside importing torch: ``python -m benchmarks.graphs``."""

import subprocess
import sys
from itertools import combinations

import numpy as np

import chirho_mediation as cm
from benchmarks.timing import markdown, median_seconds


def graph(seed: int) -> str:
    """About 250 arrows and 15 hidden causes, with a path from v40 through v70 to v99."""
    rng = np.random.default_rng(seed)
    arrows = [f"v{a} -> v{b}" for a, b in combinations(range(100), 2) if rng.random() < 0.05]
    hidden = [f"v{a} <-> v{b}" for a, b in rng.choice(100, (15, 2), replace=False)]
    return "; ".join([*arrows, *hidden, "v40 -> v70 -> v99"])


def main() -> None:
    def seconds(seed: int) -> float:
        return median_seconds(lambda: cm.identify(graph(seed), "v40", "v99", ["v70"]).to_dict(), 1)

    program = "import time; start = time.perf_counter(); import torch; print(time.perf_counter() - start)"
    importing = min(float(subprocess.check_output([sys.executable, "-c", program])) for _ in range(3))
    slowest = max(map(seconds, range(10)))
    print(
        markdown([{"Slowest of 10 random graphs": f"{slowest:.2f} s", "import torch": f"{importing:.2f} s"}])
    )


if __name__ == "__main__":
    main()

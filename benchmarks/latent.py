"""Latent variables beside lavaan, and the memory of a network on a million rows: ``python -m benchmarks.latent``."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np

import chirho_mediation as cm
from benchmarks.hidden import network
from benchmarks.measure import r_command, run
from benchmarks.timing import markdown, median_seconds

ITEMS = {"ind60": ["x1", "x2", "x3"], "dem60": ["y1", "y2", "y3", "y4"], "dem65": ["y5", "y6", "y7", "y8"]}
ROLES = {"treatment": "ind60", "control": 0, "treated": 1, "mediators": ["dem60"], "outcome": "dem65"}


def democracy() -> None:
    with TemporaryDirectory() as folder:
        table = Path(folder) / "democracy.csv"
        peer = [
            float(x) for x in subprocess.check_output(r_command(str(table), script="democracy.R")).split()
        ]
        fit = partial(
            cm.mediate, table, **ROLES, latent=ITEMS, equations={"dem60": "ind60", "dem65": "ind60 + dem60"}
        )
        ours = [median_seconds(fit), *fit().effects.loc["tnie", ["mean", "sd"]]]
    rows = [
        {
            "Method": name,
            "Time": f"{t:.3g} s",
            "Ratio": f"{peer[0] / t:.0f}",
            "Indirect effect (sd)": f"{x:.2f} ({sd:.2f})",
        }
        for name, (t, x, sd) in {"lavaan, 1,000 bootstrap samples": peer, "Ours": ours}.items()
    ]
    print(markdown(rows))


def large_network() -> None:
    table, options = network(np.random.default_rng(0), 1_000_000)
    start = perf_counter()
    mean, sd = cm.mediate(table, **options).effects.loc["tnie", ["mean", "sd"]]
    print(
        f"A network on a million rows: {perf_counter() - start:.0f} s, tnie {mean:.4f} (sd {sd:.4f}) for a true 0.2",
        end="",
    )


if __name__ == "__main__":
    if sys.argv[1:] == ["network"]:
        large_network()
    else:
        democracy()
        said, gigabytes = run([sys.executable, "-m", "benchmarks.latent", "network"])
        print(f"{said}, {gigabytes:.2f} GB")

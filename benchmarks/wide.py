"""A screen of 450,000 columns, and what of a screen a GPU cannot take: ``python -m benchmarks.wide``."""

import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

import chirho_mediation as cm
from benchmarks.measure import run
from benchmarks.screen import ROLES, candidates
from benchmarks.stand_in import on_stand_in, user_time
from benchmarks.timing import markdown

CANDIDATES = 450_000
ROWS = 300
ACTING = 3


def write(path: Path) -> None:
    rng = np.random.default_rng(0)
    a = rng.integers(0, 2, ROWS)
    x = rng.normal(size=ROWS)
    m = rng.standard_normal((CANDIDATES, ROWS), dtype=np.float32)
    m[:1000] += a
    columns = {"a": a, "x": x, "y": x + m[:ACTING].sum(0) + rng.normal(size=ROWS)}
    names = [*columns, *(f"m{number}" for number in range(CANDIDATES))]
    if path.suffix == ".parquet":
        parquet.write_table(
            pa.table([*columns.values(), *m], names), path, use_dictionary=False, write_statistics=False
        )
        return
    with path.open("w") as stream:
        stream.write(",".join(names) + "\n")
        for row in range(ROWS):
            values = pa.array(
                np.append([column[row] for column in columns.values()], m[:, row].astype(float)).round(3)
            )
            stream.write(",".join(values.cast(pa.string()).to_pylist()) + "\n")


def screen(path: str) -> None:
    start = perf_counter()
    table = cm.batch(path, vary={"mediators": "m*"}, **ROLES)
    print(
        perf_counter() - start, table.q_value.count(), *table.mediators[table.q_value < 0.05], sep=",", end=""
    )


def host_share(table: pd.DataFrame) -> dict[str, str]:
    """Set the time outside torch's calls, with stacks of a GPU's size, against the whole screen's on the CPU."""
    work = partial(cm.batch, table, vary={"mediators": "m*"}, **ROLES, posteriors="all")
    start = perf_counter()
    discoveries = (work().q_value < 0.1).sum()
    whole = perf_counter() - start
    with on_stand_in(4) as device:
        start = user_time()
        work()
        on_host = user_time() - start - device.seconds
    return {
        "Discoveries": str(discoveries),
        "On the CPU": f"{whole:.0f} s",
        "Outside tensor code": f"{on_host:.1f} s ({on_host / whole:.0%})",
        "Kernels": f"{device.kernels:,}",
        "Transfers": f"{device.transfers:,}",
    }


def main() -> None:
    rows = []
    for suffix in ("parquet", "csv"):
        with TemporaryDirectory() as folder:
            path = f"{folder}/wide.{suffix}"
            run([sys.executable, "-m", "benchmarks.wide", "write", path])
            said, gigabytes = run([sys.executable, "-m", "benchmarks.wide", "screen", path])
        seconds, tested, *discoveries = said.split(",")
        figures = {
            "Time": f"{float(seconds):.0f} s",
            "Memory": f"{gigabytes:.1f} GB",
            "Tested": f"{int(tested):,}",
        }
        rows.append({"File": suffix, **figures, "Discoveries": ", ".join(discoveries)})
    print(markdown(rows), end="\n\n", flush=True)
    shares()


def shares() -> None:
    table = candidates(20_000)
    cm.batch(table.iloc[:, -20:], vary={"mediators": "m*"}, **ROLES)  # for the imports
    null = table.assign(y=table.y - 0.4 * table.iloc[:, :10].sum(axis=1))
    print(markdown([host_share(null), host_share(table)]))


if __name__ == "__main__":
    steps = {"write": lambda path: write(Path(path)), "screen": screen, "shares": shares}
    steps[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()

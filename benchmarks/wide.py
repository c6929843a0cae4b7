"""A screen of 450,000 columns: ``python -m benchmarks.wide``."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import chirho_mediation as cm
from benchmarks.measure import run
from benchmarks.screen import ROLES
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
    print(markdown(rows))


if __name__ == "__main__":
    steps = {"write": lambda path: write(Path(path)), "screen": screen}
    steps[sys.argv[1]](*sys.argv[2:]) if sys.argv[1:] else main()

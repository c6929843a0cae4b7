"""Reading and typing a million rows, beside a plain `pandas.read_csv`: ``python -m benchmarks.reading``."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import markdown, median_seconds
from chirho_mediation.tables.read import read_table

ROWS = 1_000_000


def study() -> pd.DataFrame:
    """Seven measurements, one with gaps, a 0/1 column and two of text."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(ROWS, 7)).round(4)).add_prefix("x")
    table.loc[::50, "x1"] = np.nan
    towns = rng.choice(["north", "south", "west"], ROWS)
    sexes = rng.choice(["Male", "Female"], ROWS)
    return table.assign(arm=rng.integers(0, 2, ROWS), town=towns, sex=sexes)


def compare(table: pd.DataFrame, names: list[str]) -> dict[str, str]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "table.csv"
        table.to_csv(path, index=False)
        ours = median_seconds(lambda: read_table(path, names))
        plain = median_seconds(lambda: pd.read_csv(path))
    return {
        "Columns used": f"{len(names)} of {table.shape[1]}",
        "Read and typed": f"{ours:.2f} s",
        "pandas.read_csv": f"{plain:.2f} s",
        "Ratio (target: at most 3)": f"{ours / plain:.1f}",
    }


def main() -> None:
    table = study()
    wide = pd.concat([table, table.add_prefix("a_"), table.add_prefix("b_")], axis=1)
    print(markdown([compare(table, list(table)), compare(wide, list(table))]))


if __name__ == "__main__":
    main()

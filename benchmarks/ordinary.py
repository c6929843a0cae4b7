"""Analyses that could be slow, in units of R's time on JOBS II: ``python -m benchmarks.ordinary [NAME ...]``."""

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from scipy.special import expit

import chirho_mediation as cm
from benchmarks.cases import CASES, write_jobs
from benchmarks.cohorts import Cohort
from benchmarks.measure import export_from_r, r_command, run
from benchmarks.omics import Genes
from benchmarks.timing import markdown, median_seconds

ROLES = {"treatment": "a", "outcome": "y", "covariates": "x*"}
Work = partial  # of a function whose first argument is the table


def study(rows: int, mediators: int = 1, covariates: int = 3) -> pd.DataFrame:
    """The treatment moves every mediator, and the first moves the outcome."""
    rng = np.random.default_rng(0)
    a = rng.integers(0, 2, rows)
    x = rng.normal(size=(rows, covariates))
    m = 0.5 * a[:, None] + 0.3 * x[:, :1] + rng.normal(size=(rows, mediators))
    parts = [pd.DataFrame(x).add_prefix("x"), pd.DataFrame(m).add_prefix("m")]
    return pd.concat(parts, axis=1).assign(a=a, y=0.3 * (a + x[:, 0]) + 0.5 * m[:, 0] + rng.normal(size=rows))


def changed(table: pd.DataFrame, prefix: str, change: Callable[[pd.DataFrame], pd.DataFrame]) -> pd.DataFrame:
    matching = table.filter(regex=f"^{prefix}")
    return pd.concat([table.drop(columns=matching.columns), change(matching)], axis=1)


def with_gaps(table: pd.DataFrame, prefix: str, share: float) -> pd.DataFrame:
    return changed(table, prefix, lambda part: part.mask(np.random.default_rng(1).random(part.shape) < share))


def binary(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(y=np.random.default_rng(2).random(len(table)) < expit(table.y))


def together(table: pd.DataFrame, **options: object) -> Work:
    return partial(cm.mediate, table, mediators="m*", **ROLES | options)


def screen(table: pd.DataFrame) -> Work:
    return partial(cm.batch, table, vary={"mediators": "m*"}, **ROLES)


def survival() -> Work:
    table, options = Cohort("constant", 4000).study(np.random.default_rng(0))
    return partial(
        cm.mediate, table, **options | {"equations": {"y": {"event": "event", "family": "weibull"}}}
    )


def schools() -> Work:
    with TemporaryDirectory() as folder:
        path = Path(folder) / "students.csv"
        export_from_r("student", path)
        table = pd.read_csv(path)
    options = CASES["schools"].options
    equations = {
        **options["equations"],
        "fight": options["equations"]["fight"].replace("(1 |", "(1 + attachment |"),
    }
    return partial(cm.mediate, table, **{**options, "equations": equations})


def sparse() -> Work:
    table = changed(
        study(500, 2000), "m", lambda m: 0.8 * m + 0.6 * m.iloc[:, ::10].to_numpy().repeat(10, 1)[::-1]
    )
    return together(table.assign(y=table.y + 0.5 * (table.m10 + table.m20 + table.m30)))


def tumours() -> Work:
    table, options = Genes("binary", 118, 1000, follows_programme=True).study(np.random.default_rng(0))
    return partial(cm.mediate, table, **options | {"via": None})


def as_levels(table: pd.DataFrame) -> pd.DataFrame:
    return table.apply(lambda x: pd.qcut(x, 6, labels=list("uvwxyz")).astype(str))


def in_sites(rows: int, mediators: int, sites: int) -> pd.DataFrame:
    """Each site has its own level of every mediator and of the outcome, and its own slopes on the first path."""
    rng = np.random.default_rng(3)
    table = study(rows, mediators)
    site = rng.integers(0, sites, rows)
    table = changed(table, "m", lambda m: m + rng.normal(0, 0.5, (sites, mediators))[site])
    first, second, level = rng.normal(0, [0.3, 0.3, 0.5], (sites, 3))[site].T
    m0 = table.m0 + first * table.a
    return table.assign(site=site, m0=m0, y=table.y + level + (0.3 + second) * m0)


def ordinal_items() -> Work:
    rng = np.random.default_rng(4)
    table = study(500).assign(a=rng.normal(size=500))
    true = {"a": table.a, "m": 0.5 * table.a + table.m0, "y": table.y + 0.3 * table.a}
    latent = {name: [f"{name}_{number}" for number in range(5)] for name in true}
    items = {
        item: np.digitize(true[name] + rng.normal(size=500), [-1.5, -0.5, 0.5, 1.5])
        for name in true
        for item in latent[name]
    }
    equations = {item: {"family": "ordinal"} for item in items}
    roles = {"treatment": "a", "mediators": ["m"], "outcome": "y"}
    return partial(cm.mediate, pd.DataFrame(items), latent=latent, equations=equations, **roles)


def cohort(rows: int, **changes: object) -> Work:
    table, options = Cohort("constant", rows).study(np.random.default_rng(0))
    return partial(cm.mediate, table, **options | changes)


def horizons() -> Work:
    work = cohort(2000)
    return partial(work, horizon=np.linspace(0, work.keywords["horizon"], 31)[1:].tolist())


def ordinal_rho() -> Work:
    table = study(400)
    table = table.assign(y=np.digitize(table.y, [-0.6, 0.5, 1.6]))
    return together(table, rho=[0.3], equations={"y": {"family": "ordinal"}})


def weighted_report() -> Work:
    def report(table: pd.DataFrame) -> None:
        with TemporaryDirectory() as folder:
            together(table, weights="w")().report(folder)

    table = changed(binary(study(30_000, 1, 12)), "m", lambda m: m > 0)
    return partial(report, table.assign(w=np.random.default_rng(5).lognormal(0, 0.7, len(table))))


# Each has what it is, how to set it up, and the most units that it may take.
WORK: dict[str, tuple[str, Callable[[], Work], float]] = {
    "scores": (
        "3 scores from 0 to 3, a binary outcome, 427 rows",
        lambda: together(
            changed(binary(study(427, 3, 8)), "m", lambda m: (m + 1).round().clip(0, 3)), interaction=False
        ),
        0.5,
    ),
    "binary": (
        "8 binary mediators, 500 rows",
        lambda: together(changed(study(500, 8), "m", lambda m: m > 0.2)),
        0.5,
    ),
    "text": (
        "4 mediators of 6 levels, 20,000 rows",
        lambda: together(changed(study(20_000, 4), "m", as_levels)),
        2,
    ),
    "mediators": ("100 mediators, 1,000 rows", lambda: together(study(1000, 100)), 1),
    "sparse": ("2,000 correlated mediators, 500 rows", sparse, 15),
    "tumours": ("1,000 correlated mediators, a binary outcome, 118 rows", tumours, 5),
    "gaps": (
        "20 covariates, each 5% missing, 1,000 rows",
        lambda: together(with_gaps(study(1000, 1, 20), "x", 0.05)),
        1,
    ),
    "covariates": ("200 covariates, 5,000 rows", lambda: together(study(5000, 1, 200)), 1),
    "levels": (
        "An outcome of 20 levels, 2,000 rows",
        lambda: together(
            study(2000).assign(y=np.random.default_rng(1).choice(list("abcdefghijklmnopqrst"), 2000))
        ),
        1,
    ),
    "survival": ("A Weibull outcome, 4,000 rows", survival, 0.25),
    "slopes": ("Random slopes in 568 schools, a binary outcome", schools, 2),
    "sites": (
        "2 mediators and a binary outcome, 400 rows in 26 sites",
        lambda: together(binary(in_sites(400, 2, 26)), cluster="site"),
        1,
    ),
    "sites-6": (
        "6 mediators, 400 rows in 26 sites",
        lambda: together(in_sites(400, 6, 26), cluster="site"),
        1,
    ),
    "items": ("3 latent variables with 15 ordinal items, 500 rows", ordinal_items, 2),
    "rho-ordinal": ("`rho` with an ordinal outcome, 400 rows", ordinal_rho, 1),
    "rho-survival": ("`rho` with a time to an event, 4,000 rows", lambda: cohort(4000, rho=[0.3]), 2),
    "horizons": ("30 horizons, 2,000 rows", horizons, 1),
    "report": ("A fit and its report, 30,000 weighted rows", weighted_report, 4),
    "screen": ("A screen of 1,000 mediators, 1,000 rows", lambda: screen(study(1000, 1000, 5)), 0.5),
    "screen-gaps": (
        "The same, each 2% missing",
        lambda: screen(with_gaps(study(1000, 1000, 5), "m", 0.02)),
        1,
    ),
    "screen-binary": (
        "The same, with a binary outcome too",
        lambda: screen(binary(with_gaps(study(1000, 1000, 5), "m", 0.02))),
        3,
    ),
}


def peer(name: str, table: pd.DataFrame) -> str:
    """Return R's or lavaan's time on the same table, and nothing if neither can run the analysis."""
    with TemporaryDirectory() as folder:
        path = f"{folder}/table.csv"
        table.astype(dict.fromkeys(table.select_dtypes(bool), int)).to_csv(path, index=False)
        return run(r_command(name, path, script="ordinary.R"))[0]


def main() -> None:
    with TemporaryDirectory() as folder:
        jobs = Path(folder) / "jobs.csv"
        write_jobs(jobs)
        unit = float(np.median([CASES["jobs"].peer.measure(jobs, 1000).seconds for _ in range(3)]))
    rows = []
    for name in sys.argv[1:] or WORK:
        what, set_up, most = WORK[name]
        work = set_up()
        seconds = median_seconds(work, 3 if most < 5 else 1)
        rows.append(
            {
                "Name": f"`{name}`",
                "Work": what,
                "Time": f"{seconds:.2f} s",
                "Units (at most)": f"{seconds / unit:.2f} ({most:g})",
                "Peer": peer(name, work.args[0]),
            }
        )
    print(f"{markdown(rows)}\n\nR's mediate took {unit:.2f} s on JOBS II.")


if __name__ == "__main__":
    main()

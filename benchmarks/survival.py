"""A censored outcome beside a bootstrapped g-formula on R's Cox model: ``python -m benchmarks.survival``."""

import subprocess
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import chirho_mediation as cm
from benchmarks.cohorts import Cohort
from benchmarks.measure import r_command
from benchmarks.timing import markdown, median_seconds


def main() -> None:
    cohort = Cohort("constant", 4000)
    data, options = cohort.study(np.random.default_rng(0))
    with TemporaryDirectory() as folder:
        table = Path(folder) / "cohort.csv"
        data.to_csv(table, index=False)
        command = r_command(str(table), str(cohort.horizon), script="cox.R")
        peer = [float(x) for x in subprocess.check_output(command).split()]
    by_method = {"R's `coxph`, 1,000 bootstrap samples": peer}
    for name, family in (("The flexible hazard", {}), ("`weibull`", {"family": "weibull"})):
        fit = partial(cm.mediate, data, **options | {"equations": {"y": {"event": "event", **family}}})
        by_method[name] = [median_seconds(fit), *fit().effects.loc["tnie", ["mean", "sd"]]]
    rows = [
        {
            "Method": name,
            "Time": f"{t:.3g} s",
            "Ratio": f"{peer[0] / t:.0f}",
            "Indirect effect (sd)": f"{x:.4f} ({sd:.4f})",
        }
        for name, (t, x, sd) in by_method.items()
    ]
    print(markdown(rows))


if __name__ == "__main__":
    main()

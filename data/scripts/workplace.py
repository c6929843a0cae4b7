"""Write data/workplace.csv, a simulated survey of employees, for the configs that follow PROCESS's models."""

from pathlib import Path

import numpy as np
import pandas as pd

CSV = Path(__file__).resolve().parents[1] / "workplace.csv"


def simulate(people: int = 400, seed: int = 0) -> pd.DataFrame:
    """Support softens what workload does to strain, and what strain does to exhaustion."""
    rng = np.random.default_rng(seed)
    tenure = rng.gamma(3, 2.5, people)
    workload, support = 4 + 0.04 * (tenure - 7.5) + rng.normal(size=people), 4 + rng.normal(size=people)
    load, help_ = workload - 4, support - 4
    strain = 3.5 + (0.4 - 0.2 * help_) * load - 0.2 * help_ + 0.8 * rng.normal(size=people)
    sleep = 7 - 0.35 * (strain - 3.5) - 0.1 * load + 0.7 * rng.normal(size=people)
    exhaustion = (
        3.5 + 0.15 * load + (0.4 - 0.12 * help_) * (strain - 3.5) - 0.3 * (sleep - 7) + 0.03 * (tenure - 7.5)
    ) + 0.7 * rng.normal(size=people)
    columns = {"tenure": tenure, "workload": workload, "support": support, "strain": strain, "sleep": sleep}
    return pd.DataFrame(columns | {"exhaustion": exhaustion}).round(2)


if __name__ == "__main__":
    simulate().to_csv(CSV, index=False)

"""Write diary.csv, a simulated diary study, and print its true effects."""

from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import ndtri

CSV = Path(__file__).resolve().parents[1] / "diary.csv"

# The mean and the sd, between people, of each path.
ON_RUMINATION, ON_SLEEP, DIRECT = (0.8, 0.5), (-14.0, 9.0), (-5.0, 6.0)
CORRELATION = -0.6  # those whom a conflict sets brooding most also lose most sleep by it


def simulate(people: int = 120, days: int = 21, seed: int = 0) -> pd.DataFrame:
    """A hidden trait, worry, brings more conflicts, more rumination and less sleep. People skip some days."""
    rng, person = np.random.default_rng(seed), np.repeat(np.arange(people), days)
    # Only uniforms are drawn, so the file does not depend on NumPy's other sampling algorithms.
    worry, brooding, sleeper, first, second, direct = ndtri(rng.random((6, people)))[:, person]
    second = CORRELATION * first + np.sqrt(1 - CORRELATION**2) * second
    conflict = ndtri(rng.random(len(person))) + 0.4 * worry > 0.5
    by_day, by_night = ndtri(rng.random((2, len(person))))
    moved = (ON_RUMINATION[0] + ON_RUMINATION[1] * first) * conflict + by_day
    sleep = (ON_SLEEP[0] + ON_SLEEP[1] * second) * moved + (DIRECT[0] + DIRECT[1] * direct) * conflict
    table = pd.DataFrame(
        {
            "person": [f"P{number + 1:03}" for number in person],
            "day": np.tile(np.arange(1, days + 1), people),
            "conflict": np.where(conflict, "yes", "no"),
            "rumination": (4 + 0.7 * worry + 0.4 * brooding + moved).round(1),
            "sleep_minutes": (430 - 30 * worry + 15 * sleeper + sleep + 30 * by_night).round().astype(int),
        }
    )
    return table[rng.random(len(table)) > 0.1]


def true_effects() -> dict[str, float]:
    """In minutes of sleep. The indirect effect is the product of the mean paths plus their covariance."""
    indirect = ON_RUMINATION[0] * ON_SLEEP[0] + CORRELATION * ON_RUMINATION[1] * ON_SLEEP[1]
    return {"te": DIRECT[0] + indirect, "pnde": DIRECT[0], "tnie": indirect}


if __name__ == "__main__":
    simulate().to_csv(CSV, index=False, lineterminator="\n")
    for effect, value in true_effects().items():
        print(f"{effect:<5}{value: .1f}")

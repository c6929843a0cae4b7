"""Write family_intervention.csv, a simulated study, and print its true effects.

Every variable takes finitely many values, so the population effects are exact sums.
"""

from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import expit
from scipy.stats import bernoulli, binom

CSV = Path(__file__).resolve().parents[1] / "family_intervention.csv"

# The conflict score counts the items that apply on a checklist.
CONFLICT_ITEMS = 10
P_CONFLICT_ITEM = 0.4
P_MALE = 0.5

Values = NDArray[np.number | np.bool_] | float


def p_intervention(male: Values, conflict: Values) -> Values:
    return expit(-1.2 + 0.3 * male + 0.25 * conflict)


def p_peers(male: Values, conflict: Values, intervention: Values) -> Values:
    return expit(-1.0 + 0.4 * male + 0.25 * conflict - 1.1 * intervention)


def p_use(male: Values, conflict: Values, intervention: Values, peers: Values) -> Values:
    return expit(-1.4 + 0.3 * male + 0.15 * conflict - 0.8 * intervention + 1.3 * peers)


def p_disorder(male: Values, conflict: Values, intervention: Values, peers: Values, use: Values) -> Values:
    return expit(-2.2 + 0.3 * male + 0.2 * conflict - 0.5 * intervention + 0.9 * peers + 1.5 * use)


def p_missing(male: Values, conflict: Values, intervention: Values) -> Values:
    """Chance that one answer is blank. It depends only on columns that never are: missing at random."""
    return expit(-3.3 + 0.3 * male + 0.25 * conflict - 0.5 * intervention)


def simulate(rows: int = 800, seed: int = 0) -> pd.DataFrame:
    """Draw the study, gaps included."""
    rng = np.random.default_rng(seed)

    # Only uniforms are drawn, so the file does not depend on NumPy's other sampling algorithms.
    def flip(probability: Values) -> NDArray[np.int64]:
        return (rng.random(rows) < probability).astype(np.int64)

    male = flip(P_MALE)
    conflict = sum(flip(P_CONFLICT_ITEM) for _ in range(CONFLICT_ITEMS))
    intervention = flip(p_intervention(male, conflict))
    peers = flip(p_peers(male, conflict, intervention))
    use = flip(p_use(male, conflict, intervention, peers))
    disorder = flip(p_disorder(male, conflict, intervention, peers, use))

    table = pd.DataFrame(
        {"gender": np.where(male, "male", "female"), "conflict": conflict, "intervention": intervention}
    )
    for column, values in {"deviant_peers": peers, "substance_use": use, "disorder": disorder}.items():
        blank = flip(p_missing(male, conflict, intervention)) == 1
        table[column] = pd.Series(values, dtype="Int64").mask(blank)
    return table


def risk(a: int, b: int) -> float:
    """E[Y(a, M(b))]: the risk of disorder under treatment `a`, with both mediators as under `b`."""
    total = 0.0
    for male, conflict, peers, use in product((0, 1), range(CONFLICT_ITEMS + 1), (0, 1), (0, 1)):
        total += (
            bernoulli.pmf(male, P_MALE)
            * binom.pmf(conflict, CONFLICT_ITEMS, P_CONFLICT_ITEM)
            * bernoulli.pmf(peers, p_peers(male, conflict, b))
            * bernoulli.pmf(use, p_use(male, conflict, b, peers))
            * p_disorder(male, conflict, a, peers, use)
        )
    return float(total)


def true_effects() -> dict[str, float]:
    """Population effects of the intervention (1 against 0) on the risk of disorder, as differences."""
    y00, y01, y10, y11 = risk(0, 0), risk(0, 1), risk(1, 0), risk(1, 1)
    return {"te": y11 - y00, "pnde": y10 - y00, "tnie": y11 - y10, "tnde": y11 - y01, "pnie": y01 - y00}


if __name__ == "__main__":
    simulate().to_csv(CSV, index=False, lineterminator="\n")
    for effect, value in true_effects().items():
        print(f"{effect:<5}{value: .4f}")

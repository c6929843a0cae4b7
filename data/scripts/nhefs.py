"""Write nhefs.csv from nhefs.dta, the Stata file in the causaldata package."""

import argparse
from pathlib import Path

import pandas as pd

CSV = Path(__file__).resolve().parents[1] / "nhefs.csv"

NAMES = {
    "qsmk": "quit_smoking",
    "wt82_71": "weight_change_kg",
    "sbp": "systolic_bp",
    "death": "died_by_1992",
    "sex": "sex",
    "race": "race",
    "age": "age",
    "education": "education",
    "smokeintensity": "cigarettes_per_day",
    "smokeyrs": "years_smoked",
    "exercise": "exercise",
    "active": "activity",
    "wt71": "weight_1971_kg",
}

# The codes are those of the package's nhefs_codebook table.
LABELS = {
    "quit_smoking": {0: "no", 1: "yes"},
    "died_by_1992": {0: "no", 1: "yes"},
    "sex": {0: "male", 1: "female"},
    "race": {0: "white", 1: "black or other"},
    "education": {
        1: "8th grade or less",
        2: "some high school",
        3: "high school",
        4: "some college",
        5: "college or more",
    },
    "exercise": {0: "much", 1: "moderate", 2: "little or no exercise"},
    "activity": {0: "very active", 1: "moderately active", 2: "inactive"},
}


def extract(source: Path) -> pd.DataFrame:
    """Keep every row and its gaps; rename the columns and spell out the codes."""
    original = pd.read_stata(source)
    table = original[list(NAMES)].rename(columns=NAMES).astype(float).round(2)
    table["months_survived"] = (12 * (original.yrdth - 83) + original.modth).where(
        table.died_by_1992 == 1, 120
    )
    for column, labels in LABELS.items():
        # Indexing, unlike Series.map, fails on an unknown code instead of leaving a gap.
        table[column] = [labels[int(code)] for code in table[column]]
    return table


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="path of causaldata/nhefs/nhefs.dta")
    extract(parser.parse_args().source).to_csv(CSV, index=False, float_format="%g", lineterminator="\n")

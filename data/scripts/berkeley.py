"""Write berkeley.csv: the counts of Bickel, Hammel and O'Connell (1975), one row per applicant."""

from pathlib import Path

import pandas as pd

CSV = Path(__file__).resolve().parents[1] / "berkeley.csv"

# Applicants to departments A to F, by gender and by whether they were admitted.
COUNTS = {
    ("Male", 1): (512, 353, 120, 138, 53, 22),
    ("Male", 0): (313, 207, 205, 279, 138, 351),
    ("Female", 1): (89, 17, 202, 131, 94, 24),
    ("Female", 0): (19, 8, 391, 244, 299, 317),
}


def applicants() -> pd.DataFrame:
    """Expand the counts into rows."""
    rows = [
        (gender, department, admitted)
        for (gender, admitted), counts in COUNTS.items()
        for department, count in zip("ABCDEF", counts, strict=True)
        for _ in range(count)
    ]
    return pd.DataFrame(rows, columns=["gender", "department", "admitted"])


if __name__ == "__main__":
    applicants().to_csv(CSV, index=False, lineterminator="\n")

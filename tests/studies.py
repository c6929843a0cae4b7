"""Simulated studies and comparisons that many tests share. Columns: x, m, y, and covariates z and g."""

import numpy as np
import pandas as pd
from scipy.special import expit

import chirho_mediation as cm

ROLES = {"treatment": "x", "mediators": ["m"], "outcome": "y"}
CLASSIC = {"flexible": False, "intervals": "model"}  # what textbook regressions give
NATURAL = ["te", "pnde", "tnie", "tnde", "pnie"]


def mediate(data, **options):
    return cm.mediate(data, **ROLES | options)


def linear(rows=400, seed=0, a=2.0, b=3.0, direct=7.0):
    rng = np.random.default_rng(seed)
    x = rng.binomial(1, 0.5, rows)
    m = a * x + rng.normal(size=rows)
    return pd.DataFrame({"x": x, "m": m, "y": direct * x + b * m + rng.normal(size=rows)})


def mixed(rows=500, seed=0):
    """A confounded treatment, a gaussian and a three-level mediator, and a binary outcome."""
    rng = np.random.default_rng(seed)
    z, g = rng.normal(size=rows), rng.choice(["north", "south", "west"], rows)
    x = rng.binomial(1, expit(0.5 * z))
    m = 0.8 * x + 0.5 * z + 0.4 * (g == "west") + rng.normal(size=rows)
    utilities = np.column_stack([np.zeros(rows), 0.8 * x + 0.3 * m, -0.5 * x + 0.4 * z])
    k = np.array(["bus", "car", "foot"])[(utilities + rng.gumbel(size=(rows, 3))).argmax(1)]
    y = rng.binomial(1, expit(-0.8 + 0.5 * x + 0.6 * m + 0.7 * (k == "car") - 0.4 * z))
    return pd.DataFrame({"x": x, "m": m, "k": k, "y": y, "z": z, "g": g})


def assert_recovers(result, truth, sds=3.0):
    """Each true value is within a few posterior sds, and the posterior is narrow enough for that to matter."""
    largest = max(abs(value) for value in truth.values())
    for key, value in truth.items():
        row = result.effects.loc[key]
        assert abs(row["mean"] - value) <= sds * row["sd"] + 1e-9, (key, row["mean"], row["sd"], value)
        assert row["sd"] < 0.3 * largest, (key, row["sd"])


def assert_agree(first, second, keys=NATURAL, mcses=3.0):
    a, b = first.effects.loc[keys], second.effects.loc[keys]
    assert ((a["mean"] - b["mean"]).abs() <= mcses * np.hypot(a["mcse"], b["mcse"]) + 1e-12).all(), (a, b)
    np.testing.assert_allclose(a["sd"], b["sd"], rtol=0.12)


def codes(result):
    return {note.code for note in result.notes}


def flat(text):
    """Printed text on one line."""
    return " ".join(str(text).split())


def supplement(result, folder):
    return flat(result.report(folder, refit=False).with_name("supplement.html").read_text())

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import norm

from chirho_mediation.effects import average, estimate
from chirho_mediation.estimators.answer import answer
from tests.fitting import fitted
from tests.studies import NATURAL


def study(z, rng):
    x = rng.binomial(1, 0.5, len(z))
    m = 0.7 * x + 0.3 * x * z + rng.normal(size=len(z))
    y = rng.binomial(1, expit(-1 + 0.4 * x + 0.8 * m + 0.2 * z))
    return pd.DataFrame({"x": x, "m": m, "y": y, "z": z})


@pytest.mark.parametrize("covariate", ["normal", "heavy tails", "rare pattern"])
def test_anchoring_stays_near_using_every_row(covariate, monkeypatch):
    rng = np.random.default_rng(0)
    z = {
        "normal": rng.normal(size=8000),
        "heavy tails": rng.lognormal(0, 2, 8000),
        "rare pattern": rng.normal(size=8000) + 300 * (np.arange(8000) < 6),
    }[covariate]
    data = study(z, rng)
    if covariate != "normal":
        data["y"] = data.m * (1 + 0.1 * z) + rng.normal(size=8000)
    fit = fitted(data, equations={"m": "x * z", "y": "x * m + m * z"}, draws=100, average_over="sample")
    anchored = answer(fit, fit.analysis.question).effects
    monkeypatch.setattr(estimate, "ALL_ROWS", 10**9)
    full = answer(fit, fit.analysis.question).effects
    for key in NATURAL:
        assert np.sqrt(np.mean((anchored[key].draws - full[key].draws) ** 2)) < 0.05 * full[key].sd


@pytest.mark.parametrize("rows", [60, 5000])
def test_each_draw_matches_the_probit_closed_form(rows):
    rng = np.random.default_rng(1)
    equations = {"m": "x + z", "y": {"formula": "x + m + z", "link": "probit"}}
    fit = fitted(study(rng.normal(size=rows), rng), equations=equations, draws=100, average_over="sample")
    z = fit.table["z"].values
    m, sd, y = (fit.draws[site].numpy()[:, :, None] for site in ("m.coefficients", "m.sd", "y.coefficients"))
    _, of_m, of_z = fit.model.equations["y"].design.factors
    z, arm = (z - of_z.centre) / of_z.scale, np.array([-1, 1]) * np.sqrt(0.5)
    centre, scale = of_m.centre, of_m.scale

    def mean(a, b):
        mediator = (m[:, 0] + m[:, 1] * arm[b] + m[:, 2] * z - centre) / scale
        eta = y[:, 0] + y[:, 1] * arm[a] + y[:, 2] * mediator + y[:, 3] * z
        return norm.cdf(eta / np.hypot(1, y[:, 2] * sd[:, 0] / scale)).mean(1)

    effects = answer(fit, fit.analysis.question).effects
    for key, exact in {"tnie": mean(1, 1) - mean(1, 0), "pnde": mean(1, 0) - mean(0, 0)}.items():
        assert np.sqrt(np.mean((effects[key].draws - exact) ** 2)) < 0.05 * exact.std()


def test_sets_of_points_leave_the_summaries_as_they_are(monkeypatch):
    rng = np.random.default_rng(2)
    equations = {"m": "x * z", "y": {"formula": "x * z + m * z + I(m > 1) + I(m**2)", "link": "probit"}}
    fit = fitted(study(rng.normal(size=900), rng), equations=equations, average_over="sample")
    with monkeypatch.context() as patch:
        patch.setattr(average, "COARSE_TOLERANCE", 0.004)
        patch.setattr(average, "COMMON_POINTS_WORK", 100)
        exact = answer(fit, fit.analysis.question).effects
    counts = []
    all_draws = average._Averager._all_draws

    def counting(self, sets, fine):
        counts.append(len(sets))
        return all_draws(self, sets, fine)

    monkeypatch.setattr(average._Averager, "_all_draws", counting)
    # So little work is allowed that the first few points must serve.
    monkeypatch.setattr(average, "COMMON_POINTS_WORK", 1e-6)
    effects = answer(fit, fit.analysis.question).effects
    assert counts[0] in average.SET_COUNTS
    for key in NATURAL:
        assert effects[key].mean == pytest.approx(exact[key].mean, abs=0.04 * exact[key].sd)
        assert effects[key].sd == pytest.approx(exact[key].sd, rel=0.03)
    np.testing.assert_allclose(effects["te"].draws, effects["pnde"].draws + effects["tnie"].draws, atol=1e-12)

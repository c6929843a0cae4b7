"""Offsets, censoring, ordered text, splines and stated priors."""

import numpy as np
import pandas as pd
import patsy
import pytest
import torch
from scipy import integrate, interpolate, stats

import chirho_mediation as cm
from chirho_mediation.model.coefficients import parameter_draws
from chirho_mediation.model.splines import SplineBasis, spline_column
from tests.fitting import built, fitted
from tests.studies import assert_agree, assert_recovers, linear, mediate, mixed


def test_exposure_and_offset():
    data, rng = linear(3000, a=0.5), np.random.default_rng(1)
    data["years"] = rng.uniform(10, 300, 3000) * (1 + data.x)
    data["y"] = rng.poisson(data.years * np.exp(-4 + 0.3 * data.x + 0.4 * data.m))
    equations = {"m": "x", "y": {"family": "poisson", "formula": "x + m", "exposure": "years"}}
    result = mediate(data, equations=equations, scale="ratio")
    assert_recovers(result, {"pnde": np.exp(0.3), "tnie": np.exp(0.2)})
    equations["y"] = {"family": "poisson", "formula": "x + m + offset(log(years))"}
    assert result.draws.equals(mediate(data, equations=equations, scale="ratio").draws)


def test_censored_outcome_gives_survival_and_restricted_mean():
    data, rng = linear(4000, a=0.8), np.random.default_rng(1)
    time, end = np.exp(1 + 0.3 * data.x + 0.4 * data.m) * rng.weibull(1.5, 4000), rng.exponential(6, 4000)
    data = data.assign(y=np.minimum(time, end), died=time < end)
    noise = stats.norm.ppf((np.arange(2000) + 0.5) / 2000)

    def gained(t):
        curves = [
            stats.weibull_min(1.5, scale=np.exp(1.3 + 0.4 * (0.8 * b + noise))).sf(t).mean() for b in (0, 1)
        ]
        return curves[1] - curves[0]

    equations = {"y": {"family": "weibull", "event": "died"}}
    result = mediate(data, equations=equations, horizon=4)
    assert_recovers(result, {"tnie": gained(4)})
    assert_recovers(result, {"tnie[rmst]": integrate.quad(gained, 0, 4)[0]})
    with pytest.raises(cm.OptionError, match="horizon="):
        mediate(data, equations=equations)
    with pytest.raises(cm.DataError, match="event column 'died' has the values 1, 2"):
        mediate(data.assign(died=data.died + 1), equations=equations, horizon=4)


def test_ordinal_text_needs_and_follows_its_order():
    data, order = linear(600, a=0.8, b=1, direct=0), ["low", "mid", "high"]
    scores = data.assign(m=np.digitize(data.m, [0, 1]))
    text = scores.assign(m=np.array(order)[scores.m])
    expected = mediate(scores, equations={"m": {"family": "ordinal"}, "y": "x * C(m)"})
    in_order = {"m": {"family": "ordinal", "levels": [*order, "top"]}}
    assert_agree(expected, mediate(text, equations=in_order, interaction=True))
    with pytest.raises(cm.OptionError, match="state their order"):
        mediate(text, equations={"m": {"family": "ordinal"}})
    with pytest.raises(cm.DataError, match="'mid' on row"):
        mediate(text, equations={"m": {"family": "ordinal", "levels": ["low", "high"]}})


@pytest.mark.parametrize(("ours", "theirs"), [("bs(m, df=6)", "bs(m, df=6)"), ("ns(m, 4)", "cr(m, df=5)")])
def test_splines_span_what_patsy_s_do_and_go_on_straight(ours, theirs):
    data = linear(300)
    model, _, values = built(data, equations={"y": ours})
    design = model.equations["y"].design
    inside, peer = design.matrix(values).numpy(), np.asarray(patsy.dmatrix(theirs, data))
    assert np.linalg.matrix_rank(np.hstack([inside, peer]), 1e-8) == inside.shape[1]
    for edge, side in ((data.m.max(), 1), (data.m.min(), -1)):
        beyond = design.matrix({"m": edge + side * torch.tensor([-1e-6, 0, 1, 2]).double()}).numpy()
        slopes = np.diff(beyond, axis=0) / [[1e-6], [1], [1]]
        np.testing.assert_allclose(slopes, slopes[[1, 1, 1]], atol=1e-2)


@pytest.mark.parametrize("knots", [3, 7, 9, 17, 33])
def test_a_restricted_spline_is_scipy_s_natural_one_however_many_knots_it_has(knots):
    x = np.random.default_rng(0).lognormal(size=2000)
    for column in range(knots):
        breaks, pieces = spline_column("rcs", x, knots, column)
        peer = interpolate.CubicSpline(breaks, np.eye(knots)[column], bc_type="natural")
        inside = x.clip(breaks[0], breaks[-1])
        expected = peer(inside) + peer(inside, 1) * (x - inside)
        np.testing.assert_allclose(SplineBasis(torch.tensor(x), breaks).column(pieces), expected, atol=1e-8)


def test_a_spline_of_the_mediator_recovers_a_curved_effect():
    data = linear(4000, a=1, b=0, direct=0)
    result = mediate(data.assign(y=data.y + 3 * np.sin(data.m)), equations={"y": "x + ns(m, df=7)"})
    assert_recovers(result, {"tnie": 3 * np.sin(1) * np.exp(-0.5), "pnde": 0})


def coefficients(fit, column):
    return pd.DataFrame(parameter_draws(fit.model, column, fit.table, fit.draws))


def test_coefficients_on_the_own_scale_match_least_squares():
    import statsmodels.formula.api as smf

    data = mixed().assign(z=lambda d: 50 + 10 * d.z)
    ours = coefficients(fitted(data, equations={"m": "x * z + g"}), "m")
    theirs = smf.ols("m ~ x * z + g", data).fit()
    names = [name.replace("[T.", "[") for name in theirs.params.index]
    np.testing.assert_allclose((ours[names].mean().to_numpy() - theirs.params) / theirs.bse, 0, atol=0.05)


def test_a_stated_prior_gives_the_conjugate_posterior():
    data = linear(400).assign(m=lambda d: 100 * d.m)
    flat = coefficients(fitted(data, flexible=False, draws=4000), "y")["x:m"]
    prior = [flat.mean() + 3 * flat.std(), flat.std()]
    stated = coefficients(fitted(data, priors={"y": {"m:x": prior}}, draws=4000), "y")["x:m"]
    assert stated.mean() == pytest.approx(flat.mean() + 1.5 * flat.std(), abs=0.1 * flat.std())
    assert stated.std() == pytest.approx(flat.std() / np.sqrt(2), rel=0.06)
    pinned = fitted(data, priors={"y": {"sd": {"mean": 5, "sd": 0.001}}})
    assert pinned.draws["y.sd"][:, -1].mean() == pytest.approx(5, abs=0.01)
    with pytest.raises(cm.OptionError, match="lacks; did you mean 'Intercept'"):
        mediate(data, priors={"y": {"intercpt": "normal(0, 1)"}})

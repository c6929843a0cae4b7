import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from scipy.special import expit

import chirho_mediation as cm
from benchmarks.scenarios import SCENARIOS
from tests.model.test_user_module import Line
from tests.studies import ROLES, flat, linear

WRITTEN = {"m": "x", "y": "x + m"}


def mediate(data, **options):
    return cm.mediate(data, **ROLES | {"draws": 4000} | options)


def sd(result, name):
    return result.coefficients().query("equation == 'y'").set_index("parameter").loc[name, "sd"]


def fanned(rows=1500):
    data = linear(rows, a=0.5, b=0.5, direct=0.5)
    return data.assign(y=data.y + data.m**2 * np.random.default_rng(1).normal(size=rows))


def test_an_uneven_spread_gets_hc3_errors():
    peer = smf.ols("y ~ x + m", fanned()).fit()
    robust, plain = (mediate(fanned(), equations=WRITTEN, intervals=kind) for kind in ("robust", "model"))
    assert sd(robust, "m") == pytest.approx(peer.HC3_se.m, rel=0.04)
    assert sd(plain, "m") == pytest.approx(peer.bse.m, rel=0.04)
    assert peer.HC3_se.m > 1.6 * peer.bse.m
    assert "sandwich" in flat(robust.details())
    assert robust.effects.loc["tnie", "mean"] == pytest.approx(plain.effects.loc["tnie", "mean"], abs=2e-3)


def test_an_even_spread_is_left_alone():
    robust, plain = (
        mediate(linear(a=0.5), equations=WRITTEN, intervals=kind, draws=100) for kind in ("robust", "model")
    )
    assert robust.draws.equals(plain.draws)


def test_overdispersed_counts():
    rng, data = np.random.default_rng(1), linear(2000, a=0.5)
    data["y"] = rng.poisson(np.exp(1 + 0.3 * data.x + 0.3 * data.m) * rng.gamma(1, 1, 2000))
    peer = smf.glm("y ~ x + m", data, family=sm.families.Poisson()).fit(cov_type="HC0")
    result = mediate(data, equations={"m": "x", "y": {"formula": "x + m", "family": "poisson"}})
    assert [sd(result, "x"), sd(result, "m")] == pytest.approx([peer.bse.x, peer.bse.m], rel=0.05)


def test_overdispersed_counts_in_clusters():
    rng, data = np.random.default_rng(1), linear(2400, a=0.5).assign(school=np.arange(2400) % 80)
    rate = np.exp(1 + 0.3 * data.x + 0.3 * data.m + 0.3 * rng.normal(size=80)[data.school])
    data["y"] = rng.poisson(rate * rng.gamma(1, 1, 2400))
    peer = smf.glm("y ~ x + m + C(school)", data, family=sm.families.Poisson()).fit(
        cov_type="cluster", cov_kwds={"groups": data.school}
    )
    result = mediate(
        data, equations={"m": "x", "y": {"formula": "x + m + (1 | school)", "family": "poisson"}}, draws=1000
    )
    assert sd(result, "x") == pytest.approx(peer.bse.x, rel=0.15)


def test_gaps_a_module_rho_and_a_screen_are_widened_too():
    data = fanned()
    expected = mediate(data, equations=WRITTEN, rho=[0.05])
    wide = expected.effects.loc["tnie", "sd"]
    assert wide > 1.2 * mediate(data, equations=WRITTEN, intervals="model").effects.loc["tnie", "sd"]
    assert expected.effects.loc["tnie[rho=0.05]", "sd"] == pytest.approx(wide, rel=0.1)
    assert mediate(data, model=Line(), draws=1000).effects.loc["tnie", "sd"] == pytest.approx(wide, rel=0.1)
    holed = data.assign(m=data.m.mask(data.index % 50 == 0))
    assert mediate(holed, equations=WRITTEN).effects.loc["tnie", "sd"] == pytest.approx(wide, rel=0.1)
    options = {"treatment": "x", "outcome": "y", "interaction": False, "flexible": False, "draws": 4000}
    screen = cm.batch(data.assign(m2=np.sin(data.index)), vary={"mediators": ["m", "m2"]}, **options)
    assert screen.query("effect == 'tnie'")["sd"].iloc[0] == pytest.approx(wide, rel=0.1)


def test_the_model_s_intervals_are_refused_with_weights():
    with pytest.raises(cm.OptionError, match="intervals='robust'"):
        mediate(linear().assign(w=2.0), weights="w", intervals="model")


def test_many_covariates_do_not_inflate_a_logit():
    """The mediator's true coefficient is 0.6."""
    slopes = {"robust": [], "model": []}
    for seed in range(12):
        data, options = SCENARIOS["forty-covariates-150"].study(np.random.default_rng(seed))
        for kind, found in slopes.items():
            result = mediate(data, **options, intervals=kind, interaction=False, flexible=False, draws=100)
            found.append(result.coefficients().query("equation == 'y' and parameter == 'm'")["mean"].item())
    assert np.mean(slopes["model"]) > 0.9
    assert np.mean(slopes["robust"]) == pytest.approx(0.6, abs=0.22)


def test_few_covariates_are_not_shrunk():
    rng = np.random.default_rng(0)
    z = pd.DataFrame(rng.normal(size=(1500, 9))).add_prefix("z")
    data = linear(1500, a=0.5).join(z).assign(y=lambda d: rng.binomial(1, expit(d.z0 + d.x - 0.5)))
    robust, plain = (
        mediate(data, covariates=list(z), intervals=kind, flexible=False, draws=50)
        for kind in ("robust", "model")
    )
    assert sd(robust, "z0") == sd(plain, "z0")


def test_a_term_that_is_out_leaves_the_fit_without_it():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 2000)
    excess = rng.exponential(size=2000)
    data = pd.DataFrame({"x": x, "m": x + excess, "y": 0.3 * excess + excess * rng.normal(size=2000)})
    peer = smf.ols("y ~ x + m", data).fit()
    outcome = {"formula": "x + rcs(m, 5)", "optional": {"rcs(m, 5)": 1e-6}}
    effect = mediate(data, equations={"m": "x", "y": outcome}).effects.loc["pnde"]
    assert effect["mean"] == pytest.approx(peer.params.x, abs=0.1 * peer.HC3_se.x)
    assert effect["sd"] == pytest.approx(peer.HC3_se.x, rel=0.1)

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import chirho_mediation as cm
from tests.model.families.test_contract import CASES
from tests.studies import NATURAL, assert_recovers, linear, mediate, mixed


def test_confounded_mediator_returns_to_the_truth():
    rng = np.random.default_rng(0)
    x, u = rng.integers(0, 2, 6000), rng.normal(size=6000)
    m = 0.7 * x + 1.5 * u + rng.normal(size=6000)
    result = mediate(
        pd.DataFrame({"x": x, "m": m, "y": 0.5 * x + 1.2 * m + 1.5 * u + rng.normal(size=6000)}), rho=[0.692]
    )
    assert_recovers(result, {"te": 1.34, "pnde": 0.015, "pnde[rho=0.692]": 0.5, "tnie[rho=0.692]": 0.84})


def test_the_curve_matches_the_linear_closed_form():
    data = linear(800, a=0.5, b=0.4, direct=0.3)
    first, reduced = smf.ols("m ~ x", data).fit(), smf.ols("y ~ x", data).fit()
    seen = np.corrcoef(first.resid, reduced.resid)[0, 1]
    result = mediate(data, equations={"m": "x", "y": "x + m"}, rho=[-0.9, 0, 1e-6, 0.2])
    effects, draws = result.effects, result.draws
    for rho in (-0.9, 0.2):
        slope = np.sqrt(reduced.scale / first.scale) * (seen - rho * np.sqrt((1 - seen**2) / (1 - rho**2)))
        row = effects.loc[f"tnie[rho={rho}]"]
        assert row["mean"] == pytest.approx(first.params.x * slope, abs=0.1 * row["sd"])
    assert effects.loc["rho_at_zero", "mean"] == pytest.approx(seen, abs=0.005)
    assert effects.loc["rho_at_zero", "sd"] == pytest.approx((1 - seen**2) / np.sqrt(800), rel=0.15)
    assert effects.loc["rho_at_interval", "mean"] == pytest.approx(
        effects.loc["rho_at_zero", "lower"], abs=0.01
    )
    for key in NATURAL:
        assert draws[f"{key}[rho=0]"].equals(draws[key].rename(f"{key}[rho=0]"))
        assert (draws[f"{key}[rho=1e-06]"] - draws[key]).abs().mean() < 0.1 * draws[key].std()


def test_the_crossing_is_that_of_the_whole_grid():
    data = linear(500, a=0.8, b=0.7, direct=0.3)
    data["y"] = 1 * (data.y > data.y.median())
    few, whole = (
        mediate(data, flexible=False, rho=rho, draws=200).draws["rho_at_zero"]
        for rho in ([-0.3], [-0.85, -0.6, -0.3, 0.3, 0.6, 0.85])
    )
    assert few.min() < 0.6 < few.max()  # so the search went out twice
    assert (few - whole).abs().mean() < 0.1 * whole.std()


def quantile(case, eta, z):
    peer, u = CASES[case][2](eta), stats.norm.cdf(z)
    return peer.ppf(u) if hasattr(peer, "ppf") else (u[:, None] > peer.chances.cumsum(1)).sum(1)


GAUSSIAN, LOGIT = ("gaussian", "identity"), ("bernoulli", "logit")


@pytest.mark.parametrize(
    ("of_m", "of_y"),
    [
        (LOGIT, LOGIT),
        (GAUSSIAN, LOGIT),
        (LOGIT, GAUSSIAN),
        (("ordinal", "probit"), ("lognormal", "log")),
        (GAUSSIAN, ("poisson", "log")),
        (("poisson", "log"), GAUSSIAN),
        (GAUSSIAN, ("weibull", "log")),
    ],
    ids=lambda case: case[0],
)
def test_each_kind_of_pair_returns_to_the_truth(of_m, of_y):
    def world(outer, inner, z, noise):
        m = quantile(of_m, inner + 0.8 * z - 0.5, noise[:, 0])
        return m, quantile(of_y, 0.3 * outer + 0.2 * m, noise[:, 1])

    rng, root = np.random.default_rng(0), np.linalg.cholesky([[1, 0.5], [0.5, 1]]).T
    x, z = rng.integers(0, 2, 3500), rng.choice([-1.0, 0.0, 1.0], 3500)
    m, y = world(x, x, z, rng.normal(size=(3500, 2)) @ root)
    equations = {
        "m": {"family": of_m[0], "link": of_m[1], "formula": "x + z"},
        "y": {"family": of_y[0], "link": of_y[1], "formula": "x + m"},
    }
    many, noise = rng.choice([-1.0, 0.0, 1.0], 200_000), rng.normal(size=(200_000, 2)) @ root
    outcomes, options = [world(a, b, many, noise)[1] for a, b in [(0, 0), (1, 0), (1, 1)]], {}
    data = pd.DataFrame({"x": x, "z": z, "m": m, "y": y})
    data = data.round(
        {name: 1 for name, case in {"m": of_m, "y": of_y}.items() if case == GAUSSIAN}
    )  # for speed
    if of_y[0] == "weibull":
        data, outcomes = (
            data.assign(y=data.y.clip(upper=2.5), died=data.y < 2.5),
            [times > 1.5 for times in outcomes],
        )
        equations["y"]["event"], options = "died", {"horizon": 1.5}
    result = mediate(data, equations=equations, rho=[0.5], draws=100, **options)
    means = [values.mean() for values in outcomes]
    assert_recovers(result, {"pnde[rho=0.5]": means[1] - means[0], "tnie[rho=0.5]": means[2] - means[1]})
    assert result.effects.loc["tnie", "lower"] > means[2] - means[1]


def test_several_mediators_with_gaps_and_a_prior():
    rng = np.random.default_rng(0)
    x, u = rng.integers(0, 2, 1000), rng.normal(size=1000)
    first, m = x + rng.normal(size=1000), x + u + rng.normal(size=1000)
    data = pd.DataFrame({"x": x, "first": first, "m": m, "y": 0.5 * first + m + u + rng.normal(size=1000)})
    data.loc[::6, "m"] = np.nan
    result = mediate(
        data, mediators=["first", "m"], rho=[0.5], rho_prior=[0, 0.7], rho_mediator="m", draws=300
    )
    assert_recovers(result, {"tnie[rho=0.5]": 1.5, "pnde[rho=0.5]": 0})
    effects = result.effects
    assert (
        effects.loc["tnie[rho=0.5]", "mean"]
        < effects.loc["tnie[rho=prior]", "mean"]
        < effects.loc["tnie", "mean"]
    )
    assert effects.loc["tnie[rho=prior]", "sd"] > 1.3 * effects.loc["tnie", "sd"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rho": [1]}, "less than 1"),
        ({"rho": -1.5}, "greater than -1"),
        ({"rho_prior": [0, 2]}, "between -1 and 1"),
        ({"rho": 0.2, "mediators": ["k"]}, "no order; use e_values"),
        ({"rho": 0.2, "mediators": ["m", "k"]}, "rho_mediator="),
        ({"reliability": 0}, "greater than 0"),
        ({"reliability": 1.2}, "less than or equal to 1"),
        ({"reliability": 0.1}, "next to no true variation"),
        ({"reliability": 0.8, "mediators": ["k"]}, "gaussian variables"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(cm.OptionError, match=message):
        mediate(mixed(200), draws=50, **options)


def test_a_lognormal_outcome_keeps_each_arm_s_spread():
    rng = np.random.default_rng(0)
    x, (u, own) = rng.integers(0, 2, 2000), rng.normal(size=(2, 2000))
    y = np.exp(0.2 * x + 0.3 * (x + u) + np.where(x, 1, 0.5) * (0.6 * u + 0.8 * own))
    data = pd.DataFrame({"x": x, "m": x + u, "y": y})
    effects = mediate(data, equations={"y": {"family": "lognormal"}}, rho=0.6, draws=300).effects
    assert effects.loc["te[rho=0.6]", "mean"] == pytest.approx(effects.loc["te", "mean"], rel=0.03)


def with_a_later_confounder(rows=2000):
    rng = np.random.default_rng(1)
    x = np.arange(rows) % 2
    later = 0.4 * x + rng.normal(size=rows)
    m = x + 0.3 * later + rng.normal(size=rows)
    eta = 0.4 * x + 0.9 * m + 0.2 * later - 1
    columns = {"ill": 1 * (eta + rng.logistic(size=rows) > 0), "visits": rng.poisson(np.exp(eta / 2))}
    return pd.DataFrame({"x": x, "later": later, "m": m, **columns})


@pytest.mark.parametrize(
    ("outcome", "options"),
    [("ill", {"disparity": True}), ("visits", {"equations": {"visits": {"family": "poisson"}}})],
    ids=["disparity", "count"],
)
def test_a_randomised_total_effect_stays_the_arms_difference(outcome, options):
    data = with_a_later_confounder()
    result = mediate(data, outcome=outcome, post_treatment="later", rho=[-0.5], draws=200, **options)
    total = result.effects.iloc[0]
    moved = result.effects.loc[f"{total.name}[rho=-0.5]"]
    assert moved["mean"] == pytest.approx(data.groupby("x")[outcome].mean().diff()[1], abs=0.5 * total["sd"])


@pytest.mark.parametrize("post_treatment", [[], ["idle"]], ids=["alone", "with a later variable"])
def test_a_drawn_mediator_shares_no_noise_with_the_outcome(post_treatment):
    rng = np.random.default_rng(2)
    rows = 8000
    x = np.arange(rows) % 2
    of_mediator, of_outcome = rng.multivariate_normal([0, 0], [[1, -0.7], [-0.7, 1]], rows).T
    m = x + of_mediator
    data = pd.DataFrame(
        {"x": x, "m": m, "y": 1 * (0.5 * x + m + of_outcome > 1.5), "idle": rng.normal(size=rows)}
    )
    equations = {"y": {"formula": "x + m", "family": "bernoulli", "link": "probit"}}
    options = {"disparity": True, "post_treatment": post_treatment, "equations": equations, "draws": 200}
    effects = mediate(data, rho=[-0.7], **options).effects.filter(like="[rho=-0.7]", axis=0)
    control, treated = stats.norm.cdf(np.array([-1.5, 0]) / np.sqrt(2 - 1.4))
    drawn = stats.norm.cdf(-1 / np.sqrt(2))
    truth = [treated - control, drawn - control, treated - drawn]
    assert ((effects["mean"] - truth).abs() < 3.5 * effects.sd).all(), effects

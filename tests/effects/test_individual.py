import numpy as np
import pytest
import statsmodels.formula.api as smf

from tests.inference.likelihood.test_clusters import schools
from tests.studies import linear, mediate, mixed


@pytest.mark.parametrize("outcome", ["y", "z"])
def test_counterfactuals_return_what_was_observed(outcome):
    data = mixed(200)
    data.loc[:19, "m"] = np.nan
    people = mediate(data, mediators=["m", "k"], outcome=outcome, draws=100).individual_effects(
        "counterfactual"
    )
    for bound in ("", "_lower", "_upper"):
        own = np.where(data.x, people[f"y_treated{bound}"], people[f"y_control{bound}"])
        np.testing.assert_allclose(own, data[outcome], atol=1e-8)
    np.testing.assert_allclose(people.te, people.pnde + people.tnie, atol=1e-10)


def test_counterfactuals_in_clusters_return_what_was_observed():
    data = schools(20, 10, between=False)
    people = mediate(data, cluster="school", draws=100).individual_effects("counterfactual")
    np.testing.assert_allclose(np.where(data.x, people.y_treated, people.y_control), data.y, atol=1e-8)


def test_the_two_kinds_differ_where_the_effect_depends_on_a_person_s_noise():
    data = linear(3000, a=1, b=0, direct=0)
    data["z"] = np.random.default_rng(1).normal(size=3000)
    result = mediate(
        data.assign(y=0.1 * data.y + data.m**2 + data.x * data.z),
        equations={"m": "x", "y": "x * z + m + m^2"},
        draws=150,
    )
    expected, own = result.individual_effects("expected"), result.individual_effects("counterfactual")
    np.testing.assert_allclose(expected.pnde, data.z, atol=0.05)
    control, treated = data.groupby("x").m.mean()
    shift = treated - control
    np.testing.assert_allclose(expected.tnie, treated**2 - control**2, atol=0.05)
    np.testing.assert_allclose(own.tnie, shift**2 + 2 * shift * (data.m - shift * data.x), atol=0.05)
    assert expected.te.mean() == pytest.approx(result.effects.loc["te", "mean"], abs=0.02)


def test_baron_and_kenny_agree_only_in_the_linear_model():
    data = linear(2000)
    table = mediate(data, interaction=False).baron_kenny()
    product = smf.ols("m ~ x", data).fit().params.x * smf.ols("y ~ x + m", data).fit().params.m
    assert table.loc[["indirect, product", "indirect, difference"], "baron_kenny"].tolist() == pytest.approx(
        [product] * 2
    )
    assert table.agrees.all()
    assert mediate(data.assign(y=data.y + 2 * data.x * data.m)).baron_kenny().agrees.tolist() == [
        True,
        False,
        False,
        False,
    ]


def test_baron_and_kenny_use_logistic_regressions_for_a_binary_outcome():
    data = mixed(1000)
    table = mediate(data, covariates=["z", "g"]).baron_kenny()
    assert table.loc["direct", "baron_kenny"] == pytest.approx(
        smf.logit("y ~ x + m + z + g", data).fit(disp=0).params.x
    )

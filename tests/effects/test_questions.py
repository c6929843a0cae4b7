"""Every estimand against brute force on a small discrete model, and the identities between them."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import assert_recovers, codes, linear, mediate, mixed

EQUATIONS = {"a": "x * z", "b": "x * a + z", "y": "x * a * b + x * z"}


@pytest.fixture(scope="module")
def discrete():
    rng = np.random.default_rng(0)
    z = rng.binomial(1, 0.4, 3000)
    x = rng.binomial(1, expit(z - 0.3))
    a = rng.binomial(1, expit(x + x * z - 0.7))
    b = np.array(["p", "q", "r"])[(np.c_[0 * x, x + a, z - a] + rng.gumbel(size=(3000, 3))).argmax(1)]
    y = rng.binomial(1, expit(-1 + 0.4 * x + a * (b == "q") + 0.8 * x * a - 0.5 * (b == "r") + 0.3 * z))
    return pd.DataFrame({"z": z, "x": x, "a": a, "b": b, "y": y})


class Brute:
    """Sums the fitted conditional probabilities over every combination of values."""

    def __init__(self, data, **options):
        self.result = mediate(data, equations=EQUATIONS, draws=20, average_over="sample", **options)
        self.fit = self.result._fit
        self.z = data.z.mean()

    def p(self, name, value, **parents):
        values = {n: torch.tensor([float(v)]).double() for n, v in parents.items()}
        conditional = self.fit.model.nodes[name](
            {site: x[:, None] for site, x in self.fit.draws.items()}, values
        )
        return conditional.probability(value)[:, 0].numpy()

    def mean(self, arm, joint, z=None):
        share = self.z if z is None else z
        cells = product((0, 1), (0, 1), (0, 1, 2))
        return sum(
            (share if z else 1 - share) * joint(z, a, b) * self.p("y", 1, x=arm, a=a, b=b, z=z)
            for z, a, b in cells
        )

    def nested(self, for_a, for_b):
        return lambda z, a, b: self.p("a", a, x=for_a, z=z) * self.p("b", b, x=for_b, a=a, z=z)

    def apart(self, for_a, for_b):
        return lambda z, a, b: (
            self.p("a", a, x=for_a, z=z) * sum(self.nested(for_b, for_b)(z, other, b) for other in (0, 1))
        )


def same(draws, expected):
    for key, values in expected.items():
        np.testing.assert_allclose(draws[key], values, atol=1e-10, err_msg=key)


def test_natural_via_path_controlled_and_written_worlds(discrete):
    brute = Brute(discrete, mediators=["a", "b"])
    y = {arms: brute.mean(arms[0], brute.nested(*arms[1:])) for arms in product((0, 1), repeat=3)}
    apart = {arms: brute.mean(1, brute.apart(*arms)) for arms in product((0, 1), repeat=2)}
    held = [brute.mean(arm, lambda z, a, b: (a, b) == (1, 2)) for arm in (0, 1)]
    half = [brute.mean(x, lambda z, a, b, x=x: (a == 0) * brute.p("b", b, x=x, a=a, z=z)) for x in (0, 1)]
    worlds = {
        "base": {"treatment": 0},
        "odd": {"treatment": 0, "sees": {"b": 1}},
        "set": {"treatment": 1, "fixed": {"a": 0}},
    }
    result = brute.result.query(ordered=True, controlled=[{"a": 1, "b": "r"}, {"a": 0}], worlds=worlds)
    draws = result.draws
    same(draws, {
        "te": y[1, 1, 1] - y[0, 0, 0], "pnde": y[1, 0, 0] - y[0, 0, 0], "pnie": y[0, 1, 1] - y[0, 0, 0],
        "path[b]": y[1, 0, 1] - y[1, 0, 0], "path[a]": y[1, 1, 1] - y[1, 0, 1],
        "via[a]": apart[1, 1] - apart[0, 1], "via[b]": apart[1, 1] - apart[1, 0],
        "cde[a=1,b=r]": held[1] - held[0], "cde[a=0]": half[1] - half[0],
        "mean[odd]": y[0, 0, 1], "effect[odd]": y[0, 0, 1] - y[0, 0, 0], "mean[set]": half[1],
    })  # fmt: skip
    same(draws, {"tnie": draws["path[a]"] + draws["path[b]"]})
    same(draws, {"tnie": draws["via[a]"] + draws["via[b]"] + draws["via_remainder"]})
    same(draws, {"te": draws["cde[a=1,b=r]"] + draws["int_ref[a=1,b=r]"] + draws["int_med"] + draws["pnie"]})
    same(result.query(control=1, treated=0).draws, {"pnie": -draws["tnie"]})

    for scale, measure in (("ratio", lambda p: p), ("odds_ratio", lambda p: p / (1 - p))):
        ratios = result.query(scale=scale).draws
        same(ratios, {"pnde": measure(y[1, 0, 0]) / measure(y[0, 0, 0]), "te": ratios.pnde * ratios.tnie})
        same(
            ratios,
            {"tnie": ratios["path[a]"] * ratios["path[b]"], "proportion_mediated": draws.proportion_mediated},
        )
        parts = ratios[["excess_cde[a=1,b=r]", "int_ref[a=1,b=r]", "int_med", "excess_pnie"]].sum(axis=1)
        same(ratios, {"te": 1 + parts, "excess_te": parts})


def test_conditional_and_subgroup_effects(discrete):
    brute = Brute(discrete, mediators=["a", "b"])

    def indirect(z):
        return brute.mean(1, brute.nested(1, 1), z) - brute.mean(1, brute.nested(0, 0), z)

    expected = {
        "tnie[z=0]": indirect(0),
        "tnie[z=1]": indirect(1),
        "tnie[z=1 vs z=0]": indirect(1) - indirect(0),
    }
    same(brute.result.query(at=[{"z": 0}, {"z": 1}]).draws, expected)
    same(brute.result.query(subgroups="z").draws, expected)
    same(brute.result.query(at={"z": 1}).draws, {"tnie": indirect(1)})
    same(brute.result.query(among="treated").draws, {"tnie": indirect(discrete.z[discrete.x == 1].mean())})


def test_interventional_effects(discrete):
    brute = Brute(discrete, mediators=["b"], post_treatment=["a"])
    y = {(own, drawn): brute.mean(own, brute.apart(own, drawn)) for own, drawn in product((0, 1), repeat=2)}
    total = brute.mean(1, brute.nested(1, 1)) - brute.mean(0, brute.nested(0, 0))
    expected = {
        "interventional_pnde": y[1, 0] - y[0, 0],
        "interventional_tnie": y[1, 1] - y[1, 0],
        "te": total,
    }
    same(brute.result.draws, expected)
    assert "tnie" not in brute.result.draws
    assert "natural_not_identified" in codes(brute.result)


def test_a_draw_is_not_the_person_s_own_value():
    data = linear(4000, a=1, b=0, direct=0).rename(columns={"m": "l"})
    data["m"] = data.l + np.random.default_rng(1).normal(size=4000)
    result = mediate(
        data.assign(y=data.y + data.x * data.l * data.m), post_treatment=["l"], equations={"y": "x * l * m"}
    )
    assert_recovers(result, {"interventional_pnde": 0, "interventional_tnie": 1, "te": 2})


def chain(rows=2000):
    data, rng = linear(rows, a=1), np.random.default_rng(1)
    data["n"], data["idle"] = data.x + 0.5 * data.m + rng.normal(size=rows), data.x + rng.normal(size=rows)
    return data.assign(y=data.n**2 + rng.normal(size=rows))


def test_via_and_path_are_exactly_zero_without_an_arrow_or_a_path():
    equations = {"n": "x + m", "idle": "x + m", "y": "x + n + n^2"}
    result = mediate(chain(), mediators=["m", "n", "idle"], equations=equations, ordered=True)
    assert not result.draws[["via[m]", "via[idle]", "path[idle]"]].to_numpy().any()
    assert_recovers(result, {"via[n]": 2.25, "path[n]": 1, "path[m]": 1.25})


def test_via_does_not_depend_on_the_listed_order():
    data = chain().assign(y=lambda d: d.m + d.n + np.sin(d.idle * 99))
    first, second = (mediate(data, mediators=names).effects for names in (["m", "n"], ["n", "m"]))
    for key in ("via[m]", "via[n]"):
        assert first.loc[key, "mean"] == pytest.approx(
            second.loc[key, "mean"], abs=0.1 * first.loc[key, "sd"]
        )


def test_every_level_and_a_dose_response_curve():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 4, 3000)
    m = x**2 + rng.normal(size=3000)
    data = pd.DataFrame({"x": x, "m": m, "y": x + 0.5 * m + rng.normal(size=3000)})
    curve = mediate(data, control=0, treated=1, equations={"m": "x + x^2"}).dose_response()
    indirect = curve[curve.effect == "tnie"]
    assert len(indirect) == 9
    assert ((indirect["mean"] - 0.5 * indirect.treated**2).abs() < 3 * indirect["sd"]).all()
    data = data.assign(x=np.array(list("abc"))[rng.integers(0, 3, 3000)])
    data["m"] += 3 * (data.x == "c")
    result = mediate(data.assign(y=data.y + 2 * data.m), control="a", treated="all")
    assert_recovers(result, {"te[x=b]": 0, "te[x=c]": 6})
    assert result.draws["te[x=c]"].equals(result.query(treated="c").draws["te"])


@pytest.mark.parametrize(
    ("question", "message"),
    [
        ({"controlled": [{"k": "tram"}]}, "'tram' is not a value of 'k'"),
        ({"controlled": [{"n": 1.5}]}, "takes whole numbers"),
        ({"controlled": [{"z": 0}]}, "not among the fit's mediators"),
        ({"at": {"m": 0}}, "not among the fit's covariates"),
        ({"among": {"z": 0.123}}, "no row has z=0.123"),
        ({"subgroups": "z"}, "at most 20 values"),
        ({"scale": "ratio"}, "true zero"),
        ({"scale": "odds_ratio"}, "needs a probability"),
        ({"horizon": 3}, "family: weibull"),
        ({"worlds": {"w": {"treatment": 1, "sees": {"z": 0}}}}, "sees names 'z'"),
        ({"seed": 3}, "changes the fit"),
    ],
)
def test_refusals(counted, question, message):
    with pytest.raises(cm.MediationError, match=message):
        counted.query(**question)


@pytest.fixture(scope="module")
def counted():
    data = mixed(200).assign(n=np.random.default_rng(0).poisson(2, 200), y=lambda d: d.y + d.m)
    return mediate(
        data,
        mediators=["k", "n"],
        covariates=["z", "g"],
        equations={"n": {"family": "poisson"}},
        flexible=False,
        draws=50,
    )


def test_values_beyond_the_data_and_unmodelled_moderation_are_marked(counted):
    assert "extrapolation" in codes(counted.query(controlled=[{"n": 50}]))
    assert "extrapolation" in codes(counted.query(at={"z": 10}))
    assert "no_moderation_terms" in codes(counted.query(subgroups="g"))
    assert "extrapolation" not in codes(counted.query(controlled=[{"n": 1}], at={"z": 0}))
    assert "no_moderation_terms" not in codes(counted)

"""Averaging over optional terms, against the exact posterior of a linear model with every combination fitted."""

from itertools import product

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax

import chirho_mediation as cm
from tests.studies import assert_agree, linear, mediate

SIZES = 0.1 * 4.0 ** np.arange(5)
SIZE_CHANCES = 4.0 ** -np.arange(5) / np.sum(4.0 ** -np.arange(5))


def correlated_terms(count, rows=2000):
    """The optional columns go together, so that the evidence for one depends on the others."""
    rng = np.random.default_rng(count)
    data = linear(rows, a=0.5, b=0.4, direct=0.3)
    shared = rng.normal(size=rows)
    for number in range(count):
        data[f"z{number}"] = shared + 0.6 * data.m + rng.normal(size=rows)
    return data.assign(y=data.y + 0.03 * data.z0 + 0.01 * data[f"z{count - 1}"])


def exact(data, chances):
    """Return each term's probability, and the mean and sd of the slope of m. The residual sd is taken as known."""
    sure = np.column_stack([np.ones(len(data)), data.x, data.m])
    optional = data[list(chances)].to_numpy()
    beyond = optional - sure @ np.linalg.lstsq(sure, optional)[0]
    x = np.column_stack([sure, optional])
    variance = np.linalg.lstsq(x, data.y)[1][0] / (len(x) - x.shape[1])
    information = x.T @ x / variance
    score = x.T @ data.y.to_numpy() / variance
    states = np.array(list(product(range(6), repeat=len(chances))))
    prior_chances = np.array(list(chances.values()))
    log_weights = []
    moments = []
    for state in states:
        is_in = state > 0
        prior_variances = SIZES[state[is_in] - 1] ** 2 * variance / beyond[:, is_in].var(0)
        kept = np.append([0, 1, 2], 3 + np.flatnonzero(is_in))
        precision = information[np.ix_(kept, kept)] + np.diag(np.append(np.zeros(3), 1 / prior_variances))
        covariance = np.linalg.inv(precision)
        mean = covariance @ score[kept]
        prior = np.where(is_in, prior_chances * SIZE_CHANCES[state - 1], 1 - prior_chances)
        log_evidence = (
            mean @ score[kept] - np.linalg.slogdet(precision)[1] - np.log(prior_variances).sum()
        ) / 2
        log_weights.append(log_evidence + np.log(prior).sum())
        moments.append([mean[2], mean[2] ** 2 + covariance[2, 2]])
    weights = softmax(log_weights)
    mean, square = weights @ np.array(moments)
    return weights @ (states > 0), mean, np.sqrt(square - mean**2)


@pytest.mark.parametrize("count", [1, 3, 5], ids=["one", "enumerated", "sampled"])
def test_it_is_the_posterior_of_fitting_every_combination(count):
    data = correlated_terms(count)
    chances = {f"z{number}": 0.5 / (1 + number % 2) for number in range(count)}
    equation = {"formula": " + ".join(["x + m", *chances]), "optional": chances}
    result = mediate(data, equations={"m": "x", "y": equation}, intervals="model", draws=8000)
    probabilities, mean, sd = exact(data, chances)
    assert 0.05 < probabilities.min() < 0.98
    given = result.to_dict()["equations"]["y"]["probabilities"]
    np.testing.assert_allclose(list(given.values()), probabilities, atol=0.04)
    slope = result.coefficients().set_index(["equation", "parameter"]).loc["y", "m"]
    assert slope["mean"] == pytest.approx(mean, abs=0.08 * sd)
    assert slope["sd"] == pytest.approx(sd, rel=0.04)


def product_study(size, rows=600, seed=0):
    data = linear(rows, seed, a=0.5, b=0.4, direct=0.3)
    return data.assign(y=data.y + size * data.x * data.m)


@pytest.mark.parametrize("size", [1.5, 300.0])
def test_a_clear_term_is_hardly_shrunk_however_large(size):
    data = product_study(size)
    averaged = mediate(data, equations={"m": "x", "y": {"formula": "x * m", "optional": {"x:m": 0.5}}})
    forced = mediate(data, equations={"m": "x", "y": "x * m"})
    slopes = [r.coefficients().set_index("parameter").loc["x:m"] for r in (averaged, forced)]
    assert slopes[0]["mean"] == pytest.approx(slopes[1]["mean"], abs=0.4 * slopes[1]["sd"])


@pytest.mark.parametrize("design", [{}, {"weights": "w"}, {"weights": "w", "cluster": "site"}], ids=str)
@pytest.mark.parametrize("family", ["gaussian", "bernoulli"])
def test_a_term_with_next_to_no_chance_gives_the_fit_without_it(design, family):
    rng = np.random.default_rng(1)
    data = product_study(0, rows=2000).assign(w=rng.uniform(1, 3, 2000), site=np.arange(2000) % 100)
    if family == "bernoulli":
        data["y"] = 1 * (data.y > 0.3)
    unlikely = {"formula": "x * m", "optional": {"x:m": 1e-9}}
    results = [mediate(data, equations={"m": "x", "y": y}, draws=4000, **design) for y in (unlikely, "x + m")]
    assert_agree(*results, mcses=4)


def test_the_evidence_is_that_of_the_design():
    """Ten copies of each row in one cluster say no more of a term than the row does."""
    data = product_study(0.2, rows=300).assign(w=1.0, person=np.arange(300))
    equations = {"m": "x", "y": {"formula": "x * m", "optional": {"x:m": 0.5}}}
    copied = data.loc[data.index.repeat(10)]

    def probability(table, **options):
        result = mediate(table, equations=equations, **options)
        return result.to_dict()["equations"]["y"]["probabilities"]["x:m"]

    assert probability(copied, weights="w", cluster="person") == pytest.approx(probability(data), abs=0.15)
    assert probability(data) < 0.85


def test_intervals_allow_for_a_product_that_is_too_weak_to_see():
    misses = {"default": 0, "plain": 0}
    for seed in range(60):
        data = product_study(0.3, rows=200, seed=seed)
        for name, options in {"default": {}, "plain": {"interaction": False}}.items():
            row = mediate(data, draws=300, **options).effects.loc["pnie"]
            misses[name] += not row.lower <= 0.2 <= row.upper
    assert stats.binomtest(misses["default"], 60, 0.1, "greater").pvalue > 0.01
    assert misses["default"] < misses["plain"]


@pytest.mark.parametrize(
    "equation",
    [
        {"optional": {"x:m": 0.5}},
        {"formula": "x + m", "optional": {"x:m": 0.5}},
        {"formula": "x * m", "optional": {"x:m": 0.5, "m:x": 0.2}},
        {"formula": "x * m", "optional": {"1": 0.5}},
        {"formula": "x * m", "optional": {"x:m": 1}},
    ],
    ids=str,
)
def test_an_optional_term_must_be_in_the_formula_once(equation):
    with pytest.raises(cm.OptionError, match="optional"):
        mediate(linear(), equations={"y": equation})


def test_probabilities_are_saved(tmp_path):
    result = mediate(product_study(0.2), draws=100)
    result.save(tmp_path / "fit")
    loaded = cm.load(tmp_path / "fit")
    assert loaded.to_dict()["equations"] == result.to_dict()["equations"]
    pd.testing.assert_frame_equal(loaded.query().effects, result.effects)
    assert loaded._fit.analysis.equations[-1].optional == {"x:m": 0.4}

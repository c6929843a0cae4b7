"""The numbers that are printed, drawn and derived from the effects."""

import re

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import codes, linear, mediate, mixed


def test_a_ratio_is_given_as_its_median_everywhere(tmp_path):
    data = linear(250, a=0.5)
    data["y"] = np.random.default_rng(1).random(250) < expit(-3.5 + data.x)
    result = mediate(data, scale="odds_ratio", level=0.975)
    mean, median = result.effects.loc["te", ["mean", "median"]]
    assert mean > 1.1 * median
    assert float(re.search(r"Total effect +(\S+)", str(result))[1]) == pytest.approx(median, rel=0.05)
    assert result.plot(effects="te").axes[0].lines[0].get_xdata() == pytest.approx([median])
    page = result.report(tmp_path, refit=False).read_text()
    assert pd.read_csv(tmp_path / "tables/effects.csv").estimate[0] == pytest.approx(median)
    assert float(re.search(r"odds ratio of (\S+) \(97.5% credible", page)[1]) == pytest.approx(
        median, rel=0.05
    )
    assert "98%" not in page


@pytest.mark.parametrize(("b", "direct", "shown"), [(3, -0.1, True), (-0.02, 3, True), (3, -2, False)])
def test_a_proportion_is_hidden_only_by_clear_opposition(b, direct, shown):
    data = linear(400)
    noise = np.random.default_rng(1).normal(size=400)
    design = np.c_[np.ones(400), data.x, data.m]
    noise -= design @ np.linalg.lstsq(design, noise)[0]  # so that the estimates are the stated values
    effects = mediate(data.assign(y=direct * data.x + b * data.m + noise), interaction=False).effects
    assert effects.loc["pnde", "median"] * effects.loc["tnie", "median"] < 0
    assert effects.loc["proportion_mediated", "meaningful"] == shown


def test_the_e_value_of_a_censored_outcome_is_that_of_the_risks():
    data, rng = linear(12_000, a=0.7), np.random.default_rng(1)
    time = rng.exponential(40 * np.exp(-data.m))
    censored = data.assign(y=np.minimum(time, 4), died=time <= 4)
    found = mediate(censored, equations={"y": {"event": "died"}}, horizon=3).e_values()
    low, high = (np.mean(-np.expm1(-3 / 40 * np.exp(rng.normal(mean, 1, 10**6)))) for mean in (0, 0.7))
    assert found.loc["tnie", "ratio"] == pytest.approx(high / low, rel=0.08)
    assert list(found.index) == ["pnde", "tnie", "tnde", "pnie"]
    assert found.approximate.all()


class Counts(pyro.nn.PyroModule):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(1, 1), torch.nn.Linear(2, 1)

    def forward(self):
        x = pyro.sample("x", dist.Bernoulli(0.5))
        m = pyro.sample("m", dist.Normal(self.first(x[..., None])[..., 0], 1.0))
        pyro.sample("y", dist.Poisson(self.second(torch.stack([x, m], -1))[..., 0].exp()))


def test_the_e_value_of_a_poisson_module_is_that_of_its_rate_ratio():
    data = linear(3000, a=1.0)
    data["y"] = np.random.default_rng(1).poisson(np.exp(2 + 0.2 * data.m))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        found = mediate(data, model=Counts()).e_values()
    assert found.loc["tnie", "ratio"] == pytest.approx(np.exp(0.2), rel=0.04)
    assert not found.converted.any()


def test_clusters_are_counted():
    result = mediate(linear(120).assign(g=np.arange(120) // 6), cluster="g", draws=20)
    assert result.to_dict()["rows"] == {"read": 120, "used": 120, "clusters": 20}
    assert "in 20 clusters of g" in str(result)


def test_too_few_draws():
    few, enough = mediate(linear(), draws=20), mediate(linear(), draws=200)
    assert ["few_draws" in codes(r) for r in (few, enough, enough.query(level=0.99))] == [True, False, True]
    with pytest.raises(cm.OptionError, match="at least 25 draws"):
        enough.compare(few)
    assert abs(enough.compare(mediate(linear(), draws=25)).loc["all", "difference"]) < 5


def test_plots_follow_the_subgroups_of_the_question():
    result = mediate(mixed(300), covariates=["g"], subgroups="g", draws=100)
    by_group = result.effects.loc[[key for key in result.effects.index if key.startswith("te[")]]
    assert result.plot(effects="te").axes[0].lines[0].get_xdata() == pytest.approx(by_group["mean"])
    assert [tick.get_text() for tick in result.plot("moderator").axes[0].get_xticklabels()] == [
        "north",
        "south",
        "west",
    ]

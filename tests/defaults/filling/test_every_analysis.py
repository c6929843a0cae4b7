"""With gaps in every column, each kind of analysis gives what it gives on the same rows without them."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import chirho_mediation as cm
from benchmarks.hidden import Network
from tests.api.storage.modules import Line
from tests.studies import ROLES, flat

ROWS = 1200


def study():
    rng = np.random.default_rng(0)
    site = np.arange(ROWS) % 60
    z, size = rng.normal(size=ROWS), rng.normal(size=60)[site]
    g = rng.choice(["north", "south", "west"], ROWS)
    x = rng.binomial(1, expit(0.4 * z))
    after = 0.5 * x + rng.normal(size=ROWS)
    m = 0.8 * x + 0.4 * z + 0.3 * after + 0.4 * rng.normal(size=60)[site] + rng.normal(size=ROWS)
    eta = 0.4 * x + 0.6 * m + 0.4 * z + 0.3 * after + 0.3 * (g == "west") + 0.3 * size
    y = eta + rng.normal(size=ROWS)
    ends, rival, entry = (
        rng.exponential(np.exp(1 - eta / 2)),
        rng.exponential(8, ROWS),
        rng.uniform(0, 0.2, ROWS),
    )
    trials = rng.integers(1, 9, ROWS)
    offer = np.where(rng.random(ROWS) < 0.85, x, 1)
    columns = {
        "ill": rng.binomial(1, expit(eta - 1)),
        "visits": rng.poisson(trials * np.exp(eta / 3)),
        "wins": rng.binomial(trials, expit(m - 0.5)),
        "cost": np.exp(eta / 3) * rng.gamma(3, 1, ROWS),
        "grade": np.digitize(m, [-0.5, 0.5, 1.5]),
        "kind": np.array(["bus", "car", "foot"])[np.digitize(m + rng.normal(size=ROWS), [0, 1])],
        "hours": x * np.exp(m / 3),
        "time": entry + np.minimum(np.minimum(ends, rival), 3),
        "died": 1 * (ends < np.minimum(rival, 3)),
        "cause": np.where(np.minimum(ends, rival) > 3, 0, 1 + (rival < ends)),
        "proxy": y + rng.normal(size=ROWS),
        "arm": site % 2,
        "dose": z + rng.normal(size=ROWS),
        **{f"item{number}": m + rng.normal(size=ROWS) for number in range(3)},
        **{f"other{number}": 0.2 * x + rng.normal(size=ROWS) for number in range(12)},
    }
    known = {"site": site, "w": rng.uniform(1, 3, ROWS), "stratum": site % 6, "offer": offer}
    varying = {
        "x": x,
        "m": m,
        "y": y,
        "v": y,
        "z": z,
        "g": g,
        "after": after,
        "trials": trials,
        "entry": entry,
    }
    return pd.DataFrame(known | varying | columns | {"size": size})


def with_gaps(data):
    rng = np.random.default_rng(1)
    lost = rng.random(data.shape) < 0.05
    lost[:, :4] = False
    holed = data.mask(lost)
    return holed.assign(size=holed["size"].mask(data.site < 5), arm=holed.arm.mask(data.site == 7))


def survival(**equation):
    return {"outcome": "time", "horizon": 1.5, "equations": {"time": {"event": "died"} | equation}}


CASES = {
    "default": {"covariates": ["z", "g"]},
    "straight lines": {"flexible": False, "intervals": "model"},
    "written": {"equations": {"m": "x + ns(z, 3)", "y": "x * m + m:z + I(m^2) + log(trials) + z"}},
    "a dose": {"treatment": "dose"},
    "binary": {"outcome": "ill", "scale": "odds_ratio"},
    "exposure": {"outcome": "visits", "equations": {"visits": {"family": "poisson", "exposure": "trials"}}},
    "trials": {"mediators": "wins", "equations": {"wins": {"family": "binomial", "trials": "trials"}}},
    "gamma": {"outcome": "cost", "equations": {"cost": {"family": "gamma"}}},
    "ordinal": {"mediators": "grade", "equations": {"grade": {"family": "ordinal"}}},
    "levels": {"mediators": "kind"},
    "no mediator in one arm": {"mediators": "hours"},
    "a time": survival(),
    "late entry": survival(entry="entry", family="weibull") | {"auxiliary": "proxy"},
    "competing events": survival(event="cause") | {"outcome_level": 1},
    "weights": {"weights": "w", "strata": "stratum", "cluster": "site"},
    "cases and controls": {"outcome": "ill", "prevalence": 0.2},
    "clusters": {"cluster": "site", "covariates": ["z", "size"]},
    "whole clusters": {"treatment": "arm", "cluster": "site"},
    "post_treatment": {"post_treatment": "after"},
    "auxiliary": {"auxiliary": "proxy"},
    "side by side": {"mediators": ["m", *(f"other{number}" for number in range(5))], "via": False},
    "latent": {"mediators": "score", "latent": {"score": ["item0", "item1", "item2"]}},
    "compliers": {"instrument": "offer"},
    "moderator": {"moderator": "z", "at": [{"z": -1}, {"z": 1}]},
    "rho": {"rho": [0.3]},
    "reliability": {"reliability": 0.8},
    "sparse": {"mediators": ["m", "other*"], "sparse": True, "via": False},
    "multiply robust": {"estimator": "multiply_robust", "learner": "linear", "auxiliary": "proxy"},
    "a module": {"model": Line, "outcome": "v", "covariates": []},
    "a network": {"model": partial(Network, 4), "covariates": [], "draws": 100},
}


@pytest.mark.parametrize("case", CASES)
def test_gaps_cost_precision_and_nothing_else(case, tmp_path):
    data, options = study(), ROLES | {"covariates": ["z"], "draws": 400} | CASES[case]
    module = {"model": options.pop("model")()} if "model" in options else {}
    whole, holed = (cm.mediate(table, **options, **module) for table in (data, with_gaps(data)))
    keys = [key for key in whole.effects.index if key.partition("[")[0].endswith(("te", "pnde", "tnie"))]
    before, after = whole.effects.loc[keys], holed.effects.loc[keys]
    # A twentieth of each column moves an effect by about a third of its sd.
    assert ((after["median"] - before["median"]).abs() < 1.3 * before.sd).all(), (before, after)
    assert (after.sd / before.sd).between(0.8, 1.45).all(), (before, after)
    assert (after.mcse < 0.25 * after.sd).all()
    assert "missing at random" in flat(holed.details())
    if not {"instrument", "prevalence"} & options.keys():
        assert holed.to_dict()["rows"]["used"] == ROWS
    holed.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit", **module).query().draws.equals(holed.draws)

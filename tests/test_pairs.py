"""Each pair of features agrees with least squares on the complete data, or is refused by name."""

from itertools import combinations

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.special import expit

import chirho_mediation as cm
from tests.studies import ROLES

FEATURES = {
    "gaps": {},
    "clusters": {"cluster": "school"},
    "weights": {"weights": "w"},
    "strata": {"strata": "region"},
    "imputation": {"imputation": "set"},
    "graph": {"graph": "z -> {x m y}; x -> m -> y; x -> y"},
    "rho": {"rho": [0.2]},
    "reliability": {"reliability": 0.95},
    "questions": {"controlled": [{"m": 0}], "among": "treated"},
    "batch": {},
    "saved": {},
    "report": {},
}
REFUSED = {
    ("clusters", "reliability"): "reliability cannot go with cluster",
}


def study(gaps):
    rng, school = np.random.default_rng(0), np.arange(400) % 25
    z, shared = rng.normal(size=400), 0.3 * rng.normal(size=(2, 25))[:, school]
    x = rng.binomial(1, expit(z))
    m = x + z + shared[0] + rng.normal(size=400)
    y = 0.5 * x + m + z + shared[1] + rng.normal(size=400)
    data = pd.DataFrame(
        {"x": x, "m": m, "y": y, "z": z, "school": school, "w": rng.uniform(1, 3, 400), "site": "a"}
    )
    return data.assign(m=data.m.where(rng.random(400) > 0.3 * expit(y))) if gaps else data


@pytest.mark.parametrize(
    "pair", [p for p in combinations(FEATURES, 2) if p[0] not in ("batch", "saved")], ids="+".join
)
def test_pair(pair, tmp_path):
    data, options = study("gaps" in pair), ROLES | FEATURES[pair[0]] | FEATURES[pair[1]] | {"draws": 100}
    data["region"] = data.school % 5
    if "imputation" in pair:
        noise = 0.05 * np.random.default_rng(1).normal(size=(3, len(data))) * (data.index % 4 == 0)
        data = pd.concat([data.assign(set=number + 1, z=data.z + noise[number]) for number in range(3)])
    options |= {} if "graph" in pair else {"covariates": ["z"]}
    if pair in REFUSED:
        with pytest.raises(cm.OptionError, match=REFUSED[pair]):
            cm.mediate(data, **options)
        return
    if "batch" in pair:
        effects = cm.batch(data, by="site", **options).set_index("effect")
    else:
        result = cm.mediate(data, **options)
        effects = result.effects
    if "saved" in pair:
        result.save(tmp_path / "fit")
        pd.testing.assert_frame_equal(cm.load(tmp_path / "fit").query().effects, effects)
    if "report" in pair:
        assert "The indirect effect" in result.report(tmp_path, refit=False).read_text()
    first, second = (
        smf.ols(formula, study(False)).fit().params for formula in ("m ~ x + z", "y ~ x * m + z")
    )
    expected = first.x * (second.m + second["x:m"])
    assert effects.loc["tnie", "mean"] == pytest.approx(expected, abs=effects.loc["tnie", "sd"])
    if "rho" in pair:
        assert effects.loc["tnie[rho=0.2]", "mean"] == pytest.approx(
            0.8 * effects.loc["tnie", "mean"], abs=0.05
        )
    if "reliability" in pair:
        assert effects.loc["tnie[reliability=0.95]", "mean"] > 1.05 * effects.loc["tnie", "mean"]

import numpy as np
import pytest
import torch

import chirho_mediation as cm
from tests.studies import codes, mediate, mixed


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["zz"]}, "no column 'zz'.*did you mean 'z'"),
        ({"covariate": ["z"]}, "no option 'covariate'; did you mean 'covariates'"),
        ({"equations": {"y": {"famly": "gaussian"}}}, "did you mean 'family'"),
        ({"equations": {"m": {"family": "gausian"}}}, "did you mean 'gaussian'"),
        ({"equations": {"y": {"link": "log"}}}, "no link 'log'; use logit, probit"),
        ({"equations": {"m": {"family": "bernoulli"}}}, "takes two values, but 'm' is .* on row"),
        ({"equations": {"z": "x"}}, "'z', which is not a mediator or the outcome"),
        ({"equations": {"m": "x + y"}}, "names the outcome"),
        ({"equations": {"y": "x + C(m)"}}, "between and beyond these levels"),
        ({"equations": {"y": "x + I(m == 1)"}}, "exactly on the threshold"),
        ({"equations": {"y": "x + I(1 / m)"}}, "divisor can reach 0"),
        ({"equations": {"y": "x + log(m)"}}, r"log\(m\) has no finite value on row \d+, where m is -"),
        ({"equations": {"y": "x + m + sqrt(g)"}}, "needs numbers, but 'g'"),
        ({"equations": {"y": "x * m"}, "interaction": False}, "contradicts the formula"),
        ({"mediators": ["m", "k"], "equations": {"m": "x + k"}}, "run in a circle"),
        ({"covariates": ["m"]}, "'m' is both a mediator and a covariate"),
        ({"mediators": []}, "mediators"),
        ({"treatment": "g"}, "north, south, west; name the one to compare the others against with control="),
        ({"treatment": "z", "control": 0}, "name two with control= and treated="),
        ({"treatment": "g", "control": "east", "treated": "west"}, "'east' is not a value of 'g'"),
        ({"treated": 2}, "treated=2 never occurs"),
        ({"control": 1, "treated": 1}, "both 1"),
        ({"outcome": "z", "outcome_level": 1}, "needs an outcome with levels"),
        ({"level": 95}, "'level' cannot be 95"),
        ({"device": "gpu"}, "use auto, cpu, cuda"),
    ],
)
def test_options_are_refused_with_the_cause(options, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(mixed(100), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(x=1), "treatment 'x' has the values 1 only"),
        (lambda d: d.assign(x=d.x + 1), "1, 2; name one with control= or treated="),
        (lambda d: d.assign(y=d.y.map({0: "alive", 1: "dead"})), "alive, dead; .*outcome_level="),
        (lambda d: d.assign(y=2 * d.m - d.x), "'y' is an exact function of x, m"),
        (lambda d: d.assign(y=d.x), "'y' is an exact function of x"),
        (lambda d: d.assign(m=3.0), "must vary"),
        (lambda d: d.assign(y=d.z).groupby("x").head(2), "only 4 rows"),
    ],
)
def test_data_are_refused_with_the_cause(change, message):
    with pytest.raises(cm.MediationError, match=message):
        mediate(change(mixed(100)))


def test_a_world_outside_a_transform_s_domain_is_refused():
    data = mixed(200)
    with pytest.raises(cm.FitError, match="outside its domain"):
        mediate(data.assign(m=np.exp(data.m)), equations={"m": "x", "y": "x + log(m)"})


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_cuda_without_a_gpu_is_refused():
    with pytest.raises(cm.OptionError, match="sees 0 CUDA devices"):
        mediate(mixed(100), device="cuda")


def test_dropping_uses_one_set_of_rows_and_counts_by_column():
    data = mixed(200)
    data.loc[:9, "m"] = data.loc[5:19, "y"] = data.loc[50:, "g"] = np.nan
    result = mediate(data, missing="drop")
    assert result.to_dict()["rows"] == {"read": 200, "used": 180}
    assert "rows_dropped" in codes(result)
    assert "missing: m 10, y 15" in " ".join(str(result).split())
    assert result.draws.equals(mediate(data[20:]).draws)

import numpy as np
import pandas as pd
import pytest

import chirho_mediation as cm
from tests.studies import assert_recovers, codes, linear, mediate

COUNTS = {"family": "negative_binomial"}


def visits(seed):
    """Both counts grow in proportion to a long-tailed covariate."""
    rng = np.random.default_rng(seed)
    x, size = rng.integers(0, 2, 900), rng.lognormal(0, 0.9, 900)
    m = rng.poisson(size * np.exp(0.6 * x))
    y = rng.poisson(2 * size * np.sqrt(m + 1))
    crossed = 2 * size * np.sqrt(rng.poisson(size, (200, 900)) + 1)
    treated = 2 * size * np.sqrt(rng.poisson(size * np.exp(0.6), (200, 900)) + 1)
    return pd.DataFrame({"x": x, "m": m, "y": y, "size": size}), np.mean(treated - crossed)


@pytest.mark.parametrize("seed", range(3))
def test_a_model_that_explodes_is_refused_with_terms_that_mend_it(seed):
    data, truth = visits(seed)
    with pytest.raises(cm.FitError, match=r"explodes.*write log\(size\)"):
        mediate(data, covariates=["size"], equations={"m": COUNTS, "y": COUNTS}, flexible=False)
    flexible = mediate(data, covariates=["size"], equations={"m": COUNTS, "y": COUNTS}).effects.loc["tnie"]
    assert abs(flexible["mean"] - truth) < 3 * flexible["sd"] < 2 * truth
    mended = {
        "m": COUNTS | {"formula": "x + log(size)"},
        "y": COUNTS | {"formula": "x + log(m + 1) + log(size)"},
    }
    assert_recovers(mediate(data, equations=mended), {"tnie": truth}, sds=4)


def test_a_family_that_overshoots_the_mean_is_refused():
    data = linear(2000).assign(y=np.random.default_rng(1).gamma(0.4, size=2000))
    with pytest.raises(cm.FitError, match="explodes.*lognormal family may not suit"):
        mediate(data, equations={"y": {"family": "lognormal"}})


def test_arms_that_a_formula_pulls_together_get_a_note():
    data = linear(a=0.2, b=1, direct=4)
    assert "arm_means" in codes(mediate(data, equations={"y": "m"}))
    assert "arm_means" not in codes(mediate(data))


def test_a_long_chain_of_mediators_is_checked():
    """Each of them is a parent of all the later ones, which makes 2^30 paths."""
    rng = np.random.default_rng(0)
    x = rng.integers(0, 2, 400)
    m = pd.DataFrame(0.5 * x[:, None] + rng.normal(size=(400, 30))).add_prefix("m")
    data = m.assign(x=x, y=0.1 * m.sum(axis=1) + rng.normal(size=400))
    result = mediate(data, mediators=list(m), via=False, interaction=False, draws=100)
    assert_recovers(result, {"tnie": 1.5})

import numpy as np
import pytest
from scipy import stats

import chirho_mediation as cm
from tests.defaults.terms.test_flexible import mediate, study
from tests.studies import assert_recovers, linear


@pytest.mark.parametrize("name", ["pack-years-missing", "skewed-and-missing"])
def test_gaps_are_filled_with_noise_that_follows_the_data(name, tmp_path):
    data, options, truth = study(name, 25_000)
    options |= {"draws": 60}
    result = mediate(data, **options)
    assert_recovers(result, truth, sds=3.5)
    assert_recovers(mediate(data, **options, flexible=False), truth, sds=3.5)
    result.save(tmp_path / "fit")
    assert cm.load(tmp_path / "fit").query().draws.equals(result.draws)


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, n: rng.lognormal(0, 0.8, n),
        lambda rng, n: rng.normal(size=n) / 3 + 2 * rng.integers(0, 2, n),
    ],
    ids=["skewed", "two humps"],
)
def test_an_incomplete_confounder_of_any_shape_that_curves_with_another(draw):
    rng = np.random.default_rng(0)
    age = rng.uniform(-1, 1, 12_000)
    z = draw(rng, 12_000) * (0.5 + age**2)
    data = linear(12_000, seed=1).assign(
        age=age, z=z, x=rng.binomial(1, stats.logistic.cdf(z.clip(max=5) - 1))
    )
    data["m"] = 0.5 * data.x + 0.6 * z + rng.normal(size=12_000)
    data["y"] = 0.3 * data.x + 0.4 * data.m + 0.6 * z + rng.normal(size=12_000)
    result = mediate(data.assign(z=data.z.mask(rng.random(12_000) < 0.35)), covariates=["age", "z"])
    assert_recovers(result, {"pnde": 0.3, "tnie": 0.2}, sds=3.5)

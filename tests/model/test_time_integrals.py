"""The sums over a hazard's cells, against the trapezoid rule on the cumulative hazards."""

import numpy as np
import pytest
import torch

from chirho_mediation.model.families.hazard import Baseline, FlexibleHazard
from chirho_mediation.model.time_integrals import TimeIntegral

HORIZONS = [0.2, 1.0, 2.6, 7.0, 0.7, 0.7, 3.0]  # before any entry, at edges, past the last, and back again


def two_causes(arm):
    """The first cause's risk differs between two periods. One row has next to no risk."""
    rng = np.random.default_rng(0)
    edges = np.array([0.5, 1.0, 1.01, 2.0, 3.0, 5.0])
    baseline = Baseline(
        edges, np.zeros(5), np.array([0, 0, 0, 1, 1]), np.zeros((2, 2, 5)), np.zeros((2, 1, 5))
    )
    risks = torch.tensor(rng.lognormal(0, 1, (3, 4)) * [1, 1, 1, 1e-20])
    return FlexibleHazard(
        eta=risks[0].log(),
        baseline=baseline,
        rates=torch.tensor(rng.uniform(0.05, 0.5, (1, 2, 2, 5))),
        arm=torch.tensor(arm),
        risks=[[risks[0], risks[1]], [risks[2]]],
    )


@pytest.mark.parametrize("is_told", [False, True], ids=["by the hazard", "by survival"])
@pytest.mark.parametrize("arm", [1, [0, 1, 1, 0]], ids=["one arm", "by row"])
@pytest.mark.parametrize("cause", [None, 0, 1])
def test_any_horizons_in_any_order(cause, arm, is_told):
    family = two_causes(arm)

    def survival(time):
        return (-family.cumulative_hazard(family.eta.new_full((1,), time))).exp()

    integral = TimeIntegral(family, 0.0, survival(0.0), cause)
    for horizon in HORIZONS:
        times = torch.linspace(0, horizon, 20_001, dtype=torch.float64)[:, None]
        hazards = family.cause_hazards(times)
        over = times if cause is None else hazards[cause]
        expected = torch.trapezoid((-sum(hazards)).exp(), over.expand(-1, 4), dim=0)
        reached = integral.up_to(horizon, survival if is_told else None)
        np.testing.assert_allclose(reached.total, expected, atol=1e-6)
        np.testing.assert_allclose(reached.survival, survival(horizon), atol=1e-12)

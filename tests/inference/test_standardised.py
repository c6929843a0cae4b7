"""Measurement models with levels: the shared grid, and the coordinates in which they are sampled."""

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import logsumexp

from chirho_mediation.inference.isolation import isolated
from chirho_mediation.inference.likelihood.factorise import factorise
from chirho_mediation.inference.mode import find_mode
from chirho_mediation.inference.standardised import plain_points, standardised
from tests.fitting import assembled
from tests.studies import ROLES, assert_recovers, mediate

CUTS = {"m0": [-1, 0, 1], "m1": [0.2], "m2": [-1, 0.5, 1.5], "m3": [-0.5, 0, 1], "m4": [-1, 1]}


def questionnaire(rows, formula):
    """The mediator's items differ in their levels and links. One is reversed, one has gaps, and one is gaussian."""
    rng = np.random.default_rng(0)
    x = np.arange(rows) % 2
    m = 0.6 * x + rng.normal(size=rows)
    data = pd.DataFrame({name: np.digitize(m + rng.normal(size=rows), cuts) for name, cuts in CUTS.items()})
    data = data.assign(
        m2=10 - 2 * data.m2, m3=data.m3.mask(data.index % 7 == 0), m5=m + rng.normal(size=rows)
    )
    equations = {name: {"family": "ordinal"} for name in ("m0", "m2", "m3")}
    equations |= {"m4": {"family": "ordinal", "link": "logit"}, "m": "x", "y": formula}
    options = {"latent": {"m": list(data)}, "equations": equations}
    return data.assign(x=x, y=0.3 * x + 0.5 * m + rng.normal(size=rows)), options


def target_and_mode(formula, **more):
    data, options = questionnaire(200, formula)
    *_, rows, model = assembled(data, **ROLES, **options, **more)
    (target,) = factorise(model, rows, 0)
    return target, find_mode(target)


def near(mode, count):
    return mode(torch.tensor(np.random.default_rng(1).normal(size=(count, mode.mean.shape[-1]))))


@pytest.mark.parametrize("formula", ["x + m", "x + rcs(m, 5)"])
def test_the_likelihood_is_the_plain_integral_also_where_the_grid_is_too_coarse(formula):
    with isolated():
        target, mode = target_and_mode(formula)
        parameters = target.constrain(near(mode, 3))[0]
        parameters["m.sd"][0, 2] /= 20  # far narrower than the grid's spacing
        ours = target.likelihood(parameters)[0]
        grid = torch.linspace(-8, 8, 801, dtype=torch.float64)
        columns = target.data.columns(name for name in target.model.nodes if name != "m")
        values = {**target.data.columns(["x"]), **columns, "m": grid.view(-1, 1, 1)}
        by_particle = {site: x[0, :, None] for site, x in parameters.items()}
        joint = sum(
            node.log_prob(by_particle, values).where(~values[name].isnan(), 0.0)
            for name, node in target.model.nodes.items()
        )
    expected = (logsumexp(joint.numpy(), 0) + np.log(0.02)).sum(-1)
    assert target.block.groups[0].grid
    np.testing.assert_allclose(ours, expected, atol=0.005)


def test_the_change_of_coordinates_has_its_jacobian():
    with isolated():
        target, mode = target_and_mode("x * m")
        changed = standardised(target, mode)
        points = near(mode, 3)
        moved = plain_points(changed, points)
        gained = (changed.log_prob(points) - target.log_prob(moved))[0]
    assert (moved - points).abs().max() > 0.01
    jacobians = [
        torch.autograd.functional.jacobian(lambda x: plain_points(changed, x), point) for point in points[0]
    ]
    log_determinants = torch.stack(jacobians).slogdet().logabsdet
    np.testing.assert_allclose(gained - gained[0], log_determinants - log_determinants[0], atol=1e-8)


def test_a_pinned_path_keeps_the_plain_coordinates():
    with isolated():
        target, mode = target_and_mode("x + m", priors={"y": {"m": [0.5, 1e-4]}})
        assert standardised(target, mode) is target


def test_a_normal_guide_then_passes_its_check():
    data, options = questionnaire(900, "x + m")
    result = mediate(data, **options, draws=300)
    assert_recovers(result, {"pnde": 0.3, "tnie": 0.3})
    (fit,) = result.to_dict()["inference"]["checks"]
    assert fit["method"] == "svi"
    assert fit["efficiency"] > 0.6

import numpy as np
import pytest
import torch
from scipy import optimize

from chirho_mediation.numerics.newton import Backtracking, Derivatives, TrustRegion, maximise


def is_short(step, derivatives):
    return abs(step).max() < 1e-6


def hyperbola(x):
    """Its top is at 0. From beyond 1, a plain Newton step goes from x to minus its cube."""
    return -np.sqrt(1 + x @ x)


def of_hyperbola(x):
    return Derivatives(x / hyperbola(x), -(hyperbola(x) ** -3) * np.eye(1))


def test_one_step_reaches_the_top_of_a_batch_of_parabolas():
    rng = np.random.default_rng(0)
    roots = torch.tensor(rng.normal(size=(5, 3, 8)))
    curvature = roots @ roots.mT
    top = torch.tensor(rng.normal(size=(5, 3, 1)))
    maximum = maximise(
        lambda x: Derivatives(curvature @ (top - x), curvature),
        torch.zeros_like(top),
        max_steps=1,
        solve=torch.linalg.solve,
    )
    torch.testing.assert_close(maximum.point, top)
    assert not maximum.converged
    assert not maximum.previous.any()


@pytest.mark.parametrize("damping", ["trust region", "backtracking"])
def test_a_poisson_regression_agrees_with_scipy(damping):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(200), rng.normal(size=(200, 2))]
    y = rng.poisson(np.exp(x @ [5, 0.5, -0.3]))

    def objective(slopes):
        return y @ x @ slopes - np.exp(x @ slopes).sum()

    def derivatives(slopes):
        mean = np.exp(x @ slopes)
        return Derivatives(x.T @ (y - mean), x.T * mean @ x)

    control = TrustRegion(lambda step: np.abs(x @ step).max(), 2.0)
    if damping == "backtracking":
        control = Backtracking(objective, divisor=10, max_trials=100)
    with np.errstate(over="ignore"):
        maximum = maximise(
            derivatives,
            np.zeros(3),
            max_steps=50,
            has_converged=lambda step, at: step @ at.gradient < 1e-6,
            control=control,
        )
    expected = optimize.root(lambda slopes: derivatives(slopes).gradient, [5, 0.5, -0.3]).x
    assert maximum.converged
    np.testing.assert_allclose(maximum.point, expected, atol=1e-7)
    np.testing.assert_array_equal(maximum.derivatives.curvature, derivatives(maximum.previous).curvature)


def test_damping_converges_where_plain_steps_diverge():
    start = np.array([2.0])
    assert maximise(of_hyperbola, start, max_steps=2).point == pytest.approx(512)
    for control in (TrustRegion(np.linalg.norm, 0.7), Backtracking(hyperbola, divisor=2, max_trials=20)):
        maximum = maximise(of_hyperbola, start, max_steps=20, has_converged=is_short, control=control)
        assert maximum.converged
        assert maximum.point == pytest.approx(0, abs=1e-12)


def test_a_trust_region_shortens_only_long_steps():
    control = TrustRegion(np.linalg.norm, 5.0)
    np.testing.assert_allclose(control(np.ones(2), np.array([6.0, 8.0])), [4, 5])
    np.testing.assert_allclose(control(np.ones(2), np.array([0.6, 0.8])), [1.6, 1.8])


@pytest.mark.parametrize("elsewhere", [-1.0, np.nan])
def test_a_search_that_cannot_rise_stays_put_within_its_trials(elsewhere):
    start = np.array([2.0])
    evaluated = []

    def objective(x):
        evaluated.append(x)
        return 0.0 if x is start else elsewhere

    control = Backtracking(objective, divisor=2, max_trials=5)
    maximum = maximise(of_hyperbola, start, max_steps=20, has_converged=is_short, control=control)
    assert maximum.point is start
    assert not maximum.converged
    assert len(evaluated) == 1 + 5


def test_derivatives_are_taken_at_the_very_point_last_evaluated():
    evaluated = [np.array([2.0])]

    def objective(x):
        evaluated.append(x)
        return hyperbola(x)

    def derivatives(x):
        assert x is evaluated[-1]
        return of_hyperbola(x)

    control = Backtracking(objective, divisor=2, max_trials=20)
    assert maximise(
        derivatives, evaluated[0], max_steps=20, has_converged=is_short, control=control
    ).converged

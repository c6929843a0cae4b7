"""A table of residuals for each band of a mediator's mean, where its noise changes with that mean.

A bounded score, for one, has less room to vary where its mean lies near a bound.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from chirho_mediation.defaults.terms.mediators import shape_matters
from chirho_mediation.defaults.terms.sample import Sample, thinned
from chirho_mediation.defaults.terms.skew import MIN_Z, growth
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.model.families import Gaussian
from chirho_mediation.numerics.least_squares import orthonormal
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Table

ROWS_A_BAND = 40
MAX_BANDS = 16


def with_bands(
    plans: Sequence[EquationPlan], treatment: str, table: Table, sampling: Sampling
) -> list[EquationPlan]:
    banded = []
    for plan in plans:
        if _could_take_bands(plan) and shape_matters(plan.column, plans):
            sample = Sample(plan, *thinned(table, sampling))
            if sample.is_usable:
                plan = replace(plan, bands=_cuts(sample, treatment))
        banded.append(plan)
    return banded


def _could_take_bands(plan: EquationPlan) -> bool:
    if plan.point_masses or plan.formula.offset or plan.formula.varying:
        return False
    return plan.family is Gaussian and plan.observed_noise


def _cuts(sample: Sample, treatment: str) -> tuple[tuple[float, ...], ...]:
    """Return, for each arm with a variance of its own, the fitted means that part its rows evenly."""
    plan = sample.plan
    y = sample.values[plan.column]
    arm = sample.values[treatment] if plan.variance_by_arm else np.zeros(len(y))
    basis = orthonormal(sample.design(plan.formula)[1])
    arms, sizes = np.unique(arm, return_counts=True)
    bands = min(sizes.min() // ROWS_A_BAND, MAX_BANDS)
    if bands < 2 or abs(growth(y, basis, arm)) <= MIN_Z:
        return ()
    fitted = y.mean() + basis @ (y - y.mean()) @ basis
    rounding = 1e-9 * np.ptp(fitted)
    return tuple(_even_cuts(np.sort(fitted[arm == value]), bands, rounding) for value in arms)


def _even_cuts(sorted_means: np.ndarray, bands: int, rounding: float) -> tuple[float, ...]:
    """A cut falls midway between two distinct means, so that rows which share one stay together."""
    steps = np.flatnonzero(np.diff(sorted_means) > rounding)
    wanted = np.arange(1, bands) * len(sorted_means) / bands
    below = np.zeros(bands - 1, dtype=int)
    if len(steps):
        below = steps[np.abs(steps - wanted[:, None]).argmin(1)]
    return tuple(((sorted_means[below] + sorted_means[below + 1]) / 2).tolist())

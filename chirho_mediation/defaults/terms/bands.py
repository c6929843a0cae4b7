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
    found = []
    for plan in plans:
        if (
            shape_matters(plan.column, plans)
            and plan.family is Gaussian
            and plan.observed_noise
            and not (plan.point_masses or plan.formula.offset or plan.formula.varying)
        ):
            sample = Sample(plan, *thinned(table, sampling))
            plan = replace(plan, bands=_cuts(sample, treatment)) if sample.is_usable else plan
        found.append(plan)
    return found


def _cuts(sample: Sample, treatment: str) -> tuple[tuple[float, ...], ...]:
    """Return, for each arm with a variance of its own, the fitted means that part its rows evenly."""
    plan, y = sample.plan, sample.values[sample.plan.column]
    arm = sample.values[treatment] if plan.variance_by_arm else np.zeros(len(y))
    basis, (arms, sizes) = orthonormal(sample.design(plan.formula)[1]), np.unique(arm, return_counts=True)
    bands = min(sizes.min() // ROWS_A_BAND, MAX_BANDS)
    if bands < 2 or abs(growth(y, basis, arm)) <= MIN_Z:
        return ()
    fitted, cuts = y.mean() + basis @ (y - y.mean()) @ basis, []
    for own in (np.sort(fitted[arm == value]) for value in arms):
        # A cut falls midway between two distinct means, so that rows which share one stay together.
        gaps = np.flatnonzero(np.diff(own) > 1e-9 * np.ptp(fitted))
        places = np.arange(1, bands) * len(own) / bands
        after = (
            gaps[np.abs(gaps - places[:, None]).argmin(1)] if len(gaps) else np.zeros(bands - 1, dtype=int)
        )
        cuts.append(tuple(((own[after] + own[after + 1]) / 2).tolist()))
    return tuple(cuts)

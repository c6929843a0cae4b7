"""Terms and noise that follow the data, for the equations through which gaps are filled.

On complete rows, a wrong shape of noise does a linear equation no harm. With gaps it decides what they are filled with.
"""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import ndtri
from scipy.stats import kurtosis, skew

from chirho_mediation.equations.plan import EquationPlan
from chirho_mediation.families import Gaussian, HurdleLogNormal
from chirho_mediation.families.mixture import rough_shape
from chirho_mediation.selection.additions import extended
from chirho_mediation.selection.candidates import Parents
from chirho_mediation.selection.sample import Sample, thinned
from chirho_mediation.selection.search import Search
from chirho_mediation.selection.working_model import WorkingModel, orthonormal
from chirho_mediation.spec.roles import Roles
from chirho_mediation.spec.sampling import Sampling
from chirho_mediation.tables.column import Table

MIN_SHARE = 0.03  # of the rows: with fewer gaps, how they are filled hardly matters
MIN_ROWS = 100
POINT_MASS = 0.1
NOT_NORMAL = 20.0  # Jarque and Bera's statistic
FAR = 6.0  # a normal score that no row has


def flexible_gap_plans(plans: Sequence[EquationPlan], table: Table, sampling: Sampling) -> list[EquationPlan]:
    """Of the equations that only model gaps."""
    some, sampling = thinned(table, sampling)
    incomplete = [name for name, column in table.columns.items() if column.gaps.any()]
    found = []
    for plan in plans:
        sample = Sample(plan, some, sampling)
        if sample.is_usable and sample.count < (1 - MIN_SHARE) * len(some):
            if not plan.family.traits.has_levels and sample.count >= MIN_ROWS:
                sample = Sample(plan := _on_scores(plan, sample), some, sampling)
            search = Search(
                sample, Parents(None, (), plan.formula.columns, False, as_numbers=incomplete), len(plans)
            )
            plan = extended(plan, [test.addition for test in search.admitted()], table)
        found.append(plan)
    return found


def _on_scores(plan: EquationPlan, sample: Sample) -> EquationPlan:
    """Model a column's normal scores, with a point mass for its least value if many have it, where that fits better."""
    column = sample.whole[plan.column]
    y, least = column.values[~column.gaps], column.distinct[0]
    if np.mean(y == least) > POINT_MASS and np.count_nonzero(y > least) >= MIN_ROWS / 2:
        knots, scores = _normal_scores(y[y > least])
        table = np.r_[least, knots[1:]], np.r_[0, np.exp(scores[1:-1] / 2), np.exp(FAR / 2)]
        return replace(plan, family=HurdleLogNormal, scores=tuple(tuple(part.tolist()) for part in table))
    (knots, scores), y, basis = (
        _normal_scores(y),
        sample.values[plan.column],
        orthonormal(sample.design(plan.formula)[1]),
    )

    def likelihood(x: np.ndarray) -> float:
        return -len(x) / 2 * np.log(np.square(x - x.mean() - basis @ (x - x.mean()) @ basis).sum() + 1e-300)

    slopes = (np.diff(scores) / np.diff(knots))[np.searchsorted(knots[1:-1], y)]
    better = likelihood(np.interp(y, knots, scores)) + np.log(slopes).sum() - 1.5 * len(knots) > likelihood(y)
    if not better and plan.family is Gaussian:
        return plan
    return replace(plan, family=Gaussian, scores=(tuple(knots.tolist()), tuple(scores.tolist())))


def _normal_scores(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return knots, with one beyond each end of the data, and their scores by mid-rank."""
    y = np.sort(y)
    places = np.linspace(-1, 1, int(np.clip(np.sqrt(len(y)) / 2, 7, 31))) * ndtri(1 - 0.5 / len(y))
    ranks = ndtri((np.arange(len(y)) + 0.5) / len(y))
    knots = np.unique(y[np.searchsorted(ranks, places).clip(max=len(y) - 1)])
    knots = np.unique(np.r_[y[0], knots, y[-1]])
    scores = ndtri((np.searchsorted(y, knots) + np.searchsorted(y, knots, "right")) / (2 * len(y)))
    low, high = (
        knots[a] + (end - scores[a]) * (knots[a] - knots[b]) / (scores[a] - scores[b])
        for a, b, end in ((0, min(2, len(knots) - 1), -FAR), (-1, -min(3, len(knots)), FAR))
    )
    low = max(low, y[0] / 2) if y[0] > 0 else low  # so that a logarithm of it stays defined
    return np.r_[low, knots, high], np.r_[-FAR, scores, FAR]


def with_mixtures(
    plans: Sequence[EquationPlan], roles: Roles, table: Table, sampling: Sampling, normal: Collection[str]
) -> list[EquationPlan]:
    """Give mixed noise to the mediators and the outcome whose residuals weigh gaps, and are far from normal.

    `normal` are those whose noise the user has fixed.
    """
    found, informative = [], ~table[roles.outcome].gaps
    for plan in plans:
        latent = ~table.observed([*plan.parents, *[plan.column] * (plan.column != roles.outcome)])
        can_mix = plan.family.traits.normal and (plan.observed_noise or plan.family is Gaussian)
        if (
            can_mix
            and plan.column not in normal
            and not plan.formula.varying
            and np.mean(latent & informative) >= MIN_SHARE
        ):
            sample = Sample(plan, *thinned(table, sampling))
            if sample.count >= MIN_ROWS and sample.is_usable:
                plan = replace(plan, mixture=_shape(sample, roles.treatment))
        found.append(plan)
    return found


def _shape(sample: Sample, treatment: str) -> np.ndarray | None:
    model = WorkingModel(sample.responses[0], sample.design(sample.plan.formula)[1], sample.sampling)
    residuals = model.residuals / model.root_weights
    arm = sample.values[treatment] if sample.plan.variance_by_arm else np.zeros(sample.count)
    for rows in (arm == value for value in np.unique(arm)):
        residuals[rows] /= residuals[rows].std() or 1
    lean, tails = skew(residuals), kurtosis(residuals)
    departs = sample.count / 6 * (lean**2 + tails**2 / 4) > NOT_NORMAL and (
        abs(lean) > 0.3 or abs(tails) > 0.8
    )
    return rough_shape(residuals) if departs else None

"""Slopes that vary from one cluster to the next."""

from collections.abc import Iterator, Sequence
from math import comb
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from chirho_mediation.defaults.equations.cluster_means import treats_whole_clusters
from chirho_mediation.defaults.terms.additions import Addition, by_level, written_factor
from chirho_mediation.defaults.terms.columns import Columns
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.defaults.terms.working_model import WorkingModel, with_intercepts
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.study.clusters import is_nested
from chirho_mediation.study.formula.terms import columns_of, quote, spell

# The slope of the treatment or a mediator varies if its test passes this level,
VARYING_SLOPE_LEVEL = 0.01
# or if its variance exceeds what noise would give by this share. Fewer clusters seldom show it, so they need less.
MIN_EXCESS_VARIANCE = 0.25
CLUSTERS_FOR_FULL_EXCESS = 30
MIN_RESIDUAL_FREEDOM = 10
MIN_CLUSTERS_WITH_SLOPES = 3
MIN_CLUSTER_ROWS_UNDER_A_LINK = 4  # on average; with fewer, slopes cannot be told from intercepts
MAX_VARYING_SLOPES = 4  # columns, in one equation


class TestedSlope(NamedTuple):
    term: str  # as a formula writes it
    column: str
    p_value: float
    f_ratio: float
    width: int  # in columns of the design


_BY_P_VALUE = attrgetter("p_value")


class SlopeTests:
    """F tests of each cluster's own slope against one for all."""

    def __init__(self, sample: Sample, covariates: Sequence[str]) -> None:
        """The `covariates` vary along a line, even where they enter by level, as the waves of a growth study may."""
        self.sample = sample
        self.levels = by_level(sample.plan.formula) - set(covariates)
        self.columns = Columns(sample.whole, sample.rows)
        self.models: list[tuple[WorkingModel, bool]] = []
        if not sample.is_usable or sample.sampling.clusters is None:
            return
        _, x = sample.design(sample.plan.formula)
        has_large_clusters = sample.count >= MIN_CLUSTER_ROWS_UNDER_A_LINK * len(np.unique(self._clusters))
        self.models = [
            (with_intercepts(response, x, sample.sampling, self._clusters), response.is_binary)
            for response in sample.responses
            if response.room(len(x)) and (response.link == "identity" or has_large_clusters)
        ]

    def __call__(self, names: Sequence[str], beside: Sequence[str] = ()) -> Iterator[TestedSlope]:
        """Test those that have one slope for all, given the slopes that vary already and those `beside` them."""
        if not self.models:
            return
        read = self.sample.plan.formula.row_level_columns
        varying = [name for name in dict.fromkeys([*self._already_varying(), *beside]) if name in read]
        given = [column for name in varying for column in self._coded(name)]
        for name in names:
            if name in read and name not in varying:
                x = self._coded(name)
                p_value, f_ratio = min(
                    self._f_test(model, x, given, is_binary) for model, is_binary in self.models
                )
                yield TestedSlope(written_factor(name, self.levels), name, p_value, f_ratio, len(x))

    def _already_varying(self) -> Iterator[str]:
        for effects in self.sample.plan.formula.varying:
            if is_nested(self.sample.sampling.groupings[effects.grouping], self._clusters):
                for term in effects.terms:
                    yield from columns_of(*term)

    @property
    def _clusters(self) -> np.ndarray:
        """The number of each row's cluster."""
        return self.sample.sampling.clusters_of(np.arange(self.sample.count))

    def _coded(self, name: str) -> np.ndarray:
        return self.columns(Addition((name,)), self.levels)

    def _f_test(
        self, model: WorkingModel, x: np.ndarray, given: list[np.ndarray], is_binary: bool
    ) -> tuple[float, float]:
        """Test whether the slopes of x, [columns, rows], differ between the clusters. Return the p-value and F.

        This is Gram-Schmidt within every cluster at once. Each regressor in turn is taken out of the residuals and of
        the regressors after it: first the cluster's level, then the `given` columns, and then those of x.
        """
        clusters = self._clusters
        root_weights = model.root_weights
        (residuals, *columns), residual_freedom = self._without_other_groupings(
            model, [model.residuals, *(column * root_weights for column in (*given, *x))]
        )
        negligible = 1e-9 * np.bincount(clusters, root_weights * root_weights) + 1e-300
        regressors = [root_weights, *columns]
        between_squares = 0.0
        between_freedom = 0.0
        for step in range(len(regressors)):
            regressor = regressors[step]
            # These have an entry for each cluster.
            squares = np.bincount(clusters, regressor * regressor)
            has_slope = squares > negligible
            divisor = np.where(has_slope, squares, 1)
            products = np.bincount(clusters, regressor * residuals)
            slopes = has_slope * products / divisor

            if step > len(given) and has_slope.sum() >= MIN_CLUSTERS_WITH_SLOPES:
                mean_square, freedom = _between_slopes(slopes[has_slope], squares[has_slope])
                between_squares += mean_square * freedom
                between_freedom += freedom

            residuals = residuals - regressor * slopes[clusters]
            residual_freedom -= has_slope.sum()
            for later in range(step + 1, len(regressors)):
                later_slopes = has_slope * np.bincount(clusters, regressor * regressors[later]) / divisor
                regressors[later] = regressors[later] - regressor * later_slopes[clusters]

        if not between_freedom or residual_freedom < MIN_RESIDUAL_FREEDOM:
            return 1.0, 0.0
        dispersion = 1.0 if is_binary else residuals @ residuals / residual_freedom + 1e-300
        f_ratio = between_squares / between_freedom / dispersion
        return float(fdtrc(between_freedom, residual_freedom, f_ratio)), float(f_ratio)

    def _without_other_groupings(
        self, model: WorkingModel, vectors: list[np.ndarray]
    ) -> tuple[list[np.ndarray], int]:
        """Take the levels of each inner or crossed grouping out of some weighted vectors, each [rows].

        Also return the residual degrees of freedom that are left.
        """
        clusters = self._clusters
        root_weights = model.root_weights
        freedom = int(np.count_nonzero(root_weights)) - len(model.basis)
        for groups in self.sample.sampling.groupings.values():
            if is_nested(clusters, groups):
                continue
            group_weights = np.bincount(groups, root_weights * root_weights) + 1e-300
            group_means = [np.bincount(groups, root_weights * vector) / group_weights for vector in vectors]
            vectors = [
                vector - root_weights * means[groups]
                for vector, means in zip(vectors, group_means, strict=True)
            ]
            counted_elsewhere = len(np.unique(clusters)) if is_nested(groups, clusters) else 1
            freedom -= len(np.unique(groups)) - counted_elsewhere
        return vectors, freedom


def _between_slopes(slopes: np.ndarray, information: np.ndarray) -> tuple[float, float]:
    """Return the mean square of the clusters' slopes about one for all, and Satterthwaite's degrees of freedom.

    Each cluster counts by its information, as it does in that one slope. Otherwise many small clusters would hide that
    the large ones differ.
    """
    shares = information / information.sum()
    scores = information * (slopes - shares @ slopes)
    expected = information @ (1 - shares)
    half_its_variance = np.square(information) @ (1 - 2 * shares) + (information @ shares) ** 2
    return float(scores @ scores / expected), float(expected**2 / half_its_variance)


def with_slopes(samples: Sequence[Sample], analysis: Analysis) -> tuple[list[EquationPlan], list[str]]:
    """Let slopes vary in default equations, where the clusters can show it. Also say why.

    If a mediator's slope varies in a later equation, so does the treatment's slope on that mediator. Their covariance
    is part of the indirect effect, and can be large where the second one's variance is too small to be seen.
    """
    roles = analysis.roles
    samples = [sample for sample in samples if sample.plan.formula.varying]
    tests = [SlopeTests(sample, roles.covariates) for sample in samples]
    clusters = analysis.study.sampling.cluster_count
    min_f_ratio = 1 + MIN_EXCESS_VARIANCE * min(clusters / CLUSTERS_FOR_FULL_EXCESS, 1)
    trends = _varying_covariates(tests, analysis)
    reasons = [f"a slope of {name} for each {roles.cluster} ({why})" for name, why in trends.items()]
    varying_terms = (
        term for plan in analysis.equations for part in plan.formula.varying for term in part.terms
    )
    has_varying_slope = {name for term in varying_terms for name in columns_of(*term)}

    is_growth_study = any(_numbers_the_waves(name, analysis) for name in trends)
    pairs_of_mediators = comb(len(roles.mediators), 2)
    plans = []
    for test_slopes in reversed(tests):
        plan = test_slopes.sample.plan
        terms = {name: quote(name) for name in trends if name in plan.formula.row_level_columns}
        columns = len(terms)
        for test in sorted(test_slopes([roles.treatment, *roles.modelled], list(trends)), key=_BY_P_VALUE):
            if columns + test.width > MAX_VARYING_SLOPES:
                continue
            # A slope between mediators only describes how they go together, so it must be seen clearly.
            is_between_mediators = test.column in roles.mediators and plan.column in roles.mediators
            if is_between_mediators:
                varies = test.p_value < VARYING_SLOPE_LEVEL / pairs_of_mediators
            else:
                varies = test.p_value < VARYING_SLOPE_LEVEL or test.f_ratio > min_f_ratio
            if varies:
                why = f"seen in {plan.column}, {p_words(test.p_value)}"
            elif plan.column in has_varying_slope and test.column == roles.treatment:
                why = f"in {plan.column}, since it may go with the varying slope of {plan.column}"
            else:
                continue
            terms[test.column] = test.term
            columns += test.width
            reasons.append(f"a slope of {test.column} for each {roles.cluster} ({why})")
        has_varying_slope.update(terms)
        in_order = [terms[name] for name in plan.formula.row_level_columns if name in terms]
        plan = _with_varying(plan, in_order, analysis)
        plans.append(_without_moving_means(plan, analysis) if is_growth_study else plan)
    return plans, reasons


def _varying_covariates(tests: Sequence[SlopeTests], analysis: Analysis) -> dict[str, str]:
    """Choose the covariates whose slopes vary, the clearest first, and say why.

    Each varies in every equation, since it is the slopes' correlation that confounds. It takes both a p-value and an F.
    """
    numbers = [name for name in analysis.roles.covariates if len(analysis.table[name].levels) <= 2]
    level = VARYING_SLOPE_LEVEL / max(len(numbers) * len(tests), 1)
    chosen: dict[str, str] = {}
    while len(chosen) < MAX_VARYING_SLOPES // 2:
        passed = [
            (test, test_slopes.sample.plan.column)
            for test_slopes in tests
            for test in test_slopes(numbers, list(chosen))
            if test.p_value < level and test.f_ratio > 1 + MIN_EXCESS_VARIANCE
        ]
        if not passed:
            break
        clearest, equation = max(passed, key=lambda pair: pair[0].f_ratio)
        chosen[clearest.column] = f"seen in {equation}, {p_words(clearest.p_value)}"
    return chosen


def _with_varying(plan: EquationPlan, terms: Sequence[str], analysis: Analysis) -> EquationPlan:
    cluster = quote(str(analysis.stated.cluster))
    before, _, after = plan.formula.text.rpartition(f"(1 | {cluster})")
    text = f"{before}({' + '.join(['1', *terms])} | {cluster}){after}"
    return plan.with_formula(text, analysis.table)


def _numbers_the_waves(name: str, analysis: Analysis) -> bool:
    """Whether no cluster repeats a value, and the values are few enough to be the clusters' common occasions."""
    column = analysis.table[name]
    seen = ~column.gaps
    clusters = analysis.study.sampling.clusters_of(np.flatnonzero(seen))
    cells = np.unique(np.column_stack([clusters, column.values[seen]]), axis=0)
    return len(cells) == seen.sum() and len(column.distinct) <= 2 * np.bincount(clusters).max()


def _without_moving_means(plan: EquationPlan, analysis: Analysis) -> EquationPlan:
    """A person's mean over the waves can hardly be told from their own level and growth, which then stand for it."""
    if not treats_whole_clusters(analysis.roles, analysis.table):
        return plan
    text = plan.formula.text
    for call in plan.formula.means:
        if not set(columns_of(call)).isdisjoint(analysis.roles.modelled):
            text = text.replace(f" + {spell(call)}", "")
    return plan.with_formula(text, analysis.table)

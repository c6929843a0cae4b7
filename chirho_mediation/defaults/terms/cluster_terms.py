"""What the clusters show: slopes that differ between and within them, and slopes that vary from one to the next."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from operator import attrgetter
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from chirho_mediation.defaults.equations.cluster_means import can_take_mean, mean_call
from chirho_mediation.defaults.terms.additions import Addition, Columns, by_level, written_factor
from chirho_mediation.defaults.terms.candidates import SIGNIFICANCE
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.defaults.terms.working_model import WorkingModel, with_intercepts
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.study.clusters import cluster_means, is_nested
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import columns_of, quote, spell
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.study.stated import Stated
from chirho_mediation.tables.column import Table

CLUSTERS_A_MEAN = 8  # each cluster mean that is added needs this many clusters
# A slope varies if its test passes this level,
VARYING_SLOPE_LEVEL = 0.01
# or if its variance exceeds what noise would give by this share. Fewer clusters seldom show it, so they need less.
MIN_EXCESS_VARIANCE = 0.25
CLUSTERS_FOR_FULL_EXCESS = 30
MIN_RESIDUAL_FREEDOM = 10
MIN_CLUSTER_ROWS_UNDER_A_LINK = 4  # on average; with fewer, slopes cannot be told from intercepts
MAX_VARYING_SLOPES = 4  # columns, in one equation


class TestedTerm(NamedTuple):
    term: str  # as a formula writes it
    column: str
    p_value: float
    f_ratio: float = 0.0
    width: int = 1  # in columns of the design


_BY_P_VALUE = attrgetter("p_value")


class ClusterTests:
    def __init__(self, sample: Sample, cluster: str) -> None:
        self.sample = sample
        self.cluster = cluster
        self.formula = sample.plan.formula
        self.levels = by_level(self.formula)
        self.columns = Columns(sample.whole, sample.rows)
        self.x = np.zeros(0)
        self.responses = []
        if sample.is_usable and sample.sampling.clusters is not None:
            _, self.x = sample.design(self.formula)
            self.responses = [response for response in sample.responses if response.max_columns > len(self.x)]

    def means(self, names: Sequence[str]) -> Iterator[TestedTerm]:
        """Test each column's cluster mean, where the formula lacks it."""
        models = [WorkingModel(response, self.x, self.sample.sampling) for response in self.responses]
        if not models:
            return
        has_mean = columns_of(*self.formula.means)
        for name in names:
            if name not in self.formula.row_level_columns or name in has_mean:
                continue
            call = mean_call(name, name in self.levels)
            if can_take_mean(call, self.sample.whole, self.cluster):
                group = np.array([[cluster_means(x, self._clusters) for x in self._coded(name)]])
                p_value = min(model.p_values(group)[0] for model in models) * len(models)
                yield TestedTerm(spell(call), name, float(p_value))

    def slopes(self, names: Sequence[str]) -> Iterator[TestedTerm]:
        """An F test of each cluster's own slope against one for all, where the formula has one for all."""
        sampling = self.sample.sampling
        already_varying: set[str] = set()
        for effects in self.formula.varying:
            if is_nested(sampling.groupings[effects.grouping], self._clusters):
                for term in effects.terms:
                    already_varying.update(columns_of(*term))
        models = [
            (with_intercepts(response, self.x, sampling, self._clusters), response.is_binary)
            for response in self.responses
            if response.link == "identity" or self._has_large_clusters
        ]
        if not models:
            return
        for name in names:
            if name not in self.formula.row_level_columns or name in already_varying:
                continue
            x = self._coded(name)
            p_value, f_ratio = min(self._f_test(model, x, is_binary) for model, is_binary in models)
            yield TestedTerm(written_factor(name, self.levels), name, p_value, f_ratio, len(x))

    @property
    def _clusters(self) -> np.ndarray:
        """The number of each row's cluster."""
        return self.sample.sampling.clusters_of(np.arange(self.sample.count))

    @property
    def _has_large_clusters(self) -> bool:
        return self.sample.count >= MIN_CLUSTER_ROWS_UNDER_A_LINK * len(np.unique(self._clusters))

    def _coded(self, name: str) -> np.ndarray:
        return self.columns(Addition((name,)), self.levels)

    def _f_test(self, model: WorkingModel, x: np.ndarray, is_binary: bool) -> tuple[float, float]:
        """Test whether the slopes of x, [columns, rows], differ between the clusters. Return the p-value and F.

        This is Gram-Schmidt within every cluster at once. Each regressor in turn is taken out of the residuals and of
        the regressors after it: first the cluster's level, and then each column of x.
        """
        clusters = self._clusters
        root_weights = model.root_weights
        (residuals, *columns), residual_freedom = self._without_other_groupings(
            model, [model.residuals, *(x * root_weights)]
        )
        negligible = 1e-9 * np.bincount(clusters, root_weights * root_weights) + 1e-300
        regressors = [root_weights, *columns]
        between_squares = 0.0
        between_freedom = 0
        for step in range(len(regressors)):
            regressor = regressors[step]
            # These have an entry for each cluster.
            squares = np.bincount(clusters, regressor * regressor)
            has_slope = squares > negligible
            divisor = np.where(has_slope, squares, 1)
            products = np.bincount(clusters, regressor * residuals)
            slopes = has_slope * products / divisor

            # The sum of squares that the clusters' own slopes explain, beyond one slope for all.
            if step > 0 and has_slope.any():
                between_squares = between_squares + slopes @ products - products.sum() ** 2 / squares.sum()
                between_freedom += has_slope.sum() - 1

            residuals = residuals - regressor * slopes[clusters]
            residual_freedom -= has_slope.sum()
            for later in range(step + 1, len(regressors)):
                later_slopes = has_slope * np.bincount(clusters, regressor * regressors[later]) / divisor
                regressors[later] = regressors[later] - regressor * later_slopes[clusters]

        if between_freedom < 2 or residual_freedom < MIN_RESIDUAL_FREEDOM:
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


def _clustered(plans: Sequence[EquationPlan], stated: Stated) -> list[EquationPlan]:
    return [plan for plan in plans if plan.flexible and plan.formula.varying and stated.cluster]


def with_covariate_means(
    plans: Sequence[EquationPlan], stated: Stated, roles: Roles, table: Table, sampling: Sampling
) -> tuple[list[EquationPlan], list[str]]:
    """A covariate whose slope differs between clusters gets its mean, in every equation. Also say why."""
    clustered = _clustered(plans, stated)
    # Each term keeps its least p-value, over the equations.
    strongest: dict[str, TestedTerm] = {}
    if roles.covariates:
        for plan in clustered:
            tests = ClusterTests(Sample(plan, table, sampling), str(roles.cluster))
            for test in tests.means(roles.covariates):
                strongest[test.term] = min(test, strongest.get(test.term, test), key=_BY_P_VALUE)
    significant = [test for test in strongest.values() if test.p_value < SIGNIFICANCE / len(strongest)]
    taken = sorted(significant, key=_BY_P_VALUE)[: sampling.cluster_count // CLUSTERS_A_MEAN]

    changed = {}
    for plan in clustered:
        terms = [test.term for test in taken if test.column in plan.formula.row_level_columns]
        text = " + ".join([plan.formula.text, *terms])
        changed[plan.column] = replace(plan, formula=parse_formula(text, plan.column, table.resolve))
    reasons = [f"{test.term} (its slope differs between clusters, {p_words(test.p_value)})" for test in taken]
    return [changed.get(plan.column, plan) for plan in plans], reasons


def with_slopes(
    sample: Sample, stated: Stated, roles: Roles, plans: Iterable[EquationPlan]
) -> tuple[EquationPlan, list[str]]:
    """Let the slopes of the treatment and the mediators vary, where the clusters can show it. Also say why.

    If a mediator's slope varies in one of the `plans`, so does the treatment's slope on that mediator. Their covariance
    is part of the indirect effect, and can be large where the second one's variance is too small to be seen.
    """
    plan = sample.plan
    if not _clustered([plan], stated):
        return plan, []
    tests = ClusterTests(sample, str(roles.cluster)).slopes([roles.treatment, *roles.modelled])
    varying_terms = (term for other in plans for effects in other.formula.varying for term in effects.terms)
    has_varying_effect = any(plan.column in columns_of(*term) for term in varying_terms)
    min_f_ratio = 1 + MIN_EXCESS_VARIANCE * min(sample.sampling.cluster_count / CLUSTERS_FOR_FULL_EXCESS, 1)

    taken: list[TestedTerm] = []
    why = {}
    for test in sorted(tests, key=_BY_P_VALUE):
        if test.width + sum(earlier.width for earlier in taken) > MAX_VARYING_SLOPES:
            continue
        if test.p_value < VARYING_SLOPE_LEVEL or test.f_ratio > min_f_ratio:
            taken.append(test)
            why[test.column] = f"seen in {plan.column}, {p_words(test.p_value)}"
        elif has_varying_effect and test.column == roles.treatment:
            taken.append(test)
            why[test.column] = f"in {plan.column}, whose own slope varies"

    taken.sort(key=lambda test: plan.formula.row_level_columns.index(test.column))
    cluster = quote(str(stated.cluster))
    before, _, after = plan.formula.text.rpartition(f"(1 | {cluster})")
    effects = " + ".join(["1", *(test.term for test in taken)])
    text = f"{before}({effects} | {cluster}){after}"
    reasons = [f"a slope of {test.column} for each {roles.cluster} ({why[test.column]})" for test in taken]
    return replace(plan, formula=parse_formula(text, plan.column, sample.whole.resolve)), reasons

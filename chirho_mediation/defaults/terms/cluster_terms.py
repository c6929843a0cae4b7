"""Terms for what a whole cluster has in common: its mean of a covariate, and its size."""

from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.equations.cluster_means import (
    can_take_mean,
    mean_call,
    weighted_means_apply,
)
from chirho_mediation.defaults.terms.additions import Addition, by_level, written_factor
from chirho_mediation.defaults.terms.candidates import SIGNIFICANCE
from chirho_mediation.defaults.terms.columns import Columns
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.defaults.terms.working_model import WorkingModel
from chirho_mediation.model.analysis import Analysis, Restraint
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.study.clusters import SIZE, cluster_means
from chirho_mediation.study.formula.terms import columns_of, is_plain_mean, spell

CLUSTERS_A_TERM = 8  # each term that is added needs this many clusters


class TestedTerm(NamedTuple):
    term: str  # as a formula writes it
    column: str  # that an equation must read, to take the term
    p_value: float


_BY_P_VALUE = attrgetter("p_value")


class ClusterTests:
    def __init__(self, sample: Sample, cluster: str) -> None:
        self.sample = sample
        self.cluster = cluster
        self.formula = sample.plan.formula
        self.levels = by_level(self.formula)
        self.columns = Columns(sample.whole, sample.rows)
        self.models = []
        if sample.is_usable and sample.sampling.clusters is not None:
            self.clusters = sample.sampling.clusters
            _, self.x = sample.design(self.formula)
            self.models = sample.models(self.x)

    def means(self, names: Sequence[str]) -> Iterator[TestedTerm]:
        """Test each column's cluster mean, where the formula lacks it."""
        has_mean = columns_of(*filter(is_plain_mean, self.formula.means))
        for name in names:
            if not self.models or name not in self.formula.row_level_columns or name in has_mean:
                continue
            call = mean_call(name, name in self.levels)
            if can_take_mean(call, self.sample.whole, self.cluster):
                means = np.array([cluster_means(x, self.clusters) for x in self._coded(name)])
                yield TestedTerm(spell(call), name, _p_value(self.models, means))

    def sizes(self, sizes: np.ndarray, causes: Sequence[str]) -> Iterator[TestedTerm]:
        """Test whether the response, or a cause's slope, goes with the size of each row's cluster, [rows]."""
        sizes = sizes[self.sample.rows]
        if not (self.models and np.ptp(sizes)):
            return
        standardised = (sizes - sizes.mean())[None] / sizes.std()
        yield TestedTerm(SIZE, "", _p_value(self.models, standardised))
        with_size = self.sample.models(np.vstack([self.x, standardised]))
        for name in causes:
            if with_size and name in self.formula.row_level_columns:
                term = f"{written_factor(name, self.levels)}:{SIZE}"
                yield TestedTerm(term, name, _p_value(with_size, self._coded(name) * standardised))

    def _coded(self, name: str) -> np.ndarray:
        return self.columns(Addition((name,)), self.levels)


def _p_value(models: Sequence[WorkingModel], columns: np.ndarray) -> float:
    return float(min(model.test(columns[None]).p_value[0] for model in models) * len(models))


def with_cluster_terms(analysis: Analysis) -> tuple[list[EquationPlan], list[str]]:
    """What one default equation shows to matter goes to them all. Also say why."""
    roles = analysis.roles
    sampling = analysis.study.sampling
    plans = list(analysis.equations)
    is_weighted = analysis.study.is_weighted
    if not analysis.stated.cluster or sampling.clusters is None or analysis.restraint >= Restraint.PLAIN:
        return plans, []
    if is_weighted and not weighted_means_apply(analysis):
        return plans, []
    clustered = [plan for plan in plans if plan.flexible and not plan.per_cluster]
    tests = [ClusterTests(Sample(plan, analysis.table, sampling), str(roles.cluster)) for plan in clustered]

    covariates = () if analysis.study.lags else roles.covariates
    means = _significant([test for of_plan in tests for test in of_plan.means(covariates)])
    # Weighted rows are pooled, so each counts alike already. Cluster effects make the clusters count nearly alike.
    sizes = np.bincount(sampling.clusters)[sampling.clusters]
    causes = [roles.treatment, *roles.modelled]
    by_size = (
        [] if is_weighted else _significant([t for of_plan in tests for t in of_plan.sizes(sizes, causes)])
    )
    taken = sorted([*means, *by_size], key=_BY_P_VALUE)[: sampling.cluster_count // CLUSTERS_A_TERM]

    for plan in clustered:
        terms = [test.term for test in taken if test.column in ("", *plan.formula.row_level_columns)]
        if any(term.endswith(SIZE) for term in terms):
            terms.insert(0, SIZE)
        plans[plans.index(plan)] = plan.with_terms(dict.fromkeys(terms), analysis.table)
    return plans, [_reason(test, test in means, str(roles.cluster)) for test in taken]


def _significant(tests: Sequence[TestedTerm]) -> list[TestedTerm]:
    """Each term counts by its least p-value over the equations, with Bonferroni's correction for the terms."""
    strongest = {test.term: test for test in sorted(tests, key=_BY_P_VALUE, reverse=True)}
    return [test for test in strongest.values() if test.p_value < SIGNIFICANCE / len(strongest)]


def _reason(test: TestedTerm, is_mean: bool, cluster: str) -> str:
    if is_mean:
        return f"{test.term} (its slope differs between clusters, {p_words(test.p_value)})"
    size = f"the number of rows in each {cluster}"
    return (
        f"{test.column} x {size} ({p_words(test.p_value)})"
        if test.column
        else f"{size} ({p_words(test.p_value)})"
    )

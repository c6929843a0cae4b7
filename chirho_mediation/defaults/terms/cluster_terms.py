"""What the clusters show: slopes that differ between and within them, and slopes that vary from one to the next."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.special import fdtrc

from chirho_mediation.defaults.equations.cluster_means import can_take_mean, mean_call
from chirho_mediation.defaults.terms.additions import Addition, Columns, by_level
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

USUAL = 0.05
CLUSTERS_A_MEAN = 8
CLEAR = 0.01  # the p-value of a slope that varies
# Or its variance exceeds what noise would give by this share: by less with under 30 clusters, which seldom show it.
EXCESS, ENOUGH_CLUSTERS = 0.25, 30
MIN_FREEDOM = 10
ROWS_UNDER_A_LINK = 4  # in the average cluster; with fewer, slopes cannot be told from intercepts
MAX_SLOPES = 4  # columns, in one equation


class Finding(NamedTuple):
    term: str
    column: str
    p_value: float
    ratio: float = 0.0
    width: int = 1


class ClusterTests:
    def __init__(self, sample: Sample, cluster: str) -> None:
        self.sample, self.cluster, self.formula = sample, cluster, sample.plan.formula
        self.levels, self.columns = by_level(self.formula), Columns(sample.whole, sample.rows)
        usable = sample.is_usable and sample.sampling.clusters is not None
        self.x = sample.design(self.formula)[1] if usable else np.zeros(0)
        self.responses = [r for r in sample.responses if r.most_columns > len(self.x)] if usable else []

    def means(self, names: Sequence[str]) -> Iterator[Finding]:
        """Test each column's cluster mean, where the formula lacks it."""
        held = columns_of(*self.formula.means)
        models = [WorkingModel(response, self.x, self.sample.sampling) for response in self.responses]
        for name in (
            name for name in names if models and name in self.formula.own_columns and name not in held
        ):
            if can_take_mean(call := mean_call(name, name in self.levels), self.sample.whole, self.cluster):
                group = np.array([[cluster_means(x, self._index) for x in self._coded(name)]])
                p_value = min(model.p_values(group)[0] for model in models) * len(models)
                yield Finding(spell(call), name, float(p_value))

    def slopes(self, names: Sequence[str]) -> Iterator[Finding]:
        """An F test of each cluster's own slope against one for all, where the formula has one for all."""
        groupings = self.sample.sampling.groupings
        inner = (each for each in self.formula.varying if is_nested(groupings[each.grouping], self._index))
        varying = (term for each in inner for term in each.terms)
        held = columns_of(*(factor for term in varying for factor in term))
        models = [
            (with_intercepts(response, self.x, self.sample.sampling, self._index), response.is_binary)
            for response in self.responses
            if response.link == "identity"
            or self.sample.count >= ROWS_UNDER_A_LINK * len(np.unique(self._index))
        ]
        for name in (
            name for name in names if models and name in self.formula.own_columns and name not in held
        ):
            x = self._coded(name)
            p_value, ratio = min(self._spread(model, x, is_binary) for model, is_binary in models)
            yield Finding(
                f"C({quote(name)})" if name in self.levels else quote(name), name, p_value, ratio, len(x)
            )

    @property
    def _index(self) -> np.ndarray:
        return self.sample.sampling.clusters_of(np.arange(self.sample.count))

    def _coded(self, name: str) -> np.ndarray:
        return self.columns(Addition((name,)), self.levels)

    def _spread(self, model: WorkingModel, x: np.ndarray, is_binary: bool) -> tuple[float, float]:
        index, weights = self._index, model.root_weights
        left = [model.residuals, *(x * weights)]
        own, among, freedom, rest = 0.0, 0, np.count_nonzero(weights) - len(model.basis), weights
        for other in (each for each in self.sample.sampling.groupings.values() if not is_nested(index, each)):
            # The levels of an inner or a crossed grouping go first.
            total = np.bincount(other, weights * weights) + 1e-300
            left = [each - weights * (np.bincount(other, weights * each) / total)[other] for each in left]
            freedom -= len(np.unique(other)) - (len(np.unique(index)) if is_nested(other, index) else 1)
        for step in range(len(x) + 1):  # take out each cluster's level, and then each of its slopes
            size = np.bincount(index, rest * rest)
            seen = size > 1e-9 * np.bincount(index, weights * weights) + 1e-300
            sums = [np.bincount(index, rest * each) for each in left]
            slopes = [seen * each / np.where(seen, size, 1) for each in sums]
            if step and seen.any():
                own, among = (
                    own + slopes[0] @ sums[0] - sums[0].sum() ** 2 / size.sum(),
                    among + seen.sum() - 1,
                )
            left, freedom = (
                [each - rest * slope[index] for each, slope in zip(left, slopes, strict=True)],
                freedom - seen.sum(),
            )
            rest = left.pop(1) if len(left) > 1 else rest
        if among < 2 or freedom < MIN_FREEDOM:
            return 1.0, 0.0
        ratio = own / among / (1.0 if is_binary else left[0] @ left[0] / freedom + 1e-300)
        return float(fdtrc(among, freedom, ratio)), float(ratio)


def _clustered(plans: Sequence[EquationPlan], stated: Stated) -> list[EquationPlan]:
    return [plan for plan in plans if plan.flexible and plan.formula.varying and stated.cluster]


def with_covariate_means(
    plans: Sequence[EquationPlan], stated: Stated, roles: Roles, table: Table, sampling: Sampling
) -> tuple[list[EquationPlan], list[str]]:
    """A covariate whose slope differs between clusters gets its mean, in every equation. Also say why."""
    tested, found = _clustered(plans, stated), dict[str, Finding]()
    for plan in tested if roles.covariates else ():
        for test in ClusterTests(Sample(plan, table, sampling), str(roles.cluster)).means(roles.covariates):
            found[test.term] = min(test, found.get(test.term, test), key=lambda each: each.p_value)
    taken = sorted(
        (test for test in found.values() if test.p_value < USUAL / len(found)), key=lambda each: each.p_value
    )
    taken, changed = taken[: sampling.cluster_count // CLUSTERS_A_MEAN], {}
    for plan in tested:
        text = " + ".join(
            [plan.formula.text, *(test.term for test in taken if test.column in plan.formula.own_columns)]
        )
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
    plan, taken = sample.plan, list[Finding]()
    if not _clustered([plan], stated):
        return plan, []
    tests = ClusterTests(sample, str(roles.cluster)).slopes([roles.treatment, *roles.modelled])
    varying = (term for other in plans for part in other.formula.varying for term in part.terms)
    needed = roles.treatment if any(plan.column in columns_of(*term) for term in varying) else None
    why = {}
    for test in sorted(tests, key=lambda each: each.p_value):
        is_shown = test.p_value < CLEAR or test.ratio > 1 + EXCESS * min(
            sample.sampling.cluster_count / ENOUGH_CLUSTERS, 1
        )
        if (is_shown or test.column == needed) and sum(each.width for each in (*taken, test)) <= MAX_SLOPES:
            taken.append(test)
            seen = f"seen in {plan.column}, {p_words(test.p_value)}"
            why[test.column] = seen if is_shown else f"in {plan.column}, whose own slope varies"
    taken.sort(key=lambda test: plan.formula.own_columns.index(test.column))
    cluster = quote(str(stated.cluster))
    before, _, after = plan.formula.text.rpartition(f"(1 | {cluster})")
    text = f"{before}({' + '.join(['1', *(test.term for test in taken)])} | {cluster}){after}"
    reasons = [f"a slope of {t.column} for each {roles.cluster} ({why[t.column]})" for t in taken]
    return replace(plan, formula=parse_formula(text, plan.column, sample.whole.resolve)), reasons

"""Terms for clusters that a written formula lacks."""

from collections.abc import Iterable

from chirho_mediation.defaults.terms.cluster_terms import ClusterTests, TestedTerm
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note

CLUSTER_FALSE_ALARMS = 0.005  # for each kind of test, in one equation


def cluster_notes(fit: Fit) -> list[Note]:
    roles = fit.roles
    if roles.cluster is None or fit.study.is_weighted or not fit.model.regressions:
        return []
    causes = [roles.treatment, *roles.modelled]
    notes = []
    for plan in fit.analysis.equations:
        if plan.flexible or not plan.formula.varying:
            continue
        tests = ClusterTests(Sample(plan, fit.table, fit.sampling), roles.cluster)
        means = _significant(tests.means(causes))
        slopes = _significant(tests.slopes(causes))
        if means:
            message = (
                f"In the formula for {plan.column}, the slope within each {roles.cluster} differs from "
                f"that between them for {_columns_in_words(means)}. Add {' + '.join(test.term for test in means)}."
            )
            notes.append(Note("within_between", message))
        if slopes:
            message = (
                f"In the formula for {plan.column}, the slope of {_columns_in_words(slopes)} "
                f"varies by {roles.cluster}, so the intervals are too narrow. Add "
                f"{' + '.join(test.term for test in slopes)} before the bar of its cluster effects."
            )
            notes.append(Note("varying_slopes", message))
    return notes


def _significant(tests: Iterable[TestedTerm]) -> list[TestedTerm]:
    """Keep the tests that are significant after Bonferroni's correction."""
    tests = list(tests)
    return [test for test in tests if test.p_value * len(tests) < CLUSTER_FALSE_ALARMS]


def _columns_in_words(tests: Iterable[TestedTerm]) -> str:
    return listing(f"{test.column} ({p_words(test.p_value)})" for test in tests)

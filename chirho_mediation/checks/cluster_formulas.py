"""Terms for clusters that a written formula lacks."""

from collections.abc import Iterable, Sequence

from chirho_mediation.defaults.terms.cluster_terms import ClusterTests, TestedTerm
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.defaults.terms.varying_slopes import SlopeTests, TestedSlope
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.notes import Note
from chirho_mediation.study.sampling import Sampling

CLUSTER_FALSE_ALARMS = 0.005  # for each kind of test, in one equation


def cluster_notes(fit: Fit) -> list[Note]:
    roles = fit.roles
    if roles.cluster is None or not fit.model.regressions:
        return []
    if fit.study.is_weighted:
        return _covarying_slope_notes(fit)
    causes = [roles.treatment, *roles.modelled]
    notes = []
    for plan in fit.analysis.equations:
        if plan.flexible or not plan.formula.varying:
            continue
        sample = Sample(plan, fit.table, fit.sampling)
        means = _significant(
            ClusterTests(sample, roles.cluster).means(_could_take_means(fit, plan.column, causes))
        )
        slopes = _significant(SlopeTests(sample, roles.covariates)([*causes, *roles.covariates]))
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


def _covarying_slope_notes(fit: Fit) -> list[Note]:
    """A weighted study has no cluster effects, so only its intervals allow for slopes that vary."""
    roles = fit.roles
    *earlier, outcome = fit.analysis.equations
    unweighted = Sampling(clusters=fit.sampling.clusters)

    def varying(plan: EquationPlan, names: Sequence[str]) -> list[str]:
        tests = SlopeTests(Sample(plan, fit.table, unweighted), roles.covariates)
        return [test.column for test in _significant(tests(names))]

    in_outcome = varying(outcome, roles.mediators)
    in_both = [
        plan.column for plan in earlier if plan.column in in_outcome and varying(plan, [roles.treatment])
    ]
    if not in_both:
        return []
    message = (
        f"Both slopes on the path through {listing(in_both)} vary by {roles.cluster}. Their covariance is part of the "
        "indirect effect, which a fit with weights or strata leaves out. Compare it with a fit without them."
    )
    return [Note("varying_slopes", message)]


def _could_take_means(fit: Fit, response: str, causes: Sequence[str]) -> list[str]:
    """Beside lags no mean belongs. And a mean goes with a mediator's own slopes, which may go with the response's."""
    if fit.study.lags:
        return []
    equations = {name: node.equation for name, node in fit.model.regressions.items()}
    with_related_slopes = {
        name
        for name, equation in equations.items()
        for terms in equation.varying
        if terms.node in equations[response].cluster_nodes
        and set(terms.design.columns) & set(fit.roles.covariates)
    }
    return [name for name in causes if name not in with_related_slopes]


def _significant(tests: Iterable[TestedTerm | TestedSlope]) -> list[TestedTerm | TestedSlope]:
    """Keep the tests that are significant after Bonferroni's correction."""
    tests = list(tests)
    return [test for test in tests if test.p_value * len(tests) < CLUSTER_FALSE_ALARMS]


def _columns_in_words(tests: Iterable[TestedTerm | TestedSlope]) -> str:
    return listing(f"{test.column} ({p_words(test.p_value)})" for test in tests)

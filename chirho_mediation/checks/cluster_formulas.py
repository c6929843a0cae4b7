"""Terms for clusters that a written formula lacks."""

from chirho_mediation.defaults.terms.cluster_terms import ClusterTests
from chirho_mediation.defaults.terms.sample import Sample
from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note

FALSE_ALARMS = 0.005  # for each kind of test, in one equation


def cluster_notes(fit: Fit) -> list[Note]:
    roles, notes = fit.roles, []
    if roles.cluster is None or fit.study.is_weighted or not fit.model.regressions:
        return []
    causes = [roles.treatment, *roles.modelled]
    for plan in (plan for plan in fit.analysis.equations if not plan.flexible and plan.formula.varying):
        tests = ClusterTests(Sample(plan, fit.table, fit.sampling), roles.cluster)
        means, slopes = list(tests.means(causes)), list(tests.slopes(causes))
        if clear := [test for test in means if test.p_value * len(means) < FALSE_ALARMS]:
            message = (
                f"In the formula for {plan.column}, the slope within each {roles.cluster} differs from "
                "that between them for "
                f"{listing(f'{test.column} ({p_words(test.p_value)})' for test in clear)}. Add "
                f"{' + '.join(test.term for test in clear)}."
            )
            notes.append(Note("within_between", message))
        if clear := [test for test in slopes if test.p_value * len(slopes) < FALSE_ALARMS]:
            message = (
                f"In the formula for {plan.column}, the slope of "
                f"{listing(f'{test.column} ({p_words(test.p_value)})' for test in clear)} "
                f"varies by {roles.cluster}, so the intervals are too narrow. Add "
                f"{' + '.join(test.term for test in clear)} before the bar of its cluster effects."
            )
            notes.append(Note("varying_slopes", message))
    return notes

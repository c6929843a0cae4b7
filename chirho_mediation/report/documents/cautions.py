"""What a reader of the report must know of the notes. The notes themselves, with their advice, are for the author."""

from collections.abc import Sequence

from chirho_mediation.defaults.terms.search import p_words
from chirho_mediation.notes import Note
from chirho_mediation.report.model_check import ModelCheck
from chirho_mediation.report.phrases import MAX_LISTED, Phrases

_MISFIT = "Residual tests suggested that a model lacks a term that would change the estimates."
_BY_CODE = {
    "among_selected": "The effects are those among the people who were selected into the data.",
    "arm_means": "The fitted models did not reproduce the observed means in every group.",
    "covariate_unused": "Not every model adjusted for every covariate.",
    "curvature": _MISFIT,
    "interaction": _MISFIT,
    "extrapolation": "Some estimates concern values outside the observed range, and rest on the form of the models.",
    "extreme_weights": "Some weights were extreme, so the intervals may be too narrow.",
    "few_draws": "The draws were few, so the intervals may be too narrow.",
    "graph_contradicted": "The data contradicted an independence that the causal graph implies.",
    "invalid_instrument": "The data contradicted the instrumental inequality.",
    "lone_units": "Some strata had one sampling unit, which was compared with the mean of all units.",
    "mediator_may_be_late": "A mediator's gaps went closely with the outcome, which it was assumed to precede.",
    "mediator_unused": "The models allowed no effect through some mediators.",
    "no_moderation_terms": "The models held some paths equal between the groups that were compared.",
    "not_determined": "Some estimates were not determined by the data, and are not given.",
    "poor_overlap": "The groups overlapped poorly in their covariates, so part of the comparison is an extrapolation.",
    "residual_pattern": "The residuals of a model showed a pattern that none of its terms explained.",
    "rows_dropped": "The estimates describe the observations that were analysed, who may differ from those left out.",
    "terms_given_up": "Some terms that the data suggested could not be fitted, and were left out.",
    "varying_slopes": "Some slopes appeared to vary between clusters, which the models did not allow for.",
    "weak_instrument": "The instrument was weak, so the estimate may lean towards the confounded association.",
    "within_between": "Some slopes differed within and between clusters, which the models did not allow for.",
}
_LACK_OF_FIT = (
    "arm_means",
    "curvature",
    "interaction",
    "residual_pattern",
    "varying_slopes",
    "within_between",
)


def cautions(phrases: Phrases, notes: Sequence[Note], checked: ModelCheck) -> list[str]:
    from_notes = dict.fromkeys(_BY_CODE[note.code] for note in notes if note.code in _BY_CODE)
    return [*_goodness_of_fit(phrases, notes, checked), *from_notes]


def _goodness_of_fit(phrases: Phrases, notes: Sequence[Note], checked: ModelCheck) -> list[str]:
    failed = dict.fromkeys(finding.equation for finding in checked.findings if finding.fails)
    departures = [finding for finding in checked.departures if finding.equation not in failed]
    sentences = []
    if failed:
        names = phrases.names(failed, MAX_LISTED)
        sentences.append(f"Model checks showed some lack of fit for {names} (see the supplement).")
    if departures:
        names = phrases.names(dict.fromkeys(finding.equation for finding in departures), MAX_LISTED)
        p_value = p_words(min(finding.p_value for finding in departures))
        sentences.append(
            f"Residual tests detected a departure from the model for {names} ({p_value}; see the supplement)."
        )
    if checked.findings and not sentences and not any(note.code in _LACK_OF_FIT for note in notes):
        has_predictive = any(finding.check.startswith("predictive") for finding in checked.findings)
        checks = "Residual tests and posterior predictive checks" if has_predictive else "Residual tests"
        sentences.append(f"{checks} showed no lack of fit.")
    return sentences

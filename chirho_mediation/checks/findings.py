"""The checks that every fit gets, as its notes."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from chirho_mediation.checks.cluster_formulas import cluster_notes
from chirho_mediation.checks.departures import departure_notes
from chirho_mediation.checks.overlap import overlap_notes
from chirho_mediation.checks.residuals import noise_notes
from chirho_mediation.checks.survival import hazard_notes
from chirho_mediation.effects.effect import Effect
from chirho_mediation.inference.fit import Fit
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.question import is_plan

_QUESTION_NOTE_CODES = ("poor_overlap", "curvature", "interaction")


def with_model_checks(fit: Fit) -> Fit:
    """Add the notes of the checks that do not depend on the question."""
    if not fit.has_equations or fit.roles.pooled:
        return fit
    return fit.with_findings([*cluster_notes(fit), *hazard_notes(fit), *noise_notes(fit)])


def with_question_checks(fit: Fit, contrasts: Sequence[Arms], effects: Iterable[Effect]) -> Fit:
    """Add the notes of the checks that depend on what is compared, in place of those of an earlier question."""
    if not fit.has_equations:
        return fit
    question = fit.analysis.question
    notes = [] if is_plan(question) else overlap_notes(fit, contrasts)
    notes += departure_notes(fit, question, effects)
    kept = [note for note in fit.findings if note.code not in _QUESTION_NOTE_CODES]
    return replace(fit, findings=(*kept, *notes))

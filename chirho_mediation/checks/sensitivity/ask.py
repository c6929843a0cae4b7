"""A question's effects, with the sensitivity analyses that it asks for."""

from chirho_mediation.checks.sensitivity.missing_shift import shift_effects, shifted_columns
from chirho_mediation.checks.sensitivity.reliability import reliability_effects, stated_reliabilities
from chirho_mediation.checks.sensitivity.rho import rho_effects, rho_mediator
from chirho_mediation.effects.answer import Answer, caveat_notes
from chirho_mediation.effects.keys import TIPPING_POINTS
from chirho_mediation.effects.query import Outline, Query
from chirho_mediation.estimators.answer import answer
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.chunks import within_memory
from chirho_mediation.study.question import Question


def check_question(outline: Outline, question: Question) -> None:
    """Make every refusal that needs no posterior."""
    Query(outline, question)
    if question.rho or question.rho_prior:
        rho_mediator(outline, question)
    if question.reliability:
        stated_reliabilities(outline, question)
    if question.missing_shift:
        shifted_columns(outline, question)


def ask(fit: Fit, question: Question) -> Answer:
    return within_memory(lambda: _with_sensitivity(fit, answer(fit, question)))


def _with_sensitivity(fit: Fit, plain: Answer) -> Answer:
    question = plain.question
    answered = plain
    if question.rho or question.rho_prior:
        effects, notes = rho_effects(fit, plain)
        tipping_points = [effect for effect in effects if effect.key.name in TIPPING_POINTS]
        answered = answered.with_effects(effects, [*notes, *caveat_notes(tipping_points)])
    if question.reliability:
        answered = answered.with_effects(reliability_effects(fit, question))
    if question.missing_shift:
        answered = answered.with_effects(*shift_effects(fit, question, list(plain.effects.values())))
    return answered

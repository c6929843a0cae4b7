"""A question's effects, with the sensitivity analyses that it asks for."""

from dataclasses import replace

from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.chunks import within_memory
from chirho_mediation.sensitivity.reliability import reliability_effects
from chirho_mediation.sensitivity.rho import rho_effects
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.answer import Answer, answer, caveat_notes


def ask(fit: Fit, question: Question) -> Answer:
    return within_memory(lambda: _ask(fit, question))


def _ask(fit: Fit, question: Question) -> Answer:
    found = answer(fit, question)
    effects, notes = rho_effects(fit, question) if question.rho or question.rho_prior else ([], [])
    effects += reliability_effects(fit, question) if question.reliability else []
    notes += caveat_notes([effect for effect in effects if effect.key.startswith(("rho_", "r2_"))])
    return replace(
        found,
        effects=found.effects | {effect.key: effect for effect in effects},
        notes=(*found.notes, *notes),
    )

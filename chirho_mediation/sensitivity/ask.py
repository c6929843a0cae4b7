"""A question's effects, with the sensitivity analyses that it asks for."""

from dataclasses import replace

from chirho_mediation.equations.plan import plan_equations
from chirho_mediation.equations.side_by_side import needs_chain
from chirho_mediation.fitting import refit
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.chunks import within_memory
from chirho_mediation.selection.asked import allows_family, named_groups
from chirho_mediation.sensitivity.missing_shift import shift_effects, shifted_columns
from chirho_mediation.sensitivity.reliability import reliability_effects, stated_reliabilities
from chirho_mediation.sensitivity.rho import rho_effects, rho_mediator
from chirho_mediation.sparse import pool
from chirho_mediation.spec.contrast import with_question
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.answer import Answer, answer, caveat_notes
from chirho_mediation.worlds.from_means import answer_from_means
from chirho_mediation.worlds.keys import TIPPING_POINTS
from chirho_mediation.worlds.query import Outline, Query


def check_question(outline: Outline, question: Question) -> None:
    """Make every refusal that needs no posterior."""
    Query(outline, question)
    if question.rho or question.rho_prior:
        rho_mediator(outline, question)
    if question.reliability:
        stated_reliabilities(outline, question)
    if question.missing_shift:
        shifted_columns(outline, question)


def fit_for(fit: Fit, question: Question) -> Fit:
    """Refit default equations if the question would have changed them: by a group, a family or an order."""
    options, roles, table = fit.options, fit.roles, fit.table
    if roles.pooled:
        pool.check_question(question)
        return fit
    plans = plan_equations(options, roles, table) if fit.model.regressions and options.flexible else ()
    equations = (fit.model.regressions[plan.column].equation for plan in plans if plan.default_family)
    scales_suit = all(
        allows_family(question, table, e.name, e.family, e.origin) for e in equations if e.link == "log"
    )
    wanted, fitted = (named_groups(asked, roles, table) for asked in (question, options))
    terms_suit = not any(plan.flexible for plan in plans) or (scales_suit and wanted.within(fitted))
    if (
        terms_suit
        and _formulas_suit(fit, question)
        and not (roles.side_by_side and needs_chain(question, roles))
    ):
        return fit
    other = refit(fit, with_question(options, question, table))
    own = ("terms_added", "arm_means", "subpopulation")
    notes = (
        *(note for note in fit.notes if note.code not in own),
        *(note for note in other.notes if note.code in own),
    )
    return replace(other, notes=notes)


def _formulas_suit(fit: Fit, question: Question) -> bool:
    """A moderator brings products, and a shift takes a treatment of a few whole numbers as a line."""
    if not (fit.model.regressions and (question.moderator or question.shift)):
        return True
    asked = fit.options.model_copy(update=dict(question.question()))
    before, after = (
        [plan.formula.text for plan in plan_equations(options, fit.roles, fit.table)]
        for options in (fit.options, asked)
    )
    return before == after


def ask(fit: Fit, question: Question) -> Answer:
    if fit.has_means:
        return answer_from_means(fit, question)
    return within_memory(lambda: _ask(fit, question))


def _ask(fit: Fit, question: Question) -> Answer:
    found = answer(fit, question)
    effects, notes = rho_effects(fit, question) if question.rho or question.rho_prior else ([], [])
    effects += reliability_effects(fit, question) if question.reliability else []
    notes += caveat_notes([effect for effect in effects if effect.key.name in TIPPING_POINTS])
    if question.missing_shift:
        shifted, about_shifts = shift_effects(fit, question, list(found.effects.values()))
        effects += shifted
        notes += about_shifts
    return replace(
        found,
        effects=found.effects | {str(effect.key): effect for effect in effects},
        notes=(*found.notes, *notes),
    )

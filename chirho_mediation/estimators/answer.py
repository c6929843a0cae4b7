"""Fitting an analysis with its estimator, and answering a question from the fit."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch

from chirho_mediation.effects.answer import Answer, caveat_notes, question_notes
from chirho_mediation.effects.comparisons import SAME_EFFECT
from chirho_mediation.effects.effect import Effect, by_key
from chirho_mediation.effects.from_means import Fitted, effects_of
from chirho_mediation.effects.moderation import moderator_curves
from chirho_mediation.effects.query import Outline, Query
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.standardize import sd_of
from chirho_mediation.effects.summary import Effects, Precision
from chirho_mediation.errors import FitError
from chirho_mediation.estimators.estimator import Check, Estimator
from chirho_mediation.estimators.multiply_robust.estimators import MultiplyRobust, Network
from chirho_mediation.estimators.sparse.estimator import Sparse
from chirho_mediation.estimators.structural.estimators import Equations, Module
from chirho_mediation.estimators.support import refuse_unsupported
from chirho_mediation.estimators.total.by_formula import ByFormula
from chirho_mediation.estimators.total.by_instrument import ByInstrument
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.chunks import within_memory
from chirho_mediation.notes import far_value_advice
from chirho_mediation.study.question import Question

ESTIMATORS: dict[str, Estimator] = {
    estimator.name: estimator
    for estimator in (
        Equations(),
        Module(),
        Network(),
        MultiplyRobust(),
        Sparse(),
        ByInstrument(),
        ByFormula(),
    )
}


def estimator_of(analysis: Analysis) -> Estimator:
    return ESTIMATORS[analysis.settings.estimator]


def require(analysis: Analysis, feature: str) -> None:
    """Refuse one more feature, such as a method of the result, if the analysis cannot take it."""
    refuse_unsupported(estimator_of(analysis), analysis.features | {feature}, analysis.features)


def fit_analysis(analysis: Analysis, check: Check = lambda outline: None) -> Fit:
    with isolated():
        try:
            return within_memory(lambda: estimator_of(analysis).fit(analysis, check))
        except torch.linalg.LinAlgError as error:
            raise FitError(_with_cause("the equations are numerically singular", analysis)) from error
        except FitError as error:
            raise FitError(_with_cause(str(error), analysis)) from None


def _with_cause(failure: str, analysis: Analysis) -> str:
    far_value = far_value_advice(analysis.study.notes)
    if far_value and far_value not in failure:
        return f"{far_value}. With it, {failure}"
    return failure


def answer(fit: Fit, question: Question, readouts: Sequence[Readout] = ()) -> Answer:
    """`readouts` replace those that the question implies."""
    estimator = estimator_of(fit.analysis)
    query = Query(Outline.of(fit), question)
    readouts = readouts or query.readouts
    fitted = _fitted(fit, question)
    effects, means = effects_of(query, fitted, readouts)
    plain = Answer(
        question=question,
        contrasts=tuple(query.contrasts),
        readouts=tuple(readouts),
        effects=by_key(_on_its_scale(effect, question.scale) for effect in effects),
        notes=tuple(question_notes(query, len(fit.posterior))),
        means=by_key(mean.of_analysis() for mean in means),
        curves=moderator_curves(query, fitted, readouts),
    )
    complete = estimator.completed(fit, plain)
    # A moderator is often meant to move only some paths.
    noteworthy = [
        e for e in complete.effects.values() if not (question.moderator and e.caveat == SAME_EFFECT)
    ]
    return complete.with_effects((), caveat_notes(noteworthy))


def _fitted(fit: Fit, question: Question) -> Fitted:
    estimator = estimator_of(fit.analysis)
    return Fitted(
        precision=Precision.of_one(question.level, fit.posterior.effective, fit.pooled_imputations),
        world_means=partial(estimator.world_means, fit),
        sd_of=partial(sd_of, fit),
        shows_means=estimator.identifies_means,
    )


def _on_its_scale(effects: Effects, scale: str) -> Effect:
    effect = effects.of_analysis()
    if (effect.is_ratio or effect.is_excess) and not np.isfinite(effect.draws).all():
        raise FitError(
            f"the outcome is too near 0 or 1 in some world for scale={scale!r}; use scale='difference'"
        )
    return effect


def split_under(fit: Fit, question: Question, readouts: Sequence[Readout] = ()) -> list[Effect]:
    """Return the total, direct and indirect effects alone."""
    effects = answer(fit, question.bare(), readouts).effects
    return [effect for effect in effects.values() if effect.key.in_split]


def indirect_under(fit: Fit, question: Question) -> list[Effect]:
    """Return only the indirect ones among `split_under`'s effects."""
    fitted = _fitted(fit, question)._replace(indirect_only=True)
    effects, _ = effects_of(Query(Outline.of(fit), question.bare()), fitted)
    return [_on_its_scale(effect, question.scale) for effect in effects]

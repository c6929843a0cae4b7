"""The natural effects of a fit that has no equations, only draws of the four worlds' means."""

from dataclasses import replace

import numpy as np

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import MEANS, Fit
from chirho_mediation.spec.contrast import Arms, choose_contrasts, choose_levels
from chirho_mediation.spec.labels import Labels
from chirho_mediation.spec.options import Options, Question
from chirho_mediation.spec.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.worlds.answer import Answer, by_key, caveat_notes, draws_notes
from chirho_mediation.worlds.estimands import split_effects, world_means
from chirho_mediation.worlds.readouts import Readout, plain_readout
from chirho_mediation.worlds.scales import on_scale, worded
from chirho_mediation.worlds.standardize import check_standardize, unit_of
from chirho_mediation.worlds.summary import Effect, proportions, summarise
from chirho_mediation.worlds.world import Estimand


def estimator_name(options: Options) -> str:
    return "estimator='multiply_robust'" if options.estimator == "multiply_robust" else "a network"


def arms_and_readout(table: Table, roles: Roles, question: Question) -> tuple[Arms, Readout]:
    outcome, contrasts = table[roles.outcome], choose_contrasts(table[roles.treatment], question)
    levels = choose_levels(outcome, outcome.kind == "text" or len(outcome.distinct) == 2, question)
    if len(contrasts) > 1 or len(levels or ()) > 1:
        raise OptionError("an influence function takes one value of treated, and one outcome_level")
    if question.scale == "hazard_ratio":
        raise OptionError("scale='hazard_ratio' needs a time to an event, and a horizon")
    labels = Labels(table, question)
    readout = plain_readout(outcome, levels[0] if levels else None, labels)
    check_standardize(question, readout)
    if levels:
        return contrasts[0], readout
    if question.scale == "odds_ratio" or (question.scale == "ratio" and outcome.distinct[0] < 0):
        raise OptionError(
            f"scale={question.scale!r} does not suit {outcome.name!r}, which has {outcome.describe_values()}"
        )
    return contrasts[0], readout


def answer_from_means(fit: Fit, question: Question) -> Answer:
    question.question().check_without_equations(estimator_name(fit.options))
    arms, readout = arms_and_readout(fit.table, fit.roles, question)
    own_arms, own_readout = arms_and_readout(fit.table, fit.roles, fit.options)
    if (arms, readout.level) != (own_arms, own_readout.level):
        raise OptionError(
            f"{estimator_name(fit.options)} was fitted for other arms or another outcome_level; call mediate again"
        )
    split, level, worth = (
        split_effects(fit.roles, arms, question.disparity),
        question.level,
        fit.posterior.effective,
    )
    draws, sides = fit.posterior.draws[MEANS].cpu().numpy(), (fit.roles.outcome, fit.roles.mediators[0])
    columns = {}
    for world in (world for estimand in split.values() for world in estimand.signs):
        outer, inner = (world.seen_by(name) == arms.treated for name in sides)
        columns[world] = 2 * outer + inner
    baseline = next(world for world, sign in split["te"].signs.items() if sign < 0)

    def summary(estimand: Estimand, scale: str, unit: float) -> Effect:
        def effect_of(means: np.ndarray) -> np.ndarray:
            by_world = {world: means[:, column] for world, column in columns.items()}
            return on_scale(estimand, by_world, baseline, scale) * unit

        values = effect_of(draws)
        error = 0.0
        if fit.posterior.by_split is not None:
            error = effect_of(_replicates(fit.posterior.by_split)).std(ddof=1) / (values.std() or 1)
        is_ratio = scale != "difference"
        return summarise(
            worded(estimand, scale), values, level, worth, error, fit.pooled_imputations, is_ratio
        )

    differences, scaled = (
        {key: summary(estimand, scale, unit_of(fit, question, arms)) for key, estimand in split.items()}
        for scale in ("difference", question.scale)
    )
    effects = [replace(effect, is_ratio=question.scale != "difference") for effect in scaled.values()]
    # The folds' error counts against the proportions as fewer draws would.
    largest = max(effect.simulation_error for effect in differences.values())
    effects += proportions(differences, level, 1 / (1 / worth + largest**2), question.scale)
    notes = (*caveat_notes(effects), *draws_notes(len(draws), level))
    worlds = [summary(mean, "difference", 1.0) for mean in world_means(split["te"], split["tnie"])]
    return Answer(question.question(), (arms,), (readout,), by_key(effects), notes, by_key(worlds))


def _replicates(by_split: np.ndarray) -> np.ndarray:
    """Draw the splits' means together, until they vary as their average does."""
    centre = by_split.mean(0)
    return centre + (by_split - centre) / np.sqrt(len(by_split))

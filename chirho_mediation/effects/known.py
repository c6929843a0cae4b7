"""Effects of a Pyro program with known parameters, over the people that it generates."""

from collections.abc import Sequence
from dataclasses import replace
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.effects.copies import ancestors
from chirho_mediation.effects.effect import Effect, by_key
from chirho_mediation.effects.estimands import controlled_effects, split_effects, total_effect
from chirho_mediation.effects.evaluator import AnyWorlds
from chirho_mediation.effects.proportions import proportions
from chirho_mediation.effects.scales import on_scale
from chirho_mediation.effects.summary import Effects, Precision, summarised
from chirho_mediation.effects.world import World
from chirho_mediation.errors import FitError, OptionError, listing
from chirho_mediation.model.node import Conditional
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.numerics.quasi_random import SobolNormal
from chirho_mediation.study.contrast import Arms, label_of
from chirho_mediation.study.question import KnownQuestion
from chirho_mediation.study.roles import Roles

PEOPLE_PER_REPLICATE = 2**14
POPULATION_REPLICATES = 8  # independent sets of people, whose spread gives the Monte Carlo error
MIN_MCSES_FROM_ZERO = 3  # an effect within this many Monte Carlo errors of 0 cannot be told from it


def known_effects(model: StructuralModel, roles: Roles, question: KnownQuestion) -> dict[str, Effect]:
    arms = Arms(question.control, question.treated)
    split = split_effects(roles, arms)
    estimands = list(split.values())
    if roles.post_treatment:
        estimands.insert(0, total_effect(roles, arms))
    settings = {label_of(values): values for values in question.controlled}
    estimands += controlled_effects(roles, arms, settings, split, as_ratio=False)

    worlds = list(dict.fromkeys(world for estimand in estimands for world in estimand.signs))
    replicates = _replicates(model, roles, worlds, question)
    # The replicates are summed up as analyses of one draw each, after a first analysis that is their mean.
    analyses = torch.cat([replicates.mean(1, keepdim=True), replicates], 1)
    means = dict(zip(worlds, analyses[..., None], strict=True))
    precision = Precision(0.95, replicates.new_ones(1 + POPULATION_REPLICATES))
    effects = [
        summarised(estimand, on_scale(estimand, means, split["te"].baseline, "difference"), precision)
        for estimand in estimands
    ]
    parts = {name: effects[estimands.index(estimand)] for name, estimand in split.items()}
    total = _known(parts["te"])
    shares = list(map(_known, proportions(parts)))
    if abs(total.mean or 0) <= MIN_MCSES_FROM_ZERO * (total.mcse or 0):
        shares = [replace(share, caveat="the total effect is 0") for share in shares]
    return by_key([*map(_known, effects), *shares])


def _known(effects: Effects) -> Effect:
    """Return the effect, with the replicates' standard error as its mcse, and the caveats that hold in them all."""
    caveats = tuple(caveat for caveat in effects.caveats if caveat.holds.all())
    effect = replace(effects, caveats=caveats).of_analysis(0)
    if effect.median is None:
        return effect
    return replace(
        effect, mean=effect.median, mcse=effects.draws[1:].std().item() / sqrt(POPULATION_REPLICATES)
    )


def _replicates(
    model: StructuralModel, roles: Roles, worlds: Sequence[World], question: KnownQuestion
) -> Tensor:
    """Return the outcome's mean over several independent sets of people, [worlds, replicates]."""
    like = torch.zeros((), dtype=torch.float64)
    run_as = [_for_every_site(world, model, roles) for world in worlds]

    def readout(outcome: Conditional) -> Tensor:
        level = question.outcome_level
        return outcome.mean if level is None else outcome.log_prob(like.new_full((1,), level)).exp()

    evaluate = AnyWorlds(model, run_as, [readout], like, shared=_shared(model, roles))
    people_at_once = PEOPLE_PER_REPLICATE // 2 ** (evaluate.nodes.bit_length() - 1)
    replicates = []
    for rng in np.random.default_rng(question.seed).spawn(POPULATION_REPLICATES):
        people = SobolNormal(max(evaluate.noises, 1), rng).draw(
            PEOPLE_PER_REPLICATE if evaluate.noises else 1
        )
        noise = torch.from_numpy(people)[:, None]
        parts = [evaluate({}, {roles.treatment: like}, part)[:, 0, 0] for part in noise.split(people_at_once)]
        replicates.append(torch.stack(parts).mean(0))
    means = torch.stack(replicates, 1)
    if not means.isfinite().all():
        raise FitError(
            f"{roles.outcome!r} has no finite mean in some world; for a categorical one, name an outcome_level"
        )
    return means[[evaluate.worlds.index(world) for world in run_as]]


def _for_every_site(world: World, model: StructuralModel, roles: Roles) -> World:
    """Sites with no role may lie on either path, so M(b) comes from a whole copy of the model under b."""
    outer = world.seen_by(roles.outcome)
    inner = world.seen_by(roles.mediators[0])
    assert isinstance(outer, float)
    assert isinstance(inner, float)
    drawn = world.drawn
    if not drawn and inner != outer:
        drawn = ((roles.mediators, inner),)
    return replace(World.under(outer, model.equations), fixed=world.fixed, drawn=drawn)


def _shared(model: StructuralModel, roles: Roles) -> set[str]:
    """Return the sites whose noise the mediators' copy of the model shares with the outcome's.

    For natural effects the copy is the same person. For interventional ones it is another with the same covariates.
    """
    if not roles.post_treatment:
        return set(model.equations)
    shared = ancestors(model.equations, roles.covariates)
    read = {
        parent
        for name, equation in model.equations.items()
        if name not in shared
        for parent in equation.parents
    }
    hidden = (shared & read) - {*roles.covariates, roles.treatment}
    if hidden:
        raise OptionError(
            f"the covariates depend on {listing(sorted(hidden))}, which other sites read too; list that "
            "among the covariates"
        )
    return shared

"""What an estimator is asked for, and what it gives: the outcome's mean in some worlds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from chirho_mediation.effects.estimands import (
    controlled_effects,
    effect_on_treated,
    path_effects,
    policy_effect,
    split_effects,
    total_effect,
    via_effects,
    via_paths,
    world_means,
    written_effects,
)
from chirho_mediation.effects.query import People, Query
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.world import Estimand, World
from chirho_mediation.model.correlated import Correlated
from chirho_mediation.study.contrast import Arms


@dataclass(frozen=True, eq=False)
class Request:
    """Some estimands of one contrast, for one group of people."""

    query: Query
    arms: Arms
    people: People
    readouts: Sequence[Readout]
    estimands: Sequence[Estimand]  # the effects, and then any means of single worlds
    # The decomposition of the total effect, keyed by the natural effects' names. Without mediators it has only `te`.
    split: Mapping[str, Estimand]
    within_data: bool = True  # no value that it sets lies beyond those observed

    @cached_property
    def worlds(self) -> list[World]:
        return list(dict.fromkeys(world for estimand in self.estimands for world in estimand.signs))

    def signs(self, worlds: Sequence[World]) -> np.ndarray:
        """Return each estimand's sign for each of the worlds, [estimands, worlds]."""
        place = {world: number for number, world in enumerate(worlds)}
        signs = np.zeros((len(self.estimands), len(worlds)))
        for row, estimand in zip(signs, self.estimands, strict=True):
            row[[place[world] for world in estimand.signs]] = list(estimand.signs.values())
        return signs


class WorldMeans(NamedTuple):
    worlds: Sequence[World]
    draws: Tensor  # [worlds, readouts, analyses, draws]
    # Each estimand's simulation error as a share of its posterior sd, [estimands, readouts].
    errors: np.ndarray | None = None
    # Marks the estimands that depend on a combination of values which no row has, [estimands, readouts].
    undetermined: np.ndarray | None = None


def request_for(
    query: Query, arms: Arms, people: People, readouts: Sequence[Readout], with_means: bool
) -> Request:
    """Return every estimand that a question asks for, for one contrast and one group of people."""
    roles = query.roles
    split = split_of(query, arms)
    if roles.total_only:
        estimands = [split["te"]]
        if query.policy:
            estimands.append(policy_effect(roles, split["te"], query.policy.rule))
    else:
        estimands = _mediated(query, arms, split)
    if with_means:
        estimands += world_means(split["te"], split.get("tnie"))
    return Request(query, arms, people, readouts, estimands, split, query.within_data)


def split_of(query: Query, arms: Arms) -> dict[str, Estimand]:
    roles = query.roles
    if roles.total_only:
        return {"te": total_effect(roles, arms, query.later)}
    is_confounded = isinstance(query.model.nodes.get(roles.outcome), Correlated)
    return split_effects(roles, arms, query.question.disparity, is_confounded)


def request_on_treated(total: Request) -> Request | None:
    """The effect on the treated, if a total effect has one and the rows can tell who they are."""
    people = treated_people(total.query, total.arms) if has_treated(total.query, total.arms) else None
    if people is None:
        return None
    estimand = effect_on_treated(total.split["te"])
    return replace(total, people=people, estimands=[estimand], split={"te": estimand})


def treated_people(query: Query, arms: Arms) -> People | None:
    treatment = query.roles.treatment
    if np.count_nonzero(query.table[treatment].values == arms.treated) > 1:
        return People(among={treatment: arms.treated})
    return None if query.roles.covariates else People(at={treatment: arms.treated})


def has_treated(query: Query, arms: Arms) -> bool:
    """Whether the effect on the treated is reported.

    An estimator without equations derives the treated's Y(0) from everyone's, which needs exactly two arms.
    """
    roles = query.roles
    if not roles.total_only or roles.instrument or query.later or arms.is_shift:
        return False
    return bool(query.model.nodes) or len(query.table[roles.treatment].distinct) == 2


def _mediated(query: Query, arms: Arms, split: Mapping[str, Estimand]) -> list[Estimand]:
    roles = query.roles
    model = query.model
    question = query.question
    estimands = list(split.values())
    if split["te"].key.interventional:  # the parts then add up to something else
        estimands.insert(0, total_effect(roles, arms))
    is_simulated = bool(model.nodes) and not (model.is_network or roles.pooled)
    by_default = question.via is None and len(via_paths(roles, model)) > 1
    if is_simulated and (question.via or by_default):
        estimands += via_effects(roles, arms, split["tnie"], model)
    if question.ordered:
        estimands += path_effects(roles, arms)
    estimands += controlled_effects(roles, arms, query.controlled, split, question.scale != "difference")
    return estimands + written_effects(query.worlds)

"""From the worlds' means to effects: scales, proportions, comparisons and caveats.

Every estimator's effects come this way, whether it fitted one analysis or a stack of them.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from chirho_mediation.effects.comparisons import compare, indexes
from chirho_mediation.effects.groups import lack_of_overlap
from chirho_mediation.effects.keys import comparison_tag
from chirho_mediation.effects.proportions import proportions, unless_assumed
from chirho_mediation.effects.query import Query
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.request import Request, WorldMeans, request_for, request_on_treated
from chirho_mediation.effects.scales import on_scale, worded
from chirho_mediation.effects.standardize import unit_of
from chirho_mediation.effects.summary import Effects, Precision, summarised
from chirho_mediation.effects.world import Estimand
from chirho_mediation.study.contrast import Arms

NOT_DETERMINED = "it depends on a combination of values that no row has"


class Fitted(NamedTuple):
    """What the effects need of the fit of one analysis, or of several."""

    precision: Precision
    world_means: Callable[[Request], WorldMeans]
    sd_of: Callable[[str], Any]  # a column's sd, as a number or [analyses, 1]
    shows_means: bool = True  # the means of single worlds are wanted too
    # The moderator's values, [groups, analyses], if the analyses have their own.
    moderator_values: Tensor | None = None
    indirect_only: bool = False  # no other effect is wanted, which spares half of the worlds


class EffectsAndMeans(NamedTuple):
    effects: list[Effects]
    means: list[Effects]  # of the worlds that the total effect passes through


def effects_of(query: Query, fitted: Fitted, readouts: Sequence[Readout] = ()) -> EffectsAndMeans:
    """Return all that the question asks for. `readouts` replace those that it implies."""
    derived = EffectsAndMeans([], [])
    for arms in query.contrasts:
        effects, means = _of_contrast(query, arms, fitted, readouts or query.readouts)
        derived.effects.extend(effects)
        derived.means.extend(means)
    return derived


def _of_contrast(query: Query, arms: Arms, fitted: Fitted, readouts: Sequence[Readout]) -> EffectsAndMeans:
    dose = query.dose_tag(arms)
    derived = EffectsAndMeans([], [])
    by_group = []
    for people in filter(None, [query.everyone, *query.people]):
        request = request_for(query, arms, people, readouts, fitted.shows_means)
        if fitted.indirect_only:
            indirect = request.split[
                "tnie"
            ]  # it also stands for the total, as the yardstick of what is negligible
            request = replace(request, estimands=[indirect], split={"te": indirect})
        effects, means = requested_effects(request, fitted)
        on_treated = request_on_treated(request)
        if on_treated:
            effects += requested_effects(on_treated, fitted).effects
        no_overlap = lack_of_overlap(query.table, query.roles, arms, people.at, people.among)
        if no_overlap:
            effects = [effect.with_caveat(True, no_overlap) for effect in effects]
            means = [mean.with_caveat(True, no_overlap) for mean in means]
        group = query.group_tag(people)
        derived.effects.extend(effect.tagged("dose", dose).tagged("group", group) for effect in effects)
        derived.means.extend(mean.tagged("dose", dose).tagged("group", group) for mean in means)
        if people is not query.everyone:
            by_group.append(effects)

    # Compare each later group with the first.
    for people, effects in zip(query.people[1:], by_group[1:], strict=True):
        tag = comparison_tag(people.label, query.people[0].label)
        for later, first in zip(effects, by_group[0], strict=True):
            if not later.key.is_proportion:
                derived.effects.append(compare(later, first).tagged("dose", dose).tagged("comparison", tag))
    if query.everyone:
        values = fitted.moderator_values
        if values is None:
            values = fitted.precision.effective.new_tensor([[p.at[query.moderator]] for p in query.people])
        slopes = indexes(query.table[query.moderator], values, by_group)
        derived.effects.extend(index.tagged("dose", dose) for index in slopes)
    return derived


def requested_effects(request: Request, fitted: Fitted) -> EffectsAndMeans:
    query = request.query
    means = fitted.world_means(request)
    unit = unit_of(query.table, query.roles, query.question, request.arms, fitted.sd_of)
    derived = EffectsAndMeans([], [])
    for number, readout in enumerate(request.readouts):
        of_readout = _ReadoutEffects(request, means, number, unit, fitted.precision)
        for kept, new in zip(derived, of_readout.derived(), strict=True):
            kept.extend(replace(effect, key=readout.tagged(effect.key)) for effect in new)
    return derived


class _ReadoutEffects:
    """The effects of a request on one of its readouts."""

    def __init__(
        self, request: Request, means: WorldMeans, number: int, unit: Any, precision: Precision
    ) -> None:
        self.request = request
        self.readout = request.readouts[number]
        self.unit = unit
        self.precision = precision
        self.by_world = dict(zip(means.worlds, means.draws[:, number], strict=True))
        self.errors = None if means.errors is None else means.errors[:, number].tolist()
        self.undetermined = None if means.undetermined is None else means.undetermined[:, number].tolist()

    def derived(self) -> EffectsAndMeans:
        estimands = self.request.estimands
        scale = self.request.query.question.scale
        of_effects = [place for place, estimand in enumerate(estimands) if not estimand.is_world_mean]
        effects = [self._effect(place, scale) for place in of_effects]
        means = [self._mean(place) for place in range(len(of_effects), len(estimands))]

        places = {name: estimands.index(estimand) for name, estimand in self.request.split.items()}
        if "pnde" in places:
            split = {
                name: effects[place] if scale == "difference" else self._effect(place, "difference")
                for name, place in places.items()
            }
            after_split = max(places.values()) + 1
            effects[after_split:after_split] = unless_assumed(proportions(split, scale), split)
        return EffectsAndMeans(effects, means)

    def _effect(self, place: int, scale: str) -> Effects:
        estimand = self.request.estimands[place]
        baseline = self.request.split["te"].baseline
        draws = on_scale(estimand, self.by_world, baseline, scale, self.readout.is_risk)
        if self.request.query.question.standardize and estimand.kind != "mean":
            draws = draws * self.unit
        is_ratio = scale != "difference" and estimand.kind == "effect"
        effect = self._summarised(place, worded(estimand, scale), draws, is_ratio)
        return replace(effect, is_excess=scale != "difference" and estimand.kind == "excess")

    def _mean(self, place: int) -> Effects:
        """At a horizon a world's figure is its risk, also where the effects are on survival."""
        estimand = self.request.estimands[place]
        (world,) = estimand.signs
        draws = self.by_world[world]
        if self.readout.horizon is not None and self.readout.is_probability:
            estimand = replace(estimand, key=replace(estimand.key, name="risk"), title="risk in one world")
            draws = draws if self.readout.is_risk else 1 - draws
        return self._summarised(place, estimand, draws, is_ratio=False)

    def _summarised(self, place: int, named: Estimand, draws: Tensor, is_ratio: bool) -> Effects:
        """Sum up the draws, [analyses, draws], of the estimand at this place in the request."""
        error = self.errors[place] if self.errors else 0.0
        is_undetermined = self.undetermined[place] if self.undetermined else False
        effect = summarised(named, draws, self.precision, error, is_ratio)
        return effect.with_caveat(is_undetermined, NOT_DETERMINED)

"""Comparing an effect between groups of people, and along a moderator."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from chirho_mediation.effects.summary import Effects, summarised
from chirho_mediation.effects.world import Estimand
from chirho_mediation.tables.column import Column

SAME_EFFECT = "the equations give both groups the same effect"
NEGLIGIBLE_GROUP_DIFFERENCE = 1e-8  # of an effect: two groups that differ by less differ only by rounding


def compare(later: Effects, first: Effects) -> Effects:
    """The difference, or the ratio of ratios, of one effect between two groups of people."""
    no_effect = float(later.is_ratio)
    draws = later.draws / first.draws if later.is_ratio else later.draws - first.draws
    is_same = (draws - no_effect).abs().amax(-1) <= NEGLIGIBLE_GROUP_DIFFERENCE * first.draws.abs().amax(-1)
    draws = draws.masked_fill(is_same[:, None], no_effect)
    errors = (group.simulation_error * group.figure("sd") for group in (later, first))
    error = torch.hypot(*errors) / draws.std(-1).clamp(min=1e-300)
    comparison = replace(
        summarised(later, draws, later.precision, error, later.is_ratio),
        definition=f"its {'ratio' if later.is_ratio else 'difference'} between the two",
        is_excess=later.is_excess,
    )
    comparison = comparison.with_caveat(is_same, SAME_EFFECT)
    for caveat in (*first.caveats, *later.caveats):
        comparison = comparison.with_caveat(*caveat)
    return comparison


def indexes(moderator: Column, values: Tensor, groups: Sequence[Sequence[Effects]]) -> Iterator[Effects]:
    """Yield the slope of each indirect effect between the least and the most of the values, [groups, analyses].

    That is Hayes's index wherever his is defined. Three or more levels have no slope, and are only compared.
    """
    if len(moderator.levels) > 2:
        return
    low = int(values[:, 0].argmin())
    high = int(values[:, 0].argmax())
    span = (values[high] - values[low])[:, None]
    for later, first in zip(groups[high], groups[low], strict=True):
        key = later.key
        if key.name != "tnie" and not key.is_route:
            continue
        comparison = compare(later, first)
        subject = f"{moderator.name}, {key.name} {key.of}" if key.of else moderator.name
        named = Estimand(
            replace(key, name="index", of=subject),
            "index of moderated mediation",
            f"the change in {replace(key, tags=())} for each unit of {moderator.name}",
            {},
        )
        slopes = comparison.draws ** (1 / span) if comparison.is_ratio else comparison.draws / span
        index = summarised(
            named, slopes, comparison.precision, comparison.simulation_error, comparison.is_ratio
        )
        yield replace(index, caveats=comparison.caveats)

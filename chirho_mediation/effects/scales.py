"""Differences, ratios, odds ratios and hazard ratios of the worlds' means."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import Tensor

from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.world import Estimand, World, contrast_in_words
from chirho_mediation.errors import OptionError

NEGLIGIBLE_EFFECT = 1e-13  # of the outcome's mean: less is rounding, of an effect that the equations rule out


def check_scale(scale: str, readouts: list[Readout], lacks_zero: str | None) -> list[Readout]:
    """Return the readouts on which the scale means something. `lacks_zero` says why a mean has no true zero."""
    first = readouts[0]
    if scale == "hazard_ratio" and first.horizon is None:
        raise OptionError("scale='hazard_ratio' needs a time to an event, and a horizon")
    if scale in ("odds_ratio", "hazard_ratio"):
        if not first.is_probability:
            raise OptionError(
                f"scale='odds_ratio' needs a probability, but effects are on {first.description}"
            )
        return [readout for readout in readouts if readout.is_probability]
    if scale == "ratio" and lacks_zero and not first.is_probability:
        raise OptionError(f"scale='ratio' needs a true zero, and {lacks_zero}")
    return readouts


def on_scale(
    estimand: Estimand, means: Mapping[World, Tensor], baseline: World, scale: str, is_risk: bool = False
) -> Tensor:
    """Return an estimand's draws from those of each world's mean, all [analyses, draws].

    At a horizon the means are of survival, unless `is_risk`. A mean that the scale cannot take gives NaN.
    """

    def signed_sum(by_world: Mapping[World, Tensor]) -> Tensor:
        total = torch.zeros_like(means[baseline])
        for world, sign in estimand.signs.items():
            total.add_(by_world[world], alpha=sign)
        return total

    difference = signed_sum(means)
    if estimand.kind == "mean":
        return difference
    size = means[baseline].norm(dim=-1, keepdim=True)
    is_ruled_out = difference.norm(dim=-1, keepdim=True) <= NEGLIGIBLE_EFFECT * size
    if scale == "difference":
        return difference.masked_fill_(is_ruled_out, 0.0)
    scaled = {world: _to_scale(means[world], scale, is_risk) for world in (*estimand.signs, baseline)}
    if estimand.kind == "excess":
        return (signed_sum(scaled) / scaled[baseline]).masked_fill_(is_ruled_out, 0.0)
    logs = {world: x.log() for world, x in scaled.items()}
    return signed_sum(logs).exp_().masked_fill_(is_ruled_out, 1.0)


def _to_scale(mean: Tensor, scale: str, is_risk: bool) -> Tensor:
    """Turn means into what the scale takes ratios of: odds, cumulative hazards, or themselves. The shape is kept."""
    if scale == "odds_ratio":
        mean = mean / (1 - mean)
    elif scale == "hazard_ratio":
        survival = 1 - mean if is_risk else mean
        mean = -survival.log()
    return mean.where((mean > 0) & mean.isfinite(), torch.nan)


def worded(estimand: Estimand, scale: str) -> Estimand:
    """Reword a definition for the scale."""
    if scale == "difference" or estimand.kind == "mean":
        return estimand
    if estimand.kind == "excess":
        return replace(estimand, definition=f"({estimand.definition}, as differences) / Y(0)")
    if estimand.labels is None:
        return estimand
    return replace(estimand, definition=contrast_in_words(estimand.labels, is_ratio=True))

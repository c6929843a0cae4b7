"""Differences, ratios, odds ratios and hazard ratios of the worlds' means."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from chirho_mediation.errors import FitError, OptionError
from chirho_mediation.model.equation import ColumnEquation
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.world import Estimand, World


def check_scale(scale: str, equation: ColumnEquation, readouts: list[Readout]) -> list[Readout]:
    """Return the readouts on which the scale means something."""
    if scale == "hazard_ratio" and readouts[0].horizon is None:
        raise OptionError("scale='hazard_ratio' needs a time to an event, and a horizon")
    if scale in ("odds_ratio", "hazard_ratio"):
        if not readouts[0].is_probability:
            raise OptionError(
                f"scale='odds_ratio' needs a probability, but effects are on {readouts[0].description}"
            )
        return [readout for readout in readouts if readout.is_probability]
    if scale == "ratio" and not (readouts[0].is_probability or equation.traits.positive):
        raise OptionError(
            f"scale='ratio' needs a true zero, and the {equation.family_name} family of {equation.name!r} has "
            "none; use scale='difference', or a family such as gamma, lognormal or poisson"
        )
    return readouts


def on_scale(
    estimand: Estimand, means: Mapping[World, np.ndarray], baseline: World, scale: str, is_risk: bool = False
) -> np.ndarray:
    """Return an estimand's draws from the draws of each world's mean, which at a horizon `is_risk` or survival."""
    zero = np.zeros_like(means[baseline])
    total = sum((sign * means[world] for world, sign in estimand.signs.items()), zero)
    if estimand.kind == "mean":
        return total
    if np.abs(total).max() <= 1e-13 * np.abs(means[baseline]).max():  # the equations rule it out
        return zero + (scale != "difference" and estimand.kind == "effect")
    if scale == "difference":
        return total
    used = {world: means[world] for world in (*estimand.signs, baseline)}
    if any(mean.min() <= 0 or (scale != "ratio" and mean.max() >= 1) for mean in used.values()):
        raise FitError(
            f"the outcome is too near 0 or 1 in some world for scale={scale!r}; use scale='difference'"
        )
    used = {world: mean / (1 - mean) if scale == "odds_ratio" else mean for world, mean in used.items()}
    if scale == "hazard_ratio":
        used = {world: -np.log(1 - mean if is_risk else mean) for world, mean in used.items()}
    if estimand.kind == "excess":
        return sum((sign * used[world] for world, sign in estimand.signs.items()), zero) / used[baseline]
    return np.exp(sum((sign * np.log(used[world]) for world, sign in estimand.signs.items()), zero))


def worded(estimand: Estimand, scale: str) -> Estimand:
    """Reword a definition for the scale."""
    if scale == "difference" or estimand.kind == "mean":
        return estimand
    if estimand.kind == "excess":
        return replace(estimand, definition=f"({estimand.definition}, as differences) / Y(0)")
    return replace(estimand, definition=estimand.definition.replace(" - ", " / ").replace("sum", "product"))

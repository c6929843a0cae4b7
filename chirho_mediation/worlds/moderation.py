"""How the indirect effect varies along a moderator: its index, and where its interval leaves out no effect."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from chirho_mediation.inference.rubin import interval
from chirho_mediation.tables.column import Column
from chirho_mediation.worlds.summary import Effect, compare, summarise

ENDS = (1, 99)  # percentiles
NODES, POINTS = 7, 201


class Range(NamedTuple):
    start: float
    end: float
    sign: int


@dataclass(frozen=True, eq=False)
class Curve:
    """An effect at even steps of the moderator."""

    values: np.ndarray
    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    is_ratio: bool

    def ranges(self) -> list[Range]:
        """Johnson and Neyman's: where the interval lies wholly on one side of no effect."""
        found = []
        for sign, limit in ((1, self.lower), (-1, self.upper)):
            margin, x = sign * (limit - self.is_ratio), self.values
            places = np.flatnonzero((margin[:-1] > 0) != (margin[1:] > 0))
            roots = x[places] + np.diff(x)[places] * margin[places] / (margin[places] - margin[places + 1])
            edges = [float(x[0]), *roots.tolist(), float(x[-1])]
            found += [
                Range(start, end, sign) for start, end in list(pairwise(edges))[int(margin[0] <= 0) :: 2]
            ]
        return sorted(found)


def nodes_of(column: Column) -> np.ndarray:
    low, high = np.nanpercentile(column.values, ENDS)
    low, high = (low, high) if low < high else column.distinct[[0, -1]]
    return np.linspace(low, high, NODES)


def curve_through(nodes: np.ndarray, effects: Sequence[Effect], level: float) -> Curve:
    """Each draw is joined up by a cubic spline, which is exact where the equations are linear."""
    is_ratio, values = effects[0].is_ratio, np.linspace(nodes[0], nodes[-1], POINTS)
    draws = np.array([effect.draws for effect in effects])
    draws = (
        np.exp(CubicSpline(nodes, np.log(draws))(values)) if is_ratio else CubicSpline(nodes, draws)(values)
    )
    lower, upper = interval(draws, level, effects[0].imputations, is_ratio)
    median = np.median(draws, axis=1)
    return Curve(values, median if is_ratio else draws.mean(1), lower, upper, is_ratio)


def indexes(
    column: Column,
    values: Sequence[float],
    groups: Sequence[Sequence[Effect]],
    level: float,
    effective: float,
) -> Iterator[Effect]:
    """Yield the slope of each indirect effect between the least and the most of the values.

    That is Hayes's index wherever his is defined. Three or more levels have no slope, and are only compared.
    """
    if len(column.levels) > 2:
        return
    low, high = int(np.argmin(values)), int(np.argmax(values))
    span = values[high] - values[low]
    for later, first in zip(groups[high], groups[low], strict=True):
        key = later.key
        if key.name == "tnie" or (key.name in ("via", "path") and " vs " not in key.of):
            gap = compare(later, first, level, effective)
            named = replace(
                gap,
                key=replace(key, name="index", of=column.name + f", {key.name} {key.of}" * bool(key.of)),
                title="index of moderated mediation",
                definition=f"the change in {replace(key, tags=())} for each unit of {column.name}",
            )
            draws = gap.draws ** (1 / span) if gap.is_ratio else gap.draws / span
            yield replace(
                summarise(named, draws, level, effective, gap.simulation_error),
                is_ratio=gap.is_ratio,
                caveat=gap.caveat,
            )

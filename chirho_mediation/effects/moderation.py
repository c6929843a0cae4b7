"""The indirect effect along a moderator, and where its interval leaves out no effect."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy.interpolate import CubicSpline

from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.from_means import Fitted, requested_effects
from chirho_mediation.effects.query import Query
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.request import Request, split_of
from chirho_mediation.numerics.rubin import interval
from chirho_mediation.study.contrast import Arms
from chirho_mediation.tables.column import Column

END_PERCENTILES = (1, 99)  # of the moderator, between which the curve runs
SPLINE_NODES = 7  # values of the moderator at which the effect is computed
CURVE_POINTS = 201  # values to which it is interpolated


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
        """Return the Johnson-Neyman ranges: where the interval lies wholly on one side of no effect."""
        x = self.values
        no_effect = 1 if self.is_ratio else 0
        ranges = []
        for sign, limit in ((1, self.lower), (-1, self.upper)):
            margin = sign * (limit - no_effect)
            places = np.flatnonzero((margin[:-1] > 0) != (margin[1:] > 0))
            roots = x[places] + np.diff(x)[places] * margin[places] / (margin[places] - margin[places + 1])
            segments = list(pairwise([float(x[0]), *roots.tolist(), float(x[-1])]))
            # The margin changes sign at each root, so it is positive in every second segment.
            first_positive = 1 if margin[0] <= 0 else 0
            ranges += [Range(start, end, sign) for start, end in segments[first_positive::2]]
        return sorted(ranges)


def nodes_of(column: Column) -> np.ndarray:
    low, high = np.nanpercentile(column.values, END_PERCENTILES)
    if not low < high:
        low, high = column.distinct[[0, -1]]
    return np.linspace(low, high, SPLINE_NODES)


def curve_through(nodes: np.ndarray, effects: Sequence[Effect], level: float) -> Curve:
    """Each draw is joined up by a cubic spline, which is exact where the equations are linear."""
    is_ratio = effects[0].is_ratio
    values = np.linspace(nodes[0], nodes[-1], CURVE_POINTS)
    at_nodes = np.array([effect.draws for effect in effects])
    # Ratios are interpolated on the log scale.
    spline = CubicSpline(nodes, np.log(at_nodes) if is_ratio else at_nodes)
    draws = np.exp(spline(values)) if is_ratio else spline(values)
    lower, upper = interval(draws, level, effects[0].imputations, is_ratio)
    median = np.median(draws, axis=1)
    return Curve(values, median if is_ratio else draws.mean(1), lower, upper, is_ratio)


def moderator_curves(query: Query, fitted: Fitted, readouts: Sequence[Readout]) -> dict[str, Curve]:
    """Return each indirect effect along the moderator, if the equations take that as a number."""
    if (
        not query.everyone
        or len(query.table[query.moderator].distinct) <= 2
        or query.has_levels(query.moderator)
    ):
        return {}
    nodes = nodes_of(query.table[query.moderator])
    curves = {}
    for arms in query.contrasts:
        by_node = [_indirect_at(value, query, arms, fitted, readouts) for value in nodes.tolist()]
        for along in zip(*by_node, strict=True):
            if not any(effect.caveat or effect.mean is None for effect in along):
                key = along[0].key.tagged("dose", query.dose_tag(arms))
                curves[str(key)] = curve_through(nodes, along, query.question.level)
    return curves


def _indirect_at(
    value: float, query: Query, arms: Arms, fitted: Fitted, readouts: Sequence[Readout]
) -> list[Effect]:
    """Return the indirect effect on each readout. Overlap is not checked, since no row need have exactly this value."""
    assert query.everyone is not None
    people = replace(query.everyone, at={**query.everyone.at, query.moderator: value})
    split = split_of(query, arms)
    estimands = [split["te"], split["tnie"]]
    request = Request(query, arms, people, readouts, estimands, {"te": split["te"]}, within_data=False)
    effects, _ = requested_effects(request, fitted)
    return [effect.of_analysis() for effect in effects if effect.key.name == "tnie"]

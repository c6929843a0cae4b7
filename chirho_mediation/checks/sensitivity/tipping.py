"""Where an effect's curve along rho or a shift crosses 0, and where its interval first does."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

import numpy as np

from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Key, tipping_key
from chirho_mediation.effects.summary import summarise
from chirho_mediation.effects.world import Estimand


def stretched(rho: Sequence[float] | np.ndarray) -> np.ndarray:
    """Return rho / sqrt(1 - rho^2), along which the effects of a linear model are linear."""
    return np.tan(np.arcsin(rho))


def tipping_points(grid: Sequence[float], draws: np.ndarray, level: float, effective: float) -> list[Effect]:
    """Return the rho at which the indirect effect is 0, its square, and the rho at which its interval includes 0.

    `draws` is [grid, draws], at rising values of rho.
    """

    def summary(name: str, title: str, definition: str, values: np.ndarray) -> Effect:
        return summarise(Estimand(Key(name), title, definition, {}), values, level, effective, 0.0)

    at_zero = _crossings(stretched(grid), draws)
    without_confounding = draws[np.argmin(np.abs(grid))]
    at_interval = np.full(draws.shape[1], _rho_at_interval(without_confounding, at_zero, level))
    threshold = summary(
        "rho_at_interval", "rho that leaves it in doubt", "where its interval takes in 0", at_interval
    )
    points = [
        summary("rho_at_zero", "rho that explains it away", "where tnie is 0", np.nan_to_num(at_zero)),
        summary("r2_at_zero", "the same, as R-squared", "rho_at_zero squared", np.nan_to_num(at_zero**2)),
        replace(threshold, sd=None, lower=None, upper=None, mcse=None),
    ]
    if np.isnan(at_zero).mean() > 0.5:
        return [
            replace(point, caveat="no correlation brings the indirect effect across 0") for point in points
        ]
    return points


def rhos_to_add(
    grid: Sequence[float], curves: Sequence[np.ndarray], candidates: Sequence[float]
) -> list[float]:
    """Return the candidates that would place some draw's crossing better. Each of the `curves` is [grid, draws].

    In each stretch of the grid that holds a crossing, or beyond it, that is the candidate nearest to 0.
    """
    roots = np.concatenate([_crossings(stretched(grid), curve) for curve in curves] or [np.zeros(0)])
    with_roots = set(np.searchsorted(grid, roots[~np.isnan(roots)]).tolist())
    nearest: dict[int, float] = {}
    for rho in sorted(set(candidates) - set(grid), key=abs):
        nearest.setdefault(int(np.searchsorted(grid, rho)), rho)
    return [rho for place, rho in nearest.items() if place in with_roots]


def _rho_at_interval(effect: np.ndarray, at_zero: np.ndarray, level: float) -> float:
    """Return the rho nearest to 0 by which one tail's share of the draws has crossed 0.

    `effect` is each draw's value at rho = 0, and `at_zero` the rho at which it crosses. Both are [draws].
    """
    tail = (1 - level) / 2
    if min((effect <= 0).mean(), (effect >= 0).mean()) >= tail:  # the interval includes 0 already
        return 0.0
    side = np.sign(np.nan_to_num(np.median(at_zero)))
    distance = np.where(side * at_zero > 0, side * at_zero, 1.0)
    has_sign_of_median = effect * np.median(effect) > 0
    return float(side * np.quantile(np.where(has_sign_of_median, distance, 0.0), tail))


def _crossings(x: np.ndarray, curves: np.ndarray) -> np.ndarray:
    """Return each curve's root nearest to 0, as a correlation, [draws].

    `curves` is [grid, draws], at the stretched correlations `x`, [grid]. Beyond the grid a curve goes on straight.
    """
    with np.errstate(all="ignore"):
        share = curves[:-1] / (curves[:-1] - curves[1:])
        roots = x[:-1, None] + share * np.diff(x)[:, None]
    inside = (share >= 0) & (share <= 1)
    inside[0] |= share[0] < 0
    inside[-1] |= share[-1] > 1
    distance = np.where(inside & np.isfinite(roots), np.abs(roots), np.inf)
    nearest = np.take_along_axis(roots, distance.argmin(0)[None], 0)[0]
    # A curve that never turns back to 0 would need a perfect correlation, on the side where it comes nearer.
    without_root = np.full(curves.shape[1], np.nan)
    without_root[np.abs(curves[-1]) < np.abs(curves[0])] = 1.0
    without_root[np.abs(curves[-1]) > np.abs(curves[0])] = -1.0
    return np.where(np.isfinite(distance.min(0)), np.sin(np.arctan(nearest)), without_root)


def shift_that_tips(shifts: Sequence[float], along: Sequence[Effect]) -> Effect:
    """The shift nearest to 0 at which an effect's interval takes in no effect. The `shifts` rise, and 0 is one."""
    plain = along[list(shifts).index(0.0)]
    ends = np.array([[effect.lower, effect.upper] for effect in along], dtype=float)
    ends = np.log(ends) if plain.is_ratio else ends
    no_effect = 1 if plain.is_ratio else 0
    is_above = (plain.estimate or 0) > no_effect
    margin = ends[:, 0] if is_above else -ends[:, 1]
    crossings = [
        first + (second - first) * before / (before - after)
        for (first, before), (second, after) in pairwise(zip(shifts, margin.tolist(), strict=True))
        if (before > 0) != (after > 0)
    ]
    shift = 0.0
    caveat = plain.caveat
    if not plain.is_clear:
        caveat = caveat or "the interval takes in no effect without any shift"
    elif crossings:
        shift = min(crossings, key=abs)
    else:
        shift = shifts[0] if margin[0] < margin[-1] else shifts[-1]
        caveat = f"no shift from {shifts[0]:g} to {shifts[-1]:g} leaves the effect in doubt"
    key = tipping_key(plain.key)
    return Effect(
        key=key,
        title=f"shift that leaves the {plain.title} in doubt",
        definition=f"the missing_shift at which the interval of {key.of} takes in no effect",
        draws=np.full(len(plain.draws), shift),
        mean=shift,
        median=shift,
        sd=None,
        lower=None,
        upper=None,
        mcse=None,
        caveat=caveat,
    )

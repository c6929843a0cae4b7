"""An effect's draws, and the figures that sum them up."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from chirho_mediation.inference.rubin import imputation_error, interval, widening
from chirho_mediation.worlds.keys import Key, Kind
from chirho_mediation.worlds.world import Estimand

SAME_EFFECT = "the equations give both groups the same effect"


@dataclass(frozen=True, eq=False)
class Effect:
    """`mcse` joins the error of finite draws and imputations with that of integrating over rows and noise."""

    key: Key
    title: str
    definition: str
    draws: np.ndarray
    mean: float | None
    median: float | None
    sd: float | None
    lower: float | None
    upper: float | None
    mcse: float | None
    caveat: str | None = None  # why the figures should not be interpreted
    is_ratio: bool = False
    simulation_error: float = 0.0  # as a share of the sd
    is_excess: bool = False  # a ratio less 1, or a part of one
    imputations: int = 1  # that its draws pool

    @property
    def estimate(self) -> float | None:
        """The one number to print. A ratio's mean is pulled up by its long tail, so it is the median there."""
        return self.median if self.is_ratio or self.is_excess or self.mean is None else self.mean

    @property
    def sign(self) -> int:
        """1 or -1 if the interval of a difference lies clearly on that side of 0, and otherwise 0."""
        # Known parameters leave only that doubt.
        error = 3 * (self.mcse or 0) if self.lower == self.upper else 0
        return int((self.lower or 0) > error) - int((self.upper or 0) < -error)

    @property
    def is_clear(self) -> bool:
        """Whether its interval leaves out 0 or, for a ratio, 1."""
        if self.caveat or self.lower is None or self.upper is None:
            return False
        return not self.lower <= self.is_ratio <= self.upper

    def tagged(self, kind: Kind, text: str) -> "Effect":
        return replace(self, key=self.key.tagged(kind, text)) if text else self


def summarise(
    named: Estimand | Effect,
    draws: np.ndarray,
    level: float,
    effective: float,
    error: float,
    imputations: int = 1,
    is_ratio: bool = False,
) -> Effect:
    """`error` is the simulation error as a share of the posterior sd.

    What is derived from an effect, and named by it, is pooled over its imputations and on its scale.
    """
    if isinstance(named, Effect):
        imputations = named.imputations
        is_ratio = named.is_ratio
    lower, upper = interval(draws, level, imputations, is_ratio).tolist()
    median = float(np.quantile(draws, 0.5))
    sd = float(draws.std(ddof=1)) if np.ptp(draws) else 0.0
    error = float(error) if sd else 0.0
    mcse = float(sd * np.sqrt(1 / effective + error**2 + imputation_error(draws, imputations) ** 2))
    return Effect(
        named.key,
        named.title,
        named.definition,
        draws,
        float(draws.mean()),
        median,
        sd,
        lower,
        upper,
        mcse,
        simulation_error=error,
        imputations=imputations,
    )


def compare(later: Effect, first: Effect, level: float, effective: float) -> Effect:
    """The difference, or the ratio of ratios, of one effect between two groups of people."""
    draws = later.draws / first.draws if later.is_ratio else later.draws - first.draws
    rounding = np.abs(draws - later.is_ratio).max() <= 1e-10 * np.abs(first.draws).max()
    draws = np.full_like(draws, later.is_ratio) if rounding else draws
    error = np.hypot(*(effect.simulation_error * effect.draws.std() for effect in (later, first))) / (
        draws.std() or 1
    )
    effect = summarise(later, draws, level, effective, error)
    definition = f"its {'ratio' if later.is_ratio else 'difference'} between the two"
    caveat = later.caveat or first.caveat or (SAME_EFFECT if rounding else None)
    return replace(
        effect, definition=definition, is_ratio=later.is_ratio, is_excess=later.is_excess, caveat=caveat
    )


def proportions(
    split: Mapping[str, Effect], level: float, effective: float, scale: str = "difference"
) -> list[Effect]:
    """`split` holds differences, under the natural effects' names, whatever `scale` the effects are shown on."""
    shares = [
        _proportion(
            replace(split["te"].key, name=f"proportion_{key}"),
            "proportion that would close" if split["te"].key.disparity else f"proportion {title} mediation",
            split[part],
            split[rest],
            level,
            effective,
        )
        for key, title, part, rest in (
            ("mediated", "owed to", "tnie", "pnde"),
            ("explained", "explained by", "pnie", "tnde"),
        )
        if part in split
    ]
    if scale == "difference":
        return shares
    return [replace(share, definition=f"{share.definition}, as differences") for share in shares]


def _proportion(
    key: Key, title: str, indirect: Effect, direct: Effect, level: float, effective: float
) -> Effect:
    """A ratio of effects has no mean or sd: its tails are too heavy. Its `mcse` is that of its median."""
    total = indirect.draws + direct.draws
    with np.errstate(all="ignore"):
        draws = indirect.draws / total
    tail = (1 - level) / 2
    reasons = []
    low, high = interval(total, level, indirect.imputations)
    if low <= 0 <= high:
        reasons.append(f"the {'disparity' if key.disparity else 'total effect'} may be 0")
    if indirect.sign * direct.sign < 0:
        reasons.append(
            f"{'its two parts' if key.disparity else 'the direct and indirect effects'} have opposite signs"
        )
    if indirect.caveat or direct.caveat:
        reasons.append("its parts are not determined by the data")
    definition, caveat = (
        f"{indirect.key} / {Key('te', disparity=key.disparity)}",
        ", and ".join(reasons) or None,
    )
    if not np.isfinite(draws).all():
        return Effect(key, title, definition, draws, None, None, None, None, None, None, caveat)
    lower, median, upper = np.quantile(draws, [tail, 0.5, 1 - tail]).tolist()
    # The ratio has no variance, so its linear approximation tells how much of the doubt lies between imputations.
    linear = indirect.draws - median * total
    wobble = 0.5 * min(np.sqrt(1 / effective + imputation_error(linear, indirect.imputations) ** 2), 1)
    below, above = np.quantile(draws, [0.5 - wobble, 0.5 + wobble]).tolist()
    wider = widening(linear, level, indirect.imputations).item() - 1
    lower -= wider * (median - lower)
    upper += wider * (upper - median)
    return Effect(
        key, title, definition, draws, None, median, None, lower, upper, (above - below) / 2, caveat
    )

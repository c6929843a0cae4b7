"""An effect's draws, and the figures that sum them up."""

from dataclasses import dataclass

import numpy as np

from chirho_mediation.errors import listing


@dataclass(frozen=True, eq=False)
class Effect:
    """`mcse` joins the error of finite draws with that of integrating over rows and noise."""

    key: str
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


def summarise(
    key: str, title: str, definition: str, draws: np.ndarray, level: float, effective: float, error: float
) -> Effect:
    lower, median, upper = np.quantile(draws, [(1 - level) / 2, 0.5, (1 + level) / 2]).tolist()
    sd = float(draws.std(ddof=1))
    mcse = float(np.hypot(sd / np.sqrt(effective), error))
    return Effect(key, title, definition, draws, float(draws.mean()), median, sd, lower, upper, mcse)


def proportion(
    key: str, title: str, indirect: Effect, direct: Effect, level: float, effective: float
) -> Effect:
    """A ratio of effects has no mean or sd: its tails are too heavy. Its `mcse` is that of its median."""
    total = indirect.draws + direct.draws
    with np.errstate(all="ignore"):
        draws = indirect.draws / total
    tail, wobble = (1 - level) / 2, 0.5 / np.sqrt(max(effective, 1))
    reasons = []
    low, high = np.quantile(total, [tail, 1 - tail])
    if low <= 0 <= high:
        reasons.append("the total effect may be 0")
    if np.median(indirect.draws) * np.median(direct.draws) < 0:
        reasons.append("the direct and indirect effects have opposite signs")
    if indirect.caveat or direct.caveat:
        reasons.append("its parts are not determined by the data")
    definition, caveat = f"{indirect.key} / te", listing(reasons) or None
    if not np.isfinite(draws).all():
        return Effect(key, title, definition, draws, None, None, None, None, None, None, caveat)
    lower, below, median, above, upper = np.quantile(
        draws, [tail, 0.5 - wobble, 0.5, 0.5 + wobble, 1 - tail]
    ).tolist()
    return Effect(
        key, title, definition, draws, None, median, None, lower, upper, (above - below) / 2, caveat
    )

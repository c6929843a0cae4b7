"""How a column enters the regressions that fill gaps.

Values are [analyses, rows], and what is made of them is [analyses, any, rows]. The first axis has length 1 for a single
analysis, and for a column that all analyses of a stack share.
"""

from dataclasses import dataclass, field, replace

import numpy as np
from scipy.special import ndtri

MAX_SDS = 5.0  # past which a value counts no further, so that no outlier decides a regression
CODING_KNOTS = 33
MAX_VALUES = 50_000  # from which a column's distribution is read
COMMON = 0.03  # the share of the rows that makes a value a point mass
NO_VALUES = np.empty(0)


@dataclass(frozen=True, eq=False)
class Coding:
    centre: float = 0.0
    sd: float = 1.0
    levels: np.ndarray = field(default_factory=NO_VALUES.copy)  # if they are over two, and have no order
    knots: np.ndarray = field(default_factory=NO_VALUES.copy)  # of a number with over two values
    scores: np.ndarray = field(default_factory=NO_VALUES.copy)  # the knots' normal scores
    point_masses: np.ndarray = field(default_factory=NO_VALUES.copy)
    limits: tuple[float, float] = (np.nan, np.nan)  # the least and the greatest value that may fill a gap
    # For a time: the times of the events, and the standardised cumulative hazard at each.
    hazard: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(cls, values: np.ndarray, is_nominal: bool) -> "Coding":
        seen = values[~np.isnan(values)]
        if is_nominal:
            levels = np.unique(seen)
            if len(levels) > 2:
                return cls(levels=levels)
        spread = cls(float(seen.mean()), float(seen.std()) or 1.0, limits=(seen.min(), seen.max()))
        subsample = np.sort(seen[:: len(seen) // MAX_VALUES + 1])
        distinct, counts = np.unique(subsample, return_counts=True)
        if len(distinct) <= 2:
            return replace(spread, point_masses=np.unique(seen))
        knots = np.unique(subsample[np.linspace(0, len(subsample) - 1, CODING_KNOTS).astype(int)])
        ranks = (np.searchsorted(subsample, knots) + np.searchsorted(subsample, knots, "right")) / 2
        return replace(
            spread,
            knots=knots,
            scores=ndtri(ranks / len(subsample)),
            point_masses=distinct[counts > max(COMMON * len(subsample), 1)],
        )

    @property
    def width(self) -> int:
        return len(self.levels) or 1

    def standardised(self, values: np.ndarray, max_sds: float = MAX_SDS) -> np.ndarray:
        """A number, or an indicator for each level."""
        if len(self.levels):
            return (values[:, None] == self.levels[:, None]) - 1 / len(self.levels)
        return ((values[:, None] - self.centre) / self.sd).clip(-max_sds, max_sds)

    def lines(self, values: np.ndarray) -> np.ndarray:
        """As a predictor. Under proportional hazards a time acts through its cumulative hazard."""
        if self.hazard is None:
            return self.standardised(values)
        return np.interp(values[:, None], *self.hazard)

    def normal_scores(self, values: np.ndarray) -> np.ndarray:
        return np.interp(values, self.knots, self.scores)

    def curves(self, values: np.ndarray) -> np.ndarray:
        """A number's normal scores, and their second and third Hermite polynomials."""
        if not len(self.knots):
            return np.empty((len(values), 0, values.shape[-1]))
        z = self.normal_scores(values).clip(-3, 3)
        squares = z * z
        return np.stack([z, (squares - 1) / np.sqrt(2), z * (squares - 3) / np.sqrt(6)], 1)


def nelson_aalen(
    times: np.ndarray, has_event: np.ndarray, entries: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return `Coding.hazard`, which White and Royston (2009) put beside the event to fill the gaps of other columns."""
    steps, events = np.unique(times[has_event], return_counts=True)
    at_risk = np.searchsorted(np.sort(entries), steps) - np.searchsorted(np.sort(times), steps)
    hazard = np.append(0, np.cumsum(events / np.maximum(at_risk, events)))
    steps = np.append(min(entries.min(), times.min()) - 1e-9, steps)
    of_rows = np.interp(times, steps, hazard)
    return steps, (hazard - of_rows.mean()) / (of_rows.std() or 1)

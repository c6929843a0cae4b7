"""Cox's regression on the filled rows, which says how likely a candidate makes a row's time to an event."""

from typing import NamedTuple

import numpy as np

from chirho_mediation.filling.ridge import LINE

STEPS = 6
MAX_STEP = 1.0  # in the sd of the log hazard ratios
REACH = 8.0  # of a log hazard ratio


class Hazard(NamedTuple):
    slopes: np.ndarray
    centre: float  # of the rows' linear predictors
    has_event: np.ndarray  # [rows]
    cumulative: np.ndarray  # the baseline hazard over each row's follow-up

    def log_likelihood(self, predictor: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Of some rows' follow-up, given linear predictors [..., rows]."""
        log_ratios = (predictor - self.centre).clip(-REACH, REACH)
        return self.has_event[rows] * log_ratios - self.cumulative[rows] * np.exp(log_ratios)


def cox(
    x: np.ndarray, times: np.ndarray, entries: np.ndarray, has_event: np.ndarray, weights: np.ndarray
) -> Hazard:
    """`x` is [any, rows]. Breslow's baseline takes turns with a Newton step of a Poisson regression."""
    steps, places = np.unique(times, return_inverse=True)
    before = steps.searchsorted(entries, "right").clip(max=places)
    events = np.bincount(places, weights * has_event)

    def baseline(ratios: np.ndarray) -> np.ndarray:
        joining = np.bincount(before, weights * ratios, len(steps))
        leaving = np.bincount(places + 1, weights * ratios)[:-1]
        at_risk = (joining - leaving).cumsum()
        cumulative = np.append(0, (events / at_risk.clip(min=1e-9)).cumsum())
        return cumulative[places + 1] - cumulative[before]

    centres = x.mean(1)
    x = x - centres[:, None]
    slopes = np.zeros(len(x))
    for _ in range(STEPS):
        ratios = np.exp((slopes @ x).clip(-REACH, REACH))
        expected = weights * ratios * baseline(ratios)
        # The baseline takes up whatever the rows at risk share.
        apart = x - (x @ expected / expected.sum())[:, None]
        information = (apart * expected) @ apart.T + LINE * np.eye(len(x))
        step = np.linalg.solve(information, x @ (weights * has_event - expected) - LINE * slopes)
        slopes += step / max(1, np.std(step @ x) / MAX_STEP)
    return Hazard(slopes, slopes @ centres, has_event, baseline(np.exp((slopes @ x).clip(-REACH, REACH))))

"""Cox's regression on the filled rows, which says how likely a candidate makes a row's time to an event."""

from typing import NamedTuple

import numpy as np

from chirho_mediation.defaults.filling.ridge import LINE_PENALTY
from chirho_mediation.numerics.newton import Derivatives, TrustRegion, maximise

COX_STEPS = 6
COX_TRUST_RADIUS = 1.0  # in the sd of the log hazard ratios
MAX_LOG_RATIO = 8.0  # a hazard ratio of about 3,000, past which one row would be all of a risk set


class Hazard(NamedTuple):
    slopes: np.ndarray
    centre: float  # of the rows' linear predictors
    has_event: np.ndarray  # [rows]
    cumulative: np.ndarray  # the baseline hazard over each row's follow-up

    def log_likelihood(self, predictor: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Of some rows' follow-up, given linear predictors [..., rows]."""
        log_ratios = (predictor - self.centre).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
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

    def hazard_ratios(slopes: np.ndarray) -> np.ndarray:
        return np.exp((slopes @ x).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO))

    def derivatives(slopes: np.ndarray) -> Derivatives:
        ratios = hazard_ratios(slopes)
        expected = weights * ratios * baseline(ratios)
        # The baseline takes up whatever the rows at risk share.
        centred = x - (x @ expected / expected.sum())[:, None]
        information = (centred * expected) @ centred.T + LINE_PENALTY * np.eye(len(x))
        return Derivatives(x @ (weights * has_event - expected) - LINE_PENALTY * slopes, information)

    trust_region = TrustRegion(lambda step: np.std(step @ x), COX_TRUST_RADIUS)
    slopes = maximise(derivatives, np.zeros(len(x)), max_steps=COX_STEPS, control=trust_region).point
    return Hazard(slopes, slopes @ centres, has_event, baseline(hazard_ratios(slopes)))

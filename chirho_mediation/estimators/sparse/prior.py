"""The spike-and-slab prior, and a state of the chains that sample under it."""

from typing import NamedTuple

import numpy as np

MAX_SLOTS = 100
ODDS_OF_ONE_MORE = 0.9  # the prior odds of a model with one more candidate
SUM_ODDS = 5.0  # of the last candidate. At even odds, intervals miss many weak effects in one study of eight
SLAB_PRIOR_SD = 0.25  # the slab's prior sd, in sds of the outcome
SLAB_PRIOR_FREEDOM = 3  # of the scaled inverse chi-square prior on the slab's variance
MIN_SLAB_SD = 3.0  # standard errors: a narrower slab could not be told from the spike
WARM_UP_STATES = 100  # the first of a chain, which are left out. Proposals are tuned in these alone


class State(NamedTuple):
    members: list[int]  # the candidates that are in the model
    slopes: np.ndarray
    others: np.ndarray  # the coefficients of the basis
    sd: float = 0.0  # of a gaussian outcome's noise
    ridge: float = 0.0  # its variance over the slab's


def slots_for(candidates: int, freedom: int) -> int:
    """The most candidates that a model may have, apart from the last one."""
    return min(candidates, max(freedom // 4, 1), MAX_SLOTS)


class Slab(NamedTuple):
    """The prior of the slab's sd."""

    typical: float
    least: float
    most: float

    @classmethod
    def of(cls, outcome_sd: float, freedom: int, most: float = np.inf) -> "Slab":
        least = min(MIN_SLAB_SD / np.sqrt(freedom), SLAB_PRIOR_SD)
        return cls(SLAB_PRIOR_SD * outcome_sd, least * outcome_sd, most * outcome_sd)

    def redrawn(self, sd: float, slopes: np.ndarray, rng: np.random.Generator) -> float:
        """Draw the sd given the slopes. One that is out of bounds leaves it as it was."""
        squares = SLAB_PRIOR_FREEDOM * self.typical**2 + slopes @ slopes
        drawn = np.sqrt(squares / rng.chisquare(SLAB_PRIOR_FREEDOM + len(slopes)))
        return drawn if self.least < drawn < self.most else sd

    def log_density(self, sd: float) -> float:
        """That of the sd's logarithm, up to a constant."""
        if not self.least <= sd <= self.most:
            return -np.inf
        return -SLAB_PRIOR_FREEDOM * (np.log(sd) + 0.5 * (self.typical / sd) ** 2)

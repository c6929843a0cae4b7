"""A Gibbs sampler for a linear or probit regression with a spike-and-slab prior on many candidates.

The model has a fixed number of slots, each empty or holding a candidate. A step empties one slot and draws what goes
there from all candidates at once, with the coefficients integrated out. So it swaps correlated candidates as easily as
it adds or drops one.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit, log_ndtr, ndtri_exp

MAX_SLOTS = 100
STEPS = 50  # slots that a sweep visits
EACH_MORE = 0.9  # the prior odds of a model with one more candidate
SUM_ODDS = 5.0  # of the last candidate. At even odds, intervals miss many weak effects in one study of eight
SLAB = 0.25  # the slab's prior sd, in sds of the outcome
MIN_SLAB = 3.0  # standard errors: a narrower slab could not be told from the spike


class State(NamedTuple):
    members: list[int]
    slopes: np.ndarray
    response: np.ndarray  # for a probit, its latent values
    sd: float
    ridge: float  # the noise's variance over the slab's


class Sampler:
    """`candidates` are [count, rows], with sd 1 and orthogonal to the `basis`, [columns, rows], of all else.

    `odds` are factors on their prior odds, with a mean of 1. The last candidate needs no slot, and has its own.
    """

    def __init__(
        self, candidates: np.ndarray, basis: np.ndarray, y: np.ndarray, is_binary: bool, odds: np.ndarray
    ) -> None:
        self.log_odds = np.log(np.append(odds, 1))
        self.x = candidates
        self.basis = basis
        self.y = y
        self.is_binary = is_binary
        self.count = len(candidates) - 1
        self.freedom = len(y) - len(basis)
        self.slots = min(self.count, max(self.freedom // 4, 1), MAX_SLOTS)
        self.lengths = np.einsum("kn,kn->k", candidates, candidates)
        self.products = lru_cache(max(2**24 // len(candidates), 4 * MAX_SLOTS))(
            lambda j: candidates @ candidates[j]
        )

    def chain(self, rng: np.random.Generator) -> Iterator[State]:
        y = self.y - 0.5 if self.is_binary else self.y
        members: list[int] = []
        slopes = np.empty(0)
        centred = y - self.basis @ y @ self.basis
        spread = 1.0 if self.is_binary else float(centred.std())
        sd = spread
        slab = SLAB * spread
        with_y = self.x @ y
        while True:
            if self.is_binary:  # Albert and Chib's latent normals
                other_slopes = self.basis @ y + rng.standard_normal(len(self.basis))
                eta = other_slopes @ self.basis + slopes @ self.x[members]
                sign = 2 * self.y - 1
                y = eta - sign * ndtri_exp(log_ndtr(sign * eta) - rng.standard_exponential(len(y)))
                with_y = self.x @ y
            ridge = (sd / slab) ** 2
            members, inverse = self._sweep(members, with_y, sd, ridge, rng)
            noise = sd * np.linalg.cholesky(inverse) @ rng.standard_normal(len(members))
            slopes = inverse @ with_y[members] + noise
            yield State(members, slopes, y, sd, ridge)
            if not self.is_binary:
                residual_squares = np.square(centred - slopes @ self.x[members]).sum()
                sd = np.sqrt(residual_squares / rng.chisquare(self.freedom))
            # The slab's variance has a scaled inverse chi-square prior with 3 degrees of freedom.
            slab_squares = 3 * (SLAB * spread) ** 2 + slopes @ slopes
            drawn = np.sqrt(slab_squares / rng.chisquare(3 + len(members)))
            slab = drawn if drawn > min(MIN_SLAB / np.sqrt(self.freedom), SLAB) * spread else slab

    def _sweep(
        self, members: list[int], with_y: np.ndarray, sd: float, ridge: float, rng: np.random.Generator
    ) -> tuple[list[int], np.ndarray]:
        """Also return the inverse of the members' penalised products."""
        given = None
        slots = [-1, *rng.integers(self.slots, size=STEPS)]  # -1 is the last candidate's own
        for slot, uniform in zip(slots, rng.random(STEPS + 1), strict=True):
            if given is None:
                given = self._given(members, with_y, ridge)
                of_empty = None
            inverse, weights, lengths, scores = given
            held = [member for member in members if member != self.count]
            emptied = None
            if slot < 0:
                emptied = self.count
            elif slot < len(held):
                emptied = held[slot]
            others = [member for member in members if member != emptied]
            if len(others) < len(members):
                place = members.index(emptied or 0)
                # Give back what the emptied member explained of each candidate.
                on_emptied = weights[place] / inverse[place, place]
                lengths = lengths + on_emptied * weights[place]
                scores = scores + on_emptied * (inverse[place] @ with_y[members])
            if slot < 0:
                log_odds = np.log(SUM_ODDS) + _log_factors(lengths[-1], scores[-1], sd, ridge)
                chosen = [self.count] if uniform < expit(log_odds) else []
            else:
                chances = of_empty if emptied is None else None
                if chances is None:
                    chances = self._chances(_log_factors(lengths, scores, sd, ridge), others)
                    of_empty = chances if emptied is None else of_empty
                candidate = int(np.searchsorted(chances, uniform * chances[-1]))
                chosen = [candidate] if candidate < self.count else []
            if {*others, *chosen} != set(members):
                members = [*others, *chosen]
                given = None
        return members, (given or self._given(members, with_y, ridge))[0]

    def _chances(self, log_factors: np.ndarray, others: list[int]) -> np.ndarray:
        """Return the cumulative odds of each candidate and, last, of an empty slot."""
        size = len(others) - 1 if self.count in others else len(others)  # the slots that are taken
        prior_odds = EACH_MORE * (size + 1) / (self.count - size) / (self.slots - size)
        log_odds = log_factors + self.log_odds + np.log(prior_odds)
        log_odds[others] = -np.inf
        log_odds[-1] = 0.0
        return np.exp(log_odds - log_odds.max()).cumsum()

    def _given(self, members: list[int], with_y: np.ndarray, ridge: float) -> tuple[np.ndarray, ...]:
        """Also return what the members leave of each candidate's square, and of its product with the response."""
        products = np.array([self.products(member) for member in members]).reshape(len(members), len(self.x))
        inverse = np.linalg.inv(products[:, members] + ridge * np.eye(len(members)))
        weights = inverse @ products
        lengths = self.lengths - np.einsum("sk,sk->k", weights, products)
        return inverse, weights, lengths, with_y - with_y[members] @ weights


def _log_factors(lengths: np.ndarray, scores: np.ndarray, sd: float, ridge: float) -> np.ndarray:
    """Return the log Bayes factor for adding each candidate."""
    precision = np.maximum(lengths, 0) + ridge
    return 0.5 * (np.log(ridge / precision) + np.square(scores / sd) / precision)

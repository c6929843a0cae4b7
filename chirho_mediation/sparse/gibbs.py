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
LEAST_SLAB = 3.0  # standard errors: a narrower slab could not be told from the spike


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
        self.x, self.basis, self.y, self.is_binary = candidates, basis, y, is_binary
        self.count, self.freedom = len(candidates) - 1, len(y) - len(basis)
        self.slots = min(self.count, max(self.freedom // 4, 1), MAX_SLOTS)
        self.lengths = np.einsum("kn,kn->k", candidates, candidates)
        self.products = lru_cache(max(2**24 // len(candidates), 4 * MAX_SLOTS))(
            lambda j: candidates @ candidates[j]
        )

    def chain(self, rng: np.random.Generator) -> Iterator[State]:
        y, members, slopes = self.y - 0.5 * self.is_binary, list[int](), np.empty(0)
        left = y - self.basis @ y @ self.basis
        spread = 1.0 if self.is_binary else float(left.std())
        sd, slab, with_y = spread, SLAB * spread, self.x @ y
        while True:
            if self.is_binary:  # Albert and Chib's latent normals
                eta = (self.basis @ y + rng.standard_normal(len(self.basis))) @ self.basis + slopes @ self.x[
                    members
                ]
                sign = 2 * self.y - 1
                y = eta - sign * ndtri_exp(log_ndtr(sign * eta) - rng.standard_exponential(len(y)))
                with_y = self.x @ y
            ridge = (sd / slab) ** 2
            members, inverse = self._sweep(members, with_y, sd, ridge, rng)
            slopes = inverse @ with_y[members] + sd * np.linalg.cholesky(inverse) @ rng.standard_normal(
                len(members)
            )
            yield State(members, slopes, y, sd, ridge)
            if not self.is_binary:
                sd = np.sqrt(np.square(left - slopes @ self.x[members]).sum() / rng.chisquare(self.freedom))
            drawn = np.sqrt((3 * (SLAB * spread) ** 2 + slopes @ slopes) / rng.chisquare(3 + len(members)))
            slab = drawn if drawn > min(LEAST_SLAB / np.sqrt(self.freedom), SLAB) * spread else slab

    def _sweep(
        self, members: list[int], with_y: np.ndarray, sd: float, ridge: float, rng: np.random.Generator
    ) -> tuple[list[int], np.ndarray]:
        """Also return the inverse of the members' penalised products."""
        given = None
        for slot, uniform in zip(
            [-1, *rng.integers(self.slots, size=STEPS)], rng.random(STEPS + 1), strict=True
        ):
            if given is None:
                given, of_empty = self._given(members, with_y, ridge), None
            inverse, weights, lengths, scores = given
            held = [member for member in members if member != self.count]
            emptied = self.count if slot < 0 else held[slot] if slot < len(held) else None
            others = [member for member in members if member != emptied]
            if len(others) < len(members):
                place = members.index(emptied or 0)
                own = weights[place] / inverse[place, place]
                lengths, scores = (
                    lengths + own * weights[place],
                    scores + own * (inverse[place] @ with_y[members]),
                )
            if slot < 0:
                log_odds = np.log(SUM_ODDS) + _log_factors(lengths[-1], scores[-1], sd, ridge)
                chosen = [self.count] * int(uniform < expit(log_odds))
            else:
                chances = of_empty if emptied is None else None
                if chances is None:
                    chances = self._chances(_log_factors(lengths, scores, sd, ridge), others)
                    of_empty = chances if emptied is None else of_empty
                found = int(np.searchsorted(chances, uniform * chances[-1]))
                chosen = [found] * (found < self.count)
            if {*others, *chosen} != set(members):
                members, given = [*others, *chosen], None
        return members, (given or self._given(members, with_y, ridge))[0]

    def _chances(self, log_factors: np.ndarray, others: list[int]) -> np.ndarray:
        """Return the cumulative odds of each candidate and, last, of an empty slot."""
        size = len(others) - (self.count in others)
        log_odds = (
            log_factors
            + self.log_odds
            + np.log(EACH_MORE * (size + 1) / (self.count - size) / (self.slots - size))
        )
        log_odds[others], log_odds[-1] = -np.inf, 0.0
        return np.exp(log_odds - log_odds.max()).cumsum()

    def _given(self, members: list[int], with_y: np.ndarray, ridge: float) -> tuple[np.ndarray, ...]:
        """Also return what the members leave of each candidate's square, and of its product with the response."""
        products = np.array([self.products(member) for member in members]).reshape(len(members), len(self.x))
        inverse = np.linalg.inv(products[:, members] + ridge * np.eye(len(members)))
        weights = inverse @ products
        lengths = self.lengths - np.einsum("sk,sk->k", weights, products)
        return inverse, weights, lengths, with_y - with_y[members] @ weights


def _log_factors(lengths: np.ndarray, scores: np.ndarray, sd: float, ridge: float) -> np.ndarray:
    precision = np.maximum(lengths, 0) + ridge
    return 0.5 * (np.log(ridge / precision) + np.square(scores / sd) / precision)

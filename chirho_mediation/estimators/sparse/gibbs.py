"""A Gibbs sampler for a linear regression with a spike-and-slab prior on many candidates.

The model has a fixed number of slots, each empty or holding a candidate. A step empties one slot and draws what goes
there from all candidates at once, with the coefficients integrated out. So it swaps correlated candidates as easily as
it adds or drops one.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from chirho_mediation.estimators.sparse.prior import (
    MAX_SLOTS,
    ODDS_OF_ONE_MORE,
    SUM_ODDS,
    Slab,
    State,
    slots_for,
)

SLOTS_A_SWEEP = 50  # slots that a sweep visits
SUM_SLOT = -1  # the slot that only the last candidate can take


class _Regression(NamedTuple):
    """The ridge regression of every candidate on the members."""

    inverse: np.ndarray  # of the members' penalised products, [members, members]
    slopes: np.ndarray  # [members, candidates]
    squares: np.ndarray  # what the members leave of each candidate's sum of squares
    scores: np.ndarray  # what they leave of its product with the response


class GibbsSampler:
    """`candidates` are [count, rows], with sd 1 and orthogonal to the `basis`, [columns, rows], of all else.

    `odds` are factors on their prior odds, with a mean of 1. The last candidate needs no slot, and has its own.
    """

    def __init__(self, candidates: np.ndarray, basis: np.ndarray, y: np.ndarray, odds: np.ndarray) -> None:
        self.log_odds = np.log(np.append(odds, 1))
        self.x = candidates
        self.basis = basis
        self.y = y
        self.count = len(candidates) - 1
        self.freedom = len(y) - len(basis)
        self.slots = slots_for(self.count, self.freedom)
        self.squares = np.einsum("kn,kn->k", candidates, candidates)
        # Each candidate's products with all the others are kept, as far as memory allows.
        cache_size = max(2**24 // len(candidates), 4 * MAX_SLOTS)
        self.products = lru_cache(cache_size)(lambda member: candidates @ candidates[member])

    def chain(self, rng: np.random.Generator) -> Iterator[State]:
        members: list[int] = []
        others = self.basis @ self.y
        centred = self.y - others @ self.basis
        sd = float(centred.std())
        slab = Slab.of(sd, self.freedom)
        slab_sd = slab.typical
        response_products = self.x @ self.y
        while True:
            ridge = (sd / slab_sd) ** 2
            members, inverse = self._sweep(members, response_products, sd, ridge, rng)
            noise = sd * np.linalg.cholesky(inverse) @ rng.standard_normal(len(members))
            slopes = inverse @ response_products[members] + noise
            yield State(members, slopes, others, sd, ridge)
            residual_squares = np.square(centred - slopes @ self.x[members]).sum()
            sd = np.sqrt(residual_squares / rng.chisquare(self.freedom))
            slab_sd = slab.redrawn(slab_sd, slopes, rng)

    def perturbed(
        self, state: State, row_weights: np.ndarray | None, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the members' slopes, and each row's noise for the other coefficients, which a state holds fixed.

        Given the bootstrap's centred `row_weights`, [rows], both come from the residuals times those.
        """
        rows = len(self.y)
        if row_weights is None:
            return state.slopes, state.sd * rng.standard_normal(rows)
        x = self.x[state.members]
        size = len(state.members)
        inverse = np.linalg.inv(x @ x.T + state.ridge * np.eye(size))
        mean_slopes = inverse @ (x @ self.y)
        residuals = self.y - state.others @ self.basis - mean_slopes @ x
        noise = residuals * row_weights * np.sqrt(rows / (self.freedom - size))
        prior_noise = state.sd * np.sqrt(state.ridge) * rng.standard_normal(size)
        return mean_slopes + inverse @ (x @ noise + prior_noise), noise

    def _sweep(
        self,
        members: list[int],
        response_products: np.ndarray,
        sd: float,
        ridge: float,
        rng: np.random.Generator,
    ) -> tuple[list[int], np.ndarray]:
        """Draw anew what some slots hold. Return the members, and the inverse of their penalised products."""
        # These two depend only on the members, so they are kept until those change.
        regression = self._regressed_on(members, response_products, ridge)
        empty_slot_odds = None

        slots = [SUM_SLOT, *rng.integers(self.slots, size=SLOTS_A_SWEEP)]
        for slot, uniform in zip(slots, rng.random(SLOTS_A_SWEEP + 1), strict=True):
            inverse, on_members, squares, scores = regression
            emptied = self._candidate_in(slot, members)
            others = [member for member in members if member != emptied]
            if emptied is not None and emptied in members:
                place = members.index(emptied)
                # Give back what the emptied member explained of each candidate.
                on_emptied = on_members[place] / inverse[place, place]
                squares = squares + on_emptied * on_members[place]
                scores = scores + on_emptied * (inverse[place] @ response_products[members])

            if slot == SUM_SLOT:
                log_odds = np.log(SUM_ODDS) + _log_bayes_factors(squares[-1], scores[-1], sd, ridge)
                chosen = [self.count] if uniform < expit(log_odds) else []
            else:
                if emptied is None and empty_slot_odds is not None:
                    odds = empty_slot_odds
                else:
                    odds = self._cumulative_odds(_log_bayes_factors(squares, scores, sd, ridge), others)
                if emptied is None:
                    empty_slot_odds = odds
                candidate = int(np.searchsorted(odds, uniform * odds[-1]))
                chosen = [candidate] if candidate < self.count else []

            if {*others, *chosen} != set(members):
                members = [*others, *chosen]
                regression = self._regressed_on(members, response_products, ridge)
                empty_slot_odds = None
        return members, regression.inverse

    def _candidate_in(self, slot: int, members: list[int]) -> int | None:
        """The members fill the first slots. The last candidate is named for its slot, whether it is there or not."""
        if slot == SUM_SLOT:
            return self.count
        in_slots = [member for member in members if member != self.count]
        return in_slots[slot] if slot < len(in_slots) else None

    def _cumulative_odds(self, log_factors: np.ndarray, others: list[int]) -> np.ndarray:
        """Return the cumulative odds of each candidate and, last, of an empty slot."""
        taken_slots = len(others) - 1 if self.count in others else len(others)
        prior_odds = (
            ODDS_OF_ONE_MORE * (taken_slots + 1) / (self.count - taken_slots) / (self.slots - taken_slots)
        )
        log_odds = log_factors + self.log_odds + np.log(prior_odds)
        log_odds[others] = -np.inf
        log_odds[-1] = 0.0
        return np.exp(log_odds - log_odds.max()).cumsum()

    def _regressed_on(self, members: list[int], response_products: np.ndarray, ridge: float) -> _Regression:
        products = np.array([self.products(member) for member in members]).reshape(len(members), len(self.x))
        inverse = np.linalg.inv(products[:, members] + ridge * np.eye(len(members)))
        slopes = inverse @ products
        squares = self.squares - np.einsum("sk,sk->k", slopes, products)
        scores = response_products - response_products[members] @ slopes
        return _Regression(inverse, slopes, squares, scores)


def _log_bayes_factors(squares: np.ndarray, scores: np.ndarray, sd: float, ridge: float) -> np.ndarray:
    """Return the log Bayes factor for adding each candidate."""
    precision = np.maximum(squares, 0) + ridge
    return 0.5 * (np.log(ridge / precision) + np.square(scores / sd) / precision)

"""A reversible-jump sampler for a spike-and-slab prior on many candidates, under any likelihood of a linear predictor.

A jump adds a member, drops one, or does both, and weighs many candidates for the place at once. Each moves the
predictor only by what the other members leave of it, so correlated candidates replace one another freely. They are
weighed by a quadratic expansion of the likelihood, and Metropolis's rule corrects its error.

Latent normals would also serve a probit, but near separation they hold the chain to the model that drew them.
"""

from collections.abc import Iterator
from itertools import count
from math import exp, log
from typing import NamedTuple

import numpy as np
from scipy.linalg.lapack import dposv

from chirho_mediation.estimators.sparse.likelihoods import Expansion, Likelihood
from chirho_mediation.estimators.sparse.prior import (
    ODDS_OF_ONE_MORE,
    SUM_ODDS,
    WARM_UP_STATES,
    Slab,
    State,
    slots_for,
)

# The model's size and the coefficients' scale are the slowest to mix, so most steps go to those.
RESCALINGS_A_STATE = 4
RESIZINGS_A_RESCALING = 2
TRIES = 24  # the candidates that one jump weighs. More cost more than they gain
STATES_A_SCAN = 2  # while it adapts, so often every candidate is weighed
MAX_SCANNED_AT_ONCE = 2**21  # candidates times rows
BLIND_SHARE = 0.4  # of the tries, which follow the prior alone
LEAPFROG_STEPS = 3
TARGET_ACCEPTANCE = 0.7
STRETCH_SDS = (0.05, 0.6)  # of a rescaling's logarithm: from many rows' precision to separation's
# In sds of the latent noise. Some twenty of many candidates separate any outcome, and would take endless slopes.
MAX_SLAB_SD = 0.7
OTHERS_PRIOR_SD = 2.5  # in sds of the latent noise, for one sd of a column. It keeps a separated arm finite


class JumpSampler:
    """`candidates` are [count, rows], with sd 1 and orthogonal to the `basis`, [columns, rows], of all else.

    `odds` are factors on their prior odds, with a mean of 1. The last candidate needs no slot, and has its own.
    """

    def __init__(
        self, candidates: np.ndarray, basis: np.ndarray, likelihood: Likelihood, odds: np.ndarray
    ) -> None:
        self.x = candidates
        self.basis = basis
        self.likelihood = likelihood
        self.odds = odds
        self.count = len(candidates) - 1
        freedom = basis.shape[1] - len(basis)
        self.slots = slots_for(self.count, freedom)
        self.slab = Slab.of(likelihood.noise_sd, freedom, MAX_SLAB_SD)
        self.others_precision = 1 / (basis.shape[1] * (OTHERS_PRIOR_SD * likelihood.noise_sd) ** 2)

    def chain(self, rng: np.random.Generator) -> Iterator[State]:
        chain = _Chain(self, rng)
        for number in count():
            is_adapting = number < WARM_UP_STATES
            if is_adapting:
                chain.adapt(number)
            for _ in range(RESCALINGS_A_STATE):
                for _ in range(RESIZINGS_A_RESCALING):
                    chain.resize()
                chain.rescale()
            chain.swap()
            chain.switch_sum()
            acceptance = chain.hamiltonian_step()
            if is_adapting:
                chain.step_size *= exp((acceptance - TARGET_ACCEPTANCE) / np.sqrt(1 + number))
            yield chain.state()


class _Model(NamedTuple):
    members: list[int]
    columns: np.ndarray  # the basis and then the members, [columns, rows]
    coefficients: np.ndarray
    predictor: np.ndarray
    expansion: Expansion


class _Offers(NamedTuple):
    """What some candidates would do if they joined a model. The first axis of each array is theirs."""

    model: _Model
    projections: np.ndarray  # on the model's columns, [candidates, columns]
    directions: np.ndarray  # what those leave, [candidates, rows]
    scores: np.ndarray  # of the likelihood along each direction
    curvatures: np.ndarray
    means: np.ndarray  # of the slopes' approximate posteriors
    precisions: np.ndarray
    log_bayes_factors: np.ndarray

    def log_error(self, place: int, slope: float, rise: float) -> float:
        """How far the log-likelihood's `rise` at a slope is above its quadratic expansion."""
        return rise - slope * (self.scores[place] - 0.5 * slope * self.curvatures[place])


class _Chain:
    def __init__(self, sampler: JumpSampler, rng: np.random.Generator) -> None:
        self.sampler = sampler
        self.rng = rng
        self._set_slab_sd(sampler.slab.typical)
        self.model = self._model([], sampler.basis, np.zeros(len(sampler.basis)))
        self.is_growing = True
        # These are tuned, and then fixed.
        self.step_size = 0.5
        self.row_weights = self.model.expansion.curvature + 1e-6
        self.scanned = np.zeros(sampler.count)  # each candidate's chance of taking a place, over the scans
        self._set_tries(sampler.odds)

    def state(self) -> State:
        others, slopes = np.split(self.model.coefficients, [len(self.sampler.basis)])
        return State(self.model.members, slopes, others)

    def adapt(self, number: int) -> None:
        """Learn how much each row says, and which candidates are worth trying."""
        sampler = self.sampler
        self.row_weights += (self.model.expansion.curvature - self.row_weights) * 2 / (number + 3)
        if number % STATES_A_SCAN:
            return
        in_slots = self._in_slots()
        dropped = int(self.rng.choice(in_slots)) if in_slots and self.rng.random() < 0.5 else None
        chunks = np.array_split(sampler.x[:-1], 1 + sampler.x.size // MAX_SCANNED_AT_ONCE)
        model = (
            self.model if dropped is None else self._offers_instead(dropped, sampler.x[dropped, None]).model
        )
        log_factors = np.concatenate([self._offers_to(model, chunk).log_bayes_factors for chunk in chunks])
        log_factors[[member for member in model.members if member < sampler.count]] = log_factors.min()
        chances = sampler.odds * np.exp(log_factors - log_factors.max())
        chances /= chances.sum()
        # Later scans count for more, since the first ones see models that the chain soon leaves.
        self.scanned += (chances - self.scanned) * 2 / (number / STATES_A_SCAN + 2)
        blind = sampler.odds / sampler.odds.sum()
        self._set_tries(BLIND_SHARE * blind + (1 - BLIND_SHARE) * self.scanned)

    def _set_tries(self, chances: np.ndarray) -> None:
        chances = chances / chances.sum()
        self.cumulative_chances = chances.cumsum()[:-1]
        self.log_try_weights = np.log(self.sampler.odds / (TRIES * chances))

    def _in_slots(self) -> list[int]:
        return [member for member in self.model.members if member != self.sampler.count]

    def resize(self) -> None:
        """Go on adding members, or dropping them, until a jump is refused. That is faster than a random walk."""
        if not self._jump_in_slot(drops=not self.is_growing, adds=self.is_growing):
            self.is_growing = not self.is_growing

    def swap(self) -> None:
        self._jump_in_slot(drops=True, adds=True)

    def switch_sum(self) -> None:
        last = self.sampler.count
        is_member = last in self.model.members
        self._jump(np.array([last]), np.log([SUM_ODDS]), drops=is_member, adds=not is_member)

    def _jump_in_slot(self, drops: bool, adds: bool) -> bool:
        sampler = self.sampler
        uniforms = self.rng.random(TRIES)
        tries = self.cumulative_chances.searchsorted(uniforms)
        others = self._in_slots()
        if len(others) == (0 if drops else sampler.slots):
            return False
        if drops:  # the member is one of the tries for its own place
            tries[0] = others.pop(int(uniforms[0] * len(others)))
        # The prior odds of one more, over the number of members that a drop chooses among.
        log_odds = self.log_try_weights[tries] + log(ODDS_OF_ONE_MORE / (sampler.count - len(others)))
        if others:
            log_odds[(tries[:, None] == others).any(1)] = -np.inf
        return self._jump(tries, log_odds, drops, adds)

    def _jump(self, tries: np.ndarray, log_odds: np.ndarray, drops: bool, adds: bool) -> bool:
        """Propose to drop the first of the tries, to add one of them, or both. Return whether that was accepted."""
        rng = self.rng
        candidates = self.sampler.x.take(tries, 0)
        offers = (
            self._offers_instead(int(tries[0]), candidates)
            if drops
            else self._offers_to(self.model, candidates)
        )
        reduced = offers.model
        base = reduced.expansion.value
        # The odds that the place is taken, by the first try or an earlier one, and so on.
        log_totals = np.logaddexp.accumulate(log_odds + offers.log_bayes_factors)
        if base == -np.inf or log_totals[-1] == -np.inf:
            return False

        proposal = reduced
        log_ratio = 0.0
        if drops:
            slope = self.model.coefficients[self._place_of(int(tries[0]))]
            log_ratio -= log_totals[-1] + offers.log_error(0, slope, self.model.expansion.value - base)
        if adds:
            place = int(log_totals.searchsorted(log_totals[-1] - rng.standard_exponential()))
            slope = offers.means[place] + rng.standard_normal() / offers.precisions[place] ** 0.5
            proposal = self._model(
                [*reduced.members, int(tries[place])],
                np.concatenate([reduced.columns, candidates[place, None]]),
                np.concatenate([reduced.coefficients - slope * offers.projections[place], [slope]]),
            )
            log_ratio += log_totals[-1] + offers.log_error(place, slope, proposal.expansion.value - base)
        is_accepted = log_ratio > -rng.standard_exponential()
        if is_accepted:
            self.model = proposal
        return is_accepted

    def _place_of(self, member: int) -> int:
        return len(self.sampler.basis) + self.model.members.index(member)

    def _offers_instead(self, member: int, candidates: np.ndarray) -> _Offers:
        """Drop a member, which is the first of the candidates. The others take over what they can of its part."""
        model = self.model
        place = self._place_of(member)
        columns = np.concatenate([model.columns[:place], model.columns[place + 1 :]])
        coefficients = np.concatenate([model.coefficients[:place], model.coefficients[place + 1 :]])
        projections = self._projections(columns, candidates)
        coefficients += model.coefficients[place] * projections[0]
        members = [other for other in model.members if other != member]
        return self._offers(self._model(members, columns, coefficients), candidates, projections)

    def _offers_to(self, model: _Model, candidates: np.ndarray) -> _Offers:
        return self._offers(model, candidates, self._projections(model.columns, candidates))

    def _offers(self, model: _Model, candidates: np.ndarray, projections: np.ndarray) -> _Offers:
        directions = candidates - projections @ model.columns
        scores = directions @ model.expansion.gradient
        curvatures = (directions * directions) @ model.expansion.curvature
        prior = self.precisions[: len(model.columns)]
        precisions = curvatures + (projections * projections) @ prior + self.slab_sd**-2
        gradients = scores + projections @ (prior * model.coefficients)
        means = gradients / precisions
        log_factors = 0.5 * (gradients * means - np.log(precisions * self.slab_sd**2))
        return _Offers(model, projections, directions, scores, curvatures, means, precisions, log_factors)

    def _projections(self, columns: np.ndarray, candidates: np.ndarray) -> np.ndarray:
        """Their ridge regressions on the columns, [candidates, columns]. Fixed weights keep a jump reversible."""
        weighted = columns * self.row_weights
        return dposv(self._metric(columns, weighted), weighted @ candidates.T)[1].T

    def _metric(self, columns: np.ndarray, weighted: np.ndarray) -> np.ndarray:
        metric = weighted @ columns.T
        metric.ravel()[:: len(metric) + 1] += self.precisions[: len(metric)]
        return metric

    def _set_slab_sd(self, sd: float) -> None:
        sampler = self.sampler
        self.slab_sd = sd
        self.precisions = np.full(len(sampler.basis) + sampler.slots + 1, sd**-2)
        self.precisions[: len(sampler.basis)] = sampler.others_precision

    def _model(self, members: list[int], columns: np.ndarray, coefficients: np.ndarray) -> _Model:
        predictor = coefficients @ columns
        return _Model(members, columns, coefficients, predictor, self.sampler.likelihood(predictor))

    def hamiltonian_step(self) -> float:
        """Move all the coefficients together, and return the chance that the move had."""
        start = self.model
        columns = start.columns
        prior = self.precisions[: len(columns)]
        scale = np.linalg.inv(np.linalg.cholesky(self._metric(columns, columns * self.row_weights)))
        step_size = self.step_size * self.rng.uniform(0.3, 1.2)  # so that no one size can hold a chain still

        def force(model: _Model) -> np.ndarray:
            return scale @ (columns @ model.expansion.gradient - prior * model.coefficients)

        def energy(model: _Model, momentum: np.ndarray) -> float:
            return 0.5 * (momentum @ momentum + prior @ model.coefficients**2) - model.expansion.value

        first_momentum = self.rng.standard_normal(len(columns))
        momentum = first_momentum + 0.5 * step_size * force(start)
        end = start
        for number in range(1, LEAPFROG_STEPS + 1):
            end = self._model(start.members, columns, end.coefficients + step_size * (momentum @ scale))
            momentum = momentum + (step_size if number < LEAPFROG_STEPS else 0.5 * step_size) * force(end)
        acceptance = exp(min(energy(start, first_momentum) - energy(end, momentum), 0))
        if self.rng.random() < acceptance:
            self.model = end
        return acceptance

    def rescale(self) -> None:
        """Draw the slab's sd given the slopes, and then stretch it together with every coefficient.

        Near separation the data hardly bound that scale, along which neither could move far while the other is held.
        """
        sampler = self.sampler
        rng = self.rng
        width = len(sampler.basis)
        sd = sampler.slab.redrawn(self.slab_sd, self.model.coefficients[width:], rng)

        def log_density(model: _Model, slab_sd: float) -> float:
            others = model.coefficients[:width]
            of_others = -0.5 * sampler.others_precision * (others @ others)
            return model.expansion.value + sampler.slab.log_density(slab_sd) + of_others

        model = self.model
        log_factor = rng.standard_normal() * rng.uniform(*STRETCH_SDS)
        factor = exp(log_factor)
        stretched = self._model(model.members, model.columns, factor * model.coefficients)
        rise = log_density(stretched, factor * sd) - log_density(model, sd)
        if rise + width * log_factor > -rng.standard_exponential():
            self.model = stretched
            sd *= factor
        self._set_slab_sd(sd)

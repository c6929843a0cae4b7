"""Running a sampler's chains until they agree on the indirect effect."""

from collections.abc import Iterator
from itertools import islice
from math import ceil
from typing import NamedTuple, Protocol

import numpy as np

from chirho_mediation.errors import FitError
from chirho_mediation.estimators.sparse.prior import WARM_UP_STATES, State
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.study.stated import Settings

CHAINS = 4
MIN_STATES_A_CHAIN = 250
THINNINGS = (1, 2, 3, 4, 6, 8, 12, 16)  # the chains are lengthened by each in turn, until they converge
MAX_SPARSE_R_HAT = 1.03
MIN_SPARSE_ESS = 200


class Sampler(Protocol):
    def chain(self, rng: np.random.Generator) -> Iterator[State]: ...


class Converged(NamedTuple):
    states: list[State]  # one for each draw
    diagnostics: Diagnostics
    thinning: int


def converged(sampler: Sampler, moves: np.ndarray, settings: Settings, name: str) -> Converged:
    """`moves` are how far the treatment moves each candidate."""
    from arviz_stats.base import array_stats

    length = WARM_UP_STATES + max(ceil(settings.draws / CHAINS), MIN_STATES_A_CHAIN)
    chains = [sampler.chain(rng) for rng in Stream.SPARSE.generator(settings.seed).spawn(CHAINS)]
    visited: list[list[State]] = [[] for _ in chains]
    with progress_bar("Sampling", CHAINS * length) as bar:
        for thinning in THINNINGS:
            bar.total = CHAINS * length * thinning
            for chain, states in zip(chains, visited, strict=True):
                for state in islice(chain, length * thinning - len(states)):
                    states.append(state)
                    bar.update()
            by_chain = [states[WARM_UP_STATES * thinning :: thinning] for states in visited]
            effects = np.array(
                [[state.slopes @ moves[state.members] for state in states] for states in by_chain]
            )
            # The diagnostics use ranks, so the ties at 0 are broken.
            effects += 1e-12 * np.random.default_rng(0).standard_normal(effects.shape)
            r_hat = float(array_stats.rhat(effects))
            ess = float(array_stats.ess(effects))
            if r_hat < MAX_SPARSE_R_HAT and ess > MIN_SPARSE_ESS:
                interleaved = [state for at_step in zip(*by_chain, strict=True) for state in at_step]
                chosen = np.linspace(0, len(interleaved) - 1, settings.draws).astype(int)
                diagnostics = Diagnostics((name,), "mcmc", min(ess, settings.draws), r_hat=r_hat, ess=ess)
                return Converged([interleaved[position] for position in chosen], diagnostics, thinning)
    raise FitError(
        f"MCMC did not converge under the sparse prior: R-hat {r_hat:.3f}, {ess:.0f} effective draws. "
        "Leave out mediators that are near copies of others"
    )


def further_states(sampler: Sampler, count: int, thinning: int, rng: np.random.Generator) -> list[State]:
    """Take `count` states from one chain, at a thinning that has been found to be enough."""
    start = WARM_UP_STATES * thinning
    return list(islice(sampler.chain(rng), start, start + count * thinning, thinning))

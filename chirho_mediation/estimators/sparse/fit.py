"""A sparse fit, as an ordinary structural model whose mediators are the sums that the outcome takes of them all.

A sum differs between draws, and so does its equation. Its noise is that of the same sum of the mediators' residuals,
so their correlation is allowed for.

An effect that is too small to be picked would be taken for a direct effect. So half the prior's weight goes to the
mediators that the treatment moves. If they are many, their sum, each weighed by its move, is one more candidate.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import reduce
from itertools import islice
from math import ceil
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit

from chirho_mediation.errors import DataError, FitError
from chirho_mediation.estimators.sparse.gibbs import GibbsSampler, State
from chirho_mediation.estimators.sparse.shares import design_contrast
from chirho_mediation.estimators.sparse.sums import SumsIn, multipliers, multipliers_if_treated
from chirho_mediation.estimators.structural.assembly import Assembled
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.pooling import with_tables
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.least_squares import RANK_TOLERANCE
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.numerics.least_squares import least_squares, orthonormal
from chirho_mediation.progress import progress_bar, tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import Arms, choose_arms
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.study.stated import Settings
from chirho_mediation.tables.column import Table

GIBBS_CHAINS = 4
WARM_UP_STATES = 100
MIN_STATES_A_CHAIN = 250
THINNINGS = (1, 4, 16)  # tried in turn, until the chains converge
MAX_GIBBS_R_HAT = 1.03
MIN_GIBBS_ESS = 200
MIN_SPARE_ROWS = 20  # beyond the covariates' columns
MIN_SUMMED_MEDIATORS = 10  # the effective number that must be moved for their sum to be a candidate
PRODUCT_ODDS = 0.5  # of a mediator's products with the treatment, over those of its own slope
MAX_RELATIVE_MOVE = 2  # times the median: a larger move counts as this in the sum


class _ImputationDraws(NamedTuple):
    """The draws that one imputation gives."""

    draws: dict[str, np.ndarray]
    slots: list[np.ndarray]  # for each draw, the mediator of each candidate in the model
    sums: list[np.ndarray]  # for each draw, the sum that each of those is part of
    shares: list[np.ndarray]  # for each draw, their parts in that sum's mean, [slots, coefficients]
    moved: np.ndarray  # the chance that the treatment moves each mediator
    mean_sums: np.ndarray  # each row's posterior mean of each sum, [sums, rows]


def sparse_fit(analysis: Analysis, assembled: Assembled, with_mediators: Sequence[Table]) -> Fit:
    """`with_mediators` are the filled tables, of which the assembled ones have only the other columns.

    The draws take the imputations in turn. The first one's chains show how long those of the others must be.
    """
    _, study, _, model = assembled
    settings = analysis.settings
    roles = study.roles
    imputations = len(study.tables)
    arms = choose_arms(study.table[roles.treatment], analysis.question)
    parts = []
    for number, table in enumerate(tracked(with_mediators, "Imputations")):
        problem = _Problem(table, roles, model, arms, settings)
        if number == 0:
            states, diagnostics, thinning = _sample(problem.sampler, problem.moves, settings, roles.outcome)
            states = states[::imputations]
        else:
            chain = problem.sampler.chain(Stream.SPARSE.generator(settings.seed, 2, number))
            wanted = len(range(number, settings.draws, imputations))
            start = WARM_UP_STATES * thinning
            states = list(islice(chain, start, start + wanted * thinning, thinning))
        parts.append(problem.draws_from(states, study.sampling, slice(number, None, imputations)))

    # The parts lie one after another, and this order deals them out in turn.
    imputation_of_draw = np.arange(settings.draws) % imputations
    order = np.argsort(np.argsort(imputation_of_draw, kind="stable"))
    draws = {
        site: torch.from_numpy(np.concatenate([part.draws[site] for part in parts])[order])
        for site in parts[0].draws
    }
    by_arm = (
        "that may differ with the treatment" if len(roles.mediators) > 1 else "that is the same in every arm"
    )
    message = (
        f"The {len(roles.pooled):,} mediators have a sparse prior, and each acts along a straight line "
        f"{by_arm}. inclusion() gives each one's probability of mattering."
    )
    mean_sums = zip(roles.mediators, np.mean([part.mean_sums for part in parts], 0), strict=True)
    columns = [replace(study.table[name], values=values) for name, values in mean_sums]
    study = study.with_tables(lambda table: reduce(Table.with_column, columns, table))
    fit = replace(
        Fit.of(analysis, study, Posterior(draws, (diagnostics,)), model),
        findings=(Note("sparse_prior", message),),
        pool={
            "slots": _padded([slots for part in parts for slots in part.slots], -1)[order],
            "sums": _padded([sums for part in parts for sums in part.sums], 0)[order],
            "shares": _padded([shares for part in parts for shares in part.shares], 0)[order],
            "moved": np.mean([part.moved for part in parts], 0),
        },
    )
    return with_tables(fit, study.tables, study.filled)


def _padded(by_draw: list[np.ndarray], empty: int) -> np.ndarray:
    """Stack arrays of [slots, ...] as [draws, most slots, ...], with `empty` where a draw has fewer."""
    first = by_draw[0]
    max_slots = max(*map(len, by_draw), 1)
    padded = np.full((len(by_draw), max_slots, *first.shape[1:]), empty, first.dtype)
    for row, values in zip(padded, by_draw, strict=True):
        row[: len(values)] = values
    return padded


class _Problem:
    """One table's candidates for the outcome's regression, and each one's own regression on the treatment."""

    def __init__(
        self, table: Table, roles: Roles, model: StructuralModel, arms: Arms, settings: Settings
    ) -> None:
        self.settings = settings
        *self.sum_equations, self.outcome = (node.equation for node in model.regressions.values())
        sums = list(roles.mediators)
        columns = {name: torch.from_numpy(table[name].values) for name in roles.columns}
        mediator_design = self.sum_equations[0].design.matrix(columns).numpy()
        self.mediator_design = mediator_design
        self.in_outcome = SumsIn(self.outcome, sums, columns, are_crossed=True)
        self.in_later_sums = [
            SumsIn(equation, sums[:number], columns, are_crossed=False)
            for number, equation in enumerate(self.sum_equations[1:], 1)
        ]
        self.multipliers = multipliers(self.outcome, columns)[: len(sums)]
        y = self.outcome.position(columns[self.outcome.name]).numpy()
        basis = orthonormal(self.in_outcome.other_columns.T)
        self.pseudo_inverse = np.linalg.pinv(mediator_design)
        if len(y) - len(basis) < MIN_SPARE_ROWS:
            raise DataError(
                f"a sparse prior needs {MIN_SPARE_ROWS} rows more than the covariates have columns"
            )

        # Regress every mediator on the treatment and the covariates. Each array has a row for each mediator.
        values = np.array([table[mediator].values for mediator in roles.pooled])
        # Centring a constant would leave rounding, which would pass for a move.
        varies = np.ptp(values, axis=1, keepdims=True) > 0
        values = (values - values.mean(1, keepdims=True)) * varies
        paths = values @ self.pseudo_inverse.T
        residuals = values - paths @ mediator_design.T
        leverage = np.einsum("np,pn->n", mediator_design, self.pseudo_inverse)
        residuals /= np.sqrt(1 - leverage.clip(max=0.9))

        # Test whether the treatment moves each mediator, with a sandwich standard error.
        contrast = design_contrast(self.sum_equations[0], columns, arms)
        standard_errors = np.linalg.norm(residuals * (contrast @ self.pseudo_inverse), axis=1)
        z = paths @ contrast / (standard_errors + 1e-300)
        self.moved = _chance_moved(z)

        # The weighted sum of the moved mediators counts as one more.
        self.sum_weights = _sum_weights(z, self.moved, values.std(1))
        self.values = np.vstack([values, self.sum_weights @ values])
        self.paths = np.vstack([paths, self.sum_weights @ paths])
        self.residuals = np.vstack([residuals, self.sum_weights @ residuals])

        # Each is a candidate for each sum. The very last candidate is that weighted sum, in the first one.
        self.sum_of, self.mediator_of = np.divmod(np.arange(len(sums) * len(self.values)), len(self.values))
        self.sum_of = len(sums) - 1 - self.sum_of
        candidates = (self.multipliers[::-1, None] * self.values).reshape(-1, len(y))

        # The sampler takes what the outcome's other columns leave of each candidate, scaled to an sd of 1.
        unexplained = candidates - candidates @ basis.T @ basis
        sds = unexplained.std(1)
        self.scales = np.where(sds > 1e-6 * candidates.std(1), sds, np.inf)
        if_treated = multipliers_if_treated(self.outcome, columns, arms)
        self.moves = (self.paths @ contrast)[self.mediator_of] * if_treated[self.sum_of] / self.scales
        mediator_odds = np.append(0.5 + 0.5 * (self.moved + 1e-9) / np.mean(self.moved + 1e-9), 1)
        sum_odds = np.where(self.sum_of > 0, PRODUCT_ODDS / max(len(sums) - 1, 1), 1)
        prior_odds = (mediator_odds[self.mediator_of] * sum_odds)[:-1]
        is_binary = bool(self.outcome.support)
        self.sampler = GibbsSampler(
            unexplained / self.scales[:, None], basis, y, is_binary, prior_odds / prior_odds.mean()
        )

    def draws_from(self, states: list[State], sampling: Sampling, turns: slice) -> _ImputationDraws:
        """Turn the states into the draws whose `turns` they take."""
        settings = self.settings
        count, rows = self.multipliers.shape
        is_robust = settings.intervals == "robust"
        rng = Stream.SPARSE.generator(settings.seed, 1, turns.start)
        bootstrap = Bootstrap(sampling, rows, settings.seed)
        replicates = (replicate for _, chunk in bootstrap.weights(settings.draws) for replicate in chunk)
        replicates_in_turn = islice(replicates, turns.start, None, turns.step)

        slots = []
        sums = []
        shares = []
        parameters = []
        mean_sums = np.zeros((count, rows))
        for state, unit_weights in zip(states, replicates_in_turn, strict=True):
            mediators = self.mediator_of[state.members]
            sum_of = self.sum_of[state.members]
            row_weights = unit_weights[bootstrap.unit] - 1
            slopes, noise = _slopes(self.sampler, state, row_weights, is_robust, rng)
            slopes = slopes / self.scales[state.members]

            # A multiplier bootstrap of their residuals draws the members' own coefficients.
            if not is_robust:
                row_weights = rng.standard_normal(rows)
            paths = self.paths[mediators] + (self.residuals[mediators] * row_weights) @ self.pseudo_inverse.T
            draw_slots, draw_shares = _apart_from_sum(mediators, sum_of, slopes, paths, self.sum_weights)
            slots.append(draw_slots)
            sums.append(sum_of)
            shares.append(draw_shares)

            by_sum = (sum_of == np.arange(count)[:, None]) * slopes  # [sums, members]
            totals = by_sum @ self.values[mediators]
            mean_sums += totals / len(states)
            of_sums = self._sum_parameters(by_sum @ paths, by_sum @ self.residuals[mediators])
            parameters.append(of_sums | self._outcome_parameters(state, totals, noise))
        draws = {site: np.array([of_draw[site] for of_draw in parameters]) for site in parameters[0]}
        return _ImputationDraws(draws, slots, sums, shares, self.moved, mean_sums)

    def _sum_parameters(self, paths: np.ndarray, residuals: np.ndarray) -> dict[str, np.ndarray]:
        """From each sum's mean, [sums, coefficients], and residuals, [sums, rows], to those of their chain."""
        coefficients = [paths[0]]
        sds = [residuals[0].std()]
        for number, in_sum in enumerate(self.in_later_sums, 1):
            slopes = least_squares(residuals[:number].T, residuals[number], RANK_TOLERANCE)
            rest = self.mediator_design @ (paths[number] - slopes @ paths[:number]) + slopes @ in_sum.centres
            coefficients.append(in_sum.coefficients(slopes, rest))
            sds.append(np.std(residuals[number] - slopes @ residuals[:number]))
        parameters = {}
        for equation, of_sum, sd in zip(self.sum_equations, coefficients, sds, strict=True):
            parameters[equation.site("coefficients")] = of_sum
            parameters[equation.site("sd")] = np.array([sd + 1e-12])
        return parameters

    def _outcome_parameters(
        self, state: State, totals: np.ndarray, noise: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Each sum, [sums, rows], has a slope of 1."""
        outcome = self.outcome
        centred = totals - self.in_outcome.centres[:, None]
        rest = state.response - (self.multipliers * centred).sum(0) + noise
        parameters = {outcome.site("coefficients"): self.in_outcome.coefficients(np.ones(len(totals)), rest)}
        if not outcome.support:
            parameters[outcome.site("sd")] = np.array([state.sd])
        return parameters


def _sum_weights(z: np.ndarray, chance_moved: np.ndarray, sds: np.ndarray) -> np.ndarray:
    """Return each mediator's weight in the sum of many small effects. All are 0 unless many are moved."""
    is_moved = chance_moved > 0.5
    # Large moves are capped, so that no one mediator makes up the sum.
    if is_moved.any():
        max_move = MAX_RELATIVE_MOVE * np.median(np.abs(z[is_moved]))
        z = z.clip(-max_move, max_move)
    expected_moves = chance_moved * z
    is_diffuse = np.sum(expected_moves**2) ** 2 > MIN_SUMMED_MEDIATORS * np.sum(expected_moves**4)
    if not is_diffuse:
        return np.zeros(len(z))
    return expected_moves / (sds + 1e-300)


def _apart_from_sum(
    mediators: np.ndarray, sum_of: np.ndarray, slopes: np.ndarray, paths: np.ndarray, sum_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots and their shares, [members, coefficients], with each member's part of the weighted sum its own.

    A member that only cancels that part does nothing, so what is left of it counts among the small effects.
    """
    slots = mediators.copy()
    shares = slopes[:, None] * paths
    weighted_sum = len(sum_weights)
    for place in np.flatnonzero(mediators == weighted_sum):
        slopes_through_sum = slopes[place] * np.append(sum_weights, 0)[mediators] * (sum_of == sum_of[place])
        shares += slopes_through_sum[:, None] * paths
        shares[place] -= slopes_through_sum @ paths
        only_cancels = np.abs(slopes + slopes_through_sum) < np.abs(slopes_through_sum)
        slots[only_cancels] = weighted_sum
    return slots, shares


def _chance_moved(z: np.ndarray) -> np.ndarray:
    """Each z is standard normal or, if the treatment moves its mediator, wider. This mixture is fitted by EM."""
    share = 0.5
    variance = 4 + float(np.mean(z**2))
    for _ in range(100):
        log_likelihood_ratio = 0.5 * (z**2 * (1 - 1 / variance) - np.log(variance))
        chance = expit(np.log(share / (1 - share)) + log_likelihood_ratio)
        share = (chance.sum() + 1) / (len(z) + 2)
        variance = max(chance @ z**2 / (chance.sum() + 1e-9), 4.0)
    return chance


def _sample(
    sampler: GibbsSampler, moves: np.ndarray, settings: Settings, name: str
) -> tuple[list[State], Diagnostics, int]:
    """`moves` are how far the treatment moves each candidate. The chains are judged by the indirect effect.

    Also return the thinning that they needed.
    """
    from arviz_stats.base import array_stats

    states_a_chain = max(ceil(settings.draws / GIBBS_CHAINS), MIN_STATES_A_CHAIN)
    chains = [sampler.chain(rng) for rng in Stream.SPARSE.generator(settings.seed).spawn(GIBBS_CHAINS)]
    for thinning in THINNINGS:
        by_chain = _run_chains(chains, states_a_chain, thinning)
        effects = np.array([[state.slopes @ moves[state.members] for state in states] for states in by_chain])
        # The diagnostics use ranks, so the ties at 0 are broken.
        effects += 1e-12 * np.random.default_rng(0).standard_normal(effects.shape)
        r_hat = float(array_stats.rhat(effects))
        ess = float(array_stats.ess(effects))
        if r_hat < MAX_GIBBS_R_HAT and ess > MIN_GIBBS_ESS:
            interleaved = [state for at_step in zip(*by_chain, strict=True) for state in at_step]
            chosen = np.linspace(0, len(interleaved) - 1, settings.draws).astype(int)
            diagnostics = Diagnostics((name,), "mcmc", min(ess, settings.draws), r_hat=r_hat, ess=ess)
            return [interleaved[position] for position in chosen], diagnostics, thinning
    raise FitError(
        f"MCMC did not converge under the sparse prior: R-hat {r_hat:.3f}, {ess:.0f} effective draws. "
        "Leave out mediators that are near copies of others"
    )


def _run_chains(chains: Sequence[Iterator[State]], count: int, thinning: int) -> list[list[State]]:
    """Advance each chain, and return `count` of its states from after a warm-up."""
    length = WARM_UP_STATES + count
    by_chain = []
    with progress_bar("Sampling", len(chains) * length) as bar:
        for chain in chains:
            states = []
            for state in islice(chain, 0, length * thinning, thinning):
                states.append(state)
                bar.update()
            by_chain.append(states[WARM_UP_STATES:])
    return by_chain


def _slopes(
    sampler: GibbsSampler, state: State, row_weights: np.ndarray, is_robust: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the members' slopes, and each row's noise for the other coefficients.

    If robust, both come from the residuals times the bootstrap's centred `row_weights`, [rows].
    """
    rows = len(row_weights)
    if sampler.is_binary or not is_robust:
        return state.slopes, state.sd * rng.standard_normal(rows)
    x = sampler.x[state.members]
    size = len(state.members)
    inverse = np.linalg.inv(x @ x.T + state.ridge * np.eye(size))
    mean_slopes = inverse @ (x @ state.response)
    residuals = state.response - sampler.basis @ state.response @ sampler.basis - mean_slopes @ x
    noise = residuals * row_weights * np.sqrt(rows / (sampler.freedom - size))
    prior_noise = state.sd * np.sqrt(state.ridge) * rng.standard_normal(size)
    return mean_slopes + inverse @ (x @ noise + prior_noise), noise

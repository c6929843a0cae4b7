"""One table's candidates, and the draws that the states of their chains give.

An effect that is too small to be picked would be taken for a direct effect. So half the prior's weight goes to the
mediators that the treatment moves. If they are many, their sum, each weighed by its move, is one more candidate.
"""

from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit

from chirho_mediation.errors import DataError
from chirho_mediation.estimators.sparse.gibbs import GibbsSampler
from chirho_mediation.estimators.sparse.hazard import draw_baseline
from chirho_mediation.estimators.sparse.jumps import JumpSampler
from chirho_mediation.estimators.sparse.likelihoods import Cox, Likelihood, Logit, Probit
from chirho_mediation.estimators.sparse.prevalence import shift_to_prevalence
from chirho_mediation.estimators.sparse.prior import State
from chirho_mediation.estimators.sparse.shares import design_contrast
from chirho_mediation.estimators.sparse.sums import SumsIn, multipliers, multipliers_if_treated
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.model.baseline import FollowUp
from chirho_mediation.model.least_squares import RANK_TOLERANCE
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.numerics.least_squares import least_squares, orthonormal
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.study.stated import Settings
from chirho_mediation.tables.column import Table

MIN_SPARE_ROWS = 20  # beyond the covariates' columns
MIN_SUMMED_MEDIATORS = 10  # the effective number that must be moved for their sum to be a candidate
PRODUCT_ODDS = 0.5  # of a mediator's products with the treatment, over those of its own slope
MAX_RELATIVE_MOVE = 2  # times the median: a larger move counts as this in the sum


class ImputationDraws(NamedTuple):
    """The draws that one imputation gives."""

    draws: dict[str, np.ndarray]
    slots: list[np.ndarray]  # for each draw, the mediator of each candidate in the model
    sums: list[np.ndarray]  # for each draw, the sum that each of those is part of
    shares: list[np.ndarray]  # for each draw, their parts in that sum's mean, [slots, coefficients]
    moved: np.ndarray  # the chance that the treatment moves each mediator
    mean_sums: np.ndarray  # each row's posterior mean of each sum, [sums, rows]


class Problem:
    """One table's candidates for the outcome's regression, and each one's own regression on the treatment."""

    def __init__(
        self,
        table: Table,
        roles: Roles,
        sampling: Sampling,
        model: StructuralModel,
        arms: Arms,
        settings: Settings,
    ) -> None:
        self.settings = settings
        self.sampling = sampling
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
        self.y = y
        self.follow_up = None
        if self.outcome.baseline:
            self.follow_up = FollowUp.of(table, roles, self.outcome.causes, np.arange(len(y)))
        self.weights = sampling.weights_of(np.arange(len(y)))
        if len(y) - len(basis) < MIN_SPARE_ROWS:
            raise DataError(
                f"a sparse prior needs {MIN_SPARE_ROWS} rows more than the covariates have columns"
            )

        # Regress every mediator on the treatment and the covariates. Each array has a row for each mediator.
        values = np.array([table[mediator].values for mediator in roles.pooled])
        # Centring a constant would leave rounding, which would pass for a move.
        varies = np.ptp(values, axis=1, keepdims=True) > 0
        values = (values - values.mean(1, keepdims=True)) * varies
        contrast = design_contrast(self.sum_equations[0], columns, arms)
        # The prior must not know the outcome, which the weights of cases and controls would tell it.
        unweighted = _regressed(values, mediator_design, np.ones(len(y)), contrast)
        seems_moved = _chance_moved(unweighted.z)
        self.moved = seems_moved
        self.pseudo_inverse, paths, residuals, _ = unweighted
        if sampling.weights is not None:
            self.pseudo_inverse, paths, residuals, z = _regressed(
                values, mediator_design, self.weights, contrast
            )
            self.moved = _chance_moved(z)

        # The weighted sum of the moved mediators counts as one more.
        self.sum_weights = _sum_weights(unweighted.z, seems_moved, values.std(1))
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
        mediator_odds = np.append(0.5 + 0.5 * (seems_moved + 1e-9) / np.mean(seems_moved + 1e-9), 1)
        sum_odds = np.where(self.sum_of > 0, PRODUCT_ODDS / max(len(sums) - 1, 1), 1)
        prior_odds = (mediator_odds[self.mediator_of] * sum_odds)[:-1]
        standardised = unexplained / self.scales[:, None]
        odds = prior_odds / prior_odds.mean()
        self.sampler: GibbsSampler | JumpSampler
        if self.follow_up or self.outcome.support:
            self.sampler = JumpSampler(standardised, basis, self._likelihood(), odds)
        else:
            self.sampler = GibbsSampler(standardised, basis, y, odds)

    def _likelihood(self) -> Likelihood:
        rows = self.follow_up
        baseline = self.outcome.baseline
        if rows and baseline:
            start = rows.start(baseline.edges, baseline.steps)
            return Cox(start, rows.time, rows.cause > 0, rows.arm(self.outcome.arms))
        return Probit(self.y) if self.outcome.link == "probit" else Logit(self.y)

    def draws_from(self, states: list[State], turns: slice) -> ImputationDraws:
        """Turn the states into the draws whose `turns` they take."""
        settings = self.settings
        count, rows = self.multipliers.shape
        is_robust = settings.intervals == "robust"
        rng = Stream.SPARSE.generator(settings.seed, 1, turns.start)
        bootstrap = Bootstrap(self.sampling, rows, settings.seed)
        replicates = (replicate for _, chunk in bootstrap.weights(settings.draws) for replicate in chunk)
        replicates_in_turn = islice(replicates, turns.start, None, turns.step)

        optimism = None if self.sampling.cases is None else self._optimism(states)

        slots = []
        sums = []
        shares = []
        parameters = []
        predictors = []
        mean_sums = np.zeros((count, rows))
        for state, unit_weights in zip(states, replicates_in_turn, strict=True):
            mediators = self.mediator_of[state.members]
            sum_of = self.sum_of[state.members]
            row_weights = unit_weights[bootstrap.unit] - 1
            slopes = state.slopes
            predictor = state.others @ self.sampler.basis
            if isinstance(self.sampler, GibbsSampler):
                slopes, noise = self.sampler.perturbed(state, row_weights if is_robust else None, rng)
                predictor += noise
            predictor += slopes @ self.sampler.x[state.members]
            slopes = slopes / self.scales[state.members]

            # A multiplier bootstrap of their residuals draws the members' own coefficients.
            if not is_robust:
                row_weights = rng.standard_normal(rows)
            paths = self.paths[mediators] + (self.residuals[mediators] * row_weights) @ self.pseudo_inverse.T
            draw_slots, draw_shares = _apart_from_sum(mediators, sum_of, slopes, paths, self.sum_weights)

            by_sum = (sum_of == np.arange(count)[:, None]) * slopes  # [sums, members]
            totals = by_sum @ self.values[mediators]
            mean_sums += totals / len(states)
            sum_paths = by_sum @ paths
            sum_residuals = by_sum @ self.residuals[mediators]
            if optimism is not None:
                # It belongs to no one mediator, and so counts among the small effects.
                draw_slots = np.append(draw_slots, np.full(count, len(self.sum_weights)))
                sum_of = np.append(sum_of, np.arange(count))
                draw_shares = np.vstack([draw_shares, -optimism])
                sum_paths -= optimism
                sum_noises = totals - sum_paths @ self.mediator_design.T
                predictor += self._shift_to_prevalence(predictor, sum_noises, sum_residuals, row_weights + 1)
            slots.append(draw_slots)
            sums.append(sum_of)
            shares.append(draw_shares)
            predictors.append(predictor)
            of_sums = self._sum_parameters(sum_paths, sum_residuals)
            parameters.append(of_sums | self._outcome_parameters(state, totals, predictor))
        draws = {site: np.array([of_draw[site] for of_draw in parameters]) for site in parameters[0]}
        outcome = self.outcome
        if self.follow_up and outcome.baseline:
            arm = self.follow_up.arm(outcome.arms)
            shifts, curves = draw_baseline(outcome.baseline, self.follow_up, arm, np.array(predictors), rng)
            draws[outcome.site("baseline")] = curves
            draws[outcome.site("coefficients")] += [
                self.in_outcome.coefficients(np.zeros(count), shift) for shift in shifts
            ]
        return ImputationDraws(draws, slots, sums, shares, self.moved, mean_sums)

    def _optimism(self, states: list[State]) -> np.ndarray:
        """Return what the sums' paths, [sums, coefficients], owe to slopes that were fitted to the same rows.

        The paths rest mostly on the controls, in whom a mediator that was picked by luck is low. So each row's sums
        are compared with those that the other rows alone would give it, by importance sampling.
        """
        count, rows = self.multipliers.shape
        in_sample = np.zeros((count, rows))
        left_out = np.zeros((count, rows))
        total_weights = np.zeros(rows)
        for state in states:
            members = state.members
            predictor = state.others @ self.sampler.basis + state.slopes @ self.sampler.x[members]
            weights = 1 / expit((2 * self.y - 1) * predictor)
            by_sum = (self.sum_of[members] == np.arange(count)[:, None]) * state.slopes / self.scales[members]
            totals = by_sum @ self.values[self.mediator_of[members]]
            in_sample += totals / len(states)
            left_out += totals * weights
            total_weights += weights
        return (in_sample - left_out / total_weights) @ self.pseudo_inverse.T

    def _shift_to_prevalence(
        self, predictor: np.ndarray, noises: np.ndarray, residuals: np.ndarray, resampling: np.ndarray
    ) -> float:
        """As in the worlds, normal noises like the sums' `residuals` replace their `noises`. Both are [sums, rows]."""
        means = predictor - (self.multipliers * noises).sum(0)
        covariance = np.atleast_2d(np.cov(residuals, aweights=self.weights, ddof=0))
        variances = np.einsum("sn,sn->n", self.multipliers, covariance @ self.multipliers)
        prevalence = float(np.average(self.y, weights=self.weights))
        return shift_to_prevalence(
            means, np.sqrt(variances.clip(min=0)), self.weights * resampling, prevalence
        )

    def _sum_parameters(self, paths: np.ndarray, residuals: np.ndarray) -> dict[str, np.ndarray]:
        """From each sum's mean, [sums, coefficients], and residuals, [sums, rows], to those of their chain."""
        coefficients = [paths[0]]
        shares = self.weights / self.weights.sum()
        residuals = (residuals - (residuals @ shares)[:, None]) * np.sqrt(shares)
        sds = [np.linalg.norm(residuals[0])]
        for number, in_sum in enumerate(self.in_later_sums, 1):
            slopes = least_squares(residuals[:number].T, residuals[number], RANK_TOLERANCE)
            rest = self.mediator_design @ (paths[number] - slopes @ paths[:number]) + slopes @ in_sum.centres
            coefficients.append(in_sum.coefficients(slopes, rest))
            sds.append(np.linalg.norm(residuals[number] - slopes @ residuals[:number]))
        parameters = {}
        for equation, of_sum, sd in zip(self.sum_equations, coefficients, sds, strict=True):
            parameters[equation.site("coefficients")] = of_sum
            parameters[equation.site("sd")] = np.array([sd + 1e-12])
        return parameters

    def _outcome_parameters(
        self, state: State, totals: np.ndarray, predictor: np.ndarray
    ) -> dict[str, np.ndarray]:
        """Each sum, [sums, rows], has a slope of 1."""
        outcome = self.outcome
        centred = totals - self.in_outcome.centres[:, None]
        rest = predictor - (self.multipliers * centred).sum(0)
        parameters = {outcome.site("coefficients"): self.in_outcome.coefficients(np.ones(len(totals)), rest)}
        if isinstance(self.sampler, GibbsSampler):
            parameters[outcome.site("sd")] = np.array([state.sd])
        return parameters


class _Paths(NamedTuple):
    """Each mediator's regression on the treatment and the covariates."""

    pseudo_inverse: np.ndarray  # [coefficients, rows]
    coefficients: np.ndarray  # [mediators, coefficients]
    residuals: np.ndarray  # [mediators, rows], scaled up for their leverage
    z: np.ndarray  # [mediators]: the treatment's move over its sandwich standard error


def _regressed(values: np.ndarray, design: np.ndarray, weights: np.ndarray, contrast: np.ndarray) -> _Paths:
    """`values` are [mediators, rows]. `contrast` is how far the treatment moves each column of the design."""
    roots = np.sqrt(weights)
    pseudo_inverse = np.linalg.pinv(design * roots[:, None]) * roots
    coefficients = values @ pseudo_inverse.T
    residuals = values - coefficients @ design.T
    leverage = np.einsum("np,pn->n", design, pseudo_inverse)
    residuals /= np.sqrt(1 - leverage.clip(max=0.9))
    standard_errors = np.linalg.norm(residuals * (contrast @ pseudo_inverse), axis=1)
    return _Paths(
        pseudo_inverse, coefficients, residuals, coefficients @ contrast / (standard_errors + 1e-300)
    )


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

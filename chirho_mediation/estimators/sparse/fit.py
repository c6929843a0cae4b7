"""A sparse fit, as an ordinary structural model with one mediator: the sum that the outcome takes of them all.

That sum differs between draws, and so does its equation. Its noise is that of the same sum of the mediators' residuals,
so their correlation is allowed for.

An effect that is too small to be picked would be taken for a direct effect. So half the prior's weight goes to the
mediators that the treatment moves. If they are many, their sum, each weighed by its move, is one more candidate.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import expit

from chirho_mediation.errors import DataError, FitError
from chirho_mediation.estimators.sparse.gibbs import Sampler, State
from chirho_mediation.estimators.sparse.shares import design_contrast
from chirho_mediation.estimators.structural.assembly import Assembled
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.pooling import with_tables
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.numerics.least_squares import orthonormal
from chirho_mediation.progress import progress_bar, tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import Arms, choose_arms
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.study.stated import Settings
from chirho_mediation.tables.column import Table

CHAINS, WARM_UP = 4, 100
THINNINGS = (1, 4, 16)
MAX_R_HAT, MIN_ESS = 1.03, 200
MIN_FREEDOM = 20
MIN_SUMMED = 10  # mediators, in effect
MAX_MOVE = 2  # times the median


class _Part(NamedTuple):
    """The draws that one imputation gives."""

    draws: dict[str, np.ndarray]
    slots: list[np.ndarray]
    shares: list[np.ndarray]
    moved: np.ndarray
    mean_pool: np.ndarray


def sparse_fit(analysis: Analysis, assembled: Assembled, with_mediators: Sequence[Table]) -> Fit:
    """`with_mediators` are the filled tables, of which the assembled ones have only the other columns.

    The draws take the imputations in turn. The first one's chains show how long those of the others must be.
    """
    _, study, _, model = assembled
    settings = analysis.settings
    roles = study.roles
    count = len(study.tables)
    arms = choose_arms(study.table[roles.treatment], analysis.question)
    parts = []
    for number, table in enumerate(tracked(with_mediators, "Imputations")):
        problem = _Problem(table, roles, model, arms, settings)
        if not number:
            states, diagnostics, thinning = _sample(problem.sampler, problem.moves, settings, roles.outcome)
            states = states[::count]
        else:
            chain = problem.sampler.chain(Stream.SPARSE.generator(settings.seed, 2, number))
            wanted = len(range(number, settings.draws, count))
            states = list(islice(chain, WARM_UP * thinning, (WARM_UP + wanted) * thinning, thinning))
        parts.append(problem.part(states, study.sampling, slice(number, None, count)))

    order = np.argsort(np.argsort(np.arange(settings.draws) % count, kind="stable"))
    draws = {
        site: torch.from_numpy(np.concatenate([part.draws[site] for part in parts])[order])
        for site in parts[0].draws
    }
    message = (
        f"The {len(roles.pooled):,} mediators have a sparse prior, and each acts along a straight line "
        "that is the same in every arm. inclusion() gives each one's probability of mattering."
    )
    total = replace(study.table[roles.mediators[0]], values=np.mean([part.mean_pool for part in parts], 0))
    study = study.with_tables(lambda table: table.with_column(total))
    fit = replace(
        Fit.of(analysis, study, Posterior(draws, (diagnostics,)), model),
        findings=(Note("sparse_prior", message),),
        pool={
            "slots": _padded([slots for part in parts for slots in part.slots], -1)[order],
            "shares": _padded([shares for part in parts for shares in part.shares], 0)[order],
            "moved": np.mean([part.moved for part in parts], 0),
        },
    )
    return with_tables(fit, study.tables, study.filled)


def _padded(by_draw: list[np.ndarray], empty: int) -> np.ndarray:
    padded = np.full(
        (len(by_draw), max(*map(len, by_draw), 1), *by_draw[0].shape[1:]), empty, by_draw[0].dtype
    )
    for row, values in zip(padded, by_draw, strict=True):
        row[: len(values)] = values
    return padded


class _Problem:
    """One table's candidates for the outcome's regression, and each one's own regression on the treatment."""

    def __init__(
        self, table: Table, roles: Roles, model: StructuralModel, arms: Arms, settings: Settings
    ) -> None:
        self.settings = settings
        self.pooled, self.outcome = pooled, outcome = [node.equation for node in model.regressions.values()]
        columns = {name: torch.from_numpy(table[name].values) for name in roles.columns}
        of_pool, of_outcome = (equation.design.matrix(columns).numpy() for equation in (pooled, outcome))
        self.place = _place_of(pooled.name, outcome)
        self.others = np.delete(of_outcome, self.place, 1)
        y = outcome.position(columns[outcome.name]).numpy()
        basis = orthonormal(self.others.T)
        self.solver = solver = np.linalg.pinv(of_pool)
        if len(y) - len(basis) < MIN_FREEDOM:
            raise DataError(f"a sparse prior needs {MIN_FREEDOM} rows more than the covariates have columns")

        values = np.array([table[mediator].values for mediator in roles.pooled])
        # Centring a constant would leave rounding, which would pass for a move.
        values = (values - values.mean(1, keepdims=True)) * (np.ptp(values, axis=1, keepdims=True) > 0)
        paths = values @ solver.T
        contrast = design_contrast(pooled, columns, arms)
        errors = values - paths @ of_pool.T
        errors /= np.sqrt(1 - np.einsum("np,pn->n", of_pool, solver).clip(max=0.9))
        z = paths @ contrast / (np.linalg.norm(errors * (contrast @ solver), axis=1) + 1e-300)
        self.moved = moved = _chance_moved(z)
        if (moved > 0.5).any():  # so that no one mediator makes up the sum
            most = MAX_MOVE * np.median(np.abs(z[moved > 0.5]))
            z = z.clip(-most, most)
        is_diffuse = np.sum((moved * z) ** 2) ** 2 > MIN_SUMMED * np.sum((moved * z) ** 4)
        self.together = moved * z / (values.std(1) + 1e-300) * is_diffuse
        self.values, self.paths, self.errors = (
            np.vstack([x, self.together @ x]) for x in (values, paths, errors)
        )
        beyond = self.values - self.values @ basis.T @ basis
        sds = beyond.std(1)
        self.scales = np.where(sds > 1e-6 * self.values.std(1), sds, np.inf)
        self.moves = self.paths @ contrast / self.scales
        odds = 0.5 + 0.5 * (moved + 1e-9) / np.mean(moved + 1e-9)
        self.sampler = Sampler(beyond / self.scales[:, None], basis, y, bool(outcome.support), odds)

    def part(self, states: list[State], sampling: Sampling, turns: slice) -> _Part:
        """Turn the states into the draws whose `turns` they take."""
        settings, pooled, outcome, rows = self.settings, self.pooled, self.outcome, len(self.others)
        rng = Stream.SPARSE.generator(settings.seed, 1, turns.start)
        bootstrap = Bootstrap(sampling, rows, settings.seed)
        multipliers = (row for _, some in bootstrap.weights(settings.draws) for row in some)
        rest = np.linalg.pinv(self.others)
        factor = outcome.design.factors[outcome.design.products[self.place][0][0]]
        slots, shares, coefficients, sds_of_pool, mean_pool = [], [], [], [], np.zeros(rows)
        for state, of_units in zip(states, islice(multipliers, turns.start, None, turns.step), strict=True):
            members, weights = state.members, of_units[bootstrap.unit] - 1
            slopes, noise = _slopes(self.sampler, state, weights, settings.intervals == "robust", rng)
            slopes = slopes / self.scales[members]
            weights = weights if settings.intervals == "robust" else rng.standard_normal(rows)
            paths = self.paths[members] + (self.errors[members] * weights) @ self.solver.T
            own_slots, own_shares = _apart_from_sum(members, slopes, paths, self.together)
            slots.append(own_slots)
            shares.append(own_shares)
            total = slopes @ self.values[members]
            of_others = rest @ (state.response - total + factor.centre + noise)
            coefficients.append(np.insert(of_others, self.place, factor.scale))
            sds_of_pool.append([np.std(slopes @ self.errors[members]) + 1e-12])
            mean_pool += total / len(states)
        draws = {
            pooled.site("coefficients"): np.array([own.sum(0) for own in shares]),
            pooled.site("sd"): np.array(sds_of_pool),
            outcome.site("coefficients"): np.array(coefficients),
        }
        if not outcome.support:
            draws[outcome.site("sd")] = np.array([[state.sd] for state in states])
        return _Part(draws, slots, shares, self.moved, mean_pool)


def _apart_from_sum(
    members: list[int], slopes: np.ndarray, paths: np.ndarray, together: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the slots and their shares, with each member's part of the sum given to it.

    A member that only cancels that part does nothing, so what is left of it counts among the small effects.
    """
    slots, shares, of_sum = np.array(members, dtype=int), slopes[:, None] * paths, len(together)
    if of_sum in members:
        inside = slopes[place := members.index(of_sum)] * np.append(together, 0)[members]
        shares += inside[:, None] * paths
        shares[place] -= inside @ paths
        slots[np.abs(slopes + inside) < np.abs(inside)] = of_sum
    return slots, shares


def _place_of(name: str, equation: FormulaEquation) -> int:
    design = equation.design
    return next(
        n for n, own in enumerate(design.products) if own and name in design.factors[own[0][0]].columns
    )


def _chance_moved(z: np.ndarray) -> np.ndarray:
    """Each z is standard normal or, if the treatment moves its mediator, wider. Both kinds are fitted by EM."""
    share, variance = 0.5, 4 + float(np.mean(z**2))
    for _ in range(100):
        chance = expit(np.log(share / (1 - share)) + 0.5 * (z**2 * (1 - 1 / variance) - np.log(variance)))
        share, variance = (chance.sum() + 1) / (len(z) + 2), max(chance @ z**2 / (chance.sum() + 1e-9), 4.0)
    return chance


def _sample(
    sampler: Sampler, moves: np.ndarray, settings: Settings, name: str
) -> tuple[list[State], Diagnostics, int]:
    """`moves` are how far the treatment moves each candidate. The chains are judged by the indirect effect.

    Also return the thinning that they needed.
    """
    from arviz_stats.base import array_stats

    each = max(-(-settings.draws // CHAINS), 250)
    chains = [sampler.chain(rng) for rng in Stream.SPARSE.generator(settings.seed).spawn(CHAINS)]
    for thinning in THINNINGS:
        kept: list[list[State]] = [[] for _ in chains]
        with progress_bar("Sampling", CHAINS * (each + WARM_UP)) as bar:
            for chain, own in zip(chains, kept, strict=True):
                for state in islice(chain, 0, (each + WARM_UP) * thinning, thinning):
                    own.append(state)
                    bar.update()
        effects = np.array([[state.slopes @ moves[state.members] for state in own[WARM_UP:]] for own in kept])
        effects += 1e-12 * np.random.default_rng(0).standard_normal(effects.shape)  # ranks need no ties at 0
        r_hat, ess = float(array_stats.rhat(effects)), float(array_stats.ess(effects))
        if r_hat < MAX_R_HAT and ess > MIN_ESS:
            states = [state for together in zip(*kept, strict=True) for state in together][CHAINS * WARM_UP :]
            chosen = np.linspace(0, len(states) - 1, settings.draws).astype(int)
            diagnostics = Diagnostics((name,), "mcmc", min(ess, settings.draws), r_hat=r_hat, ess=ess)
            return [states[n] for n in chosen], diagnostics, thinning
    raise FitError(
        f"MCMC did not converge under the sparse prior: R-hat {r_hat:.3f}, {ess:.0f} effective draws. "
        "Leave out mediators "
        "that are near copies of others"
    )


def _slopes(
    sampler: Sampler, state: State, weights: np.ndarray, is_robust: bool, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the members' slopes, and noise for the other coefficients. If robust, both come from the residuals."""
    if sampler.is_binary or not is_robust:
        return state.slopes, state.sd * rng.standard_normal(len(weights))
    x, size = sampler.x[state.members], len(state.members)
    inverse = np.linalg.inv(x @ x.T + state.ridge * np.eye(size))
    centre = inverse @ (x @ state.response)
    residuals = state.response - sampler.basis @ state.response @ sampler.basis - centre @ x
    noise = residuals * weights * np.sqrt(len(weights) / (sampler.freedom - size))
    return centre + inverse @ (x @ noise + state.sd * np.sqrt(state.ridge) * rng.standard_normal(size)), noise

"""A sparse fit, as an ordinary structural model with one mediator: the sum that the outcome takes of them all.

That sum differs between draws, and so does its equation. Its noise is that of the same sum of the mediators' residuals,
so their correlation is allowed for.

An effect that is too small to be picked would be taken for a direct effect. So half the prior's weight goes to the
mediators that the treatment moves. If they are many, their sum, each weighed by its move, is one more candidate.
"""

from dataclasses import replace
from itertools import islice

import numpy as np
import torch
from scipy.special import expit

from chirho_mediation.assembly import assemble
from chirho_mediation.errors import DataError, FitError
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.notes import TO_FIX, Note
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.selection.working_model import orthonormal
from chirho_mediation.sparse.gibbs import Sampler, State
from chirho_mediation.sparse.pool import pool_of
from chirho_mediation.spec.contrast import choose_arms
from chirho_mediation.spec.options import Options
from chirho_mediation.tables.column import Table
from chirho_mediation.worlds.query import Outline, Query
from chirho_mediation.worlds.shares import design_contrast

CHAINS, WARM_UP = 4, 100
THINNINGS = (1, 4, 16)
MAX_R_HAT, MIN_ESS = 1.03, 200
MIN_FREEDOM = 20
MIN_SUMMED = 10  # mediators, in effect
MAX_MOVE = 2  # times the median


def sparse_fit(read: Table, options: Options) -> Fit:
    study, values, seen = pool_of(read, options)
    study, data, model, notes, *_ = assemble(study, torch.device("cpu"))
    roles, table, columns = study.roles, study.table, data.columns(data.values)
    Query(Outline(table, roles, model), options)
    pooled, outcome = (node.equation for node in model.regressions.values())
    of_pool, of_outcome = (equation.design.matrix(columns).numpy() for equation in (pooled, outcome))
    place = _place_of(pooled.name, outcome)
    others, y = np.delete(of_outcome, place, 1), outcome.position(columns[outcome.name]).numpy()
    basis, solver = orthonormal(others.T), np.linalg.pinv(of_pool)
    if len(y) - len(basis) < MIN_FREEDOM:
        raise DataError(f"a sparse prior needs {MIN_FREEDOM} rows more than the covariates have columns")

    # Centring a constant would leave rounding, which would pass for a move.
    values = (values - values.mean(1, keepdims=True)) * (np.ptp(values, axis=1, keepdims=True) > 0)
    paths, contrast = (
        values @ solver.T,
        design_contrast(pooled, columns, choose_arms(table[roles.treatment], options)),
    )
    # Each residual stands for its own row's noise, and for its share of the rows that lack one.
    errors = (values - paths @ of_pool.T) / seen.mean(1, keepdims=True)
    errors /= np.sqrt(1 - np.einsum("np,pn->n", of_pool, solver).clip(max=0.9))
    z = paths @ contrast / (np.linalg.norm(errors * (contrast @ solver), axis=1) + 1e-300)
    moved, sds = _chance_moved(z), values.std(1) + 1e-300
    if (moved > 0.5).any():  # so that no one mediator makes up the sum
        z = z.clip(-(most := MAX_MOVE * np.median(np.abs(z[moved > 0.5]))), most)
    is_diffuse = np.sum((moved * z) ** 2) ** 2 > MIN_SUMMED * np.sum((moved * z) ** 4)
    together = moved * z / sds * is_diffuse
    values, paths, errors = (np.vstack([x, together @ x]) for x in (values, paths, errors))
    beyond = values - values @ basis.T @ basis
    scales = np.where((own := beyond.std(1)) > 1e-6 * values.std(1), own, np.inf)
    sampler = Sampler(
        beyond / scales[:, None],
        basis,
        y,
        bool(outcome.support),
        0.5 + 0.5 * (moved + 1e-9) / np.mean(moved + 1e-9),
    )
    states, diagnostics = _sample(sampler, paths @ contrast / scales, options, outcome.name)

    rng, bootstrap = Stream.SPARSE.generator(options.seed, 1), Bootstrap(study.sampling, len(y), options.seed)
    multipliers = (row[bootstrap.unit] - 1 for _, some in bootstrap.weights(options.draws) for row in some)
    width = max(max(len(state.members) for state in states), 1)
    slots, shares = np.full((len(states), width), -1), np.zeros((len(states), width, of_pool.shape[1]))
    coefficients, sds_of_pool, mean_pool = np.zeros((len(states), of_outcome.shape[1])), [], np.zeros(len(y))
    rest, factor = np.linalg.pinv(others), outcome.design.factors[outcome.design.products[place][0][0]]
    for number, (state, weights) in enumerate(zip(states, multipliers, strict=True)):
        members, size = state.members, len(state.members)
        slopes, noise = _slopes(sampler, state, weights, options.intervals == "robust", rng)
        slopes = slopes / scales[members]
        weights = weights if options.intervals == "robust" else rng.standard_normal(len(y))
        own_paths = paths[members] + (errors[members] * weights) @ solver.T
        slots[number, :size], shares[number, :size] = _apart_from_sum(members, slopes, own_paths, together)
        total = slopes @ values[members]
        own = rest @ (state.response - total + factor.centre + noise)
        coefficients[number] = np.insert(own, place, factor.scale)
        sds_of_pool.append(np.std(slopes @ errors[members]) + 1e-12)
        mean_pool += total / len(states)
    draws = {
        pooled.site("coefficients"): shares.sum(1),
        pooled.site("sd"): np.array(sds_of_pool)[:, None],
        outcome.site("coefficients"): coefficients,
    } | ({} if outcome.support else {outcome.site("sd"): np.array([[state.sd] for state in states])})
    message = (
        f"The {len(roles.pooled):,} mediators have a sparse prior, and each acts along a straight line "
        "that is the same "
        "in every arm. inclusion() gives each one's probability of mattering."
    )
    said = [replace(n, message=n.message.partition(TO_FIX)[0]) for n in notes]
    return Fit(
        options,
        replace(roles, stand_ins=()),
        table.with_column(replace(table[pooled.name], values=mean_pool)),
        study.rows_read,
        study.gaps,
        model,
        Posterior({site: torch.from_numpy(x) for site, x in draws.items()}, (diagnostics,)),
        (*study.notes, *said, Note("sparse_prior", message)),
        study.sampling,
        pool={"slots": slots, "shares": shares, "moved": moved},
    )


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
    sampler: Sampler, moves: np.ndarray, options: Options, name: str
) -> tuple[list[State], Diagnostics]:
    """`moves` are how far the treatment moves each candidate. The chains are judged by the indirect effect."""
    from arviz_stats.base import array_stats

    each = max(-(-options.draws // CHAINS), 250)
    chains = [sampler.chain(rng) for rng in Stream.SPARSE.generator(options.seed).spawn(CHAINS)]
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
            chosen = np.linspace(0, len(states) - 1, options.draws).astype(int)
            return [states[n] for n in chosen], Diagnostics(
                (name,), "mcmc", min(ess, options.draws), r_hat=r_hat, ess=ess
            )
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

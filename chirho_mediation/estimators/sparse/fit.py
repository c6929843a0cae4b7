"""A sparse fit, as an ordinary structural model whose mediators are the sums that the outcome takes of them all.

A sum differs between draws, and so does its equation. Its noise is that of the same sum of the mediators' residuals,
so their correlation is allowed for.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

import numpy as np
import torch

from chirho_mediation.estimators.sparse.chains import converged, further_states
from chirho_mediation.estimators.sparse.problem import Problem
from chirho_mediation.estimators.structural.assembly import Assembled
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.pooling import with_tables
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.notes import Note
from chirho_mediation.progress import tracked
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import choose_arms
from chirho_mediation.tables.column import Table


def sparse_fit(analysis: Analysis, assembled: Assembled, with_mediators: Sequence[Table]) -> Fit:
    """`with_mediators` are the filled tables, of which the assembled ones have only the other columns.

    The draws take the imputations in turn. The first one's chains show how long those of the others must be.
    """
    _, study, _, model = assembled
    settings = analysis.settings
    roles = study.roles
    imputations = len(study.tables)
    arms = choose_arms(study.table[roles.treatment], analysis.question)

    def problem_of(table: Table) -> Problem:
        return Problem(table, roles, study.sampling, model, arms, settings)

    problem = problem_of(with_mediators[0])
    states, diagnostics, thinning = converged(problem.sampler, problem.moves, settings, roles.outcome)
    parts = [problem.draws_from(states[::imputations], slice(0, None, imputations))]
    for number in tracked(range(1, imputations), "Imputations"):
        problem = problem_of(with_mediators[number])
        count = len(range(number, settings.draws, imputations))
        states = further_states(
            problem.sampler, count, thinning, Stream.SPARSE.generator(settings.seed, 2, number)
        )
        parts.append(problem.draws_from(states, slice(number, None, imputations)))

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

"""From a study to draws of the four worlds' means."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import cycle
from math import ceil
from typing import Any

import numpy as np
import torch
from scipy.special import chdtri

from chirho_mediation.defaults.choose import with_equations
from chirho_mediation.defaults.filling.copies import COSTLY_COPIES, filled, left_open, to_fill
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.multiply_robust.influence import Influence, Rows, influence
from chirho_mediation.estimators.multiply_robust.learners import check_learner, learn
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import MEANS, Fit
from chirho_mediation.inference.heavy_weights import weight_notes
from chirho_mediation.inference.pooling import pool, with_tables
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.notes import Note
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.sampling import deal_folds
from chirho_mediation.study.stated import Settings
from chirho_mediation.study.study import Study
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table

CROSS_FITTING_FOLDS = 5
MIN_SPLITS = 3
MAX_SPLITS = 10
MAX_ROWS_TIMES_SPLITS = 20_000  # past which only the least number of splits is worth its time
MAX_SPLIT_ERROR = 0.15  # of an effect's sd: error of that size widens its interval by 1%
# The total, direct and indirect effects, from the worlds in the order of `MEANS`.
EFFECT_CONTRASTS = np.array([[-1, 0, 0, 1], [-1, 0, 1, 0], [0, -1, 0, 1], [0, 0, -1, 1], [-1, 1, 0, 0]])
MIN_ROWS_FOR_THREADS = 50_000  # below this, threads only slow boosting down
EXTREME_WEIGHT = 25.0  # times the mean weight in a row's arm
MIN_WEIGHTING_EFFICIENCY = 0.25  # what the weighted rows are worth, as a share of their number
MAX_BOUNDED_SHARE = 0.02  # of the rows, whose chances were raised
MAX_UNMATCHED_SHARE = (
    0.5  # past it, a crossed world is mostly the learner's guess, which no residual corrects
)


def multiply_robust_fit(analysis: Analysis, arms: Arms, level: int | None) -> Fit:
    """The result has no equations. Its draws are those of the worlds' means, from a Bayesian bootstrap."""
    settings = analysis.settings
    if settings.own_learner is None and str(settings.learner).startswith("your "):
        raise OptionError(
            "a saved fit does not hold your learner, and this question needs it; call mediate again"
        )
    learner = settings.own_learner
    if learner is None:
        learner = settings.learner or "stack"
    check_learner(learner, analysis.study.is_weighted)
    study = _filled(analysis)
    posterior, notes = robust_means(study, settings, arms, level, learner)
    fit = Fit.of(analysis, study, posterior).with_findings(notes)
    return with_tables(fit, study.tables, study.filled)


def _filled(analysis: Analysis) -> Study:
    """With no equations, the gaps are filled to suit the terms that default equations would take."""
    study = analysis.study
    if not to_fill(study.table, study.roles, left_open(study.roles)):
        return study
    unclustered = replace(analysis.with_roles(cluster=None), stated=replace(analysis.stated, cluster=None))
    chosen = with_equations(unclustered)
    return filled(
        study, analysis.settings, chosen.equations, coded_on=chosen.chosen_on, max_copies=COSTLY_COPIES
    )


def robust_means(
    study: Study,
    settings: Settings,
    arms: Arms,
    level: int | None,
    learner: Any,
    trained: Sequence[tuple[np.ndarray, Callable[..., tuple[np.ndarray, np.ndarray]]]] = (),
) -> tuple[Posterior, list[Note]]:
    """Average the estimates over several splits into folds, until the choice of folds matters little.

    The splits take the study's imputations in turn. `trained` has the splits that a network was trained
    on, each with its `Means`, which take a table first.
    """
    tables = study.tables
    sampling = study.sampling
    rng = Stream.CROSS_FITTING.generator(settings.seed)
    count = len(tables[0])
    bootstrap = Bootstrap(sampling, count, settings.seed)
    weights = sampling.weights_of(np.arange(count))
    max_splits = len(trained) or int(np.clip(MAX_ROWS_TIMES_SPLITS // count, MIN_SPLITS, MAX_SPLITS))
    # Every imputation gets as many splits.
    max_splits = len(tables) * ceil(max_splits / len(tables))
    max_threads = 1 if count < MIN_ROWS_FOR_THREADS else None
    from threadpoolctl import threadpool_limits  # it sets an environment variable, which only a fit puts back

    splits: list[Influence] = []
    means: list[np.ndarray] = []
    scores: list[np.ndarray] = []
    with threadpool_limits(max_threads), progress_bar("Cross-fitting", max_splits) as bar:
        for number, table in zip(range(max_splits), cycle(tables)):
            rows = _rows_of(table, study, arms, level)
            learning = partial(learn, learner, seed=int(rng.integers(2**31)))
            if trained:
                fold, network_means = trained[number % len(trained)]
                split = influence(rows, learning, fold, partial(network_means, table))
            else:
                fold = deal_folds(rows.arms[1], sampling, CROSS_FITTING_FOLDS, rng)
                split = influence(rows, learning, fold)
            bar.update()

            values = split.values.reshape(4, -1).T  # [rows, worlds]
            world_means = np.average(values, 0, weights)
            splits.append(split)
            means.append(world_means)
            scores.append(bootstrap.totals((values - world_means) * weights[:, None]) / weights.sum())
            may_stop = len(tables) == 1 and len(splits) >= MIN_SPLITS
            if may_stop and _is_settled(np.array(means), np.mean(scores, 0)):
                break

    # The draws take the splits in turn, and so have their mean variance. That of their mean scores would be too small.
    turns = np.arange(settings.draws)
    errors = bootstrap.errors(torch.from_numpy(np.array(scores)), settings.draws).numpy()
    errors = errors[turns % len(splits), turns]
    by_split = np.array(means)
    by_table = by_split.reshape(-1, len(tables), 4).mean(0)
    draws = pool([torch.from_numpy(mean + errors - errors.mean(0)) for mean in by_table])
    diagnostics, notes = _weight_diagnostics(splits, study.roles.outcome, settings.draws)
    # The variance between imputations holds the error from the folds.
    posterior = Posterior(
        {MEANS: draws},
        (diagnostics,),
        by_split=by_split if len(tables) == 1 else None,
        undetermined_worlds=_unmatched_worlds(splits),
    )
    return posterior, notes + weight_notes(sampling)


def _unmatched_worlds(splits: Sequence[Influence]) -> tuple[int, ...]:
    """Return the places in `MEANS` of the worlds that give an arm mediators which it hardly ever has."""
    shares = np.mean([split.unmatched for split in splits], 0)
    crossed_worlds = (1, 2)  # Y(0, M(1)) and Y(1, M(0))
    return tuple(
        world for world, share in zip(crossed_worlds, shares, strict=True) if share > MAX_UNMATCHED_SHARE
    )


def _is_settled(by_split: np.ndarray, scores: np.ndarray) -> bool:
    """Whether the error from the folds is small in every effect, even at its upper 90% confidence limit.

    The worlds' means `by_split` are [splits, worlds], and the `scores` are [units, worlds].
    """
    splits = len(by_split)
    squares = splits * (by_split @ EFFECT_CONTRASTS.T).var(0)
    error = np.sqrt(squares / chdtri(splits - 1, 0.9) / splits)
    effect_sds = np.linalg.norm(scores @ EFFECT_CONTRASTS.T, axis=0)
    return bool((error <= MAX_SPLIT_ERROR * effect_sds).all())


def _rows_of(table: Table, study: Study, arms: Arms, level: int | None) -> Rows:
    roles = study.roles
    outcome = table[roles.outcome]
    y = outcome.values
    if level is not None:
        y = np.where(outcome.gaps, np.nan, y == outcome.distinct[level])
    in_arm = table[roles.treatment].values == np.c_[[arms.control, arms.treated]]
    rows = np.arange(len(table))
    covariates = coded(table, roles.covariates, rows)
    mediators = coded(table, roles.mediators, rows)
    return Rows(in_arm, covariates, mediators, y, study.sampling)


def _weight_diagnostics(
    splits: Sequence[Influence], outcome: str, draws: int
) -> tuple[Diagnostics, list[Note]]:
    weights = np.mean([split.weights for split in splits], 0)
    bounded = np.mean([split.bounded for split in splits], 0)
    by_world = [x[x > 0] / x[x > 0].mean() for x in weights.reshape(4, -1)]
    largest = max(x.max() for x in by_world)
    efficiency = min(1 / np.square(x).mean() for x in by_world)
    diagnostics = Diagnostics(
        (outcome,), "multiply_robust", draws, efficiency=efficiency, largest_weight=largest
    )
    message = (
        f"Some weights are extreme: the largest is {largest:.0f} times its arm's mean, the weighted rows are worth "
        f"{efficiency:.0%} of their number, and {bounded.sum():,.0f} rows had a chance so small that it was raised. "
        "The arms overlap little in their covariates or mediators, so the estimates lean on extrapolation and the "
        "intervals may be too narrow."
    )
    is_extreme = (
        largest > EXTREME_WEIGHT
        or efficiency < MIN_WEIGHTING_EFFICIENCY
        or bounded.mean() > MAX_BOUNDED_SHARE
    )
    return diagnostics, [Note("extreme_weights", message)] if is_extreme else []

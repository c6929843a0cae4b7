"""Analyses in tasks, which are the units of work that are run, sent to a worker, and kept."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.analysis import analyse
from chirho_mediation.batches.combinations import Analysis
from chirho_mediation.batches.screening import path_p_values
from chirho_mediation.batches.stacked import (
    FEW,
    Predictors,
    Stacked,
    could_stack,
    fit_stacked,
    is_gaussian,
    stays_straight,
)
from chirho_mediation.classical import some_rows
from chirho_mediation.errors import DataError, MediationError
from chirho_mediation.inference.isolation import choose_device
from chirho_mediation.model.chunks import in_halves, slices, stack_size
from chirho_mediation.notes import Note
from chirho_mediation.paths import user_path
from chirho_mediation.results.estimates import FIGURES
from chirho_mediation.spec.derived import find_derived, made_from_outcome
from chirho_mediation.spec.from_graph import follow_graph
from chirho_mediation.spec.roles import named_columns
from chirho_mediation.spec.rows import read_columns
from chirho_mediation.study import study_of
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose
from chirho_mediation.tables.raw import context_positions
from chirho_mediation.worlds.summary import Effect

TASK_SIZE = 256
PROMISING = 0.01  # with both paths' p-values below this, a candidate gets the full search for terms
Outcome = dict[str, Any]  # plain JSON: what one analysis gave, or {"error": why}


def into_tasks(analyses: Sequence[Analysis]) -> list[list[Analysis]]:
    """Put together those that differ only in their mediator or outcome. The split never depends on the workers."""
    alike: dict[object, list[Analysis]] = {}
    for analysis in analyses:
        assert analysis.options is not None
        shared = analysis.options.model_dump_json(exclude={"mediators", "outcome"})
        key = (
            (id(analysis.data), analysis.group, shared) if could_stack(analysis.options) else analysis.number
        )
        alike.setdefault(key, []).append(analysis)
    return [group[some] for group in alike.values() for some in slices(len(group), TASK_SIZE)]


def for_sending(task: list[Analysis]) -> list[Analysis]:
    """Cut a DataFrame down to the columns that the task reads, and make a path absolute."""
    data, first = task[0].data, task[0].options
    assert first is not None
    if not isinstance(data, pd.DataFrame):
        data = user_path(str(data)).resolve()
    elif not first.graph:
        wanted = {loose(name) for name in _names(task)}
        context = context_positions(data.shape[1], len(data))
        data = data.loc[
            :,
            [position in context or loose(str(name)) in wanted for position, name in enumerate(data.columns)],
        ]
    return [replace(analysis, data=data) for analysis in task]


def run_stacked(task: Sequence[Analysis]) -> dict[int, Outcome]:
    """Fit as one batch the analyses that allow it. The others are left out of the answer."""
    options = task[0].options
    if len(task) < 2 or options is None:
        return {}
    try:
        table = _table(task)
    except MediationError:  # some column is bad; find it by halves
        return run_stacked(task[: len(task) // 2]) | run_stacked(task[len(task) // 2 :])
    fixed = [table.resolve(name) for name in (options.treatment, *options.covariates)]
    table = (
        table.take(table.observed(fixed))
        if options.missing == "drop" and table.observed(fixed).any()
        else table
    )
    pairs = {a.number: (table[a.options.mediators[0]], table[a.options.outcome]) for a in task if a.options}
    chosen = [
        a
        for a in task
        if all(map(is_gaussian, pairs[a.number]))
        and len({*fixed, *(c.name for c in pairs[a.number])}) == len(fixed) + 2
    ]
    if len(chosen) < 2:
        return {}
    try:
        assert chosen[0].options is not None
        # What they share.
        study = study_of(read_columns(table, named_columns(chosen[0].options), options), chosen[0].options)
        predictors = Predictors.of(table, options)
        if predictors is None:
            return {}
        # A covariate that is computed from one candidate is refused for that one, on its own.
        copied = {
            y for y in {pairs[a.number][1].name for a in chosen} if made_from_outcome(table, study.roles, y)
        }
        chosen = [
            a
            for a in chosen
            if pairs[a.number][1].name not in copied
            and not find_derived(table, study.roles, (pairs[a.number][0].name,))
        ]
        chosen = [a for a in chosen if a.options and stays_straight(table, a.options, len(task))]
        device = choose_device(options.device, len(chosen) * len(table))

        def fit(some: Sequence[Analysis]) -> list[Stacked | None]:
            mediators, outcomes = (np.stack([pairs[a.number][side].values for a in some]) for side in (0, 1))
            return fit_stacked([predictors], mediators, outcomes, options, device)

        size = stack_size(device, max(len(table), 4 * options.draws) * (predictors.covariates.shape[1] + 8))
        found = [one for some in slices(len(chosen), size) for one in in_halves(fit, chosen[some])]
    except MediationError:  # on their own, each gets its message
        return {}
    return {
        analysis.number: _outcome(one.effects, len(table), table.notes, one.p_values)
        for analysis, one in zip(chosen, found, strict=True)
        if one and not (options.flexible and len(task) > FEW and max(one.p_values) < PROMISING)
    }


def run_alone(analysis: Analysis) -> Outcome:
    options = analysis.options
    assert options is not None
    try:
        fit, answer = analyse(_table([analysis]) if analysis.group else analysis.data, options)
    except (MediationError, MemoryError, RuntimeError) as error:
        return {"error": str(error) or type(error).__name__}
    p_values = None
    if len(fit.roles.mediators) == 1 and fit.has_equations:
        rows = some_rows(fit.table.observed(fit.roles.columns), 2000)
        draws, values = fit.posterior.draws, fit.values(fit.table.columns, rows)
        first, second = path_p_values(
            fit.model, draws, values, answer.contrasts[0], fit.sampling.cluster_count or len(fit.table)
        )
        p_values = (float(first), float(second))
    return _outcome(list(answer.effects.values()), len(fit.table), (*fit.notes, *answer.notes), p_values)


def _outcome(
    effects: list[Effect], rows: int, notes: Sequence[Note], p_values: tuple[float, float] | None
) -> Outcome:
    return {
        "effects": [
            [str(effect.key), *(getattr(effect, figure) for figure in FIGURES), not effect.caveat]
            for effect in effects
        ],
        "rows": rows,
        "notes": " ".join(
            dict.fromkeys(note.code for note in notes if note.code != "proportion_not_meaningful")
        ),
        "p_values": p_values and list(map(float, p_values)),
    }


def _names(task: Sequence[Analysis]) -> Iterator[str]:
    for options in (analysis.options for analysis in task if analysis.options):
        yield from named_columns(follow_graph(options)[0] if options.graph else options)
        yield from (name for entry in options.missing_values if isinstance(entry, dict) for name in entry)
        yield from options.types
    if task[0].group:
        yield task[0].group[0]


def _table(task: Sequence[Analysis]) -> Table:
    first = task[0]
    assert first.options is not None
    by, group = first.group or (None, None)
    table = read_columns(first.data, list(dict.fromkeys(_names(task))), first.options, by=by)
    if by is None:
        return table
    column = table[by]
    values = [value for value in column.distinct if column.label(value) == group]
    if not values:
        raise DataError(f"no row has {by} = {group}")
    return table.take(np.isin(column.values, values))

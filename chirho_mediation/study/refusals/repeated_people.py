"""Rows that a column outside the model shows to be the same people."""

from dataclasses import replace

import numpy as np
import pandas as pd

from chirho_mediation.errors import MediationError
from chirho_mediation.study.clusters import differs_in_a_cluster, varies_within
from chirho_mediation.study.first_rows import refuse_unnamed_cluster
from chirho_mediation.study.options.assign_roles import among_columns, assign_roles, cluster_columns
from chirho_mediation.study.options.options import FitOptions, Options
from chirho_mediation.study.refusals.comparable import NAMED_LIKE_AN_ID
from chirho_mediation.study.refusals.possible_keys import read_possible_keys
from chirho_mediation.study.refusals.start_stop import (
    check_common_cuts,
    check_repeated_times,
    check_start_stop,
)
from chirho_mediation.study.subpopulation import as_if_alone, subpopulation_rows
from chirho_mediation.tables.column import Column, Table
from chirho_mediation.tables.raw import Reading
from chirho_mediation.tables.read import Source

NEGLIGIBLE_GAP_SHARE = 0.05  # a share of rows for which it is not worth reading the file again


def refuse_repeated_people(
    table: Table, options: FitOptions, data: Source, reading: Reading, by: str | None
) -> None:
    """Refuse start-stop rows, and a treatment that is written on only one of a person's rows.

    Each group of `by` is analysed alone, so a person may be in several.
    """
    needed = [*_follow_up_columns(options), *cluster_columns(options)]
    if isinstance(options, Options):
        needed += among_columns(options)
    if not all(table.resolve(name) in table.columns for name in needed):
        return
    if isinstance(options, Options) and options.among:  # it may pick one row of each person
        try:
            inside = subpopulation_rows(table, assign_roles(options, table.resolve), options)[0]
        except MediationError:  # the study says so, once all roles are known
            return
        table = as_if_alone(table, inside)
    design = (options.weights, options.strata, by)
    has_values = ~table.empty(name for name in table.columns if name not in design)
    treatment = _treatment_to_model(table, options, has_values)
    if not (treatment or options.has_follow_up):
        return
    keys = read_possible_keys(data, table, reading)
    if by:
        keys = {name: _within(key, table[by]) for name, key in keys.items()}
    wider = replace(table, columns={**keys, **table.columns})
    if options.has_follow_up:
        check_start_stop(wider, options, [(name,) for name in keys])
        has_an_id = any(map(_is_a_unique_id, keys.values()))
        if isinstance(options, Options) and table.resolve(options.treatment) in table.columns:
            people = [name for name in keys if NAMED_LIKE_AN_ID.search(name) or not has_an_id]
            check_repeated_times(wider, options, _not_counted_once(wider, people, options))
        if not (by or has_an_id):
            check_common_cuts(table, options)
    if treatment:
        for name in keys:
            refuse_unnamed_cluster(wider, treatment, name, has_values, bool(cluster_columns(options)))


def _is_a_unique_id(key: Column) -> bool:
    return bool(NAMED_LIKE_AN_ID.search(key.name)) and len(key.distinct) == len(key.values)


def _not_counted_once(table: Table, keys: list[str], options: Options) -> list[str]:
    """List the keys within which a repeated outcome would count once for each row.

    With cluster effects, an outcome that a cluster's rows share counts once. A survey counts it for each row.
    """
    clusters = cluster_columns(options)
    if options.is_weighted:
        return [*keys, *clusters]
    return [key for key in keys if all(varies_within(table, key, name).any() for name in clusters)]


def _within(key: Column, groups: Column) -> Column:
    """Number the people anew, so that no number is in two groups."""
    people = pd.Series(key.values).groupby([groups.values, key.values]).ngroup()
    return replace(key, values=people.to_numpy(dtype=float))


def _follow_up_columns(options: FitOptions) -> list[str]:
    ends = (name for equation in options.equations.values() for name in (equation.event, equation.entry))
    return [options.outcome, *filter(None, ends)]


def _treatment_to_model(table: Table, options: FitOptions, rows: np.ndarray) -> str | None:
    """Name the treatment if it has many gaps in these rows, and they would not be filled from their clusters."""
    if not isinstance(options, Options) or options.missing != "model":
        return None
    treatment = table.resolve(options.treatment)
    if (
        treatment not in table.columns
        or table[treatment].gaps[rows].sum() <= NEGLIGIBLE_GAP_SHARE * rows.sum()
    ):
        return None
    if cluster_columns(options):
        design = [table.resolve(name) for name in (options.strata, *cluster_columns(options)) if name]
        clusters = [table[name].values for name in design if name in table.columns]
        if not differs_in_a_cluster(table[treatment].values, clusters):
            return None
    return treatment

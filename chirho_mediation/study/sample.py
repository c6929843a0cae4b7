"""Choosing the rows to fit, and refusing designs that would be mistaken for others."""

import numpy as np

from chirho_mediation.errors import DataError, OptionError, listing
from chirho_mediation.notes import Note
from chirho_mediation.study.clusters import check_levels, with_units_apart
from chirho_mediation.study.compliance import among_compliers
from chirho_mediation.study.contrast import choose_arms
from chirho_mediation.study.first_rows import with_first_rows_carried
from chirho_mediation.study.imputations import unstacked, with_common_gaps
from chirho_mediation.study.lags import rows_without_a_lag
from chirho_mediation.study.levels import code_levels
from chirho_mediation.study.options.from_options import prevalence_in
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.refusals.comparable import check_arms_have_rows, check_identifiers, check_overlap
from chirho_mediation.study.refusals.derived import check_derived
from chirho_mediation.study.refusals.late_mediators import check_late_mediators
from chirho_mediation.study.refusals.matched_sets import check_matching
from chirho_mediation.study.refusals.start_stop import check_start_stop, keys_of
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.rows import choose_rows, design_columns
from chirho_mediation.study.sampling import lone_unit_notes, plan_sampling
from chirho_mediation.study.study import Study
from chirho_mediation.study.subpopulation import as_if_alone, subpopulation_rows
from chirho_mediation.tables.column import Table


def study_of(read: Table, roles: Roles, options: Options) -> Study:
    """Choose the rows to fit, and check their design. `read` has a column of rough scores for each latent variable."""
    whole, notes = with_first_rows_carried(read, roles, options)
    stack = None
    if options.imputation:
        stack = with_common_gaps(whole, options.imputation, design_columns(roles))
        whole = unstacked(stack, options.imputation)[0]
        _refuse_imputed_subpopulation(stack, len(whole), roles)
    is_counted, observation_notes = _observations(whole, roles, options)
    notes += observation_notes

    people = as_if_alone(whole, is_counted)
    check_identifiers(people, roles, options)
    check_start_stop(people, options, keys_of(people, roles))
    notes += check_late_mediators(people, roles, options)
    check_matching(people, roles, options)
    check_arms_have_rows(people, roles, options)

    table, row_notes = choose_rows(code_levels(people, options), roles, options)
    others: list[Table] = []
    if stack and options.imputation:
        stacked_people = as_if_alone(stack, np.resize(is_counted, len(stack)))
        stacked_rows, _ = choose_rows(code_levels(stacked_people, options), roles, options)
        table, *others = unstacked(stacked_rows, options.imputation)
    check_levels(table, roles)
    check_derived(table, roles, options)
    check_overlap(table, roles, choose_arms(table[roles.treatment], options))

    sampling = plan_sampling(table, whole, roles, options)
    if roles.has_compliers:
        sampling = among_compliers(sampling, table, roles)
    is_as_read = _has_the_values_of(table, read) and not roles.strata
    table, *others = (with_units_apart(of_imputation, roles) for of_imputation in (table, *others))
    counted_in = whole if stack else read
    measured = [name for name in counted_in.columns if name not in roles.latent]
    return Study(
        roles=roles,
        table=table,
        sampling=sampling,
        rows_read=len(people),
        gaps={name: int(counted_in[name].gaps[is_counted].sum()) for name in measured},
        notes=(*read.notes, *notes, *row_notes, *lone_unit_notes(sampling, roles, table)),
        source=stack or (None if is_as_read else read),
        others=tuple(others),
        imputation=options.imputation,
        drops_incomplete=options.missing == "drop",
        prevalence=prevalence_in(options, table),
    )


def _has_the_values_of(table: Table, read: Table) -> bool:
    """Whether no row was dropped, and no gap was closed from another row."""
    if len(table) < len(read):
        return False
    return all(np.array_equal(table[name].gaps, read[name].gaps) for name in read.columns)


def _refuse_imputed_subpopulation(stack: Table, rows: int, roles: Roles) -> None:
    for name in roles.subpopulation:
        by_imputation = np.nan_to_num(stack[name].values).reshape(-1, rows)
        if np.ptp(by_imputation, axis=0).any():
            raise OptionError(f"among names {name!r}, which was imputed; list it among the covariates")


def _observations(table: Table, roles: Roles, options: Options) -> tuple[np.ndarray, list[Note]]:
    """Mark the rows that are observations of the study."""
    inside, notes = subpopulation_rows(table, roles, options)
    absent = [name for name in roles.measured if table[name].gaps[inside].all()]
    if absent:
        raise DataError(
            f"every row to analyse is empty in {listing(absent)}. If a value is written on only one of a person's "
            "rows, write it on them all"
        )
    is_empty = table.empty(roles.measured)
    if is_empty[inside].any():
        message = (
            f"{is_empty[inside].sum():,} rows are empty in every column of the model, and are not counted."
        )
        notes.append(Note("empty_rows", message))
    is_counted = inside & ~is_empty
    if options.missing != "drop":
        lacks_a_lag, about_lags = rows_without_a_lag(table.take(is_counted), roles)
        is_counted[is_counted] = ~lacks_a_lag
        notes += about_lags
    return is_counted, notes

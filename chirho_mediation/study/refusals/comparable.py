"""Refusing tables in which the arms cannot be compared."""

import re

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.study.contrast import Arms, choose_arms
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table

_MANY_VALUES = 20  # a column with no more values than this is no identifier, and each may be an arm
NAMED_LIKE_AN_ID = re.compile(
    r"(?i:(?:^|[\W_])id(?:$|[\W_])|^(?:[a-z]|pat)?id$|^(?:subj|subject|participant|record|seqn|mrn)[\W_]?(?:id|no|number)?$)"
    r"|[a-z]I[dD]$"
)


def check_identifiers(table: Table, roles: Roles, options: Options) -> None:
    declared = {table.resolve(name) for name in options.types}
    for column in (table[name] for name in (*roles.columns, *roles.auxiliary) if name not in declared):
        if column.kind == "text":
            suspect = len(column.levels) > max(_MANY_VALUES, 0.5 * np.count_nonzero(~column.gaps))
        else:
            suspect = column.name in roles.covariates and _numbers_the_rows(column)
        is_numeric_covariate = column.name in roles.covariates and column.kind == "number"
        if is_numeric_covariate and _are_dates(column.values[~column.gaps][:1000]):
            raise DataError(
                f"{column.name!r} holds dates, such as {np.nanmin(column.values):.0f}. Turn them into a year or a "
                f"count of days or, if they are quantities, set types={{{column.name!r}: 'number'}}"
            )
        if suspect:
            raise DataError(
                f"{column.name!r} looks like an identifier: it has {len(column.distinct):,} distinct values in "
                f"{len(table):,} rows. Leave it out or, to keep it, set types={{{column.name!r}: {column.kind!r}}}"
            )


def _are_dates(x: np.ndarray) -> bool:
    """Whether they all read as yyyymmdd."""
    has_year = (x > 1.9e7) & (x < 2.1e7)
    has_month = np.isin(x // 100 % 100, range(1, 13))
    has_day = np.isin(x % 100, range(1, 32))
    return bool((has_year & has_month & has_day).all())


def _numbers_the_rows(column: Column) -> bool:
    values = column.values[~column.gaps]
    if len(values) <= _MANY_VALUES or (values[:100] % 1).any() or (values % 1).any():
        return False
    if NAMED_LIKE_AN_ID.search(column.name):
        return len(column.distinct) > max(_MANY_VALUES, 0.2 * len(values))
    return len(column.distinct) == len(values) and np.ptp(values) < 1.5 * len(values)


def check_arms_have_rows(table: Table, roles: Roles, options: Options) -> None:
    """Each arm that occurs at all must have a value of every variable and, if rows are dropped, a complete one."""
    column = table[roles.treatment]
    if not (column.levels or len(column.distinct) <= _MANY_VALUES):
        return
    for value in choose_arms(column, options).values:
        in_arm = column.values == value
        absent = [name for name in roles.columns if table[name].gaps[in_arm].all()]
        all_dropped = options.missing == "drop" and not table.observed(roles.columns)[in_arm].any()
        if in_arm.any() and (absent or all_dropped):
            cause = f", because {listing(absent)} is always missing there" if absent else ""
            raise DataError(
                f"there is no overlap: the arm {column.name} = {column.label(value)} has no complete rows{cause}. "
                "Leave out the columns that were not measured in both arms"
            )


def check_overlap(table: Table, roles: Roles, arms: Arms) -> None:
    treatment = table[roles.treatment]
    for name in roles.covariates:
        both = table.observed([roles.treatment, name])
        if both.any() and _fixes(table[name].values[both], table[name].kind == "text", treatment, both, arms):
            raise DataError(
                f"there is no overlap: the covariate {name!r} fixes the treatment {roles.treatment!r}, so no rows "
                f"that are alike in it are in different arms. Leave {name!r} out if it is no confounder; "
                "if it is one, these data cannot give the effect"
            )


def _fixes(covariate: np.ndarray, has_levels: bool, treatment: Column, rows: np.ndarray, arms: Arms) -> bool:
    """Whether the covariate, whose values are those of `rows`, determines the dose or separates the two arms."""
    dose = treatment.values[rows]
    if treatment.kind == "number" and len(treatment.distinct) > 2:
        if has_levels:
            dose_of_level = np.zeros(int(covariate.max()) + 1)
            dose_of_level[covariate.astype(int)] = dose
            return bool((dose_of_level[covariate.astype(int)] == dose).all())
        return (
            np.ptp(covariate) > 0 and np.ptp(dose) > 0 and abs(np.corrcoef(covariate, dose)[0, 1]) > 1 - 1e-10
        )
    control = covariate[dose == arms.control]
    treated = covariate[dose == arms.treated]
    if not (len(control) and len(treated)):
        return False
    if has_levels:
        return not np.isin(control.astype(int), treated.astype(int)).any()
    return bool(control.max() < treated.min() or treated.max() < control.min())

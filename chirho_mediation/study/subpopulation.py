"""A subpopulation: `among` on a column that is no covariate, which picks the rows to fit."""

from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.notes import Note
from chirho_mediation.study.contrast import label_of
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import TRUTH, Table


def subpopulation_rows(table: Table, roles: Roles, options: Options) -> tuple[np.ndarray, list[Note]]:
    """Mark its rows. A row that lacks the column is outside it."""
    inside = np.ones(len(table), dtype=bool)
    if not roles.subpopulation:
        return inside, []
    first = next(entry for entry in options.among if not isinstance(entry, str))
    wanted = {name: value for name, value in first.items() if table.resolve(name) in roles.subpopulation}
    if options.prevalence is not None:
        raise OptionError(
            f"prevalence is the whole population's, and among keeps only the rows with {label_of(wanted)}. Leave the "
            "others out of the table and give these rows' prevalence, or list the column among the covariates"
        )
    for name, value in wanted.items():
        inside &= table[name].values == table[name].encode(value, f"among: {name}")
    if not inside.any():
        raise DataError(f"no row has {label_of(wanted)}; among keeps rows with exactly these values")
    message = (
        f"Only the {inside.sum():,} of {len(table):,} rows with {label_of(wanted)} are analysed. "
        "The treatment must not affect who they are."
    )
    if roles.strata:
        message += " The others count in the survey's design."
    return inside, [Note("subpopulation", message)]


def as_if_alone(table: Table, rows: np.ndarray) -> Table:
    """Keep these rows. A column that has only no and yes in them is an indicator, whatever it is in the others."""
    part = table.take(rows)
    for name, column in part.columns.items():
        if len(column.levels) != 2 or len(table[name].levels) == 2:
            continue
        truth = [TRUTH.get(level.casefold()) for level in column.levels]
        codes = [column.codes.get(level, value) for level, value in zip(column.levels, truth, strict=True)]
        if set(truth) == {0, 1} and codes == truth:  # labels on other codes than 0 and 1 stay levels
            part = part.with_column(replace(column.with_levels(np.array(truth)), kind="boolean"))
    return part

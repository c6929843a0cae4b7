"""Refusing sets matched on the outcome, as clusters or as a covariate.

Cluster effects can only make a cluster's outcomes alike. In matched sets they differ by design.
"""

import numpy as np
from scipy.special import bdtr, chdtr, expit

from chirho_mediation.errors import DataError
from chirho_mediation.numerics.regressions import linear, logistic, with_constant
from chirho_mediation.study.clusters import ACCIDENT, MIN_REPEATS, combined_column, groupings_of, level_index
from chirho_mediation.study.events import MAX_CAUSES
from chirho_mediation.study.formula.terms import columns_of
from chirho_mediation.study.options.assign_roles import written_formulas
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.coding import coded
from chirho_mediation.tables.column import Table

# Matched sets vary by less than this share of what independent rows would show. Competition in a cluster leaves more.
MAX_RELATIVE_SPREAD = 1 / 3
# With a coefficient for each set of k rows, a log odds ratio is about k / (k - 1) times too large.
MIN_ROWS_OF_A_LARGE_SET = 20
ROUNDING_VARIANCE = 1 / 12  # of rounding to a whole number, as in Sheppard's correction


def check_matching(table: Table, roles: Roles, options: Options) -> None:
    outcome = table[roles.event or roles.outcome]
    has_levels = roles.event or outcome.kind == "text" or len(outcome.distinct) == 2
    if not has_levels or len(outcome.distinct) > MAX_CAUSES + 1:
        return
    for names in [*groupings_of(roles), *_small_sets(table, roles, options)]:
        rows = table.take(table.observed([outcome.name, *names]))
        if len(rows) < MIN_REPEATS:
            continue
        index = level_index(combined_column(rows, names))
        rows = rows.take(np.bincount(index)[index] > 1)
        if len(rows) < MIN_REPEATS:
            continue
        sets = level_index(combined_column(rows, names))
        if roles.weights and len(combined_column(rows, [*names, roles.weights]).distinct) > sets.max() + 1:
            continue  # weights that differ within the sets can undo their sampling
        column = rows[outcome.name]
        predictors = [name for name in roles.columns if name not in (roles.outcome, *names)]
        for level in column.distinct[::-1]:
            cases = 1.0 * (column.values == level)
            if not _is_too_even(cases, sets, np.full(len(cases), cases.mean())):
                continue
            # A strong treatment that varies within clusters makes their outcomes differ too, so it is allowed for.
            if _is_too_even(cases, sets, _chances(cases, rows, predictors)):
                raise DataError(_refusal(cases, sets, names[-1], f"{column.name} = {column.label(level)}"))


def _small_sets(table: Table, roles: Roles, options: Options) -> list[tuple[str]]:
    """List the covariates that get a coefficient for each of many small sets."""
    factors = (
        factor for formula in written_formulas(options, table.resolve).values() for factor in formula.factors
    )
    by_level = columns_of(*(factor for factor in factors if factor[0] == "C"))
    columns = (table[name] for name in roles.covariates if table[name].kind == "text" or name in by_level)
    return [
        (column.name,) for column in columns if len(table) < MIN_ROWS_OF_A_LARGE_SET * len(column.distinct)
    ]


def _chances(cases: np.ndarray, table: Table, predictors: list[str]) -> np.ndarray:
    x = with_constant(np.nan_to_num(coded(table, predictors, np.arange(len(table)))))
    return expit(x @ logistic(x, cases, np.ones(len(cases)), ridge=1.0)).clip(1e-10, 1 - 1e-10)


def _is_too_even(cases: np.ndarray, sets: np.ndarray, chances: np.ndarray) -> bool:
    """Whether far fewer sets are of one kind, or their counts of cases vary far less, than with independent rows."""
    sizes = np.bincount(sets)
    counts = np.bincount(sets, cases)
    of_one_kind = np.count_nonzero((counts == 0) | (counts == sizes))
    chance_of_one_kind = sum(
        np.exp(np.bincount(sets, np.log(p.clip(min=1e-10)))) for p in (chances, 1 - chances)
    )
    expected = min(float(np.mean(chance_of_one_kind)), 1.0)
    if (
        of_one_kind < MAX_RELATIVE_SPREAD * expected * len(sizes)
        and bdtr(of_one_kind, len(sizes), expected) < ACCIDENT
    ):
        return True
    by_size = with_constant(sizes[:, None])
    squares = np.square(counts - by_size @ linear(by_size, counts, np.ones(len(sizes)))).sum()
    variance = (chances * (1 - chances)).sum() / len(sizes)
    degrees_of_freedom = len(sizes) - 2
    return bool(
        degrees_of_freedom > 0
        and squares < MAX_RELATIVE_SPREAD * variance * degrees_of_freedom
        and chdtr(degrees_of_freedom, (squares + ROUNDING_VARIANCE * degrees_of_freedom) / variance)
        < ACCIDENT
    )


def _refusal(cases: np.ndarray, sets: np.ndarray, cluster: str, level: str) -> str:
    counts = np.bincount(sets, cases)
    mixed = np.count_nonzero((counts > 0) & (counts < np.bincount(sets)))
    return (
        f"the groups of {cluster!r} look like sets that were matched on the outcome, as in a case-control study: "
        f"{mixed:,} of the {len(counts):,} with several rows have rows both with and without {level}, which is spread "
        "over them far more evenly than chance would have it. Taken as clusters, or each with its own coefficient, "
        f"such sets bias the effects. Leave {cluster!r} out, list what the sets were matched on among the covariates "
        f"(sets of {MIN_ROWS_OF_A_LARGE_SET} rows or more may be one themselves), and give prevalence; or use "
        "conditional logistic regression in another program. If they are a person's visits instead, list the visit "
        "among the covariates or, if the event ends them, keep one row for each person, with its time and event"
    )

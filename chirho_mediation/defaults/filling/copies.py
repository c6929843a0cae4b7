"""From a study with gaps to one with filled copies of its table."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from math import ceil

import numpy as np

from chirho_mediation.defaults.equations.plan import plan_equations
from chirho_mediation.defaults.filling.chain import Chain
from chirho_mediation.defaults.filling.equations import Columns
from chirho_mediation.defaults.filling.setting import Setting
from chirho_mediation.errors import DataError
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.equation_plan import EquationPlan
from chirho_mediation.numerics.rubin import MIN_DRAWS_AN_IMPUTATION
from chirho_mediation.progress import progress_bar
from chirho_mediation.randomness import Stream
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.stated import Settings
from chirho_mediation.study.study import Study
from chirho_mediation.tables.column import Table

ENOUGH_COMPLETE = 0.5  # of the rows that have the column with most gaps
MIN_TOGETHER = 15  # rows that have both of two variables
MIN_COPIES = 10
MAX_COPIES = 50
COSTLY_COPIES = 20  # the most, where each is cross-fitted or has a Gibbs sampler
COPIES_A_SHARE = 120  # which keeps the error from having so few under a tenth of an effect's sd


def left_open(roles: Roles, also: Iterable[str] = ()) -> set[str]:
    """The columns whose gaps need no filling, because the likelihood integrates them out.

    For the outcome that is exact, and filled values would only add noise (von Hippel, 2007). But the likelihood reads
    no auxiliary column, and the weights that find the compliers need every row's outcome.
    """
    if roles.auxiliary:
        return set()
    names = {*roles.items, *also}
    if not roles.instrument:
        names |= {roles.outcome, *filter(None, (roles.event, roles.entry))} - set(roles.covariates)
    return names


def to_fill(table: Table, roles: Roles, unfilled: Collection[str]) -> list[str]:
    names = (name for name in (*roles.measured, *roles.pooled) if name not in (*unfilled, *roles.auxiliary))
    return [name for name in dict.fromkeys(names) if name in table.columns and table[name].gaps.any()]


def count_of_copies(gaps: Sequence[np.ndarray], draws: int, least: int = MIN_COPIES) -> int:
    """The share of the information that is missing is near that of the values, in the columns that lack most."""
    incomplete = np.any(np.broadcast_arrays(*gaps), 0).mean(-1).max()
    share = min(incomplete, 2 * max(marks.mean(-1).max() for marks in gaps))
    return min(max(ceil(COPIES_A_SHARE * share), least), MAX_COPIES, draws // MIN_DRAWS_AN_IMPUTATION)


def for_choosing_terms(analysis: Analysis) -> Study:
    """Terms are chosen on complete rows, so that no chance in the filling decides them.

    But where many columns have gaps, few rows are complete. A copy is then filled for the purpose, whatever the seed.
    """
    study = analysis.study
    table = study.table
    roles = study.roles
    names = to_fill(table, roles, left_open(roles))
    fewest_seen = min((table.observed([name]).sum() for name in names), default=0)
    if table.observed(names).sum() >= ENOUGH_COMPLETE * fewest_seen:
        return study
    chain = _chain(study, table, plan_equations(analysis), table, Stream.FILLING.generator(0))
    guessed = study.guessed
    guessed |= {name: table[name].gaps | guessed.get(name, False) for name in names}
    table = _with_values(table, chain.settled(), names)
    return replace(study, table=table, others=(), sampling=study.sampling_of(table), filled=guessed)


def filled(
    study: Study,
    settings: Settings,
    plans: Sequence[EquationPlan] = (),
    unfilled: Collection[str] | None = None,
    coded_on: Table | None = None,
    max_copies: int | None = None,
) -> Study:
    """Each of a study's several tables is filled once. The `plans` take their levels and knots from `coded_on`."""
    roles = study.roles
    table = study.table
    names = to_fill(table, roles, left_open(roles) if unfilled is None else unfilled)
    if not names:
        return study
    count = min(
        count_of_copies([table[name].gaps for name in names], settings.draws), max_copies or MAX_COPIES
    )
    copies_a_table = 1 if study.others else count

    def copies() -> Iterator[Table]:
        for number, incomplete in enumerate(study.tables, 1):
            chain = _chain(
                study, incomplete, plans, coded_on or table, Stream.FILLING.generator(settings.seed, number)
            )
            yield from (_with_values(incomplete, values, names) for values in chain.copies(copies_a_table))

    tables = []
    with progress_bar("Filling gaps", copies_a_table * len(study.tables)) as bar:
        for copy in copies():
            tables.append(copy)
            bar.update()
    return replace(
        study,
        table=tables[0],
        others=tuple(tables[1:]),
        sampling=study.sampling_of(tables[0]),
        filled={**study.filled, **{name: table[name].gaps for name in names}},
    )


def _chain(
    study: Study, table: Table, plans: Sequence[EquationPlan], coded_on: Table, rng: np.random.Generator
) -> Chain:
    _check_seen_together(table, study.roles)
    setting = Setting.of(table, study.roles, study.sampling, plans, coded_on)
    return Chain(setting, {name: column.values[None] for name, column in table.columns.items()}, rng)


def _with_values(table: Table, values: Columns, names: Sequence[str]) -> Table:
    columns = {name: replace(table[name], values=values[name][0]) for name in names}
    return replace(table, columns={**table.columns, **columns})


def _check_seen_together(table: Table, roles: Roles) -> None:
    """Filled values would repeat whatever relation a few rows happen to show, as if all rows showed it."""
    needed = min(MIN_TOGETHER, len(table) / 2)
    for name in (name for name in (*roles.modelled, *roles.pooled) if name not in roles.latent):
        seen = ~table[name].gaps
        for other in (other for other in roles.columns if other not in (name, *roles.latent)):
            count = np.count_nonzero(seen & ~table[other].gaps)
            if not count:
                raise DataError(
                    f"no row has both {name!r} and {other!r}, so nothing shows how they relate; leave out one of them"
                )
            if count < needed:
                raise DataError(
                    f"{name!r} and {other!r} are seen together in only {count} of {len(table):,} rows, too few to "
                    "fill the rest from; leave out one of them, or use missing='drop'"
                )

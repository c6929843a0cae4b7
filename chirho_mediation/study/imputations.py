"""Files of stacked imputations, as mice, Stata, SPSS and SAS write them."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError, MediationError, listing
from chirho_mediation.tables.column import Column, Table

# R's read.csv may have put an X in front.
_NUMBERS = re.compile(
    r"x?(?:\.imp|_mi_m|_mj|_?imputation_|_mult_)|imputation[ _.]?(?:number|no|id)|implicate", re.I
)
_MAY_NUMBER = re.compile(r"_?(?:imp|imputation|imp_?num|mi_m)", re.I)
_PEOPLE = re.compile(r"x?(?:\.id|_mi_id|_mi)", re.I)
ALL_ROWS, SOME_ROWS = 0.9, 0.05  # shares that differ in the most and the least changed column
Read = Callable[[str], Table]  # the same rows, with one more column


def refuse_stacked(header: Sequence[str], used: Collection[str], read: Read, can_pool: bool) -> None:
    advice = "Pool them with imputation={}" if can_pool else "Keep the rows with one value of {}"
    for name in (name for name in header if _NUMBERS.fullmatch(name) or _MAY_NUMBER.fullmatch(name)):
        is_plain = bool(_NUMBERS.fullmatch(name))
        try:
            numbers = _numbers(read(name)[name])
        except MediationError:  # so it numbers nothing
            continue
        sizes = np.unique(numbers[numbers > 0], return_counts=True)[1]
        is_stack = (
            np.ptp(numbers) > 0
            if is_plain
            else name not in used and 1 < len(sizes) == numbers.max() and not np.ptp(sizes)
        )
        if is_stack:
            raise DataError(
                f"the column {name!r} numbers stacked imputations, so its rows are not so many people. "
                f"{advice.format(repr(name))}; if it means something else, rename it"
            )


def aligned(table: Table, name: str, header: Sequence[str], read: Read) -> Table:
    """Return the imputations one after another, each with the same people in the same order, and not the original.

    Stata's `mlong` style repeats only the incomplete people, so the others are taken from the original.
    """
    numbers = _numbers(table[name])
    sets = [np.flatnonzero(numbers == number) for number in np.unique(numbers[numbers > 0])]
    if len(sets) < 2:
        raise DataError(
            f"imputation needs at least 2 imputations, numbered from 1, but {name!r} has "
            f"{table[name].describe_values()}"
        )
    original, own = np.flatnonzero(numbers == 0), list(sets)
    are_alike = len(set(map(len, sets))) == 1
    if identifier := next(filter(_PEOPLE.fullmatch, header), None):
        person = read(identifier)[identifier].values
        are_alike = all(np.array_equal(np.sort(person[rows]), np.sort(person[sets[0]])) for rows in sets)
        if identifier.lower().endswith("_mi_id"):
            sets = [np.append(rows, original[~np.isin(person[original], person[rows])]) for rows in sets]
        sets = [rows[np.argsort(person[rows], kind="stable")] for rows in sets]
    elif len(sets[0]) < len(original) and table.observed(list(table.columns))[original].sum() >= len(
        original
    ) - len(sets[0]):
        raise DataError(
            f"each imputation has {len(sets[0]):,} rows and the original {len(original):,}, so they may "
            "repeat only the incomplete people. "
            "Keep Stata's _mi_id in the file, or save it after mi convert flong; if people were left out "
            "on purpose, leave out number 0"
        )
    if not are_alike:
        raise DataError(
            f"the imputations in {name!r} have {listing(f'{len(rows):,}' for rows in own)} rows; each "
            "must hold the same people. "
            "Choose people by columns that were not imputed, or use among"
        )
    number = Column(table[name].name, "number", np.repeat(np.arange(1.0, len(sets) + 1), len(sets[0])))
    rows = np.concatenate(sets)
    notes = tuple(note for note in table.notes if not note.message.startswith(f"{number.name} "))
    columns = {key: column.take(rows) for key, column in table.columns.items()}
    return replace(table, columns=columns | {number.name: number}, places=table.places[rows], notes=notes)


def _numbers(column: Column) -> np.ndarray:
    """SPSS labels number 0 as the original data."""
    if column.kind == "text":
        numbers = [
            0 if "origin" in level.lower() else float(level) if level.isdecimal() else np.nan
            for level in column.levels
        ]
        values = np.append(numbers, np.nan)[np.nan_to_num(column.values, nan=-1).astype(int)]
    else:
        values = column.values
    if not ((values >= 0) & (values % 1 == 0)).all():
        raise DataError(
            f"{column.name!r} must number the imputation of every row, but has "
            f"{column.describe_values()}{' and gaps' * bool(column.gaps.any())}"
        )
    return values


def with_common_gaps(stack: Table, name: str, design: Sequence[str]) -> Table:
    """A cell that any imputation left empty is empty in all. What describes the `design` cannot have been imputed."""
    count, changed = len(stack[name].distinct), []
    mend = "sort each imputation alike, or keep mice's .id or Stata's _mi_id"
    for column in stack.columns.values():
        values = column.values.reshape(count, -1)
        gaps = np.isnan(values).any(0)
        changed += [(values != values[0]).any(0) & ~gaps] * (column.name != stack.resolve(name))
        if column.name in design and changed[-1].any():
            raise DataError(
                f"{column.name!r} differs between the imputations, but it describes the design. If it was not imputed, "
                f"the people are in another order: {mend}"
            )
        stack = stack.with_column(replace(column, values=np.where(gaps, np.nan, values).ravel()))
    if np.mean(changed, 1).max() > ALL_ROWS and np.mean(changed, 1).min() > SOME_ROWS:
        raise DataError(
            f"every column differs between the imputations, so the people are in another order: {mend}"
        )
    return stack


def unstacked(stack: Table, name: str) -> list[Table]:
    """Return each imputation without the column that numbers it. They keep one coding of levels."""
    count = len(stack[name].distinct)
    columns = {key: column for key, column in stack.columns.items() if key != stack.resolve(name)}
    return [
        replace(
            stack,
            columns={key: replace(c, values=c.values[rows]) for key, c in columns.items()},
            places=stack.places[rows],
        )
        for rows in np.arange(len(stack)).reshape(count, -1)
    ]


def restacked(tables: Sequence[Table]) -> Table:
    first = tables[0]
    columns = {
        key: replace(c, values=np.concatenate([t[key].values for t in tables]))
        for key, c in first.columns.items()
    }
    return (
        replace(first, columns=columns, places=np.concatenate([table.places for table in tables]))
        if tables[1:]
        else first
    )

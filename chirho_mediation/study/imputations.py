"""Files of stacked imputations, as mice, Stata, SPSS and SAS write them."""

import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from chirho_mediation.errors import DataError, MediationError, listing
from chirho_mediation.tables.column import Column, Table

# Names that surely number the imputations, names that may, and names that number the people.
# R's read.csv may have put an X in front.
_NUMBERS = re.compile(
    r"x?(?:\.imp|_mi_m|_mj|_?imputation_|_mult_)|imputation[ _.]?(?:number|no|id)|implicate", re.I
)
_MAY_NUMBER = re.compile(r"_?(?:imp|imputation|imp_?num|mi_m)", re.I)
_PEOPLE = re.compile(r"x?(?:\.id|_mi_id|_mi)", re.I)
# The people are in another order in each imputation if one column differs in nearly all rows, and every column in some.
NEARLY_ALL_ROWS_DIFFER = 0.9
SOME_ROWS_DIFFER = 0.05
Read = Callable[[str], Table]  # the same rows, with one more column


def refuse_stacked(header: Sequence[str], used: Collection[str], read: Read, can_pool: bool) -> None:
    advice = "Pool them with imputation={}" if can_pool else "Keep the rows with one value of {}"
    for name in header:
        has_sure_name = bool(_NUMBERS.fullmatch(name))
        if not (has_sure_name or _MAY_NUMBER.fullmatch(name)):
            continue
        try:
            numbers = _numbers(read(name)[name])
        except MediationError:  # so it numbers nothing
            continue
        sizes = np.unique(numbers[numbers > 0], return_counts=True)[1]
        if has_sure_name:
            is_stack = np.ptp(numbers) > 0
        else:  # it must be unused, and count 1, 2, ... with equally many rows for each number
            is_stack = name not in used and 1 < len(sizes) == numbers.max() and not np.ptp(sizes)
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
    original = np.flatnonzero(numbers == 0)
    sizes = [len(rows) for rows in sets]
    are_alike = len(set(sizes)) == 1
    identifier = next(filter(_PEOPLE.fullmatch, header), None)
    if identifier:
        person = read(identifier)[identifier].values
        are_alike = all(np.array_equal(np.sort(person[rows]), np.sort(person[sets[0]])) for rows in sets)
        if identifier.lower().endswith("_mi_id"):
            sets = [np.append(rows, original[~np.isin(person[original], person[rows])]) for rows in sets]
        sets = [rows[np.argsort(person[rows], kind="stable")] for rows in sets]
    elif _may_repeat_only_incomplete(table, original, sizes[0]):
        raise DataError(
            f"each imputation has {len(sets[0]):,} rows and the original {len(original):,}, so they may "
            "repeat only the incomplete people. "
            "Keep Stata's _mi_id in the file, or save it after mi convert flong; if people were left out "
            "on purpose, leave out number 0"
        )
    if not are_alike:
        raise DataError(
            f"the imputations in {name!r} have {listing(f'{size:,}' for size in sizes)} rows; each "
            "must hold the same people. "
            "Choose people by columns that were not imputed, or use among"
        )
    number = Column(table[name].name, "number", np.repeat(np.arange(1.0, len(sets) + 1), len(sets[0])))
    rows = np.concatenate(sets)
    notes = tuple(note for note in table.notes if not note.message.startswith(f"{number.name} "))
    columns = {key: column.take(rows) for key, column in table.columns.items()}
    return replace(table, columns=columns | {number.name: number}, places=table.places[rows], notes=notes)


def _may_repeat_only_incomplete(table: Table, original: np.ndarray, imputation_size: int) -> bool:
    """Whether an imputation lacks some of the `original` rows, and no more than are complete there."""
    absent = len(original) - imputation_size
    return absent > 0 and table.observed(list(table.columns))[original].sum() >= absent


def _numbers(column: Column) -> np.ndarray:
    """Return each row's imputation number, which is 0 for the original data."""
    if column.kind == "text":
        numbers = [_number_of_label(level) for level in column.levels]
        values = np.append(numbers, np.nan)[np.nan_to_num(column.values, nan=-1).astype(int)]
    else:
        values = column.values
    if not ((values >= 0) & (values % 1 == 0)).all():
        and_gaps = " and gaps" if column.gaps.any() else ""
        raise DataError(
            f"{column.name!r} must number the imputation of every row, but has {column.describe_values()}{and_gaps}"
        )
    return values


def _number_of_label(label: str) -> float:
    if "origin" in label.lower():  # SPSS labels number 0 as the original data
        return 0
    return float(label) if label.isdecimal() else np.nan


def with_common_gaps(stack: Table, name: str, design: Sequence[str]) -> Table:
    """A cell that any imputation left empty is empty in all. What describes the `design` cannot have been imputed."""
    count = len(stack[name].distinct)
    changed = []  # for each column, the people whose value differs between the imputations
    advice = "sort each imputation alike, or keep mice's .id or Stata's _mi_id"
    for column in stack.columns.values():
        values = column.values.reshape(count, -1)
        gaps = np.isnan(values).any(0)
        if column.name != stack.resolve(name):
            changed.append((values != values[0]).any(0) & ~gaps)
        if column.name in design and changed[-1].any():
            raise DataError(
                f"{column.name!r} differs between the imputations, but it describes the design. If it was not imputed, "
                f"the people are in another order: {advice}"
            )
        stack = stack.with_column(replace(column, values=np.where(gaps, np.nan, values).ravel()))
    shares_changed = np.mean(changed, 1)
    if shares_changed.max() > NEARLY_ALL_ROWS_DIFFER and shares_changed.min() > SOME_ROWS_DIFFER:
        raise DataError(
            f"every column differs between the imputations, so the people are in another order: {advice}"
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
    """Put the imputations one after another in one table."""
    first = tables[0]
    if len(tables) == 1:
        return first
    columns = {
        key: replace(column, values=np.concatenate([table[key].values for table in tables]))
        for key, column in first.columns.items()
    }
    return replace(first, columns=columns, places=np.concatenate([table.places for table in tables]))

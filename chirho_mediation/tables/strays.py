"""Numbers that lie apart from the rest of their column: codes for a gap, and slips of the keyboard."""

import re
from collections.abc import Callable, Mapping

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.column import Column

_LONG_CODES = (77, 88, 97, 98, 99, 777, 888, 997, 998, 999, 7777, 8888, 9998, 9999, 99999)
USUAL_CODES = (-1, -7, -8, -9, *_LONG_CODES, *(-code for code in _LONG_CODES))
SCALE_CODES = (*USUAL_CODES, 7, 8, 9, -2, -3, -4, -5, -6)  # the others mean nothing but beside a short scale
SCALE_END = 10  # a short scale lies between minus this and this
_ROWS_IN_A_BREAK = 7  # values that should hold so many rows are all empty about once in a thousand
_NO_ANSWER = re.compile(
    r"refus|declin|n.?t know|unknown|missing|no (?:answer|response)|not (?:appl|answ|asked|asc|stated)|inappl"
    r"|prefer not|^(?:dk|na|n/a)$",
    re.IGNORECASE,
)
_FAR_SDS = 100
_FEW_VALUES = 3  # slips that may hide each other


def check_stray_codes(column: Column, labels: Mapping[float, str], place: Callable[[int], str]) -> None:
    """Refuse a 9 among 0 and 1, unless a value label says that it is an answer."""
    codes = [
        code
        for code in stray_codes(column.values)
        if _NO_ANSWER.search(labels.get(code, "").strip() or "missing")
    ]
    if not codes:
        return
    is_code = np.isin(column.values, codes)
    scale = column.values[~is_code]
    shown = " or ".join(f"{code:g} ({labels[code]!r})" if code in labels else f"{code:g}" for code in codes)
    name = column.name
    rows = rows_marked(is_code, place)
    raise DataError(
        f"{name!r} runs from {np.nanmin(scale):g} to {np.nanmax(scale):g}, but is {shown} {rows}, "
        f"which is ambiguous. If that marks a gap, set missing_values={{{name!r}: {[int(c) for c in codes]}}}; if it "
        f"is a true value, set types={{{name!r}: 'number'}}, or 'text' if the numbers name levels"
    )


def stray_codes(values: np.ndarray) -> list[float]:
    """Return the usual codes that a break parts from a short scale, if the break is more than chance."""
    if np.fmin.reduce(values) not in SCALE_CODES and np.fmax.reduce(values) not in SCALE_CODES:
        return []
    values = values[~np.isnan(values)]
    if np.abs(values[~np.isin(values, SCALE_CODES)]).max(initial=0) > SCALE_END:
        return []
    distinct = np.unique(values)
    # A mean of items counts as the next whole number.
    runs = np.split(distinct, np.flatnonzero(np.diff(np.ceil(distinct)) > 1) + 1)
    answers = [run for run in runs if not np.isin(run, SCALE_CODES).all()]
    if not answers or sum(map(len, answers)) < 2:
        return []
    below = distinct[distinct < answers[0][0]]
    above = distinct[distinct > answers[-1][-1]]
    if len(answers) > 1:  # it has breaks of its own, as the doses 0, 1, 2, 4 and 8 do
        below = below[below < -SCALE_END]
        above = above[above > SCALE_END]
    elif (
        len(below) > 1 and np.array_equal(below, np.arange(-len(below), 0)) and distinct[-1] <= len(below) + 1
    ):
        return []  # a scale from -3 to 3 that has no 0
    steps = np.ceil(values)
    return [
        float(code)
        for side, sign in ((below, -1), (above, 1))
        if len(side) and _expected_in_breaks(sign * steps, (sign * side).min()) > _ROWS_IN_A_BREAK
        for code in side
    ]


def _expected_in_breaks(steps: np.ndarray, first_code: float) -> float:
    """The rows that a count would have had at the empty values, its log frequencies being straight across them."""
    points, counts = np.unique(steps, return_counts=True)
    top = np.searchsorted(points, first_code) - 1
    empty = np.setdiff1d(np.arange(points[top], points[-1]), points)
    return float(np.exp(np.interp(empty, points, np.log(counts))).sum())


def lone_values(column: Column, place: Callable[[int], str]) -> list[Note]:
    """Point at a value that is very many of the other rows' sds away, and is not the end of a long tail."""
    values = column.values[~column.gaps]
    sample = values[:: len(values) // 1000 + 1]
    with np.errstate(all="ignore"):  # the square of a slip may overflow
        distance = np.abs(values - np.partition(sample, len(sample) // 2)[len(sample) // 2])
        is_far = distance > distance.max() / 10
        # Stacked imputations and a person's visits repeat a slip.
        if is_far.sum() > max(_FEW_VALUES, len(values) / 50) or len(np.unique(values[is_far])) > _FEW_VALUES:
            return []
        rest = values[~is_far]
        if len(rest) < 3 * _FEW_VALUES or np.ptp(rest) == 0:
            return []
        sds = np.abs(column.values - rest.mean()) / rest.std()
    rows = np.flatnonzero((sds > _FAR_SDS) & np.isin(column.values, values[is_far]))
    if not len(rows):
        return []
    shown = listing((f"{column.values[row]:g} on {place(row)}" for row in rows.tolist()), _FEW_VALUES)
    message = (
        f"{column.name} is {shown}, at least {np.floor(sds[rows].min()):,g} sds from its other values, which run "
        f"from {rest.min():g} to {rest.max():g}. It is used as a true value, and may decide the result. If it is "
        "a slip, correct it or add it to missing_values."
    )
    return [Note("lone_value", message)]


def rows_marked(marked: np.ndarray, place: Callable[[int], str]) -> str:
    count = np.count_nonzero(marked)
    first = place(int(np.argmax(marked)))
    return f"on {first}" if count == 1 else f"in {count:,} rows (first on {first})"

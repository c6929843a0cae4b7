"""Numbers that lie apart from the rest of their column: codes for a gap, and slips of the keyboard.

A short scale is a run of small values, such as the answers 1 to 5. A break is a stretch of whole numbers that no row
has, such as 6 to 8 between that scale and the code 9.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.column import Column
from chirho_mediation.tables.limits import sampling_step
from chirho_mediation.tables.repeats import Repeats

_LONG_CODES = (77, 88, 97, 98, 99, 777, 888, 997, 998, 999, 7777, 8888, 9998, 9999, 99999)
USUAL_CODES = (-1, -7, -8, -9, *_LONG_CODES, *(-code for code in _LONG_CODES))
SCALE_END = 10  # a short scale lies between minus this and this
_CODE_FORM = re.compile(r"-[1-9]|[789]|-?(?:([5-9])\1+|9+[5-9])")  # as -1, 8, 66 and 997 have
_MAX_CODES = 5  # more distinct values than this beyond a scale are taken for true values
_ROWS_IN_A_BREAK = 7  # values that should hold this many rows are all empty about once in a thousand tables
_CHANCE_OF_A_BREAK = 1e-4  # for values that may as well be the long tail of a count
_TAIL_POWERS = np.geomspace(1, 100, 60)  # the Pareto exponents that are tried
_WIDEST_STEP = 4  # of a series of doses, such as 1, 3, 10 and 30, or 1, 4 and 16
COMMON_SHARE = 0.2  # of the rows: values that so many have may well be answers
_RARE_SHARE = 0.1  # of the rows: a -1 beside 0 and 1 is a code if fewer have it
_NO_ANSWER = re.compile(
    r"refus|declin|n.?t know|unknown|missing|no (?:answer|response)|not (?:appl|answ|asked|asc|stated)|inappl"
    r"|prefer not|^(?:dk|na|n/a)$",
    re.IGNORECASE,
)
_FAR_SDS = 100  # how many of the other rows' sds away a value is pointed out as a slip
_MAX_SLIPS = 3  # slips that may hide each other


def check_stray_codes(
    column: Column, labels: Mapping[float, str], repeats: Repeats, place: Callable[[int], str]
) -> None:
    """Refuse a 9 among 0 and 1, unless a value label says that it is an answer."""
    if not may_hold_codes(column.values[None])[0]:
        return
    codes = [
        code for code in stray_codes(repeats.each_once(column.values)) if not _is_answer(labels.get(code, ""))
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


def _is_answer(label: str) -> bool:
    """Whether a value label names an answer, and not the lack of one."""
    label = label.strip()
    return bool(label) and not _NO_ANSWER.search(label)


def may_hold_codes(columns: np.ndarray) -> np.ndarray:
    """Mark the columns of [columns, rows] that have a break and few values above a short scale, or span -1 to 1."""
    minimum = np.fmin.reduce(columns, axis=1)
    maximum = np.fmax.reduce(columns, axis=1)
    may_start_with_code = (minimum < 0) & (minimum == np.ceil(minimum))
    may_end_with_code = (maximum > 2) & (maximum == np.ceil(maximum))
    marked = (may_start_with_code | may_end_with_code) & (minimum < SCALE_END) & (maximum > 0)
    with np.errstate(all="ignore"):  # a screen's columns may still hold infinities
        steps = columns[marked].astype(np.float32)
        np.ceil(steps, out=steps).sort(axis=1)
        rises = np.diff(steps, axis=1)
    outside = np.count_nonzero((rises > 0) & (steps[:, 1:] > SCALE_END), axis=1)
    marked[marked] = (rises > 1).any(axis=1) & (outside <= _MAX_CODES)
    marked |= (minimum == -1) & (maximum == 1)
    return marked


def stray_codes(values: np.ndarray) -> list[float]:
    """Return the few whole numbers that a break parts from a short scale, if the break is more than chance."""
    if not may_hold_codes(values[None])[0]:
        return []
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if distinct.tolist() == [-1, 0, 1]:  # no break can show it, but a third level is seldom so rare
        return [-1.0] if counts[0] < _RARE_SHARE * counts.sum() else []
    scale = _short_scale(distinct, counts)
    if len(scale) < 2:
        return []
    is_consecutive = np.array_equal(scale, np.arange(scale[0], scale[-1] + 1))
    has_breaks = (np.diff(np.ceil(scale)) > 1).any()
    # An 8 after 5 and 6 is a grade, since a scale of answers starts lower.
    digit_codes_count = not has_breaks and scale[0] <= 2
    width = max(np.ptp(np.ceil(scale)), 1)
    negatives = distinct[distinct < 0]
    # A scale from -3 to 3 may have no 0.
    lacks_zero = len(negatives) >= max(2, distinct[-1] - 1) and negatives[0] == -len(negatives)
    codes: list[float] = []
    sides = []  # each has the scale's end, and the values beyond it with their counts, going outwards
    if not lacks_zero:
        is_below = distinct < min(scale[0], 0)
        sides.append((np.ceil(scale[0]), distinct[is_below][::-1], counts[is_below][::-1]))
    is_above = distinct > scale[-1]
    sides.append((np.ceil(scale[-1]), distinct[is_above], counts[is_above]))
    for edge, beyond, beyond_counts in sides:
        if not len(beyond):
            continue
        side = _Side(
            values=beyond,
            distances=np.append(width, width + np.abs(np.ceil(beyond) - edge)),
            counts=np.append(counts[np.ceil(distinct) == edge].sum(), beyond_counts),
        )
        is_rare = beyond_counts.sum() < COMMON_SHARE * counts.sum()
        any_value_counts = is_consecutive and is_rare and len(beyond) <= _MAX_CODES
        codes += _beyond_a_break(side, digit_codes_count, any_value_counts)
    return sorted(codes)


class _Side(NamedTuple):
    """The values on one side of a scale, going outwards. Distances and counts begin with the scale's own end."""

    values: np.ndarray
    distances: np.ndarray  # from the scale's other end
    counts: np.ndarray


def _has_code_form(value: float) -> bool:
    return bool(_CODE_FORM.fullmatch(f"{value:.15g}"))


def _short_scale(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Return the values of the short scale, or none.

    It is the unbroken run with most rows or, if no two values are adjacent, all the small ones that are unlike codes.
    """
    # A mean of items counts as the next whole number.
    starts = np.flatnonzero(np.diff(np.ceil(distinct), prepend=-np.inf) > 1)
    runs = np.split(distinct, starts[1:])
    answers = [run[:0] if all(map(_has_code_form, run)) else run for run in runs]
    rows = np.where([len(run) > 1 for run in answers], np.add.reduceat(counts, starts), 0)
    scale = answers[rows.argmax()] if rows.any() else np.concatenate(answers)
    return scale if np.abs(scale).max(initial=0) <= SCALE_END else scale[:0]


def _beyond_a_break(side: _Side, digit_codes_count: bool, any_value_counts: bool) -> list[float]:
    """Return the values past the first break, going outwards, that neither chance nor a series of doses explains.

    Codes of several digits always count as codes. The flags say whether codes of one digit do, and values of any
    other form.
    """
    is_long = np.abs(side.values) > SCALE_END
    has_code_form = np.array([_has_code_form(value) for value in side.values])
    # In a series of doses, each is not much further out than the last, and has not many fewer rows.
    is_near_previous = side.distances[1:] <= _WIDEST_STEP * side.distances[:-1]
    is_about_as_common = 3 * side.counts[1:] >= side.counts[:-1]
    is_next_dose = is_near_previous & is_about_as_common
    if is_next_dose.all() and not has_code_form.all():
        return []
    for step in range(len(side.values)):
        rest = side.values[step:]
        is_code = has_code_form[step] and (digit_codes_count or is_long[step])
        if (is_next_dose[step] and not is_code) or (rest % 1).any():
            digit_codes_count = False
            continue
        near = side.distances[step]
        far = side.distances[step + 1]
        if far - near <= 1 or len(rest) > _MAX_CODES:
            continue
        if is_code and has_code_form[step:].all() and not is_long[:step].any():
            is_break = _expected_in_breaks(side.distances[step:], side.counts[step:]) > _ROWS_IN_A_BREAK
        elif is_code or any_value_counts or (is_long[step] and has_code_form[step:].any()):
            chance = _chance_of_break(near, far, side.counts[step], side.counts[step + 1 :].sum())
            is_break = chance < _CHANCE_OF_A_BREAK
        else:
            continue
        if is_break:
            return rest.tolist()
    return []


def _expected_in_breaks(points: np.ndarray, counts: np.ndarray) -> float:
    """Return how many rows the empty values would have had, by linear interpolation of the log frequencies."""
    empty = np.setdiff1d(np.arange(points[0], min(points[-1], points[0] + 100)), points)
    return float(np.exp(np.interp(empty, points, np.log(counts))).sum())


def _chance_of_break(near: float, far: float, rows_at: int, rows_beyond: int) -> float:
    """Return the likelihood ratio for there being no rows between two values, under the best-fitting Pareto tail.

    Only tails that have a mean are tried.
    """
    log_at = np.log(-np.expm1(-_TAIL_POWERS * np.log1p(1 / near)))
    log_beyond = _TAIL_POWERS * np.log(near / far)
    rows = np.array([rows_at, rows_beyond])
    pareto_log_likelihood = (rows_at * log_at + rows_beyond * log_beyond).max()
    saturated_log_likelihood = rows @ np.log(rows / rows.sum())
    return float(np.exp(pareto_log_likelihood - saturated_log_likelihood))


def lone_values(column: Column, place: Callable[[int], str]) -> list[Note]:
    """Point at a value that is very many of the other rows' sds away, and is not the end of a long tail."""
    values = column.values[~column.gaps]
    sample = values[:: sampling_step(len(values))]
    middle = len(sample) // 2
    median = np.partition(sample, middle)[middle]
    with np.errstate(all="ignore"):  # the square of a slip may overflow
        distance = np.abs(values - median)
        is_far = distance > distance.max() / 10
        # Stacked imputations and a person's visits repeat a slip.
        if is_far.sum() > max(_MAX_SLIPS, len(values) / 50) or len(np.unique(values[is_far])) > _MAX_SLIPS:
            return []
        rest = values[~is_far]
        if len(rest) < 3 * _MAX_SLIPS or np.ptp(rest) == 0:
            return []
        sds = np.abs(column.values - rest.mean()) / rest.std()
    rows = np.flatnonzero((sds > _FAR_SDS) & np.isin(column.values, values[is_far]))
    if not len(rows):
        return []
    shown = listing((f"{column.values[row]:g} on {place(row)}" for row in rows.tolist()), _MAX_SLIPS)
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

"""Numbers that lie apart from the rest of their column: codes for a gap, and slips of the keyboard."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from chirho_mediation.errors import DataError, listing
from chirho_mediation.notes import Note
from chirho_mediation.tables.column import Column
from chirho_mediation.tables.repeats import Repeats

_LONG_CODES = (77, 88, 97, 98, 99, 777, 888, 997, 998, 999, 7777, 8888, 9998, 9999, 99999)
USUAL_CODES = (-1, -7, -8, -9, *_LONG_CODES, *(-code for code in _LONG_CODES))
SCALE_END = 10  # a short scale lies between minus this and this
_CODE_FORM = re.compile(r"-[1-9]|[789]|-?(?:([5-9])\1+|9+[5-9])")  # as -1, 8, 66 and 997 have
_FEW_CODES = 5
_ROWS_IN_A_BREAK = 7  # values that should hold so many rows are all empty about once in a thousand
_CHANCE_OF_A_BREAK = 1e-4  # for values that may as well be the long tail of a count
_TAIL_POWERS = np.geomspace(1, 100, 60)
_WIDEST_STEP = 4  # of a series of doses, such as 1, 3, 10 and 30, or 1, 4 and 16
COMMON = 0.2  # a share of the rows
_SELDOM = 0.1
_NO_ANSWER = re.compile(
    r"refus|declin|n.?t know|unknown|missing|no (?:answer|response)|not (?:appl|answ|asked|asc|stated)|inappl"
    r"|prefer not|^(?:dk|na|n/a)$",
    re.IGNORECASE,
)
_FAR_SDS = 100
_FEW_VALUES = 3  # slips that may hide each other


def check_stray_codes(
    column: Column, labels: Mapping[float, str], repeats: Repeats, place: Callable[[int], str]
) -> None:
    """Refuse a 9 among 0 and 1, unless a value label says that it is an answer."""
    if not may_hold_codes(column.values[None])[0]:
        return
    codes = [
        code
        for code in stray_codes(repeats.each_once(column.values))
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


def may_hold_codes(columns: np.ndarray) -> np.ndarray:
    """Mark the columns of [columns, rows] that have a break and few values above a short scale, or span -1 to 1."""
    least = np.fmin.reduce(columns, axis=1)
    most = np.fmax.reduce(columns, axis=1)
    marked = ((least < 0) & (least == np.ceil(least))) | ((most > 2) & (most == np.ceil(most)))
    marked &= (least < SCALE_END) & (most > 0)
    with np.errstate(all="ignore"):  # a screen's columns may still hold infinities
        steps = columns[marked].astype(np.float32)
        np.ceil(steps, out=steps).sort(axis=1)
        rises = np.diff(steps, axis=1)
    outside = np.count_nonzero((rises > 0) & (steps[:, 1:] > SCALE_END), axis=1)
    marked[marked] = (rises > 1).any(axis=1) & (outside <= _FEW_CODES)
    marked |= (least == -1) & (most == 1)
    return marked


def stray_codes(values: np.ndarray) -> list[float]:
    """Return the few whole numbers that a break parts from a short scale, if the break is more than chance."""
    if not may_hold_codes(values[None])[0]:
        return []
    distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
    if distinct.tolist() == [-1, 0, 1]:  # no break can show it, but a third level is seldom so rare
        return [-1.0] if counts[0] < _SELDOM * counts.sum() else []
    scale = _short_scale(distinct, counts)
    if len(scale) < 2:
        return []
    is_plain = np.array_equal(scale, np.arange(scale[0], scale[-1] + 1))
    has_breaks = (np.diff(np.ceil(scale)) > 1).any()
    # An 8 after 5 and 6 is a grade, since a scale of answers starts lower.
    takes_digits = not has_breaks and scale[0] <= 2
    width = max(np.ptp(np.ceil(scale)), 1)
    negatives = distinct[distinct < 0]
    # A scale from -3 to 3 may have no 0.
    lacks_zero = len(negatives) >= max(2, distinct[-1] - 1) and negatives[0] == -len(negatives)
    codes: list[float] = []
    for edge, is_beyond, outwards in (
        (np.ceil(scale[0]), distinct < min(scale[0], 0), -1),
        (np.ceil(scale[-1]), distinct > scale[-1], 1),
    ):
        beyond = distinct[is_beyond][::outwards]
        if not len(beyond) or (outwards < 0 and lacks_zero):
            continue
        side = _Side(
            values=beyond,
            distances=np.append(width, width + np.abs(np.ceil(beyond) - edge)),
            counts=np.append(counts[np.ceil(distinct) == edge].sum(), counts[is_beyond][::outwards]),
        )
        is_rare = counts[is_beyond].sum() < COMMON * counts.sum()
        takes_any = is_plain and is_rare and len(beyond) <= _FEW_CODES
        codes += _beyond_a_break(side, takes_digits, takes_any)
    return sorted(codes)


class _Side(NamedTuple):
    """The values on one side of a scale, going outwards. Distances and counts begin with the scale's own end."""

    values: np.ndarray
    distances: np.ndarray  # from the scale's other end
    counts: np.ndarray


def _has_code_form(value: float) -> bool:
    return bool(_CODE_FORM.fullmatch(f"{value:.15g}"))


def _short_scale(distinct: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The unbroken run with most rows or, if no two values touch, all the small ones that are unlike codes."""
    # A mean of items counts as the next whole number.
    starts = np.flatnonzero(np.diff(np.ceil(distinct), prepend=-np.inf) > 1)
    runs = np.split(distinct, starts[1:])
    answers = [run[:0] if all(map(_has_code_form, run)) else run for run in runs]
    rows = np.where([len(run) > 1 for run in answers], np.add.reduceat(counts, starts), 0)
    scale = answers[rows.argmax()] if rows.any() else np.concatenate(answers)
    return scale if np.abs(scale).max(initial=0) <= SCALE_END else scale[:0]


def _beyond_a_break(side: _Side, takes_digits: bool, takes_any: bool) -> list[float]:
    """Go outwards to the first break that neither chance nor a series of doses explains.

    Long codes always count. The flags say whether codes of one digit do, and values of any other form.
    """
    is_long = np.abs(side.values) > SCALE_END
    has_form = np.array([_has_code_form(value) for value in side.values])
    is_step = (side.distances[1:] <= _WIDEST_STEP * side.distances[:-1]) & (
        3 * side.counts[1:] >= side.counts[:-1]
    )
    if is_step.all() and not has_form.all():
        return []
    for step in range(len(side.values)):
        rest = side.values[step:]
        is_code = has_form[step] and (takes_digits or is_long[step])
        if (is_step[step] and not is_code) or (rest % 1).any():
            takes_digits = False
            continue
        near = side.distances[step]
        far = side.distances[step + 1]
        if far - near <= 1 or len(rest) > _FEW_CODES:
            continue
        if is_code and has_form[step:].all() and not is_long[:step].any():
            is_break = _expected_in_breaks(side.distances[step:], side.counts[step:]) > _ROWS_IN_A_BREAK
        elif is_code or takes_any or (is_long[step] and has_form[step:].any()):
            chance = _chance_of_break(near, far, side.counts[step], side.counts[step + 1 :].sum())
            is_break = chance < _CHANCE_OF_A_BREAK
        else:
            continue
        if is_break:
            return rest.tolist()
    return []


def _expected_in_breaks(points: np.ndarray, counts: np.ndarray) -> float:
    """The rows that a count would have had at the empty values, its log frequencies being straight across them."""
    empty = np.setdiff1d(np.arange(points[0], min(points[-1], points[0] + 100)), points)
    return float(np.exp(np.interp(empty, points, np.log(counts))).sum())


def _chance_of_break(near: float, far: float, rows_at: int, rows_beyond: int) -> float:
    """The likelihood ratio of no rows between two values, under the Pareto tail with a mean that fits them best."""
    log_at = np.log(-np.expm1(-_TAIL_POWERS * np.log1p(1 / near)))
    log_beyond = _TAIL_POWERS * np.log(near / far)
    rows = np.array([rows_at, rows_beyond])
    return float(
        np.exp((rows_at * log_at + rows_beyond * log_beyond).max() - rows @ np.log(rows / rows.sum()))
    )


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

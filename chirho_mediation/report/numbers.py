"""Numbers for people: with the digits that their uncertainty supports, and never an exponent."""

from math import floor, isfinite, log10

import numpy as np

ROUNDING = 1e-12  # a number that small, with no uncertainty, is the arithmetic's own


def plain(value: float, digits: int = 3) -> str:
    """For a number whose uncertainty is unknown."""
    if not isfinite(value):
        return "infinity" if value > 0 else "-infinity"
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    return np.format_float_positional(
        value * (abs(value) > ROUNDING) + 0.0, digits, fractional=False, trim="-"
    )


def decimals_for(spread: float, value: float) -> int | None:
    """Keep the digits that reach the second of the spread. There are none to keep if it is only rounding."""
    if not isfinite(spread) or spread <= max(1e-9 * abs(value), ROUNDING**1.25):
        return None
    return 1 - floor(log10(spread))


def fixed(value: float, decimals: int | None) -> str:
    if decimals is None or not isfinite(value):
        return plain(value, 4)
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}"


def interval_decimals(estimate: float, lower: float, upper: float, null: float = 0.0) -> int | None:
    """They follow the interval's nearer end. A limit that would round to the null gets one more, to show its side."""
    halves = [half for half in (estimate - lower, upper - estimate) if half > 0]
    decimals = decimals_for(max(min(halves, default=0.0), (upper - lower) / 20), estimate)
    if decimals is not None and any(limit != null == round(limit, decimals) for limit in (lower, upper)):
        return decimals + 1
    return decimals


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"

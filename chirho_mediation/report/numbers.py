"""Numbers for people: with the digits that their uncertainty supports, and never an exponent."""

from math import floor, isfinite, log10

import numpy as np

ROUNDING_ERROR = 1e-12  # a number this small, with no uncertainty, is floating-point error and prints as 0
# A spread below either of these is floating-point error too. The second is a share of the value.
MIN_SPREAD = ROUNDING_ERROR**1.25
MIN_RELATIVE_SPREAD = 1e-9


def null_value(is_ratio: bool) -> int:
    """The value that stands for no effect."""
    return 1 if is_ratio else 0


def plain(value: float, digits: int = 3) -> str:
    """For a number whose uncertainty is unknown."""
    if not isfinite(value):
        return "infinity" if value > 0 else "-infinity"
    if abs(value) >= 10**digits:
        return f"{value:,.0f}"
    if abs(value) <= ROUNDING_ERROR:
        return "0"
    return np.format_float_positional(value + 0.0, digits, fractional=False, trim="-")


def decimals_for(spread: float, value: float) -> int | None:
    """Return the decimals that show two significant digits of the spread, or None if it is only rounding error."""
    if not isfinite(spread) or spread <= max(MIN_RELATIVE_SPREAD * abs(value), MIN_SPREAD):
        return None
    return 1 - floor(log10(spread))


def fixed(value: float, decimals: int | None) -> str:
    if decimals is None or not isfinite(value):
        return plain(value, 4)
    return f"{round(value, decimals):z,.{max(decimals, 0)}f}"


def interval_decimals(estimate: float, lower: float, upper: float, null: float = 0.0) -> int | None:
    """Return the decimals for an estimate and its interval, from the distance to the nearer limit."""
    distances = [distance for distance in (estimate - lower, upper - estimate) if distance > 0]
    # In a very skewed interval the nearer limit alone would ask for too many digits.
    spread = max(min(distances, default=0.0), (upper - lower) / 20)
    decimals = decimals_for(spread, estimate)
    if decimals is None:
        return None
    # A limit that would round to the null gets one more decimal, to show on which side it lies.
    if any(limit != null and round(limit, decimals) == null for limit in (lower, upper)):
        return decimals + 1
    return decimals


def estimate_and_interval(estimate: float, lower: float, upper: float) -> tuple[str, str]:
    """Write `0.41` and `0.20 to 0.62`, with the same decimals."""
    decimals = interval_decimals(estimate, lower, upper)
    return fixed(estimate, decimals), f"{fixed(lower, decimals)} to {fixed(upper, decimals)}"


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"

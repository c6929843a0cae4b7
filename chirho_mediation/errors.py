"""Every refusal that the package makes, and the phrases that its messages share."""

from collections.abc import Iterable
from difflib import get_close_matches

MAX_LISTED = 12  # items that a message names before it counts the rest


class MediationError(Exception):
    """The analysis was refused. The message names the cause and the fix."""


class OptionError(MediationError):
    """An option is unknown, malformed or at odds with another."""


class FormulaError(OptionError):
    """A formula cannot be read or evaluated."""


class GraphError(OptionError):
    """A graph cannot be read, or conflicts with the other options."""


class NotIdentified(MediationError):
    """Under the stated assumptions, the effect cannot be estimated."""


class DataError(MediationError):
    """The table cannot be read, or cannot answer the question."""


class ColumnError(DataError):
    """The table lacks a column."""

    name = ""


class FitError(MediationError):
    """No posterior that passes its check could be found."""


class StorageError(MediationError):
    """A result cannot be written, or a saved one cannot be opened."""


def listing(items: Iterable[object], most: int = MAX_LISTED) -> str:
    """Join items with commas, and count those past `most`."""
    texts = [str(item) for item in items]
    rest = f" and {len(texts) - most:,} more" if len(texts) > most else ""
    return ", ".join(texts[:most]) + rest


def suggestion(name: str, known: Iterable[str], plural: str) -> str:
    """Offer the known name nearest to a wrong one or, with none near, list them."""
    by_folded = {candidate.casefold(): candidate for candidate in known}
    close = get_close_matches(name.casefold(), by_folded, n=1)
    if close:
        return f"did you mean {by_folded[close[0]]!r}?"
    return f"the {plural} are {listing(by_folded.values(), 40)}"

"""The values of a moderator at which effects are given."""

from math import floor, log10

import numpy as np

from chirho_mediation.errors import OptionError
from chirho_mediation.study.contrast import MAX_ARMS, is_continuous
from chirho_mediation.study.question import Question
from chirho_mediation.tables.column import Column, Value
from chirho_mediation.tables.names import loose

PERCENTILES = (16, 50, 84)  # of a normal variable, the mean and one sd to either side
MIN_LEVEL_ROWS = 6  # with fewer, a level hardly has paths of its own in both arms


def listed_values(question: Question) -> list[Value]:
    """The values of the moderator that `at` lists."""
    name = loose(question.moderator or "")
    return [value for at in question.at for spelling, value in at.items() if loose(spelling) == name]


def is_coded(column: Column, question: Question) -> bool:
    """Whether a numeric moderator enters as levels: it has a few whole numbers, and any listed ones are common."""
    if column.levels or is_continuous(column) or len(column.distinct) <= 2:
        return False
    asked = (column.encode(value, "at") for value in listed_values(question))
    return all(np.count_nonzero(column.values == value) >= MIN_LEVEL_ROWS for value in asked)


def moderator_values(column: Column, question: Question, weights: np.ndarray | None = None) -> list[Value]:
    listed = listed_values(question)
    if listed:
        if len(listed) < 2 or len(listed) < len(question.at) or len(set(listed)) < len(listed):
            raise OptionError(
                f"with a moderator, at lists two or more different values of {column.name!r}, and one of anything else"
            )
        return listed
    if len(question.at) > 1:
        raise OptionError(f"with a moderator, at can list several values of {column.name!r} only")
    if len(column.distinct) < 2:
        raise OptionError(f"the moderator {column.name!r} does not vary: it has {column.describe_values()}")
    if column.levels:
        return list(map(column.label, column.distinct))
    if len(column.distinct) <= MAX_ARMS:
        # Rare values are left out. At the end of a scale, one would be the reference of every comparison, and an end
        # of the range over which the index of moderated mediation is taken.
        common = [x for x in column.distinct if np.count_nonzero(column.values == x) >= MIN_LEVEL_ROWS]
        return list(map(column.label, common if len(common) > 1 else column.distinct))
    seen = column.values[~column.gaps]
    if weights is None:
        values = np.percentile(seen, PERCENTILES)
    else:
        weights = np.nan_to_num(weights[~column.gaps])
        values = np.percentile(seen, PERCENTILES, weights=weights, method="inverted_cdf")
    if not np.ptp(values):  # most rows have the same value
        values = np.append(values, np.median(seen[seen != values[0]]))
    decimals = 2 - floor(log10(np.ptp(values)))  # three significant digits of their range
    return np.unique(values.round(decimals)).tolist()

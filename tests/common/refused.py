"""The combinations that the product refuses. Those that the simulator cannot make follow from `features.design_of`."""

from collections.abc import Sequence
from functools import cache
from itertools import combinations

import pandas as pd

from tests.common.features import FEATURE_OF, design_of, options_of
from tests.common.internals import is_declared_unsupported
from tests.common.studies import Study

_PROBABILITIES = ["binary outcome", "ordinal outcome", "categorical outcome", "prevalence", "rare outcome"]

# The checker of features does not see the columns. These are refused for what a column holds. Each name is a variant,
# or a feature that stands for all of its variants.
_FOR_A_COLUMN = {
    "standardize": [*_PROBABILITIES, "time to event", "general formula"],
    "effect by an instrument": ["outcome family", "named arms"],
    "hidden confounder": [
        *("categorical mediator", "categorical outcome", "binomial outcome"),
        *("zero_inflated_poisson outcome", "zero_inflated_negative_binomial outcome"),
        *("hurdle_gamma outcome", "hurdle_lognormal outcome"),
    ],
    "multiply robust": ["two doses", "named arms"],
    "network": ["two doses", "named arms"],
    "sparse": ["competing events"],
    "among the treated": ["named arms"],
    "subpopulation": ["prevalence"],
}
_PAIRS = {frozenset((first, second)) for first, others in _FOR_A_COLUMN.items() for second in others}
# A ratio is refused if some world's draws reach 0 or 1, which only the fit shows.
_NEAR_A_BOUND = [
    {"ratios", "multiply robust", "rare outcome"},
    {"ratios", "time to event", "mediator constant in an arm"},
]


def may_be_refused_after_its_fit(names: Sequence[str]) -> bool:
    features = {FEATURE_OF[name] for name in names}
    return any(triple <= features for triple in _NEAR_A_BOUND)


def _is_refused_for_a_column(first: str, second: str) -> bool:
    return any(
        frozenset((one, other)) in _PAIRS
        for one in (first, FEATURE_OF[first])
        for other in (second, FEATURE_OF[second])
    )


@cache
def is_refused(*names: str) -> bool:
    """Whether the product refuses these variants together. The simulator must be able to make them."""
    if any(_is_refused_for_a_column(*pair) for pair in combinations(names, 2)):
        return True
    return is_declared_unsupported(Study(design_of(names), pd.DataFrame(), {}, **options_of(names)))

"""A covering design: few cases, each of several variants, among which every pair of features occurs."""

import random
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import combinations
from math import prod

from tests.common.features import FEATURE_OF, VARIANTS, design_of
from tests.common.refused import is_refused, may_be_refused_after_its_fit

SEED = 0
LEAST_FEATURES = 4
MOST_FEATURES = 6
ATTEMPTS = 12  # cases that are tried for each one that is kept
MOST_COST = 16  # in plain fits, unless the pair that a case starts from is slower already
OVERHEAD = 2  # of a case, in plain fits

# Under a link, effects are integrated over whatever these add.
COST_UNDER_A_LINK = {
    "hidden confounder": 3,
    "mediator family": 2,
    "several mediators": 2,
    "later confounders": 1.5,
    "latent": 1.5,
    "reliability": 1.5,
    "dose": 1.5,
}

Case = tuple[str, ...]
Pair = frozenset[str]

# Combinations that once gave wrong numbers, with the relations that showed it. They are run whatever the design draws.
PAST_FAULTS: dict[Case, list[str]] = {
    ("one-sided offer", "effect by an instrument"): ["trial", "one_row"],
    ("one-sided offer", "effect by an instrument", "no covariates"): ["trial"],
    ("post_treatment", "bernoulli outcome", "rho"): ["total_under_sensitivity"],
    ("prevalence", "straight lines"): ["stack_of_outcomes"],
    ("prevalence",): ["earlier_questions"],
    ("straight lines", "numbered clinics"): ["stack_of_groups"],
    ("numbered arms",): ["earlier_questions"],
    ("disparity",): ["earlier_questions"],
    ("reliability",): ["earlier_questions"],
    ("multiply robust", "mediator constant in an arm"): ["invariance", "one_row"],
    ("numbered arms", "weibull times", "mediator constant in an arm"): ["invariance"],
    ("numbered arms", "mediator constant in an arm"): ["one_row"],
    ("prevalence", "numbered arms", "worlds", "reliability", "named clinics", "rare outcome"): ["invariance"],
    ("hazard ratio", "reliability", "rare outcome"): ["invariance"],
    ("gaps", "standardize", "worlds", "no covariates"): ["stack_of_groups"],
    ("latent covariate",): ["batch_of_one"],
    ("one-sided offer", "bernoulli outcome", "effect by an instrument"): ["query"],
}


def name_of(case: Case) -> str:
    return " + ".join(case)


def cost_of(case: Case) -> float:
    """Roughly, the time of its fit over that of a plain one."""
    cost = prod(VARIANTS[name].cost for name in case)
    if all(VARIANTS[name].needs.get("outcome") is None for name in case):
        return cost
    return cost * prod(COST_UNDER_A_LINK.get(FEATURE_OF[name], 1) for name in case)


def pairs_in(case: Iterable[str]) -> set[Pair]:
    return {frozenset((FEATURE_OF[first], FEATURE_OF[second])) for first, second in combinations(case, 2)}


@cache
def go_together(first: str, second: str) -> bool:
    if FEATURE_OF[first] == FEATURE_OF[second]:
        return False
    return design_of((first, second)) is not None and not is_refused(first, second)


def is_possible(case: Sequence[str]) -> bool:
    if not all(go_together(*pair) for pair in combinations(case, 2)):
        return False
    if design_of(case) is None or may_be_refused_after_its_fit(case):
        return False
    return not is_refused(*case)


def _grown(start: Case, wanted: set[Pair], uses: Counter[str], rng: random.Random) -> Case:
    """Add the variant that brings most new pairs for its time, while that pays."""
    case = list(start)
    most_cost = max(MOST_COST, 1.5 * cost_of(start))
    candidates = [name for name in VARIANTS if all(go_together(name, member) for member in case)]
    while candidates and len(case) < MOST_FEATURES:
        worth = {}
        for name in candidates:
            new = sum(frozenset((FEATURE_OF[name], FEATURE_OF[member])) in wanted for member in case)
            if not uses[name]:
                new += 2
            if len(case) < LEAST_FEATURES and VARIANTS[name].cost <= 1:
                new += 0.1
            cost = cost_of((*case, name))
            if cost > most_cost:
                new = 0
            worth[name] = new * rng.uniform(1, 1.3) / (OVERHEAD + cost) ** 0.5 / (1 + uses[name]) ** 0.2
        best = max(candidates, key=worth.get)
        if not worth[best]:
            break
        candidates.remove(best)
        if is_possible([*case, best]):
            case.append(best)
            candidates = [name for name in candidates if go_together(name, best)]
    return tuple(sorted(case, key=list(VARIANTS).index))


@cache
def covering_cases() -> list[Case]:
    """Cases that hold every variant, and every pair of features that has variants which go together."""
    rng = random.Random(SEED)
    starts: dict[Pair, list[Case]] = {}
    for pair in combinations(VARIANTS, 2):
        if go_together(*pair):
            starts.setdefault(frozenset(FEATURE_OF[name] for name in pair), []).append(pair)
    wanted = set(starts)
    uses = Counter[str]()
    # The slowest pairs go first, while there are still many quick ones to pack beside them.
    queue = sorted(starts, key=lambda pair: -min(map(cost_of, starts[pair])))

    def worth(case: Case) -> float:
        new = len(pairs_in(case) & wanted) + 2 * sum(not uses[name] for name in case)
        return new / (OVERHEAD + cost_of(case))

    cases = []
    while True:
        openings = next((starts[pair] for pair in queue if pair in wanted), None)
        openings = openings or [(name,) for name in VARIANTS if not uses[name]]
        if not openings:
            return cases
        chosen = rng.choices(openings, [cost_of(opening) ** -3 for opening in openings], k=ATTEMPTS)
        tried = [_grown(opening, wanted, uses, rng) for opening in chosen]
        case = max(tried, key=worth)
        cases.append(case)
        wanted -= pairs_in(case)
        uses.update(case)


def random_triple(rng: random.Random) -> Case:
    """Each feature is as likely as any other, however many variants it has."""
    variant_counts = Counter(FEATURE_OF.values())
    weights = [1 / variant_counts[FEATURE_OF[name]] for name in VARIANTS]
    while True:
        case = tuple(sorted(rng.choices(list(VARIANTS), weights, k=3), key=list(VARIANTS).index))
        if is_possible(case):
            return case

"""Which relations each case gets in the tests.

Every case gets those in `EVERYWHERE`, so every pair of features does. The others take refits of their own, and are
spread so that each meets every quick feature that it applies to. benchmarks/triples.py has no such limits.
"""

from functools import cache

from tests.common.cases import OVERHEAD, PAST_FAULTS, Case, cost_of, covering_cases
from tests.common.features import FEATURE_OF, VARIANTS
from tests.common.relations import RELATIONS

EVERYWHERE = ("invariance", "query", "total_under_sensitivity")
STACKS = ("stack_of_groups", "stack_of_mediators", "stack_of_outcomes")
_UNSCREENED = {"set mediators", "subpopulation"}
# Features and variants that docs/batches.md keeps out of one kind of stack.
NEVER_STACKED = {
    "stack_of_groups": {"survey", "prevalence", "time to event"},
    "stack_of_mediators": {*_UNSCREENED, "mediator constant in an arm", "dropped gaps"},
    "stack_of_outcomes": {*_UNSCREENED, "prevalence", "time to event"},
}
# Other families stand for their features in the refits.
SLOW_TO_AVERAGE = {"ordinal outcome", "beta mediator"}
QUICK = 4  # plain fits

# A report takes as long as thirty fits, and a diagram looks alike under most features. So these have their own cases.
WORDING: dict[str, list[Case]] = {
    "report": [("weights", "prevalence", "bernoulli mediator")],
    "diagram_names": [("no interaction", "two mediators"), ("formulas",)],
    "diagram_coding": [("post_treatment", "bernoulli outcome"), ("shift", "subgroups")],
    "diagram_numbers": [("bernoulli mediator", "bernoulli outcome"), ("outcome_level", "disparity")],
}


def features_in(case: Case) -> set[str]:
    return {FEATURE_OF[name] for name in case}


def _suits(relation: str, case: Case) -> bool:
    if relation in STACKS and not all(VARIANTS[name].stacks for name in case):
        return False
    if {*case, *features_in(case)} & NEVER_STACKED.get(relation, set()):
        return False
    if SLOW_TO_AVERAGE.intersection(case):
        return False
    return RELATIONS[relation].applies(case) and cost_of(case) <= QUICK


def _suitable_part(relation: str, case: Case) -> Case:
    part = ()
    for name in case:
        if _suits(relation, (*part, name)):
            part = (*part, name)
    return part


def _spread(relation: str) -> list[Case]:
    """Take whole cases where they will do, since their fit is there already, and otherwise parts of them."""
    whole = [case for case in covering_cases() if _suits(relation, case)]
    parts = [_suitable_part(relation, case) for case in covering_cases()]
    singles = [(name,) for name in VARIANTS if _suits(relation, (name,))]
    candidates = [*whole, *filter(None, parts), *singles]
    wanted = set().union(*map(features_in, candidates))

    def worth(case: Case) -> float:
        fits = 2 if case in whole else 3
        return len(features_in(case) & wanted) / (OVERHEAD + fits * cost_of(case))

    chosen = []
    while wanted:
        chosen.append(max(candidates, key=worth))
        wanted -= features_in(chosen[-1])
    return chosen


@cache
def schedule() -> dict[Case, list[str]]:
    relations: dict[Case, list[str]] = {}
    for relation in RELATIONS:
        if relation in EVERYWHERE:
            cases = [case for case in covering_cases() if RELATIONS[relation].applies(case)]
        else:
            cases = WORDING.get(relation) or _spread(relation)
        cases = [*cases, *(case for case in PAST_FAULTS if relation in PAST_FAULTS[case])]
        for case in dict.fromkeys(cases):
            relations.setdefault(case, []).append(relation)
    return relations

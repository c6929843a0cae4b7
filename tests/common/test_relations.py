"""The relations hold in the cases that `schedule` gives them."""

from functools import cache

import pytest

from tests.common.agreement import Finding
from tests.common.cases import Case, name_of
from tests.common.relations import RELATIONS, Run
from tests.common.schedule import STACKS, schedule

run_of = cache(Run)


@cache
def finding_of(case: Case, relation: str) -> Finding:
    return RELATIONS[relation].check(run_of(case))


def scheduled():
    for case, relations in schedule().items():
        for relation in relations:
            yield pytest.param(case, relation, id=f"{name_of(case)}: {relation}")


@pytest.mark.parametrize(("case", "relation"), list(scheduled()))
def test_relation(case, relation):
    finding = finding_of(case, relation)
    assert finding.holds, finding.text


@pytest.mark.parametrize("relation", STACKS)
def test_half_of_the_batches_really_stack(relation):
    """A batch that falls back to single fits equals a loop trivially."""
    cases = [case for case, relations in schedule().items() if relation in relations]
    stacked = []
    for case in cases:
        finding_of(case, relation)
        if run_of(case).stacked[relation]:
            stacked.append(case)
        if 2 * len(stacked) >= len(cases):
            return
    pytest.fail(f"of {len(cases)} cases, only these stacked: {stacked}")

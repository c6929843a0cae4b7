"""The relations hold in the cases that `schedule` gives them."""

from functools import lru_cache

import pytest

from tests.common.cases import name_of
from tests.common.relations import RELATIONS, Run
from tests.common.schedule import STACKS, schedule

run_of = lru_cache(4)(Run)


def scheduled():
    for case, relations in schedule().items():
        for relation in relations:
            if relation not in STACKS:
                yield pytest.param(case, relation, id=f"{name_of(case)}: {relation}")


@pytest.mark.parametrize(("case", "relation"), list(scheduled()))
def test_relation(case, relation):
    finding = RELATIONS[relation].check(run_of(case))
    assert finding.holds, finding.text


@pytest.mark.parametrize("relation", STACKS)
def test_stacks_equal_loops(relation):
    """A batch that falls back to single fits equals a loop trivially, so those are counted."""
    runs = [Run(case) for case, relations in schedule().items() if relation in relations]
    findings = {name_of(run.case): RELATIONS[relation].check(run) for run in runs}
    assert {name: finding.text for name, finding in findings.items() if not finding.holds} == {}
    fell_back = [name_of(run.case) for run in runs if not run.stacked[relation]]
    assert len(fell_back) <= len(runs) / 2, fell_back

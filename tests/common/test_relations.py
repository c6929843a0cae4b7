"""The relations hold in the cases that `schedule` gives them."""

from functools import lru_cache

import pytest

from tests.common.cases import PAST_FAULTS, name_of
from tests.common.relations import RELATIONS, Run
from tests.common.schedule import STACKS, schedule

run_of = lru_cache(4)(Run)


def scheduled():
    for case, relations in schedule().items():
        for relation in relations:
            yield pytest.param(case, relation, id=f"{name_of(case)}: {relation}")


@pytest.mark.parametrize(("case", "relation"), list(scheduled()))
def test_relation(case, relation):
    run = run_of(case)
    finding = RELATIONS[relation].check(run)
    assert finding.holds, finding.text
    # Some past faults were mended by fitting alone.
    if relation in STACKS and relation not in PAST_FAULTS.get(case, ()):
        assert run.stacked[relation], "the batch fell back to single fits, which equal a loop trivially"

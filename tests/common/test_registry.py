"""The registry leaves nothing out, the cases cover it, and the comparison can fail."""

from contextlib import ExitStack
from itertools import combinations
from unittest import mock

import pandas as pd
import pytest

import chirho_mediation as cm
from tests.common import internals
from tests.common.agreement import agree
from tests.common.cases import covering_cases, is_possible, pairs_in
from tests.common.features import FEATURE_OF, READING_OPTIONS, REGISTRY, VARIANTS, design_of, study_of
from tests.common.refused import is_refused
from tests.common.relations import RELATIONS
from tests.common.schedule import schedule

# The calls with which our fits begin. A sparse fit makes none of them.
FITS = (
    "pytorch_lightning.Trainer.fit",
    "chirho_mediation.estimators.multiply_robust.means.influence",
)


class FitBegan(BaseException):
    """It is no `Exception`, so that no fallback catches it."""


@pytest.fixture
def no_fits():
    with ExitStack() as patches:
        for target in FITS:
            patches.enter_context(mock.patch(target, side_effect=FitBegan))
        yield


@pytest.fixture(scope="module")
def calls():
    """The arguments of each covering case."""
    return [study_of(case, 0).arguments() for case in covering_cases()]


def simulated_pairs():
    for first, second in combinations(VARIANTS, 2):
        if FEATURE_OF[first] != FEATURE_OF[second] and design_of((first, second)) is not None:
            yield first, second


def refused_partners():
    partners = {}
    for first, second in simulated_pairs():
        if is_refused(first, second):
            partners.setdefault(second, []).append(first)
    return partners


def test_every_option_is_set(calls):
    used = {name for call in calls for name in call}
    assert internals.option_names() - READING_OPTIONS - used == set()
    assert internals.option_names() >= READING_OPTIONS


def test_every_family_is_run():
    designs = [design_of(case) for case in covering_cases()]
    assert internals.family_names() - {design.outcome for design in designs} == set()
    assert internals.family_names() - {design.mediator for design in designs} == {"flexible_hazard"}


def test_every_estimator_is_run():
    meant_for = {internals.estimator_for(study_of(case, 0)) for case in covering_cases()}
    assert meant_for == internals.estimator_names()


def test_every_variant_is_run():
    assert len(VARIANTS) == sum(map(len, REGISTRY.values())), "two variants share a name"
    assert {name for case in covering_cases() for name in case} == set(VARIANTS)
    assert all(map(is_possible, covering_cases()))


@pytest.mark.parametrize("relation", ["invariance", "query"])
def test_every_pair_that_is_not_refused_is_checked(relation):
    wanted = set().union(*(pairs_in(pair) for pair in simulated_pairs() if not is_refused(*pair)))
    cases = [case for case, relations in schedule().items() if relation in relations]
    assert wanted.difference(*map(pairs_in, cases)) == set()


def test_every_relation_is_scheduled():
    assert {relation for relations in schedule().values() for relation in relations} == set(RELATIONS)


@pytest.mark.usefixtures("no_fits")
@pytest.mark.parametrize("name", ["formulas", "weights", "module", "multiply robust", "total effect"])
def test_the_start_of_a_fit_is_noticed(name):
    with pytest.raises(FitBegan):
        study_of((name,), 0).fit()


@pytest.mark.usefixtures("no_fits")
@pytest.mark.parametrize("name", refused_partners())
def test_refused_pairs_are_refused_before_any_fit(name):
    fitted = []
    for partner in refused_partners()[name]:
        try:
            study_of((partner, name), 0).fit()
        except (cm.OptionError, cm.DataError):
            continue
        except FitBegan:
            pass
        fitted.append(partner)
    assert fitted == []


@pytest.mark.parametrize(
    ("change", "holds"),
    [
        ({"mean": 1.48}, True),
        ({"mean": 1.52}, False),
        ({"mean": 1.7, "mcse": 0.2}, True),
        ({"mean": float("nan")}, False),
        ({"sd": 4.1}, False),
        ({"upper": 9.5}, False),
        ({"meaningful": False}, False),
    ],
)
def test_the_tolerance_is_a_quarter_of_an_sd(change, holds):
    figures = {"mean": 1.0, "sd": 2.0, "lower": -3.0, "upper": 5.0, "mcse": 0.05, "meaningful": True}
    expected = pd.DataFrame(figures, index=["te"])
    assert agree(expected, expected.assign(**change)).holds == holds

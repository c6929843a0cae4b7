"""What no estimator declares is refused."""

import pytest

import chirho_mediation as cm
from chirho_mediation.api.resolve import refuse_options
from chirho_mediation.estimators.answer import ESTIMATORS
from chirho_mediation.estimators.stacks.templates import SUPPORTED, could_stack
from chirho_mediation.estimators.support import CONFLICTS
from chirho_mediation.study.features import NEUTRAL, features_of
from chirho_mediation.study.options.options import Options
from tests.studies import ROLES

DECLARED = frozenset().union(*(estimator.supports for estimator in ESTIMATORS.values()))


class WithNewOption(Options):
    novelty: float | None = None


@pytest.mark.parametrize("estimator", ["model", "multiply_robust"])
def test_a_new_option_is_refused_until_it_is_declared(estimator):
    refuse_options(WithNewOption.checked(ROLES | {"estimator": estimator}))
    with pytest.raises(cm.OptionError, match="novelty cannot go with"):
        refuse_options(WithNewOption.checked(ROLES | {"estimator": estimator, "novelty": 1}))


def test_a_new_option_stays_out_of_stacks():
    assert could_stack(features_of(WithNewOption.checked(ROLES)), 1)
    assert not could_stack(features_of(WithNewOption.checked(ROLES | {"novelty": 1})), 1)


def test_every_option_has_an_estimator():
    declared_options = {feature.partition("=")[0] for feature in DECLARED}
    assert Options.model_fields.keys() - NEUTRAL - declared_options == set()


def test_conflicts_and_stacks_name_only_declared_features():
    """A misspelt name would never match, and so refuse nothing."""
    named = {feature for conflict in CONFLICTS for feature in (*conflict.first, *conflict.second)}
    assert (named | SUPPORTED) - DECLARED == set()

"""All that the common checks know of the package beyond its public API."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from chirho_mediation.api.batches.tasks import Alone
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import ESTIMATORS
from chirho_mediation.estimators.support import refuse_unsupported
from chirho_mediation.model.families.family import FAMILIES
from chirho_mediation.study.features import FRONT_DOOR, features_of
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import EffectOptions
from tests.common.studies import Study


def option_names() -> set[str]:
    return {*Options.model_fields, *EffectOptions.model_fields}


def estimator_names() -> set[str]:
    return set(ESTIMATORS)


def family_names() -> set[str]:
    return set(FAMILIES)


def estimator_for(study: Study) -> str:
    """Name the estimator that the study is meant for."""
    design = study.design
    if design.has_module:
        return "network" if study.options.get("inference") == "approximate" else "module"
    if design.analysis == "effect" and design.has_offer:
        return "instrument"
    if design.assignment == "napkin":
        return "formula"
    if study.options.get("sparse"):
        return "sparse"
    return "multiply_robust" if study.options.get("estimator") == "multiply_robust" else "equations"


def estimator_that_fitted(result) -> str:
    return result._fit.analysis.settings.estimator


def is_declared_unsupported(study: Study) -> bool:
    """Ask the product's own checker. It needs no rows."""
    design = study.design
    try:
        if design.analysis == "effect":
            options = EffectOptions.checked(study.coded_options()).starting_with("treat")
        else:
            options = Options.checked(study.coded_options())
        features = set(features_of(options))
        if design.assignment == "front door":
            features.add(FRONT_DOOR)
        if design.has_post_treatment:
            features.add("post_treatment")
        if options.sparse and _only_names_follow_up(options):
            features.discard("equations")
        refuse_unsupported(ESTIMATORS[estimator_for(study)], features)
    except OptionError:
        return True
    return False


def _only_names_follow_up(options: Options) -> bool:
    """A sparse prior takes no equations, but for the columns of a time to an event."""
    stated = options.equations.get(options.outcome)
    if stated is None or len(options.equations) > 1 or stated.family not in (None, "flexible_hazard"):
        return False
    return options.has_follow_up and not stated.formula


@contextmanager
def single_fits() -> Iterator[mock.Mock]:
    """Its `call_count` is the number of a batch's analyses that were fitted on their own."""
    with mock.patch.object(Alone, "run", autospec=True, side_effect=Alone.run) as run:
        yield run

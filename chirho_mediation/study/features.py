"""The features of an analysis, by the names that refusals and the table of limits use.

Every option that is not at its default is a feature, so a new option is refused until an estimator declares it.
"""

from typing import Literal, get_origin

from chirho_mediation.study.options.assign_roles import cluster_columns, written_formulas
from chirho_mediation.study.options.options import Options, ReadingOptions, TotalOptions
from chirho_mediation.study.question import is_plan
from chirho_mediation.study.roles import Roles

# These say where the data are and how to show the answer, whichever estimator gives it.
NEUTRAL = frozenset(
    {*ReadingOptions.model_fields, "treatment", "mediators", "outcome", "covariates"}
    | {"labels", "units", "level", "draws", "seed", "device"}
)

CLUSTER_EFFECTS = "cluster effects"
WRITTEN_CLUSTER_EFFECTS = "(1 | group) in a formula"
CLUSTER_MEANS = "mean() in a formula"
CENSORING = "a censored time"
FRONT_DOOR = "a front door"
TOTAL_EFFECT = "a total effect"
SEVERAL_TREATMENTS = "several treatments"
GPU = "device='cuda'"
OF_TOTAL_EFFECTS = frozenset({TOTAL_EFFECT, SEVERAL_TREATMENTS, "policy"})


def features_of(options: Options) -> frozenset[str]:
    features = set()
    for name, definition in type(options).model_fields.items():
        value = getattr(options, name)
        if name not in NEUTRAL and value != definition.default:
            features.add(feature_name(name, value))
    # To switch off an extra output needs no support from an estimator. Plans count as SEVERAL_TREATMENTS.
    features -= {"via=False", "ordered=False", "sparse=False", "later_treatments"}
    if isinstance(options, TotalOptions):  # its graph has chosen the estimator
        features.discard("graph")

    formulas = written_formulas(options).values()
    only_resamples = options.is_weighted or options.estimator == "multiply_robust"
    derived = {
        CLUSTER_EFFECTS: cluster_columns(options) and not only_resamples,
        WRITTEN_CLUSTER_EFFECTS: any(formula.varying for formula in formulas),
        CLUSTER_MEANS: any(formula.means for formula in formulas),
        CENSORING: options.has_follow_up,
        TOTAL_EFFECT: isinstance(options, TotalOptions),
        SEVERAL_TREATMENTS: is_plan(options),
        GPU: options.device not in ("auto", "cpu"),
    }
    return frozenset(features | {feature for feature, is_present in derived.items() if is_present})


def feature_name(option: str, value: object) -> str:
    """An option with a few fixed values is a feature for each of them."""
    definition = Options.model_fields.get(option)
    has_choices = definition is not None and get_origin(definition.annotation) is Literal
    is_switch = definition is not None and definition.annotation in (bool, bool | None)
    if has_choices or (is_switch and value is False):
        return f"{option}={value!r}"
    return option


def graph_features(roles: Roles) -> frozenset[str]:
    """The features that a graph can bring, though no option names them."""
    derived = {FRONT_DOOR: roles.front_door, "post_treatment": roles.post_treatment}
    return frozenset(feature for feature, is_present in derived.items() if is_present)

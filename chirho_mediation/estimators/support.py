"""The one checker of which features go together. What is not declared is refused.

A method of the result, such as `paths()`, is a feature as an option is.
"""

from collections.abc import Set
from itertools import product
from typing import NamedTuple

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.estimators.estimator import Estimator
from chirho_mediation.study.features import (
    CENSORING,
    CLUSTER_EFFECTS,
    CLUSTER_MEANS,
    FRONT_DOOR,
    SEVERAL_TREATMENTS,
    TOTAL_EFFECT,
    WRITTEN_CLUSTER_EFFECTS,
)

_DESIGNS = ("weights", "strata", "prevalence")
_OF_PEOPLE = ("individual_effects()", "effects_by_cluster()")


class Conflict(NamedTuple):
    """No estimator takes one of the `first` features together with one of the `second`."""

    first: tuple[str, ...]
    second: tuple[str, ...]
    reason: str


CONFLICTS = (
    Conflict(
        (WRITTEN_CLUSTER_EFFECTS,),
        (*_DESIGNS, "instrument"),
        "cluster effects have no design-based variance. Use cluster, which then resamples the clusters",
    ),
    Conflict(
        ("inference='mcmc'",),
        (*_DESIGNS, "instrument"),
        "the draws of a weighted fit come from a bootstrap",
    ),
    Conflict(
        ("intervals='model'",),
        _DESIGNS,
        "a weighted model's own intervals are arbitrary. Use intervals='robust'",
    ),
    Conflict(("auxiliary",), ("missing='drop'",), "auxiliary columns only help to fill gaps"),
    Conflict(
        ("latent", "reliability"),
        (CLUSTER_EFFECTS,),
        "a latent variable and cluster effects are not integrated out together. With weights or strata, "
        "cluster resamples the clusters",
    ),
    Conflict(("reliability",), (CLUSTER_MEANS,), "the mean would keep its error"),
    Conflict(
        ("instrument",),
        ("graph",),
        "a graph does not tell which effects among compliers are identified. Name the covariates, or use effect",
    ),
    Conflict(("shift",), ("control", "treated"), "a shift moves each row's own treatment"),
    Conflict(
        ("policy", "standardize", "shift", "dose_response()", "overlap()"),
        (SEVERAL_TREATMENTS,),
        "a plan gives each treatment two values of its own",
    ),
    Conflict(
        ("standardize",),
        ("scale='ratio'", "scale='odds_ratio'", "scale='hazard_ratio'"),
        "ratios have no units",
    ),
    Conflict(("moderator",), ("subgroups",), "both say which groups to compare"),
    Conflict(
        ("ordered",),
        ("post_treatment",),
        "such a confounder rules out path-specific effects. Make it a mediator",
    ),
    Conflict(
        (
            "controlled",
            "ordered",
            "worlds",
            "shift",
            "graph",
            "instrument",
            *_OF_PEOPLE,
            "paths()",
            "baron_kenny()",
        ),
        ("disparity",),
        "the groups are compared as they are, and nobody's group is changed",
    ),
    Conflict(
        ("rho", "rho_prior", *_OF_PEOPLE, "paths()", "baron_kenny()"),
        (FRONT_DOOR,),
        "the outcome's equation is not causal there. See front_door_sensitivity() of effect",
    ),
    Conflict(
        ("individual_effects()", "baron_kenny()", "compare()", "power()"),
        ("instrument",),
        "no row is known to be a complier",
    ),
    Conflict(("baron_kenny()", "compare()", "power()"), ("latent",), "it needs each row's own values"),
    Conflict(("baron_kenny()",), ("standardize",), "its coefficients are in the columns' own units"),
    Conflict(
        ("compare()",),
        ("cluster", CLUSTER_EFFECTS, *_DESIGNS),
        "leaving out one row means nothing with clusters or weights",
    ),
    Conflict(
        ("power()",),
        ("cluster", CLUSTER_EFFECTS, *_DESIGNS, "imputation", "auxiliary", CENSORING),
        "power simulates independent, complete rows",
    ),
    Conflict(
        (
            "rho",
            "plot('moderator')",
            "paths()",
            "plot('diagram')",
            "baron_kenny()",
            "e_values()",
            *_OF_PEOPLE,
            "power()",
        ),
        (TOTAL_EFFECT,),
        "it concerns the split by mediators. Use mediate",
    ),
)


def refuse_conflicts(features: Set[str], accepted: Set[str] = frozenset()) -> None:
    """A conflict among the `accepted` features is passed over, so that a fit of an older release can be asked."""
    for conflict in CONFLICTS:
        for first, second in product(conflict.first, conflict.second):
            if first in features and second in features and not {first, second} <= accepted:
                raise OptionError(f"{first} cannot go with {second}: {conflict.reason}")


def refuse_unsupported(estimator: Estimator, features: Set[str], accepted: Set[str] = frozenset()) -> None:
    unsupported = sorted(features - accepted - estimator.supports)
    if unsupported:
        advice = f"; {estimator.advice}" if estimator.advice else ""
        raise OptionError(f"{listing(unsupported)} cannot go with {estimator.noun}{advice}")
    refuse_conflicts(features, accepted)

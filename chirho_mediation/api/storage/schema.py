"""The saved format: which keys a file holds, and what each becomes.

The names in this file are the format, and those of the package's classes are not. To rename an attribute, map its
key in `renamed`. A new key needs a default in its class; any other change needs a new version and a migration.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Key, Tag
from chirho_mediation.effects.moderation import Curve
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.posterior import Posterior
from chirho_mediation.model.cluster_effects import ClusterEffects, ClusterEquation
from chirho_mediation.model.cluster_mean import MeanEquation
from chirho_mediation.model.design import Design
from chirho_mediation.model.factors import Factor
from chirho_mediation.model.families.hazard import Baseline
from chirho_mediation.model.formula_equation import FormulaEquation, VaryingTerms
from chirho_mediation.model.measurement import Item, ItemEquation
from chirho_mediation.model.optional import OptionalTerm
from chirho_mediation.model.point_masses import PointMass
from chirho_mediation.model.prior import Prior
from chirho_mediation.model.regression import Regression
from chirho_mediation.notes import Note
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.identification import Identification
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import EffectOptions
from chirho_mediation.study.question import Question, TotalQuestion
from chirho_mediation.study.roles import Roles
from chirho_mediation.study.sampling import Sampling
from chirho_mediation.tables.column import Column, Table


class Codec(NamedTuple):
    """To and from a tree of JSON values and arrays."""

    dump: Callable[[Any], Any]
    load: Callable[[Any], Any]


PLAIN = Codec(lambda value: value, lambda value: value)
TENSOR = Codec(lambda value: value.cpu().numpy(), torch.from_numpy)


def record(make: Callable[..., Any], plain: str, renamed: Mapping[str, str] = {}, **coded: Codec) -> Codec:
    """`plain` lists the keys that are saved as they are. `renamed` maps a key to its attribute, where they differ."""
    codecs = dict.fromkeys(plain.split(), PLAIN) | coded
    return Codec(
        lambda value: {
            key: codec.dump(getattr(value, renamed.get(key, key))) for key, codec in codecs.items()
        },
        lambda tree: make(**{renamed.get(key, key): codecs[key].load(part) for key, part in tree.items()}),
    )


def sequence(item: Codec) -> Codec:
    return Codec(lambda values: list(map(item.dump, values)), lambda tree: tuple(map(item.load, tree)))


def mapping(item: Codec) -> Codec:
    return Codec(
        lambda values: {key: item.dump(value) for key, value in values.items()},
        lambda tree: {key: item.load(part) for key, part in tree.items()},
    )


def optional(item: Codec) -> Codec:
    return Codec(
        lambda value: None if value is None else item.dump(value),
        lambda tree: None if tree is None else item.load(tree),
    )


def options(usual: type[BaseModel], of_total: type[BaseModel]) -> Codec:
    """Options are saved under their public names. Only those of a total effect have a `policy`."""
    return Codec(
        lambda value: value.model_dump(mode="json"),
        lambda tree: (of_total if "policy" in tree else usual).model_validate(tree),
    )


NOTES = sequence(record(Note, "code finding fix"))
TABLE = record(
    Table,
    "places place_word aliases origin",
    columns=mapping(record(Column, "name kind values levels ordered title codes description")),
    notes=NOTES,
)
DESIGN = record(
    Design, "terms", factors=sequence(record(Factor, "label expression levels centre scale discrete"))
)
PRIORS = mapping(record(Prior, "mean scale link null_space"))
EQUATION = record(
    FormulaEquation,
    "name prefix treatment formula link support offset event arms observed_noise "
    "per_cluster for_gaps family zero_formula trials origin bands causes entry time_varying_formula "
    "latent risks_from correlations",
    renamed={"family": "family_name"},
    design=DESIGN,
    optional=sequence(record(OptionalTerm, "text words chance labels")),
    varying=sequence(record(VaryingTerms, "grouping node start", design=DESIGN)),
    zero=optional(DESIGN),
    time_varying=optional(DESIGN),
    baseline=optional(record(Baseline, "edges steps periods log_shape basis")),
    point_masses=sequence(record(PointMass, "treatment arm value")),
)
NODES = {
    "regression": record(Regression, "", equation=EQUATION, priors=PRIORS),
    "item": record(
        Item,
        "",
        equation=record(
            ItemEquation,
            "name prefix support for_gaps of family link is_marker centre sd",
            renamed={"family": "family_name"},
        ),
        priors=PRIORS,
    ),
    "cluster_effects": record(
        ClusterEffects,
        "",
        equation=record(ClusterEquation, "name prefix grouping effects correlated known"),
        priors=PRIORS,
    ),
}
CLUSTER_MEAN = record(MeanEquation, "name prefix level size apart slopes sd", mediator=EQUATION)
# Of a user's module, only the structure is saved. With the module itself, these keys make a site's equation.
SITE = record(
    dict,
    "name prefix spelling formula reads earlier support family for_gaps latent",
    renamed={"family": "family_name"},
)
DIAGNOSTICS = record(
    Diagnostics,
    "columns method effective passed resampled efficiency largest_weight pareto_k r_hat ess divergent widened",
)
OPTIONS = options(Options, EffectOptions)
# The options give the rest of an analysis again, and the nodes give its equations.
ANALYSIS = record(
    dict,
    "estimator rows_read gaps",
    source=optional(TABLE),
    study_notes=NOTES,
    notes=NOTES,
    identification=optional(record(Identification, "strategy reason by_adjustment of formula")),
)
# All of a `Fit` but its analysis and its model.
FIT = record(
    dict,
    "versions imputed stacked cluster_effects pool filled_columns",
    roles=record(
        Roles,
        "treatment mediators outcome covariates auxiliary event cluster weights post_treatment predictors "
        "mediators_confounded later_treatments groupings strata entry latent instrument order front_door "
        "blocks side_by_side pooled subpopulation total_only",
    ),
    table=TABLE,
    sampling=record(
        Sampling, "weights clusters cases groupings strata empty_units kappa design_weights offer_scores"
    ),
    posterior=record(
        Posterior,
        "fitted_on by_split inclusion",
        undetermined_worlds=sequence(PLAIN),
        draws=mapping(TENSOR),
        diagnostics=sequence(DIAGNOSTICS),
    ),
    findings=NOTES,
)
EFFECTS = mapping(
    record(
        Effect,
        "title definition draws mean median sd lower upper mcse caveat is_ratio is_excess simulation_error "
        "imputations",
        key=record(
            Key, "name of interventional excess disparity versus", tags=sequence(record(Tag, "kind text"))
        ),
    )
)
# The answer is kept, so that a later release prints the same numbers.
ANSWER = record(
    Answer,
    "",
    question=options(Question, TotalQuestion),
    contrasts=sequence(record(Arms, "control treated is_shift")),
    readouts=sequence(record(Readout, "description tag level horizon is_risk cause horizon_tag risk")),
    effects=EFFECTS,
    notes=NOTES,
    means=EFFECTS,
    curves=mapping(record(Curve, "values estimate lower upper is_ratio")),
)

"""The registry. A new option, family or estimator fails `test_registry.py` until a variant here sets it.

A feature is one idea, and its variants are closely related ways to have it. Every pair of features is run together,
and every variant is run.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tests.common.studies import AMOUNTS, COUNTS, TIMES, Design, Study, distance, simulate, value

# These say how to read a file. tests/tables covers them, and nothing after the reading sees them.
READING_OPTIONS = {"missing_values", "types", "letter_case", "decimal", "sheet", "encoding", "skip_lines"}


@dataclass(frozen=True, eq=False)
class Variant:
    name: str
    needs: dict[str, Any] = field(default_factory=dict)  # fields of `Design`: a value, or a tuple of choices
    options: dict[str, Any] = field(default_factory=dict)
    question: dict[str, Any] = field(default_factory=dict)  # options that can be left to `query`
    cost: float = 1  # roughly, the factor by which it slows a fit
    stacks: bool = True  # whether docs/batches.md lets it into a stack


MEDIATED = {"analysis": "mediate"}
TWO_ARMS = {"treatment": "binary"}
DISCRETE = {"treatment": ("binary", "arms", "numbered arms")}
COVARIATES = {"has_covariates": True}
NO_COVARIATES = {
    "has_covariates": False,
    "has_latent_covariate": False,
    "has_constant": False,
    "clinics": "none",
}
SCHOOLS = {"has_school_traits": True}
OTHER_FAMILIES = ("ordinal", "categorical", "binomial", "beta", *COUNTS, *AMOUNTS)
NUMBERS = ("gaussian", "bernoulli", "binomial", "beta", *COUNTS, *AMOUNTS)


def _mediator_value(study: Study) -> Any:
    usual = {"categorical": "ferry", "beta": 0.5, "one arm": 0}
    if study.design.mediator == "latent":
        return study.coding.value("stress_item0", 1)
    return study.coding.value("stress", usual.get(study.design.mediator, 1))


def _arm(position: int) -> Any:
    """The control arm at position 0, and a treated one at 1."""

    def arm(study: Study) -> Any:
        values = ("placebo", "weak") if study.design.treatment == "arms" else (0, 1)
        return study.coding.value("treat", values[position])

    return arm


def _prior_on_age(study: Study) -> list[float]:
    """Narrow enough to move the effects, so that losing it would show."""
    unit = 1 / study.coding.factor("age")
    if study.design.outcome == "gaussian":
        unit *= study.coding.factor("score")
    return [0.15 * unit, 0.05 * unit]


def _shifted(study: Study) -> dict[str, list[float]]:
    """Levels without an order cannot be shifted, nor can items."""
    has_number = study.mediators and study.design.mediator not in ("latent", "categorical")
    column = "stress" if has_number else "score" if study.design.analysis == "effect" else "age"
    return {column: [0.5 * study.coding.factor(column)]}


def _stress_if_several(study: Study) -> str | None:
    return "stress" if study.design.peers else None


REGISTRY: dict[str, list[Variant]] = {
    # Rows
    "filled gaps": [
        Variant("gaps", {"has_gaps": True, "missing": "model"}, cost=3),
        Variant("auxiliary", {"has_gaps": True}, {"auxiliary": ["proxy"]}, cost=3, stacks=False),
        Variant(
            "missing_shift",
            {"has_gaps": True, "missing": "model"},
            question={"missing_shift": _shifted},
            cost=25,
            stacks=False,
        ),
    ],
    "dropped gaps": [Variant("dropped gaps", {"has_gaps": True, "missing": "drop"})],
    "imputation": [Variant("imputation", {"imputations": 2}, cost=1.7, stacks=False)],
    "survey": [
        Variant("weights", options={"weights": "weight"}),
        Variant("strata", options={"strata": "stratum"}),
        Variant("sampling units", SCHOOLS, {"weights": "weight", "strata": "stratum", "cluster": "school"}),
    ],
    "clusters": [
        Variant("cluster", SCHOOLS, {"cluster": "school"}, cost=3, stacks=False),
        Variant(
            "whole clusters",
            SCHOOLS | {"assignment": "by school"},
            {"cluster": "school"},
            cost=3,
            stacks=False,
        ),
        Variant(
            "written cluster effects",
            SCHOOLS | {"has_formulas": True, "has_written_intercepts": True},
            {"cluster_effects": "independent"},
            cost=3,
            stacks=False,
        ),
    ],
    "prevalence": [Variant("prevalence", {"outcome": "bernoulli"}, {"prevalence": 0.2})],
    # Variables
    "latent": [
        Variant(
            "latent mediator", MEDIATED | {"mediator": "latent", "has_module": False}, cost=3, stacks=False
        ),
        Variant(
            "latent covariate", {"has_latent_covariate": True, "has_module": False}, cost=4, stacks=False
        ),
    ],
    "instrument": [
        Variant("offer", TWO_ARMS | {"assignment": "offer"}, cost=1.3, stacks=False),
        Variant("one-sided offer", TWO_ARMS | {"assignment": "one-sided offer"}, cost=1.3, stacks=False),
    ],
    "later confounders": [
        Variant("post_treatment", MEDIATED | {"has_post_treatment": True}, cost=1.7),
        Variant(
            "order",
            MEDIATED | {"has_post_treatment": True, "peers": 1, "has_graph": False},
            {"order": ["peer0", "sleep", "stress"]},
            cost=3,
            stacks=False,
        ),
    ],
    "several mediators": [
        Variant("two mediators", MEDIATED | {"peers": 1}, question={"via": True}, cost=2),
        Variant("ordered", MEDIATED | {"peers": 1}, question={"ordered": True}, cost=2),
        Variant(
            "blocks",
            MEDIATED | {"peers": 2},
            {"blocks": {"first": ["stress"], "rest": ["peer0", "peer1"]}},
            cost=2.5,
        ),
        Variant("sparse", MEDIATED | {"peers": 2}, {"sparse": True}, cost=20, stacks=False),
    ],
    "dose": [
        Variant("shift", {"treatment": "dose"}, question={"shift": distance("treat", 0.5)}),
        Variant("two doses", {"treatment": "dose"}, question={"control": _arm(0), "treated": _arm(1)}),
    ],
    "several arms": [
        Variant("named arms", {"treatment": "arms"}, {"control": _arm(0)}, cost=1.3),
        Variant("numbered arms", {"treatment": "numbered arms"}, {"control": _arm(0), "treated": _arm(1)}),
    ],
    "mediator family": [
        Variant(f"{family} mediator", MEDIATED | {"mediator": family}, cost=2)
        for family in ("bernoulli", *OTHER_FAMILIES, "weibull")
    ],
    "outcome family": [
        Variant(f"{family} outcome", {"outcome": family}, cost=2) for family in OTHER_FAMILIES
    ],
    "binary outcome": [
        Variant("bernoulli outcome", {"outcome": "bernoulli"}, cost=1.3),
        Variant(
            "outcome_level", {"outcome": "bernoulli"}, question={"outcome_level": value("score", 0)}, cost=1.3
        ),
    ],
    "time to event": [
        Variant("censored times", {"outcome": "flexible_hazard"}, cost=4),
        Variant(
            "weibull times", {"outcome": "weibull"}, question={"horizon": distance("score", 1.5)}, cost=3
        ),
        Variant("late entry", {"outcome": "flexible_hazard", "follow_up": "late entry"}, cost=4),
        Variant(
            "competing events",
            {"outcome": "flexible_hazard", "follow_up": "competing"},
            question={"outcome_level": 1},
            cost=6,
        ),
    ],
    # Models and estimators
    "total effects": [
        Variant(
            "total effect",
            {"analysis": "effect", "assignment": ("by row", "by school", "front door")},
            cost=0.7,
            stacks=False,
        ),
        Variant(
            "effect by an instrument",
            {"analysis": "effect", "assignment": ("offer", "one-sided offer")},
            cost=0.7,
            stacks=False,
        ),
        Variant(
            "policy",
            COVARIATES | TWO_ARMS | {"analysis": "effect", "assignment": ("by row", "by school")},
            {"policy": {"site": value("site", "west")}},
            cost=0.7,
            stacks=False,
        ),
        Variant(
            "general formula",
            TWO_ARMS
            | NO_COVARIATES
            | {"analysis": "effect", "assignment": "napkin", "outcome": "bernoulli", "has_graph": True},
            cost=0.7,
            stacks=False,
        ),
    ],
    "multiply robust": [
        Variant(
            "multiply robust",
            options={"estimator": "multiply_robust", "learner": "linear"},
            cost=3,
            stacks=False,
        )
    ],
    "module": [
        Variant("module", MEDIATED | {"has_module": True}, cost=2, stacks=False),
        Variant(
            "network", MEDIATED | {"has_module": True}, {"inference": "approximate"}, cost=20, stacks=False
        ),
    ],
    "graphs": [
        Variant("graph", {"has_graph": True}, stacks=False),
        Variant(
            "front door",
            {"has_graph": True, "assignment": "front door", "has_post_treatment": False},
            cost=1.3,
            stacks=False,
        ),
    ],
    "formulas": [Variant("formulas", {"has_formulas": True})],
    "stated priors": [
        Variant(
            "priors",
            COVARIATES
            | {
                "has_formulas": False,
                "outcome": (*NUMBERS, "ordinal", *TIMES),
                "follow_up": ("plain", "late entry"),
            },
            {"priors": {"score": {"age": _prior_on_age}}},
            stacks=False,
        ),
        Variant("prior_scale", options={"prior_scale": 0.5}),
    ],
    "settings": [
        Variant("straight lines", options={"flexible": False}),
        Variant("no interaction", MEDIATED | {"has_formulas": False}, {"interaction": False}),
        Variant("model intervals", options={"intervals": "model"}),
        Variant("mcmc", options={"inference": "mcmc"}, cost=15, stacks=False),
        Variant("sample average", question={"average_over": "sample"}),
        Variant(
            "presentation",
            options={"seed": 7, "draws": 700, "device": "cpu"},
            question={"level": 0.9, "labels": {"score": "well-being"}, "units": {"score": "points"}},
        ),
    ],
    # Questions
    "standardize": [Variant("standardize", question={"standardize": True})],
    "moderator": [Variant("moderator", {"has_moderator": True}, question={"moderator": "mood"}, cost=3)],
    "groups": [
        Variant("at", COVARIATES, question={"at": {"age": value("age", 0.8)}}),
        Variant(
            "among", COVARIATES | {"has_module": False}, question={"among": {"site": value("site", "west")}}
        ),
        Variant("among the treated", DISCRETE, question={"among": "treated"}),
        Variant("subgroups", COVARIATES, question={"subgroups": "sex"}, cost=1.3),
        Variant("subpopulation", options={"among": {"eligible": 1}}),
    ],
    "set mediators": [
        Variant("controlled", question={"controlled": [{"stress": _mediator_value}]}),
        Variant(
            "worlds",
            question={
                "worlds": {
                    "usual": {"treatment": _arm(0)},
                    "crossed": {"treatment": _arm(0), "sees": {"stress": _arm(1)}},
                }
            },
        ),
    ],
    "disparity": [Variant("disparity", DISCRETE, question={"disparity": True})],
    "ratios": [
        Variant("ratio", {"outcome": ("bernoulli", *OTHER_FAMILIES, *TIMES)}, question={"scale": "ratio"}),
        Variant(
            "odds ratio",
            {"outcome": ("bernoulli", "ordinal", "categorical")},
            question={"scale": "odds_ratio"},
        ),
        Variant("hazard ratio", {"outcome": TIMES}, question={"scale": "hazard_ratio"}, cost=2),
    ],
    "hidden confounder": [
        Variant("rho", question={"rho": [-0.3], "rho_mediator": _stress_if_several}, cost=5, stacks=False),
        Variant(
            "rho_prior",
            question={"rho_prior": [0, 0.3], "rho_mediator": _stress_if_several},
            cost=6,
            stacks=False,
        ),
    ],
    "reliability": [
        Variant(
            "reliability",
            MEDIATED | {"mediator": "gaussian"},
            question={"reliability": {"stress": 0.85}},
            cost=3,
            stacks=False,
        )
    ],
    # Degenerate data. The one-sided offer, above, is another.
    "no covariates": [Variant("no covariates", NO_COVARIATES, cost=0.8)],
    "mediator constant in an arm": [
        Variant("mediator constant in an arm", MEDIATED | DISCRETE | {"mediator": "one arm"})
    ],
    "constant covariate": [Variant("constant covariate", {"has_constant": True})],
    "levels that differ by group": [
        Variant("named clinics", {"clinics": "text", "has_module": False}),
        Variant("numbered clinics", {"clinics": "numbers", "has_formulas": True}),
    ],
    "rare outcome": [Variant("rare outcome", {"outcome": ("bernoulli", *TIMES), "is_rare": True}, cost=1.5)],
}

VARIANTS = {variant.name: variant for variants in REGISTRY.values() for variant in variants}
FEATURE_OF = {variant.name: feature for feature, variants in REGISTRY.items() for variant in variants}


def design_of(names: Iterable[str]) -> Design | None:
    """The design that meets every variant's needs. There is none for two kinds of outcome, say."""
    choices = {}
    for name in names:
        for trait, wanted in VARIANTS[name].needs.items():
            allowed = wanted if isinstance(wanted, tuple) else (wanted,)
            choices[trait] = [choice for choice in choices.get(trait, allowed) if choice in allowed]
    if not all(choices.values()):
        return None
    return Design(**{trait: allowed[0] for trait, allowed in choices.items()})


def options_of(names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The `options` and the `question` of a study with these variants."""
    options = {}
    question = {}
    for name in names:
        options |= VARIANTS[name].options
        question |= VARIANTS[name].question
    if "outcome_level" in question and options.keys() & {"prevalence", "priors"}:
        # These speak of the level that they were given with, so the level cannot be left for later.
        options["outcome_level"] = question.pop("outcome_level")
    return {"options": options, "question": question}


def study_of(names: tuple[str, ...], seed: Any, is_trial: bool = False, **sizes: int) -> Study:
    study = simulate(replace(design_of(names), is_trial=is_trial), seed, **sizes)
    return replace(study, **options_of(names))

"""What identifies the effects, and what the estimates assume of the data, in words."""

from chirho_mediation.errors import listing
from chirho_mediation.estimators.total.by_instrument import first_stage_f
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.design import cluster_assumptions
from chirho_mediation.report.phrases import MAX_LISTED_COVARIATES, Phrases
from chirho_mediation.study.contrast import asks_for_first_level

_GRAPH_IS_RIGHT = "The causal graph is right."
# What is assumed by the estimators that have no equations.
_IN_PLACE_OF_EQUATIONS = {
    "multiply_robust": "The groups overlap, the learners predict well",
    "formula": "Every combination of values could occur",
}


def adjusted_for(fit: Fit) -> list[str]:
    """The covariates that the equations really read."""
    if fit.roles.from_graph or not fit.has_equations:
        return list(fit.roles.covariates)
    return [name for name in fit.roles.covariates if name in fit.model.given]


def adjusted_names(fit: Fit, phrases: Phrases) -> str:
    return phrases.names(adjusted_for(fit), MAX_LISTED_COVARIATES)


def strategy_sentence(fit: Fit, phrases: Phrases) -> str:
    """Say how a total effect was identified."""
    identification = fit.analysis.identification
    assert identification is not None
    reason = identification.reason
    if fit.reduced_form:
        reason += f"; its first-stage F is {first_stage_f(fit):,.1f}"
    covariates = adjusted_names(fit, phrases)
    adjusted = f" Adjusted for {covariates}." if covariates else ""
    return f"By {identification.strategy}: {reason}.{adjusted}"


def _assumptions_of_total(fit: Fit, phrases: Phrases) -> list[str]:
    roles = fit.roles
    if roles.instrument is None:
        identification = fit.analysis.identification
        if identification and identification.formula:
            return [_GRAPH_IS_RIGHT]
        return ["Given the covariates, nothing confounds the treatment and the outcome."]
    treatment, outcome, instrument = map(phrases.name, (roles.treatment, roles.outcome, roles.instrument))
    given = (
        f"Given {listing(map(phrases.name, roles.covariates))}, nothing" if roles.covariates else "Nothing"
    )
    if len(fit.table[roles.treatment].distinct) == 2:
        effect = (
            f"Nobody's {treatment} moves the other way with {instrument}, "
            "and the effect is that on those whom it moves."
        )
    else:
        effect = (
            f"The effect of {treatment} on {outcome} follows a straight line, with the same slope for all."
        )
    return [
        f"{given} confounds {instrument} with {treatment} or {outcome}.",
        f"The only path from {instrument} to {outcome} runs through {treatment}.",
        effect,
    ]


def assumptions(fit: Fit, phrases: Phrases) -> list[str]:
    """What identifies the effects, and then what the estimates assume of the data."""
    if fit.roles.total_only:
        return [*_assumptions_of_total(fit, phrases), *data_assumptions(fit.with_equations, phrases)]
    if phrases.answer.question.disparity:
        identifying = _assumptions_of_disparity(fit, phrases)
    elif fit.roles.front_door:
        identifying = _assumptions_of_front_door(fit, phrases)
    else:
        identifying = _assumptions_of_mediation(fit, phrases)
    return [*identifying, *data_assumptions(fit, phrases)]


def _given_covariates(fit: Fit, phrases: Phrases) -> str:
    return f"Given {adjusted_names(fit, phrases)}" if adjusted_for(fit) else "With no covariates"


def _assumptions_of_disparity(fit: Fit, phrases: Phrases) -> list[str]:
    roles = fit.roles
    covariates = adjusted_for(fit)
    comparison = f"The groups of {phrases.name(roles.treatment)} are compared as they are"
    if covariates:
        comparison += f", at the same {adjusted_names(fit, phrases)}"
    given = phrases.names([roles.treatment, *covariates, *roles.post_treatment], MAX_LISTED_COVARIATES)
    return [
        f"{comparison}. Nothing is assumed about why they differ.",
        f"Given {given}, nothing confounds the effect of {phrases.mediators} on {phrases.name(roles.outcome)}.",
        f"Every value of {phrases.mediators} that occurs in one group could occur in the other.",
    ]


def _assumptions_of_front_door(fit: Fit, phrases: Phrases) -> list[str]:
    treatment = phrases.name(fit.roles.treatment)
    outcome = phrases.name(fit.roles.outcome)
    intermediates = phrases.names(fit.roles.modelled[:-1])
    given = _given_covariates(fit, phrases)
    return [
        _GRAPH_IS_RIGHT,
        f"The only paths from {treatment} to {outcome} run through {intermediates}. A hidden cause of "
        f"{treatment} and {outcome} is allowed for, by the front door.",
        f"{given}, nothing confounds those with {treatment}, or with {outcome} once {treatment} is known.",
    ]


def _assumptions_of_mediation(fit: Fit, phrases: Phrases) -> list[str]:
    roles = fit.roles
    treatment = phrases.name(roles.treatment)
    mediators = phrases.mediators
    outcome = phrases.name(roles.outcome)
    given = _given_covariates(fit, phrases)
    assumed = [_GRAPH_IS_RIGHT] if roles.from_graph else []
    second_stage = f"the effect of {mediators} on {outcome}"
    if roles.instrument:
        instrument = phrases.name(roles.instrument)
        assumed += [
            f"{given}, {instrument} is as good as random. It affects {mediators} and {outcome} only through "
            f"{treatment}.",
            f"Nobody defies {instrument} by doing the opposite. The effects are those among compliers, whose "
            f"{treatment} follows it.",
        ]
        second_stage += " among compliers"
    else:
        assumed.append(
            f"{given}, nothing confounds the effects of {treatment} on {mediators} and on {outcome}."
        )
        if roles.order and roles.post_treatment:
            second_stage += ", given all that came before each"
    exceptions = f" but {phrases.names(roles.post_treatment)}" if roles.post_treatment else ""
    assumed += [
        f"Nothing unmeasured confounds {second_stage}, and {treatment} affects none of its confounders{exceptions}. "
        "Randomising the treatment does not secure this.",
        "Everyone could have had each of the treatments that are compared.",
    ]
    if phrases.answer.question.ordered and len(roles.routes) > 1:
        assumed.append(
            "The mediators are in the causal order given, and nothing unmeasured confounds one with another."
        )
    return assumed


def _measurement_assumption(fit: Fit, phrases: Phrases, latent: str) -> str:
    items = fit.roles.latent[latent]
    if fit.model.regressions:
        return (
            f"Given its causes {phrases.name(latent)} is normal, and {phrases.names(items)} depend on nothing else: "
            f"their errors are independent, and the same at each value of {phrases.name(fit.roles.treatment)}."
        )
    return (
        f"Nobody measured {phrases.name(latent)}. The model's distributions for {phrases.names([latent, *items])} "
        "are right, and identify it."
    )


def data_assumptions(fit: Fit, phrases: Phrases) -> list[str]:
    roles = fit.roles
    name = phrases.name
    form = _IN_PLACE_OF_EQUATIONS.get(fit.settings.estimator, "The equations have the right form")
    unit = name(str(roles.cluster)) if fit.model.moving_means else "observation"
    intervention = "mediators do" if phrases.answer.question.disparity else "treatment does"
    assumed = [f"{form}, and one {unit}'s {intervention} not affect another {unit}."]
    assumed += [_measurement_assumption(fit, phrases, latent) for latent in roles.latent]
    if fit.filled_columns or not fit.table.observed([*roles.columns, *roles.items]).all():
        assumed.append(
            "Values are missing at random: given what else was observed, a gap does not depend on the value."
        )
    if roles.event:
        assumed.append("Given the outcome's predictors, censoring is independent of the time to the event.")
    if roles.entry:
        assumed.append(
            f"Given those predictors, {name(roles.entry)} is independent of the time to the event, and those who "
            "entered have the covariates and mediators of the population at the start."
        )
    assumed += cluster_assumptions(fit, phrases)
    if fit.study.imputation:
        assumed.append(
            "The imputations are proper, and their model had every variable, product and cluster of this one."
        )
    if roles.weights:
        assumed.append(
            f"The weights, {name(roles.weights)}, are in proportion to the inverse of the chance of being sampled."
        )
    if fit.study.prevalence:
        prevalence = prevalence_asked(fit, phrases)
        assumed.append(
            f"Cases and controls represent a population with a prevalence of {prevalence:g}{of_level(phrases)}."
        )
    return assumed


def prevalence_asked(fit: Fit, phrases: Phrases) -> float:
    """The population's share at the level that is reported."""
    assert fit.study.prevalence is not None
    is_first = asks_for_first_level(fit.table[fit.roles.outcome], phrases.answer.question)
    return 1 - fit.study.prevalence if is_first else fit.study.prevalence


def of_level(phrases: Phrases) -> str:
    """Say which level a prevalence is of, if the question names one."""
    level = phrases.answer.question.outcome_level
    if level is None:
        return ""
    outcome = phrases.roles.outcome
    value = phrases.table[outcome].encode(level, "outcome_level")
    return f" for {phrases.name(outcome)} = {phrases.value(outcome, value)}"

"""Sentences about an analysis, shared by every form of output."""

from collections.abc import Iterable, Sequence

from chirho_mediation.errors import listing
from chirho_mediation.estimators.total.by_instrument import first_stage_f
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.coefficients import FirstLevelEquation
from chirho_mediation.model.equation import Equation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.report.design import cluster_assumptions
from chirho_mediation.report.numbers import plain
from chirho_mediation.report.phrases import MAX_LISTED_COVARIATES, Phrases, joined, with_commas
from chirho_mediation.study.contrast import asks_for_first_level

_GRAPH_IS_RIGHT = "The causal graph is right."
# What is assumed by the estimators that have no equations.
_IN_PLACE_OF_EQUATIONS = {
    "multiply_robust": "The groups overlap, the learners predict well",
    "formula": "Every combination of values could occur",
}


def contrast_sentence(phrases: Phrases) -> str:
    answer = phrases.answer
    opening = "Disparity by" if answer.question.disparity else "Effect of"
    subject = f"{opening} {phrases.contrast(*answer.contrasts)}"
    if phrases.roles.mediators:
        subject += f", through {phrases.mediators}"
    population = "these rows"
    if answer.question.average_over == "population":
        population = "the population that the rows come from"
    scale = phrases.scale(answer.readouts, in_points=False)
    return f"{subject}. The figures are {scale}, averaged over {with_commas(population, phrases.people)}."


def equation_details(fit: Fit, equation: Equation) -> str:
    """What an equation has besides its formula, family and link, each after a comma."""
    details = []
    if equation.arms:
        parameter = "baseline" if equation.traits.survival else "variance"
        details.append(f"a {parameter} for each value of {fit.roles.treatment}")
    if equation.observed_noise:
        details.append("observed residuals as noise")
    for name, arm, value in equation.point_masses:
        details.append(f"always {value:g} when {name} = {fit.table[name].label(arm)}")
    if isinstance(equation, FormulaEquation):
        details += _formula_details(equation)
    if equation.event:
        kind = "competing events" if len(equation.causes) > 1 else "events"
        codes = " or ".join(map(fit.table[equation.event].label, equation.causes))
        details.append(f"{kind} where {equation.event} is {codes}")
    if equation.entry:
        details.append(f"entered at {equation.entry}")
    return "".join(f", {detail}" for detail in details)


def _formula_details(equation: FormulaEquation) -> list[str]:
    details = []
    if equation.origin:
        details.append(f"measured from {equation.origin:g}")
    if equation.bands:
        details.append("by band of its mean")
    if equation.trials:
        details.append(f"out of {equation.trials}")
    if equation.zero:
        details.append(f"zero part {equation.zero_formula or 'alike'}")
    if equation.time_varying:
        details.append(f"{equation.time_varying_formula} varying with time")
    return details


def levels_sentence(fit: Fit, phrases: Phrases, columns: Iterable[str]) -> str:
    """Say which level the coefficients are for, where a variable has two and that is not 1 against 0."""
    comparisons = []
    for name in columns:
        node = fit.model.regressions.get(name)
        if node is None or len(node.equation.support) != 2 or not node.equation.traits.ordered:
            continue
        column = fit.table[name]
        if isinstance(node.equation, FirstLevelEquation):
            level, reference = node.equation.support
        elif column.is_indicator:
            continue
        else:
            reference, level = node.equation.support
        comparisons.append(f"{phrases.name(name)} = {column.label(level)} against {column.label(reference)}")
    return f"Coefficients are for {joined(comparisons, 12)}." if comparisons else ""


def notation_sentence(phrases: Phrases) -> str:
    """Explain the potential outcomes in which the effects are defined."""
    roles = phrases.roles
    question = phrases.answer.question
    treatment = phrases.name(roles.treatment)
    outcome = phrases.name(roles.outcome)
    codes = _codes_sentence(phrases)
    if question.disparity:
        return (
            f"Y(a) is {outcome} in group a. Y(1, G(0)) is what it would be in group 1, with {phrases.mediators} "
            f"drawn from the distribution in group 0. {codes}"
        )
    if roles.post_treatment:
        symbol = "Y(a, G(b))"
        mediators = f"{phrases.mediators} drawn from their distribution under b"
    else:
        symbol = "Y(a, M(b))"
        mediators = f"{phrases.mediators} as under b"
    operator = "+" if question.scale == "difference" else "x"
    return (
        f"{symbol} is {outcome} with {treatment} set to a, and {mediators}. {codes} "
        f"te = pnde {operator} tnie = tnde {operator} pnie."
    )


def _codes_sentence(phrases: Phrases) -> str:
    contrasts = phrases.answer.contrasts
    treatment = phrases.name(phrases.roles.treatment)
    if contrasts[0].is_shift:
        return (
            f"0 stands for each one's own {treatment}, and 1 for that plus {plain(contrasts[0].treated, 4)}."
        )
    column = phrases.table[phrases.roles.treatment]
    treated = listing(column.label(arms.treated) for arms in contrasts)
    return f"0 stands for {treatment} = {column.label(contrasts[0].control)}, and 1 for {treated}."


def check_sentence(fit: Fit) -> str:
    """Say what made the draws."""
    if fit.settings.estimator == "formula":
        return (
            f"Fit: the identifying formula on {len(fit.posterior):,} draws from a Dirichlet posterior of its "
            f"variables' table, seed {fit.settings.seed}."
        )
    if fit.settings.estimator == "multiply_robust":
        (weights,) = fit.posterior.diagnostics
        learner = "a stack of a linear model and boosting"
        if fit.settings.learner and fit.settings.learner != "stack":
            learner = f"{fit.settings.learner} as the learner"
        return (
            f"Fit: the multiply robust estimator, cross-fitted with {learner}. "
            f"The largest weight is {weights.largest_weight:.1f} times the mean. {len(fit.posterior):,} draws "
            f"from a Bayesian bootstrap of its influence function, seed {fit.settings.seed}."
        )
    if fit.is_cross_fitted:
        return (
            "Fit: the network was trained by minibatch SVI on each half of the rows, and its effects were corrected on "
            "the other half by their influence function. The largest weight is "
            f"{fit.posterior.diagnostics[0].largest_weight:.1f} times the mean. {len(fit.posterior):,} draws "
            f"from a Bayesian bootstrap, seed {fit.settings.seed}, on {fit.posterior.fitted_on}."
        )
    return _posterior_sentence(fit)


def _posterior_sentence(fit: Fit) -> str:
    """Say how the equations' posterior was drawn. Different equations may have needed different methods."""
    diagnostics = fit.posterior.diagnostics
    by_method: dict[tuple[str, bool], list[Diagnostics]] = {}
    for block in diagnostics:
        by_method.setdefault((block.method, block.resampled), []).append(block)
    clauses = []
    for (method, is_resampled), blocks in by_method.items():
        clause = _method_name(fit, method)
        if is_resampled:
            clause += " with importance resampling"
        if len(by_method) > 1:
            clause += f" for {listing(name for block in blocks for name in block.columns)}"
        worst = _worst_diagnostics(blocks)
        if worst:
            clause += f", which passed its check ({worst})"
        clauses.append(clause)

    sentences = [f"Fit: {'; '.join(clauses)}."]
    widened = listing(name for block in diagnostics for name in block.widened)
    if widened:
        sentences.append(
            f"The intervals allow for a spread of {widened} other than its family's (sandwich variance)."
        )
    if fit.filled_columns:
        sentences.append(f"Chained equations filled the gaps in {listing(fit.filled_columns)}.")
    if fit.pooled_imputations > 1:
        sentences.append(
            f"The {fit.imputations:,} imputations were fitted apart, and pooled by Rubin's rules."
        )
    sentences.append(f"{len(fit.posterior):,} draws, seed {fit.settings.seed}, on {fit.posterior.fitted_on}.")
    return " ".join(sentences)


def _method_name(fit: Fit, method: str) -> str:
    if method == "bootstrap" and fit.study.is_weighted:
        units = "clusters" if fit.roles.cluster else "rows"
        if fit.roles.strata:
            units += " within strata"
        weighted = "kappa-weighted" if fit.roles.instrument else "weighted"
        return f"a design-based bootstrap of {units} around a {weighted} fit"
    names = {
        "svi": "SVI",
        "laplace": "the Laplace approximation",
        "mcmc": "MCMC",
        "bootstrap": "a Bayesian bootstrap of the rows",
        "approximate": "mean-field SVI, NOT CHECKED, so the intervals may be too narrow",
    }
    return names[method]


def _worst_diagnostics(blocks: Sequence[Diagnostics]) -> str:
    figures = []
    efficiencies = [block.efficiency for block in blocks if block.efficiency]
    if efficiencies:
        figures.append(f"importance efficiency {min(efficiencies):.0%}")
    chains = [(block.r_hat, block.ess) for block in blocks if block.r_hat and block.ess]
    if chains:
        r_hats, effective_sizes = zip(*chains, strict=True)
        figures.append(f"R-hat {max(r_hats):.3f}, ESS {min(effective_sizes):,.0f}")
    return ", ".join(figures)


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

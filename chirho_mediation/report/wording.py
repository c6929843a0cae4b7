"""Sentences about an analysis, shared by every form of output."""

from collections.abc import Iterable

from chirho_mediation.errors import listing
from chirho_mediation.estimators.total.by_instrument import first_stage_f
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.coefficients import FirstLevelEquation
from chirho_mediation.model.equation import Equation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.report.design import cluster_assumptions
from chirho_mediation.report.numbers import plain
from chirho_mediation.report.phrases import Phrases, joined
from chirho_mediation.study.contrast import asks_for_first_level

_FORMS = {  # what is assumed in place of equations
    "multiply_robust": "The groups overlap, the learners predict well",
    "formula": "Every combination of values could occur",
}


def contrast_sentence(phrases: Phrases) -> str:
    answer, question = phrases.answer, phrases.answer.question
    people = (
        "the population that the rows come from" if question.average_over == "population" else "these rows"
    )
    scale = phrases.scale(answer.readouts).replace(", in percentage points", "")
    subject = f"{'Disparity by' if question.disparity else 'Effect of'} {phrases.contrast(*answer.contrasts)}"
    through = f", through {phrases.mediators}" * bool(phrases.roles.mediators)
    return (
        f"{subject}{through}. The figures are {scale}, averaged over "
        f"{people}{f', {phrases.people}' * bool(phrases.people)}."
    )


def equation_details(fit: Fit, equation: Equation) -> str:
    """What an equation has besides its formula, family and link, each after a comma."""
    details = [
        f"a {'baseline' if equation.traits.survival else 'variance'} for each value of {fit.roles.treatment}"
    ] * bool(equation.arms) + ["observed residuals as noise"] * equation.observed_noise
    details += [
        f"always {value:g} when {name} = {fit.table[name].label(arm)}"
        for name, arm, value in equation.point_masses
    ]
    if isinstance(equation, FormulaEquation):
        details += [f"measured from {equation.origin:g}"] * bool(equation.origin)
        details += ["by band of its mean"] * bool(equation.bands)
        details += [f"out of {equation.trials}"] * bool(equation.trials)
        details += [f"zero part {equation.zero_formula or 'alike'}"] * bool(equation.zero)
        details += [f"{equation.time_varying_formula} varying with time"] * bool(equation.time_varying)
    if equation.event:
        events = " or ".join(map(fit.table[equation.event].label, equation.causes))
        details.append(
            f"{'competing events' if len(equation.causes) > 1 else 'events'} where {equation.event} is {events}"
        )
    details += [f"entered at {equation.entry}"] * bool(equation.entry)
    return "".join(f", {detail}" for detail in details)


def levels_sentence(fit: Fit, phrases: Phrases, columns: Iterable[str]) -> str:
    """Say which level the coefficients are for, where a variable has two and that is not 1 against 0."""
    said = []
    for name in columns:
        node = fit.model.regressions.get(name)
        if node is None or len(node.equation.support) != 2 or not node.equation.traits.ordered:
            continue
        column = fit.table[name]
        reference, level = node.equation.support
        if isinstance(node.equation, FirstLevelEquation):
            reference, level = level, reference
        elif column.is_indicator:
            continue
        said.append(f"{phrases.name(name)} = {column.label(level)} against {column.label(reference)}")
    return f"Coefficients are for {joined(said, 12)}." if said else ""


def notation_sentence(phrases: Phrases) -> str:
    roles, contrasts, question = phrases.roles, phrases.answer.contrasts, phrases.answer.question
    x, y, label = (
        phrases.name(roles.treatment),
        phrases.name(roles.outcome),
        phrases.table[roles.treatment].label,
    )
    codes = (
        f"0 stands for {x} = {label(contrasts[0].control)}, and 1 for "
        f"{listing(label(arms.treated) for arms in contrasts)}."
    )
    if contrasts[0].is_shift:
        codes = f"0 stands for each one's own {x}, and 1 for that plus {plain(contrasts[0].treated, 4)}."
    if question.disparity:
        return (
            f"Y(a) is {y} in group a. Y(1, G(0)) is what it would be in group 1, with {phrases.mediators} drawn from "
            f"the distribution in group 0. {codes}"
        )
    letter, how = ("G", "drawn from their distribution") if roles.post_treatment else ("M", "as")
    sign = "+" if question.scale == "difference" else "x"
    return (
        f"Y(a, {letter}(b)) is {y} with {x} set to a, and {phrases.mediators} {how} under b. {codes} "
        f"te = pnde {sign} tnie = tnde {sign} pnie."
    )


def check_sentence(fit: Fit) -> str:
    """Say what made the draws."""
    if fit.settings.estimator == "formula":
        return (
            f"Fit: the identifying formula on {len(fit.posterior):,} draws from a Dirichlet posterior of its "
            f"variables' table, seed {fit.settings.seed}."
        )
    if fit.settings.estimator == "multiply_robust":
        (weights,), learner = fit.posterior.diagnostics, fit.settings.learner or "stack"
        return (
            "Fit: the multiply robust estimator, cross-fitted with "
            f"{'a stack of a linear model and boosting' if learner == 'stack' else f'{learner} as the learner'}. "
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
    found, alike = [], dict[tuple[str, bool], list[Diagnostics]]()
    for each in fit.posterior.diagnostics:
        alike.setdefault((each.method, each.resampled), []).append(each)
    for (method, resampled), group in alike.items():
        said = {
            "svi": "SVI",
            "laplace": "the Laplace approximation",
            "mcmc": "MCMC",
            "bootstrap": "a Bayesian bootstrap of the rows"
            if not fit.study.is_weighted
            else f"a design-based bootstrap of {'clusters' if fit.roles.cluster else 'rows'} "
            f"{'within strata ' * bool(fit.roles.strata)}around a {'kappa-' * bool(fit.roles.instrument)}weighted fit",
            "approximate": "mean-field SVI, NOT CHECKED, so the intervals may be too narrow",
        }[method] + " with importance resampling" * resampled
        said += f" for {listing(name for each in group for name in each.columns)}" * (len(alike) > 1)
        figures = [
            f"importance efficiency {min(x):.0%}"
            for x in [[e.efficiency for e in group if e.efficiency]]
            if x
        ]
        if chains := [(each.r_hat, each.ess) for each in group if each.r_hat and each.ess]:
            figures.append(f"R-hat {max(r for r, _ in chains):.3f}, ESS {min(n for _, n in chains):,.0f}")
        found.append(said + f", which passed its check ({', '.join(figures)})" * bool(figures))
    run = f"{len(fit.posterior):,} draws, seed {fit.settings.seed}, on {fit.posterior.fitted_on}"
    widened = listing(name for each in fit.posterior.diagnostics for name in each.widened)
    spread = f" The intervals allow for a spread of {widened} other than its family's (sandwich variance)."
    pooled = ""
    if fit.pooled_imputations > 1:
        pooled = f" The {fit.imputations:,} imputations were fitted apart, and pooled by Rubin's rules."
    if fit.filled_columns:
        pooled = f" Chained equations filled the gaps in {listing(fit.filled_columns)}.{pooled}"
    return f"Fit: {'; '.join(found)}.{spread * bool(widened)}{pooled} {run}."


def adjusted_for(fit: Fit) -> list[str]:
    """The covariates that the equations really read."""
    return [
        name
        for name in fit.roles.covariates
        if name in fit.model.given or fit.roles.from_graph or not fit.has_equations
    ]


def strategy_sentence(fit: Fit, phrases: Phrases) -> str:
    """Say how a total effect was identified."""
    identification = fit.analysis.identification
    assert identification is not None
    reason = identification.reason
    if fit.reduced_form:
        reason += f"; its first-stage F is {first_stage_f(fit):,.1f}"
    covariates = phrases.names(adjusted_for(fit), 12)
    adjusted = f" Adjusted for {covariates}." if covariates else ""
    return f"By {identification.strategy}: {reason}.{adjusted}"


def _assumptions_of_total(fit: Fit, phrases: Phrases) -> list[str]:
    roles = fit.roles
    if roles.instrument is None:
        identification = fit.analysis.identification
        if identification and identification.formula:
            return ["The causal graph is right."]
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
    if fit.roles.total_only:
        return [*_assumptions_of_total(fit, phrases), *data_assumptions(fit.with_equations, phrases)]
    roles, name, names, read = fit.roles, phrases.name, phrases.names, adjusted_for(fit)
    treatment, mediators, outcome = name(roles.treatment), phrases.mediators, name(roles.outcome)
    given = f"Given {names(read, 12)}" if read else "With no covariates"
    if phrases.answer.question.disparity:
        return [
            f"The groups of {treatment} are compared as they are{f', at the same {names(read, 12)}' * bool(read)}. "
            "Nothing is assumed about why they differ.",
            f"Given {names([roles.treatment, *read, *roles.post_treatment], 12)}, nothing confounds the "
            f"effect of {mediators} on {outcome}.",
            f"Every value of {mediators} that occurs in one group could occur in the other.",
            *data_assumptions(fit, phrases),
        ]
    if roles.front_door:
        return [
            "The causal graph is right.",
            f"The only paths from {treatment} to {outcome} run through {names(roles.modelled[:-1])}. A hidden cause of "
            f"{treatment} and {outcome} is allowed for, by the front door.",
            f"{given}, nothing confounds those with {treatment}, or with {outcome} once {treatment} is known.",
            *data_assumptions(fit, phrases),
        ]
    first = [f"{given}, nothing confounds the effects of {treatment} on {mediators} and on {outcome}."]
    if offer := roles.instrument and name(roles.instrument):
        first = [
            f"{given}, {offer} is as good as random. It affects {mediators} and {outcome} only through {treatment}.",
            f"Nobody defies {offer} by doing the opposite. The effects are those among compliers, whose "
            f"{treatment} follows it.",
        ]
    but = f" but {names(roles.post_treatment)}" if roles.post_treatment else ""
    where = (
        " among compliers" if offer else ", given all that came before each" if roles.order and but else ""
    )
    ordered = (
        "The mediators are in the causal order given, and nothing unmeasured confounds one with another."
    )
    return [
        *["The causal graph is right."] * bool(fit.roles.from_graph),
        *first,
        f"Nothing unmeasured confounds the effect of {mediators} on {outcome}{where}, and {treatment} "
        f"affects none of its confounders{but}. Randomising the treatment does not secure this.",
        "Everyone could have had each of the treatments that are compared.",
        *[ordered] * bool(phrases.answer.question.ordered and len(roles.routes) > 1),
        *data_assumptions(fit, phrases),
    ]


def data_assumptions(fit: Fit, phrases: Phrases) -> list[str]:
    roles, name, names, disparity = fit.roles, phrases.name, phrases.names, phrases.answer.question.disparity
    form = _FORMS.get(fit.settings.estimator, "The equations have the right form")
    unit = name(str(roles.cluster)) if fit.model.moving_means else "observation"
    acts = "mediators do" if disparity else "treatment does"
    assumed = [f"{form}, and one {unit}'s {acts} not affect another {unit}."]
    assumed += [
        f"Given its causes {name(latent)} is normal, and {names(items)} depend on nothing else: their errors are "
        f"independent, and the same at each value of {name(roles.treatment)}."
        if fit.model.regressions
        else f"Nobody measured {name(latent)}. The model's distributions for {names([latent, *items])} "
        "are right, and identify it."
        for latent, items in roles.latent.items()
    ]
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

"""Sentences about an analysis, shared by every form of output."""

from collections.abc import Sequence

from chirho_mediation.errors import listing
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.equation import Equation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.results.design import cluster_assumptions
from chirho_mediation.spec.contrast import label_of
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.summary import Effect

SCALE_WORDS = {
    "difference": ("difference in", "differences in"),
    "ratio": ("ratio of", "ratios of"),
    "odds_ratio": ("odds ratio of", "odds ratios of"),
    "hazard_ratio": ("cumulative hazard ratio for", "ratios of the cumulative hazard behind"),
}


def contrast_sentence(fit: Fit, answer: Answer) -> str:
    roles, (control, treated) = fit.roles, arm_labels(fit, answer)
    return f"Effect of {treated} against {control} on {roles.outcome}, through {listing(roles.mediators)}."


def headline(answer: Answer) -> tuple[dict[str, Effect], str]:
    """Return the first total, direct and indirect effects, under the natural effects' names, and their tags."""
    found: dict[str, Effect] = {}
    for effect in answer.effects.values():
        found.setdefault(effect.key.name, effect)
    return {name: found[name] for name in ("te", "pnde", "tnie")}, found["te"].key.suffix


def arm_labels(fit: Fit, answer: Answer) -> tuple[str, str]:
    name, label = fit.roles.treatment, fit.table[fit.roles.treatment].label
    return (
        f"{name} = {label(answer.contrasts[0].control)}",
        f"{name} = {listing(label(a.treated) for a in answer.contrasts)}",
    )


def equation_details(fit: Fit, equation: Equation) -> str:
    """What an equation has besides its formula, family and link, each after a comma."""
    details = ["a baseline for each arm" if equation.traits.survival else "a variance for each arm"] * bool(
        equation.arms
    ) + ["observed residuals as noise"] * equation.observed_noise
    details += [
        f"always {value:g} when {name} = {fit.table[name].label(arm)}"
        for name, arm, value in equation.point_masses
    ]
    if isinstance(equation, FormulaEquation):
        details += [f"measured from {equation.origin:g}"] * bool(equation.origin)
        details += ["by band of its mean"] * bool(equation.bands)
        details += [f"out of {equation.trials}"] * bool(equation.trials)
        details += [f"zero part {equation.zero_formula or 'alike'}"] * bool(equation.zero)
        details += ["gaps filled under a mixture of normals"] * equation.mixture
        details += [f"{equation.time_varying_formula} varying with time"] * bool(equation.time_varying)
    if equation.event:
        events = " or ".join(map(fit.table[equation.event].label, equation.causes))
        details.append(
            f"{'competing events' if len(equation.causes) > 1 else 'events'} where {equation.event} is {events}"
        )
    details += [f"entered at {equation.entry}"] * bool(equation.entry)
    return "".join(f", {detail}" for detail in details)


def percent(share: float) -> str:
    return f"{100 * share:.10g}%"


def scale_sentence(question: Question, readouts: Sequence[Readout], among_compliers: bool = False) -> str:
    people = (
        "the population that the rows come from" if question.average_over == "population" else "these rows"
    )
    people = f"the compliers in {people}" if among_compliers else people
    if len(question.among) == 1:
        among = question.among[0]
        people += f", among {f'the {among}' if isinstance(among, str) else f'those with {label_of(among)}'}"
    if len(question.at) == 1:
        people += f", with {label_of(question.at[0])} set for all"
    return (
        f"Effects are {SCALE_WORDS[question.scale][1]} "
        f"{listing(readout.description for readout in readouts)}, averaged over {people}."
    )


def notation_sentence(fit: Fit, answer: Answer) -> str:
    roles, (control, treated) = fit.roles, arm_labels(fit, answer)
    letter, how = ("G", "drawn from their distribution") if roles.post_treatment else ("M", "as")
    sign = "+" if answer.question.scale == "difference" else "x"
    return (
        f"Y(a, {letter}(b)) is {roles.outcome} with {roles.treatment} set to a, and {listing(roles.mediators)} {how} "
        f"under b. 0 stands for {control}, and 1 for {treated}. te = pnde {sign} tnie = tnde {sign} pnie."
    )


def check_sentence(fit: Fit) -> str:
    """Say what made the draws."""
    if not fit.has_equations:
        (weights,), learner = fit.posterior.diagnostics, fit.options.learner or "stack"
        return (
            "Fit: the multiply robust estimator, cross-fitted with "
            f"{'a stack of a linear model and boosting' if learner == 'stack' else f'{learner} as the learner'}. "
            f"The largest weight is {weights.largest_weight:.1f} times its arm's mean. {len(fit.posterior):,} draws "
            f"from a Bayesian bootstrap of its influence function, seed {fit.options.seed}."
        )
    if fit.has_means:
        return (
            "Fit: the network was trained by minibatch SVI on each half of the rows, and its effects were corrected on "
            "the other half by their influence function. The largest weight is "
            f"{fit.posterior.diagnostics[0].largest_weight:.1f} times its arm's mean. {len(fit.posterior):,} draws "
            f"from a Bayesian bootstrap, seed {fit.options.seed}, on {fit.posterior.fitted_on}."
        )
    found, alike = [], dict[tuple[str, bool], list[Diagnostics]]()
    for each in fit.posterior.diagnostics:
        alike.setdefault((each.method, each.resampled), []).append(each)
    for (method, resampled), group in alike.items():
        said = {
            "svi": "SVI",
            "laplace": "the Laplace approximation",
            "mcmc": "MCMC",
            "bootstrap": f"a design-based bootstrap of {'clusters' if fit.roles.cluster else 'rows'} "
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
    run = f"{len(fit.posterior):,} draws, seed {fit.options.seed}, on {fit.posterior.fitted_on}"
    widened = listing(name for each in fit.posterior.diagnostics for name in each.widened)
    spread = f" The intervals allow for a spread of {widened} other than its family's (sandwich variance)."
    pooled = f" The {fit.imputations:,} imputations were fitted apart, and pooled by Rubin's rules." * bool(
        fit.options.imputation
    )
    return f"Fit: {'; '.join(found)}.{spread * bool(widened)}{pooled} {run}."


def assumptions(fit: Fit) -> list[str]:
    roles = fit.roles
    treatment, mediators, outcome = roles.treatment, listing(roles.mediators), roles.outcome
    read = [
        name
        for name in roles.covariates
        if name in fit.model.given or fit.options.graph or not fit.has_equations
    ]
    given = f"Given {listing(read)}" if read else "With no covariates"
    if roles.front_door:
        return [
            "The graph is right.",
            f"{treatment} affects {outcome} only through {listing(roles.modelled[:-1])}. A hidden cause of "
            f"{treatment} and {outcome} is allowed for, by the front door.",
            f"{given}, nothing confounds those with {treatment}, or with {outcome} once {treatment} is known.",
            *data_assumptions(fit),
        ]
    first = [f"{given}, nothing confounds the effects of {treatment} on {mediators} and {outcome}."]
    if offer := roles.instrument:
        first = [
            f"{given}, {offer} is as good as random. It affects {mediators} and {outcome} only through {treatment}.",
            f"Nobody defies {offer} by doing the opposite. The effects are those among compliers, whose "
            f"{treatment} follows it.",
        ]
    but = f" but {listing(roles.post_treatment)}" if roles.post_treatment else ""
    where = (
        " among compliers" if offer else ", given all that came before each" if roles.order and but else ""
    )
    return [
        *["The graph is right."] * bool(fit.options.graph),
        *first,
        f"Nothing unmeasured confounds the effect of {mediators} on {outcome}{where}, and {treatment} "
        f"affects none of its confounders{but}. Randomising the treatment does not secure this.",
        *data_assumptions(fit),
    ]


def data_assumptions(fit: Fit) -> list[str]:
    roles = fit.roles
    form = (
        "The equations have the right form"
        if fit.has_equations
        else "The arms overlap, the learners predict well"
    )
    unit = roles.cluster if fit.model.moving_means else "row"
    assumed = [f"{form}, and one {unit}'s treatment does not affect another {unit}."]
    assumed += [
        f"{name} is normal given its causes, and {listing(items)} depend on nothing else: their errors "
        "are independent, "
        "and the same in each arm."
        if fit.model.regressions
        else f"Nobody measured {name}. The model's distributions for {listing([name, *items])} are right, "
        "and identify it."
        for name, items in roles.latent.items()
    ]
    if not fit.table.observed([*roles.columns, *roles.items]).all():
        assumed.append(
            "Values are missing at random: given the rest of its row, a gap does not depend on the value."
        )
    if roles.event:
        assumed.append("Given the outcome's predictors, censoring is independent of the time to the event.")
    if roles.entry:
        assumed.append(
            f"Given those predictors, {roles.entry} is independent of the time to the event, and those "
            "who entered have "
            "the covariates and mediators of the population at the start."
        )
    assumed += cluster_assumptions(fit)
    if fit.options.imputation:
        assumed.append(
            "The imputations are proper, and their model had every variable, product and cluster of this one."
        )
    if roles.weights:
        assumed.append(
            f"{roles.weights} is in proportion to the inverse of each row's chance of being sampled."
        )
    if fit.options.prevalence:
        assumed.append(
            f"Cases and controls represent a population with a prevalence of {fit.options.prevalence:g}."
        )
    return assumed

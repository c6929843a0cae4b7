"""Sentences about the contrast, the equations and the posterior, shared by every form of output."""

from collections.abc import Iterable, Sequence

from chirho_mediation.errors import listing
from chirho_mediation.inference.diagnostics import Diagnostics
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.coefficients import FirstLevelEquation
from chirho_mediation.model.equation import Equation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.optional import probability_words
from chirho_mediation.report.numbers import plain
from chirho_mediation.report.phrases import Phrases, joined, with_commas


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
    details += [
        f"{weighed.term.text} optional with probability {probability_words(weighed.probability)}"
        for weighed in fit.weighed_terms
        if weighed.equation == equation.name
    ]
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

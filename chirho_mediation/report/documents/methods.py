"""How the models were specified and fitted, as a journal's methods section says it."""

from collections.abc import Iterator

from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.design import Design
from chirho_mediation.model.equation import ColumnEquation
from chirho_mediation.model.factors import Factor
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.report.assumptions import adjusted_for, of_level, prevalence_asked
from chirho_mediation.report.design import comparison_sentence
from chirho_mediation.report.documents.gaps import gap_sentences
from chirho_mediation.report.phrases import MAX_LISTED, Phrases, joined
from chirho_mediation.study.clusters import SIZE
from chirho_mediation.study.contrast import asks_for_first_level
from chirho_mediation.study.formula.terms import COMPARISONS
from chirho_mediation.study.stated import priors_of_other_level

_OF_CLUSTERS = {"mean(": "cluster means", "first(": "first-wave values", SIZE: "cluster size"}
MAX_DESCRIBED_EQUATIONS = 4  # besides the outcome's. More are summed up in one sentence
MAX_LISTED_INTERACTIONS = 15
_MODELS = {
    "gaussian": "linear regression",
    "lognormal": "log-normal regression",
    "poisson": "Poisson regression",
    "zero_inflated_poisson": "zero-inflated Poisson regression",
    "zero_inflated_negative_binomial": "zero-inflated negative binomial regression",
    "categorical": "multinomial logistic regression",
    "weibull": "Weibull regression",
    "flexible_hazard": "a piecewise exponential hazard model",
}
_LINKS = {"logit": "logistic", "cloglog": "complementary log-log"}
_LEARNERS = {
    "stack": "a stack of linear models and gradient boosting",
    "linear": "linear models",
    "boosting": "gradient boosting",
    "forest": "random forests",
}


def sample_and_models(fit: Fit, phrases: Phrases) -> str:
    sentences = [*_sample(fit, phrases), *_models(fit, phrases), comparison_sentence(fit, phrases)]
    return " ".join(filter(None, sentences))


def _sample(fit: Fit, phrases: Phrases) -> Iterator[str]:
    yield _size_sentence(fit, phrases)
    if fit.settings.estimator != "formula":
        why = ", as the causal graph required" if fit.roles.from_graph else ""
        yield f"We adjusted for {phrases.names(adjusted_for(fit)) or 'no covariates'}{why}."
    if fit.roles.weights:
        yield "Observations were weighted by their sampling weights."
    if fit.study.prevalence:
        percentage = 100 * prevalence_asked(fit, phrases)
        yield f"Cases and controls were weighted to a prevalence of {percentage:g}%{of_level(phrases)}."
    if fit.study.imputation:
        yield (
            f"We analysed each of {fit.with_equations.imputations:,} imputed data sets, and pooled them by Rubin's "
            "rules (Rubin, 1987)."
        )
    yield from gap_sentences(fit.with_equations, phrases)


def _size_sentence(fit: Fit, phrases: Phrases) -> str:
    roles = fit.roles
    counts = {name: index.max() + 1 for name, index in fit.sampling.groupings.items()}
    if roles.cluster and not counts:
        counts = {roles.cluster: fit.sampling.cluster_count}
    sentence = f"The analysis included {len(fit.table):,} observations"
    if counts:
        clusters = joined(f"{count:,} clusters ({phrases.name(name)})" for name, count in counts.items())
        sentence += f" in {clusters}"
    if roles.strata:
        sentence += f" within {fit.row_counts['strata']:,} strata"
    left_out = fit.study.rows_read - len(fit.table)
    if left_out:
        cause = "were incomplete or had no weight" if roles.weights else "were incomplete"
        sentence += f", after {left_out:,} that {cause} had been left out"
    return f"{sentence}."


def _models(fit: Fit, phrases: Phrases) -> Iterator[str]:
    roles = fit.roles
    model = fit.model
    if fit.reduced_form:
        yield (
            "The instrument's two effects came from linear regressions with the same covariates, as in "
            "two-stage least squares."
        )
        return
    if not model.regressions:
        if fit.has_equations:
            kind = "a neural network" if model.is_network else "a probabilistic program"
            yield f"We modelled {phrases.names(model.equations)} by {kind} of our own."
        return
    *earlier, outcome = (node.equation for node in model.regressions.values())
    if roles.pooled:
        yield (
            f"We modelled each mediator by linear regression, and {phrases.name(roles.outcome)} by {_kind(outcome)} on "
            "all of them together, under a spike-and-slab prior (Mitchell and Beauchamp, 1988)."
        )
        if outcome.baseline:
            yield (
                "The hazard ratios were taken as constant over time, and drawn under the partial likelihood. "
                "The baseline hazards were drawn given them."
            )
        if fit.sampling.cases is not None:
            yield (
                "The weights served the mediators' models, whose paths were corrected by leave-one-out importance "
                "sampling. The outcome's model was unweighted, and its intercept was set to give the prevalence."
            )
        return
    if len(earlier) > MAX_DESCRIBED_EQUATIONS:
        how = "in parallel" if set(roles.mediators) <= set(parallel_nodes(model)) else "in turn"
        yield f"We modelled the mediators by {joined(dict.fromkeys(map(_kind, earlier)))}, {how}."
    else:
        for equation in earlier:
            yield _equation(fit, phrases, equation)
    yield _equation(fit, phrases, outcome)
    if model.correlated:
        yield f"We allowed for correlated residuals between {phrases.names(model.correlated, MAX_DESCRIBED_EQUATIONS)}."
    if fit.analysis.is_searched or any(note.code == "terms_added" for note in fit.notes):
        yield "Non-linear terms and further interactions were screened by forward selection with score tests."
    if fit.weighed_terms:
        yield (
            "We averaged over whether the terms that the supplement marks as optional belonged in the models, under "
            "a spike-and-slab prior (Mitchell and Beauchamp, 1988), so the intervals allow for that doubt."
        )
    for name, items in roles.latent.items():
        yield (
            f"We took {phrases.name(name)} as a latent variable, measured by {phrases.names(items)} and "
            "on the scale of the first."
        )
    has_random_slopes = any(
        terms.design.columns for equation in (*earlier, outcome) for terms in equation.varying
    )
    if has_random_slopes and roles.mediators:
        yield "The indirect effect includes any covariance between random slopes (Bauer et al., 2006)."


def _kind(equation: ColumnEquation) -> str:
    family = equation.family_name
    link = _LINKS.get(equation.link, equation.link)
    if family == "bernoulli":
        return f"{link} regression"
    if family in ("ordinal", "binomial"):
        return f"{family} {link} regression"
    return _MODELS.get(family, f"{family.replace('_', ' ')} regression")


def _equation(fit: Fit, phrases: Phrases, equation: FormulaEquation) -> str:
    sentence = f"We modelled {phrases.name(equation.name)} by {_kind(equation)}"
    predictors = _predictors(fit, phrases, equation.design)
    if predictors:
        sentence += f" on {joined(predictors)}"
    features = [*_nonlinear_terms(phrases, equation.design), *_further_features(phrases, equation)]
    # A feature may hold a list of its own, so three or more are set apart by semicolons.
    if len(features) > 2:
        sentence += f", with {'; '.join(features[:-1])}; and {features[-1]}"
    elif features:
        sentence += f", with {', and '.join(features)}"
    return f"{sentence}."


def _predictors(fit: Fit, phrases: Phrases, design: Design) -> list[str]:
    causes = [name for name in (fit.roles.treatment, *fit.roles.modelled) if name in design.columns]
    if len(causes) <= MAX_DESCRIBED_EQUATIONS + 1:
        predictors = [phrases.name(name) for name in causes]
    else:
        predictors = [phrases.name(causes[0]), "the mediators"]
    all_covariates = adjusted_for(fit)
    covariates = [name for name in all_covariates if name in design.columns]
    if len(covariates) > 1 and covariates == all_covariates:
        predictors.append("the covariates")
    else:
        predictors += map(phrases.name, covariates)
    predictors += (
        words for call, words in _OF_CLUSTERS.items() if any(name.startswith(call) for name in design.columns)
    )
    return predictors


def _nonlinear_terms(phrases: Phrases, design: Design) -> Iterator[str]:
    words = {name: _OF_CLUSTERS[SIZE] if name == SIZE else phrases.name(name) for name in design.columns}
    interactions = dict.fromkeys(
        " \N{MULTIPLICATION SIGN} ".join(words[name] for name in design.columns if name in term)
        for term in design.columns_by_term
        if len(term) > 1
    )
    if interactions:
        noun = "interactions" if len(interactions) > 1 else "interaction"
        yield f"the {noun} {joined(interactions, MAX_LISTED_INTERACTIONS)}"
    by_shape: dict[str, dict[str, None]] = {}
    for factor in design.factors:
        shape = _shape_of(phrases, factor)
        if shape:
            by_shape.setdefault(shape, {}).update(dict.fromkeys(factor.columns))
    yield from (f"{shape} {phrases.names(names, MAX_LISTED)}" for shape, names in by_shape.items())


def _shape_of(phrases: Phrases, factor: Factor) -> str:
    """The words that go before its columns' names, unless it takes them as a reader would expect."""
    head = factor.expression[0]
    if head == "spline":
        return "a spline for"
    if head in COMPARISONS:
        return "a step in"
    if len(factor.levels) > 2 and not phrases.table[factor.columns[0]].levels:
        return "a category for each value of"
    return "" if factor.is_linear or factor.levels else "a transformation of"


def _further_features(phrases: Phrases, equation: FormulaEquation) -> Iterator[str]:
    for terms in equation.varying:
        effects = "a random intercept"
        if terms.design.columns:
            effects += f" and random slopes for {phrases.names(terms.design.columns)}"
        yield f"{effects} by {phrases.name(terms.grouping)}"
    if equation.arms:
        parameter = "baseline hazard" if equation.traits.survival else "residual variance"
        yield f"a separate {parameter} for each value of {phrases.name(phrases.roles.treatment)}"
    if len(equation.causes) > 1:
        yield "a separate hazard for each competing event"
    if equation.time_varying:
        yield f"time-varying coefficients for {phrases.names(equation.time_varying.columns)}"
    if equation.origin:
        yield f"its values measured from {equation.origin:g}"
    if equation.entry:
        yield "delayed entry"
    if equation.offset:
        yield "an offset"


def estimation(fit: Fit, phrases: Phrases) -> str:
    return " ".join([*_fitting(fit, phrases), software(fit.versions["chirho-mediation"])])


def software(version: str) -> str:
    return (
        f"Analyses used chirho-mediation {version}, which builds on Pyro (Bingham et al., 2019) and ChiRho."
    )


def _fitting(fit: Fit, phrases: Phrases) -> Iterator[str]:
    if fit.settings.estimator == "formula":
        yield (
            f"We evaluated the identifying formula on {len(fit.posterior):,} posterior draws of the joint "
            "distribution of its variables."
        )
    elif fit.is_cross_fitted:
        yield _cross_fitting(fit)
    elif fit.reduced_form:
        draws = "posterior draws"
        if fit.with_equations.study.is_weighted:
            draws = f"Bayesian bootstrap draws of the {_sampling_units(fit)} (Rubin, 1981)"
        yield (
            "The covariance of those two effects, on which the interval rests, came from "
            f"{len(fit.posterior):,} {draws}."
        )
    else:
        yield _priors(fit, phrases)
        yield from _uncertainty(fit, phrases)
        yield _g_formula(fit, phrases)
        yield (
            "We report means of the draws, or medians for ratios and proportions, with equal-tailed "
            f"{phrases.interval}s."
        )


def _sampling_units(fit: Fit) -> str:
    return "clusters" if fit.roles.cluster else "observations"


def _cross_fitting(fit: Fit) -> str:
    if fit.has_equations:
        learner = "the network"
    else:
        name = fit.settings.learner or "stack"
        learner = _LEARNERS.get(name, name.removeprefix("your "))
    return (
        "Effects were estimated by the cross-fitted multiply robust estimator (Tchetgen Tchetgen and Shpitser, "
        f"2012), with {learner} for the nuisance functions. Intervals came from {len(fit.posterior):,} Bayesian "
        f"bootstrap draws of the {_sampling_units(fit)}' influence values (Rubin, 1981)."
    )


def _priors(fit: Fit, phrases: Phrases) -> str:
    outcome = fit.roles.outcome
    is_first_level = asks_for_first_level(fit.table[outcome], phrases.answer.question)
    by_column = priors_of_other_level(fit.stated, outcome) if is_first_level else fit.stated.priors
    stated = joined(
        f"{term} in the model for {phrases.name(column)} (mean {prior.mean:g}, "
        f"standard deviation {prior.sd:g})"
        for column, priors in by_column.items()
        for term, prior in priors.items()
    )
    sentence = "Priors were weakly informative"
    if fit.stated.prior_scale != 1:
        sentence += f", with {fit.stated.prior_scale:g} times the default standard deviations"
    if stated:
        sentence += f", apart from normal priors for {stated}"
    return f"{sentence}."


def _uncertainty(fit: Fit, phrases: Phrases) -> Iterator[str]:
    if fit.with_equations.study.is_weighted and not fit.roles.pooled:
        units = _sampling_units(fit)
        if fit.roles.strata:
            units += " within strata"
        yield (
            f"Uncertainty came from {len(fit.posterior):,} draws of a Bayesian bootstrap of the {units} "
            "(Rubin, 1981), so that the intervals are design-based."
        )
        return
    diagnostics = fit.posterior.diagnostics
    largest_r_hat = max(block.r_hat or 1 for block in diagnostics)
    descriptions = {
        "svi": "variational inference checked by importance sampling",
        "laplace": "a Laplace approximation checked by importance sampling",
        "mcmc": f"Markov chain Monte Carlo (R-hat at most {largest_r_hat:.2f})",
        "bootstrap": "a Bayesian bootstrap",
    }
    methods = dict.fromkeys(descriptions.get(block.method, "variational inference") for block in diagnostics)
    yield f"We took {len(fit.posterior):,} posterior draws by {joined(methods)}."
    widened = [name for block in diagnostics for name in block.widened]
    if widened:
        yield (
            f"The posterior for {phrases.names(widened, MAX_LISTED)} was scaled to the sandwich variance "
            "(MacKinnon and White, 1985)."
        )


def _g_formula(fit: Fit, phrases: Phrases) -> str:
    sentence = "Effects were computed in each draw by the g-formula (Robins, 1986)"
    if fit.given:
        sentence += " over the observed distribution of the covariates"
        # The design-based bootstrap of a weighted study has been described already.
        if phrases.answer.question.average_over != "sample" and not fit.with_equations.study.is_weighted:
            sentence += (
                f", and a Bayesian bootstrap of the {_sampling_units(fit)} (Rubin, 1981) carried the uncertainty "
                "about that distribution"
            )
    return f"{sentence}."

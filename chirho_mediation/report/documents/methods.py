"""How the models were specified and fitted, as a journal's methods section says it."""

from collections.abc import Iterator

from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.equation import ColumnEquation
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.report.design import comparison_sentence
from chirho_mediation.report.documents.gaps import gap_sentences
from chirho_mediation.report.phrases import Phrases, joined
from chirho_mediation.report.wording import adjusted_for, of_level, prevalence_asked
from chirho_mediation.study.contrast import asks_for_first_level
from chirho_mediation.study.formula.terms import SPLINES
from chirho_mediation.study.stated import priors_of_other_level

MAX_DESCRIBED = 4  # equations besides the outcome's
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
        sentence += (
            f" in {joined(f'{count:,} clusters ({phrases.name(name)})' for name, count in counts.items())}"
        )
    if roles.strata:
        sentence += f" within {fit.row_counts['strata']:,} strata"
    left_out = fit.study.rows_read - len(fit.table)
    if left_out:
        cause = "were incomplete or had no weight" if roles.weights else "were incomplete"
        sentence += f", after {left_out:,} that {cause} had been left out"
    return f"{sentence}."


def _models(fit: Fit, phrases: Phrases) -> Iterator[str]:
    roles, model = fit.roles, fit.model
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
        return
    if len(earlier) > MAX_DESCRIBED:
        how = "in parallel" if set(roles.mediators) <= set(parallel_nodes(model)) else "in turn"
        yield f"We modelled the mediators by {joined(dict.fromkeys(map(_kind, earlier)))}, {how}."
    for equation in (*earlier[: MAX_DESCRIBED * (len(earlier) <= MAX_DESCRIBED)], outcome):
        yield _equation(fit, phrases, equation)
    if model.correlated:
        yield f"We allowed for correlated residuals between {phrases.names(model.correlated, MAX_DESCRIBED)}."
    if fit.analysis.is_searched or any(note.code == "terms_added" for note in fit.notes):
        yield "Non-linear terms and further interactions were chosen by forward selection with score tests."
    for name, items in roles.latent.items():
        yield (
            f"We took {phrases.name(name)} as a latent variable, measured by {phrases.names(items)} and "
            "on the scale of the first."
        )
    if (
        any(each.design.columns for node in model.regressions.values() for each in node.equation.varying)
        and roles.mediators
    ):
        yield "The indirect effect includes any covariance between random slopes (Bauer et al., 2006)."


def _kind(equation: ColumnEquation) -> str:
    family, link = equation.family_name, _LINKS.get(equation.link, equation.link)
    if family in ("bernoulli", "ordinal", "binomial"):
        return f"{family} {link} regression".removeprefix("bernoulli ")
    return _MODELS.get(family, f"{family.replace('_', ' ')} regression")


def _equation(fit: Fit, phrases: Phrases, equation: FormulaEquation) -> str:
    design, roles, name, names = equation.design, fit.roles, phrases.name, phrases.names
    covariates = [each for each in adjusted_for(fit) if each in design.columns]
    causes = [each for each in (roles.treatment, *roles.modelled) if each in design.columns]
    read = [*map(name, causes)] if len(causes) <= MAX_DESCRIBED + 1 else [name(causes[0]), "the mediators"]
    read += ["the covariates"] if len(covariates) == len(adjusted_for(fit)) > 1 else map(name, covariates)
    read += ["cluster means"] * any(each.startswith("mean(") for each in design.columns)
    products = dict.fromkeys(
        " \N{MULTIPLICATION SIGN} ".join(name(each) for each in design.columns if each in term)
        for term in design.columns_by_term
        if len(term) > 1
    )
    splines = dict.fromkeys(
        each for f in design.factors if f.label.partition("(")[0] in SPLINES for each in f.columns
    )
    curved = dict.fromkeys(
        each for f in design.factors if not (f.is_linear or f.levels) for each in f.columns
    )
    extras = [f"the interaction{'s' * (len(products) > 1)} {joined(products, 15)}"] * bool(products)
    extras += [f"a spline for {names(splines, 6)}"] * bool(splines)
    extras += [
        f"a transformation of {names(own, 6)}"
        for own in [[each for each in curved if each not in splines]]
        if own
    ]
    for each in equation.varying:
        slopes = f" and random slopes for {names(each.design.columns)}" * bool(each.design.columns)
        extras.append(f"a random intercept{slopes} by {name(each.grouping)}")
    if equation.arms:
        what = "baseline hazard" if equation.traits.survival else "residual variance"
        extras.append(f"a separate {what} for each value of {name(roles.treatment)}")
    extras += ["a separate hazard for each competing event"] * (len(equation.causes) > 1)
    extras += (
        [f"time-varying coefficients for {names(equation.time_varying.columns)}"]
        if equation.time_varying
        else []
    )
    extras += ["delayed entry"] * bool(equation.entry) + ["an offset"] * bool(equation.offset)
    listed = "; ".join([*extras[:-1], f"and {extras[-1]}"]) if len(extras) > 2 else ", and ".join(extras)
    return (
        f"We modelled {name(equation.name)} by "
        f"{_kind(equation)}{f' on {joined(read)}' * bool(read)}{f', with {listed}' * bool(extras)}."
    )


def estimation(fit: Fit, phrases: Phrases) -> str:
    return " ".join([*_fitting(fit, phrases), software(fit.versions["chirho-mediation"])])


def software(version: str) -> str:
    return (
        f"Analyses used chirho-mediation {version}, which builds on Pyro (Bingham et al., 2019) and ChiRho."
    )


def _fitting(fit: Fit, phrases: Phrases) -> Iterator[str]:
    roles = fit.roles
    question = phrases.answer.question
    checks = fit.posterior.diagnostics
    is_weighted = fit.with_equations.study.is_weighted
    if fit.settings.estimator == "formula":
        yield (
            f"We evaluated the identifying formula on {len(fit.posterior):,} posterior draws of the joint "
            "distribution of its variables."
        )
        return
    units = "clusters" if roles.cluster else "observations"
    if fit.is_cross_fitted:
        learner = {
            None: "a stack of linear models and gradient boosting",
            "stack": "a stack of linear models and gradient boosting",
            "linear": "linear models",
            "boosting": "gradient boosting",
            "forest": "random forests",
        }
        used = (
            "the network"
            if fit.has_equations
            else learner.get(fit.settings.learner, str(fit.settings.learner).removeprefix("your "))
        )
        yield (
            "Effects were estimated by the cross-fitted multiply robust estimator (Tchetgen Tchetgen and Shpitser, "
            f"2012), with {used} for the nuisance functions. Intervals came from {len(fit.posterior):,} Bayesian "
            f"bootstrap draws of the {units}' influence values (Rubin, 1981)."
        )
        return
    if fit.reduced_form:
        draws = f"Bayesian bootstrap draws of the {units} (Rubin, 1981)" if is_weighted else "posterior draws"
        yield (
            "The covariance of those two effects, on which the interval rests, came from "
            f"{len(fit.posterior):,} {draws}."
        )
        return
    is_first_level = asks_for_first_level(fit.table[roles.outcome], question)
    by_column = priors_of_other_level(fit.stated, roles.outcome) if is_first_level else fit.stated.priors
    stated = joined(
        f"{term} in the model for {phrases.name(column)} (mean {prior.mean:g}, "
        f"standard deviation {prior.sd:g})"
        for column, priors in by_column.items()
        for term, prior in priors.items()
    )
    scaled = f", with {fit.stated.prior_scale:g} times the default standard deviations" * (
        fit.stated.prior_scale != 1
    )
    yield f"Priors were weakly informative{scaled}{f', apart from normal priors for {stated}' * bool(stated)}."
    if is_weighted:
        yield (
            f"Uncertainty came from {len(fit.posterior):,} draws of a Bayesian bootstrap of the {units}"
            f"{' within strata' * bool(roles.strata)} (Rubin, 1981), so that the intervals are design-based."
        )
    else:
        how = {
            "svi": "variational inference checked by importance sampling",
            "laplace": "a Laplace approximation checked by importance sampling",
            "mcmc": f"Markov chain Monte Carlo (R-hat at most {max(each.r_hat or 1 for each in checks):.2f})",
            "bootstrap": "a Bayesian bootstrap",
        }
        used = joined(dict.fromkeys(how.get(each.method, "variational inference") for each in checks))
        yield f"We took {len(fit.posterior):,} posterior draws by {used}."
        if widened := [name for each in checks for name in each.widened]:
            yield (
                f"The posterior for {phrases.names(widened, 6)} was scaled to the sandwich variance "
                "(MacKinnon and White, 1985)."
            )
    carried = (
        f", and a Bayesian bootstrap of the {units} (Rubin, 1981) carried the uncertainty about that "
        "distribution"
    )
    is_sample = question.average_over == "sample" or not fit.given or is_weighted
    over = " over the observed distribution of the covariates" * bool(fit.given)
    yield f"Effects were computed in each draw by the g-formula (Robins, 1986){over}{carried * (not is_sample)}."
    yield f"We report means of the draws, or medians for ratios and proportions, with equal-tailed {phrases.interval}s."

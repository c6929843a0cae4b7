"""The same analysis under other reasonable choices."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from chirho_mediation.api.resolve import resolve
from chirho_mediation.errors import MediationError, OptionError
from chirho_mediation.estimators.answer import fit_analysis, require, split_under
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.optional import OptionalTerm
from chirho_mediation.study.equation_options import NormalPrior
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import columns_of, quote, write_terms
from chirho_mediation.study.options.options import Options
from chirho_mediation.study.options.other_options import AnyOptions
from chirho_mediation.study.roles import Roles

SECOND_OPINION = "multiply robust"
_PRIOR_FACTORS = {"wider priors": 3.0, "narrower priors": 1 / 3}
_FIGURES = ("mean", "median", "sd", "lower", "upper")
# What the multiply robust estimator is told. It refuses those of them that it cannot honour.
_OF_ROLES = ("treatment", "mediators", "outcome", "covariates", "post_treatment", "cluster")
_OF_OPTIONS = (
    *("weights", "prevalence", "strata", "imputation", "auxiliary", "missing", "draws", "seed"),
    *("control", "treated", "shift", "outcome_level", "horizon", "scale", "standardize", "level"),
    *("at", "among", "subgroups", "disparity"),
)


def robustness(fit: Fit, options: AnyOptions) -> pd.DataFrame:
    require(fit.analysis, "robustness()")
    analyses: dict[str, Callable[[], Fit]] = {"as fitted": lambda: fit}
    for variant, changes in _variants(fit, options):
        analyses[variant] = partial(_refit, fit, options, changes)
    if fit.model.regressions:
        for variant, factor in _PRIOR_FACTORS.items():
            analyses[variant] = partial(fit_analysis, _with_scaled_priors(fit.analysis, factor))
    if isinstance(options, Options):
        analyses[SECOND_OPINION] = partial(_second_opinion, fit, options.bare())

    rows: list[dict[str, object]] = []
    for variant, fitted in analyses.items():
        try:
            other = fitted()
            effects = split_under(other, other.analysis.question)
        except MediationError as error:
            rows.append({"variant": variant, "error": str(error)})
            continue
        for effect in effects:
            row = {
                "variant": variant,
                "effect": str(effect.key),
                "rows": len(other.table),
                "error": effect.caveat,
            }
            figures = {} if effect.caveat else {name: getattr(effect, name) for name in _FIGURES}
            rows.append(row | figures)
    return pd.DataFrame(rows, columns=["variant", "effect", "rows", *_FIGURES, "error"])


def _refit(fit: Fit, options: AnyOptions, changes: Mapping[str, Any]) -> Fit:
    return fit_analysis(resolve(fit.study.as_read, options.changed(**changes), fit.analysis.program))


def _second_opinion(fit: Fit, options: Options) -> Fit:
    roles = fit.roles
    if fit.model.cluster_effects or roles.latent or roles.instrument or roles.front_door:
        raise OptionError(
            "the multiply robust estimator takes no cluster effects, latent, instrument or front door"
        )
    given = {name: getattr(options, name) for name in _OF_OPTIONS}
    given |= {name: getattr(roles, name) for name in _OF_ROLES}
    as_read = fit.study.as_read
    rows_used = as_read.take(np.isin(as_read.places, fit.table.places))
    return fit_analysis(resolve(rows_used, Options.checked(given | {"estimator": "multiply_robust"})))


def _variants(fit: Fit, options: AnyOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the name of each, and the options that it changes."""
    if fit.model.regressions and not fit.roles.total_only:
        yield from _other_interaction(fit, options)
    if any(note.code == "terms_added" for note in fit.notes) or _has_unproven_terms(fit):
        yield "straight lines", {"flexible": False}
    if options.missing == "drop" and len(fit.table) < fit.study.rows_read:
        yield "all rows", {"missing": "model"}
    elif fit.imputed:
        yield "complete rows", {"missing": "drop", "auxiliary": ()}


def _has_unproven_terms(fit: Fit) -> bool:
    """Whether the defaults average over more than treatment x mediator, which has variants of its own."""
    equations = (
        fit.model.regressions[plan.column].equation for plan in fit.analysis.equations if plan.flexible
    )
    return any(
        not _is_product(term, equation, fit.roles) for equation in equations for term in equation.optional
    )


def _other_interaction(fit: Fit, options: AnyOptions) -> Iterator[tuple[str, dict[str, Any]]]:
    roles = fit.roles
    outcome = fit.model.regressions[roles.outcome].equation
    terms = parse_formula(outcome.formula, roles.outcome, fit.table.resolve).terms
    products = write_terms(
        term
        for term in terms
        if len(term) > 1
        and roles.treatment in columns_of(*term)
        and set(roles.mediators) & set(columns_of(*term))
    )
    variant = "without interaction" if products else "with interaction"
    for name, equation in options.equations.items():
        if equation.formula and fit.table.resolve(name) == roles.outcome:
            read = [mediator for mediator in roles.mediators if mediator in outcome.parents]
            changed = products or [f"{quote(roles.treatment)} * {quote(mediator)}" for mediator in read]
            formula = f"{equation.formula} {'-' if products else '+'} ({' + '.join(changed)})"
            still_optional = {
                term.text: term.chance for term in outcome.optional if not _is_product(term, outcome, roles)
            }
            equations = options.equations | {name: equation.changed(formula=formula, optional=still_optional)}
            yield variant, {"equations": equations, "interaction": None}
            return
    if roles.treatment in outcome.parents:
        if any(_is_product(term, outcome, roles) for term in outcome.optional):
            yield "with interaction", {"interaction": True}
        yield variant, {"interaction": not products}


def _is_product(term: OptionalTerm, equation: FormulaEquation, roles: Roles) -> bool:
    read = term.columns(equation.design)
    return roles.treatment in read and not read.isdisjoint(roles.mediators)


def _with_scaled_priors(analysis: Analysis, factor: float) -> Analysis:
    """The priors play no part in the choice of terms, so that is not made again."""

    def scaled(priors: Mapping[str, NormalPrior]) -> dict[str, NormalPrior]:
        return {name: prior.changed(sd=prior.sd * factor) for name, prior in priors.items()}

    stated = replace(
        analysis.stated,
        prior_scale=analysis.stated.prior_scale * factor,
        priors={column: scaled(priors) for column, priors in analysis.stated.priors.items()},
    )
    plans = tuple(
        replace(plan, prior_scale=plan.prior_scale * factor, priors=scaled(plan.priors))
        for plan in analysis.equations
    )
    return replace(analysis, stated=stated, equations=plans)

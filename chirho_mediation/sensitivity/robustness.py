"""The same analysis under other reasonable choices."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from chirho_mediation.errors import MediationError, OptionError
from chirho_mediation.fitting import refit
from chirho_mediation.formula.parse import parse_formula
from chirho_mediation.formula.terms import columns_of, quote, write_terms
from chirho_mediation.inference.fit import Fit
from chirho_mediation.sensitivity.refit import split_under
from chirho_mediation.spec.contrast import with_question
from chirho_mediation.spec.options import Options, Question
from chirho_mediation.study import study_of


def robustness(fit: Fit, question: Question) -> pd.DataFrame:
    fit.need_every_equation("robustness")
    if not fit.model.regressions:
        raise OptionError("robustness varies equations and priors, so it cannot go with your own model")
    rows: list[dict[str, object]] = []
    for variant, options in [("as fitted", fit.options), *_variants(fit), ("multiply robust", None)]:
        try:
            other = (
                _second_opinion(fit, question.bare())
                if options is None
                else fit
                if options is fit.options
                else refit(fit, options)
            )
            found = split_under(other, question if options else other.options)
        except MediationError as error:
            rows.append({"variant": variant, "error": str(error)})
            continue
        for effect in found:
            figures = (
                {}
                if effect.caveat
                else {name: getattr(effect, name) for name in ("mean", "median", "sd", "lower", "upper")}
            )
            rows.append(
                {
                    "variant": variant,
                    "effect": str(effect.key),
                    "rows": len(other.table),
                    **figures,
                    "error": effect.caveat,
                }
            )
    return pd.DataFrame(
        rows, columns=["variant", "effect", "rows", "mean", "median", "sd", "lower", "upper", "error"]
    )


def _second_opinion(fit: Fit, question: Question) -> Fit:
    from chirho_mediation.multiply_robust.means import multiply_robust_fit  # scikit-learn is slow to load

    roles = fit.roles
    own = with_question(fit.options, question, fit.table)
    if fit.model.cluster_effects or roles.latent or roles.instrument or roles.front_door:
        raise OptionError(
            "the multiply robust estimator takes no cluster effects, latent, instrument or front door"
        )
    given = {
        name: getattr(own, name)
        for name in ("weights", "prevalence", "strata", "imputation", "auxiliary", "draws", "seed")
    }
    given |= {
        name: getattr(roles, name)
        for name in ("treatment", "mediators", "outcome", "covariates", "post_treatment", "cluster")
    }
    asked: tuple[str, ...] = (
        "control",
        "treated",
        "outcome_level",
        "horizon",
        "scale",
        "level",
        "at",
        "among",
        "subgroups",
    )
    asked += ("shift", "standardize", "disparity")
    options = Options.checked(
        given | {name: getattr(question, name) for name in asked} | {"estimator": "multiply_robust"}
    )
    return multiply_robust_fit(study_of(fit.rows.take(np.isin(fit.rows.places, fit.table.places)), options))


def _variants(fit: Fit) -> Iterator[tuple[str, Options]]:
    options, roles, outcome = fit.options, fit.roles, fit.model.equations[fit.roles.outcome]
    crossed = write_terms(
        term
        for term in parse_formula(outcome.formula, roles.outcome, fit.table.resolve).terms
        if len(term) > 1
        and roles.treatment in columns_of(*term)
        and set(roles.mediators) & set(columns_of(*term))
    )
    variant = "without interaction" if crossed else "with interaction"
    written = next(
        (n for n, e in options.equations.items() if fit.table.resolve(n) == roles.outcome and e.formula), None
    )
    if written:
        added = (
            f"{quote(roles.treatment)} * {quote(name)}" for name in roles.mediators if name in outcome.parents
        )
        formula = (
            f"{options.equations[written].formula} {'-' if crossed else '+'} ({' + '.join(crossed or added)})"
        )
        equations = options.equations | {
            written: options.equations[written].model_copy(update={"formula": formula})
        }
        yield variant, options.model_copy(update={"equations": equations, "interaction": None})
    elif roles.treatment in outcome.parents:
        yield variant, options.model_copy(update={"interaction": not crossed})
    if any(note.code == "terms_added" for note in fit.notes):
        yield "straight lines", options.model_copy(update={"flexible": False})
    if options.missing == "drop" and len(fit.table) < fit.rows_read:
        yield "all rows", options.model_copy(update={"missing": "model"})
    elif fit.imputed:
        yield "complete rows", options.model_copy(update={"missing": "drop", "auxiliary": ()})
    for variant, factor in (("wider priors", 3.0), ("narrower priors", 1 / 3)):
        stated = {
            column: {
                name: prior.model_copy(update={"sd": prior.sd * factor}) for name, prior in priors.items()
            }
            for column, priors in options.priors.items()
        }
        yield (
            variant,
            options.model_copy(update={"prior_scale": options.prior_scale * factor, "priors": stated}),
        )

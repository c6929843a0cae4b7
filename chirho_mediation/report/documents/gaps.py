"""What a report says of missing values: how many, how they were filled, and what follows if not at random."""

from collections.abc import Iterator, Sequence

from chirho_mediation.effects.keys import tipping_key
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.main_effects import headline
from chirho_mediation.report.phrases import Phrases, joined
from chirho_mediation.study.contrast import asks_for_first_level

MAX_LISTED_INCOMPLETE = 8  # columns with missing values that are named in one sentence


def gap_sentences(fit: Fit, phrases: Phrases) -> Iterator[str]:
    roles = fit.roles
    table = fit.table
    incomplete = [name for name in (*roles.columns, *roles.items) if table[name].gaps.any()]
    of_pool = [name for name in fit.filled_columns if name in roles.pooled]
    if not (incomplete or of_pool):
        return
    incomplete.sort(key=lambda name: -table[name].gaps.sum())
    counts = [
        f"{phrases.name(name)} ({table[name].gaps.sum():,}, {table[name].gaps.mean():.1%})"
        for name in incomplete[:MAX_LISTED_INCOMPLETE]
    ]
    if len(incomplete) > MAX_LISTED_INCOMPLETE:
        counts.append(f"{len(incomplete) - MAX_LISTED_INCOMPLETE:,} more of the variables")
    if of_pool:
        counts.append(f"{len(of_pool):,} of the mediators")
    rows = len(table) - table.observed(incomplete).sum()
    in_rows = "" if of_pool else f", in {rows:,} observations ({rows / len(table):.1%}) in all"
    yield f"Values were missing for {joined(counts)}{in_rows}. We assumed them to be missing at random (Rubin, 1976)."
    if fit.filled_columns:
        yield from _imputation(fit, phrases)
    yield from _not_imputed(fit, phrases, [name for name in incomplete if name not in fit.filled_columns])


def by_chained_equations(count: int) -> str:
    return (
        f"We created {count:,} imputed data sets by chained equations (White et al., 2011), analysed each, and "
        "pooled the results by Rubin's rules (Rubin, 1987)."
    )


def shift_method(fit: Fit, phrases: Phrases, name: str) -> str:
    column = fit.table[name]
    what = "values"
    if len(column.distinct) == 2:
        is_reversed = name == fit.roles.outcome and asks_for_first_level(column, phrases.answer.question)
        what = f"log odds of being {column.label(column.distinct[0 if is_reversed else 1])}"
    filling = (
        "" if name in fit.filled_columns or fit.study.imputation else "imputed it by chained equations, "
    )
    return (
        f"To gauge the assumption that {phrases.name(name)} was missing at random, we {filling}shifted its imputed "
        f"{what} and refitted the models, in a pattern-mixture analysis with a tipping point (Cro et al., 2020)."
    )


def tipping_sentences(fit: Fit, phrases: Phrases, name: str) -> Iterator[str]:
    """One for each main effect that is clear without a shift."""
    answer = phrases.answer
    # A tipping point's key names its column only if several are shifted.
    column_tag = f"in {name}" if len(answer.question.missing_shift) > 1 else ""
    gaps = f"the missing values of {phrases.name(name)}"
    unit = " in log odds" if len(fit.table[name].distinct) == 2 else ""
    for effect in reversed(headline(answer).values()):
        tipping = answer.effects.get(str(tipping_key(effect.key).tagged("missing_shift", column_tag)))
        if not tipping or not effect.is_clear:
            continue
        noun = phrases.tagged_noun(effect.key)
        if tipping.caveat:
            caveat = tipping.caveat.replace(" leaves the effect", f"{unit} left the {noun}")
            yield f"For {gaps}, {caveat}."
        else:
            yield (
                f"The interval of the {noun} would take in no effect if {gaps} were shifted by "
                f"{phrases.amount(tipping)}{unit}."
            )


def _imputation(fit: Fit, phrases: Phrases) -> Iterator[str]:
    roles = fit.roles
    if fit.study.imputation:
        yield "What those data sets left missing was imputed once in each, by chained equations (White et al., 2011)."
    else:
        yield by_chained_equations(fit.imputations)
    predictors = "the variables of the analysis, including the outcome"
    if roles.event and fit.model.regressions:
        predictors += " as its event indicator and Nelson-Aalen cumulative hazard"
    if roles.auxiliary:
        predictors += f", and on the auxiliary variables {phrases.names(roles.auxiliary)}"
    yield f"The imputation models drew on {predictors}."
    design = []
    groupings = [name for name in (roles.strata, roles.cluster) if name]
    if groupings:
        design.append(f"had random effects for {phrases.names(groupings)}")
    if roles.weights or fit.study.prevalence:
        design.append("were weighted as the analysis was")
    if design:
        yield f"They {joined(design)}."
    how = "Values were drawn by predictive mean matching within levels of the treatment, with curves and interactions"
    if fit.model.regressions and not roles.pooled:
        how += (
            " or, for continuous mediators and variables with nonlinear terms, by weighting candidate values for "
            "compatibility with the analysis models (Bartlett et al., 2015)"
        )
    yield f"{how}."


def _not_imputed(fit: Fit, phrases: Phrases, names: Sequence[str]) -> Iterator[str]:
    outcome = fit.roles.outcome
    if outcome in names and fit.is_cross_fitted:
        yield "Observations with an outcome were weighted by the inverse of their chance of having one."
    elif outcome in names:
        yield "Observations that lacked the outcome informed every part of the analysis except the outcome's model."
    others = [name for name in names if name != outcome]
    if others:
        yield f"Missing values of {phrases.names(others, MAX_LISTED_INCOMPLETE)} were integrated out of the likelihood."

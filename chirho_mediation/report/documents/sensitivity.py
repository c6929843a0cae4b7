"""A report's sensitivity analyses: their figures and tables, and what its results and methods say of them."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import pandas as pd

from chirho_mediation.checks.plain_model import Disagreement
from chirho_mediation.checks.sensitivity.e_values import LOG_RATIO_A_SD, e_values
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.keys import SPLIT, rho_tag
from chirho_mediation.report.documents.document import Paragraph
from chirho_mediation.report.documents.draft import Draft
from chirho_mediation.report.documents.gaps import shift_method, tipping_sentences
from chirho_mediation.report.documents.tables import effect_table
from chirho_mediation.report.files import spreadsheet_csv
from chirho_mediation.report.main_effects import MAIN_EFFECTS, main_effect
from chirho_mediation.report.numbers import plain
from chirho_mediation.report.phrases import Phrases, capital
from chirho_mediation.report.plots.canvas import Canvas
from chirho_mediation.report.plots.effects import sensitivity
from chirho_mediation.report.text import plain_model_sentence


class Further(NamedTuple):
    """What a report shows besides the answer. Each may fit the data again, and so is made elsewhere."""

    draw: Callable[..., Canvas]  # a plot, by its kind
    along_rho: Callable[[], Answer] | None
    robustness: Callable[[], pd.DataFrame] | None
    disagreement: Disagreement | None  # of the plain model


class Sentences(NamedTuple):
    results: list[str]
    methods: list[str]


def add_sensitivity(draft: Draft, further: Further) -> Sentences:
    sentences = Sentences([], [])
    answer = draft.phrases.answer
    if further.along_rho:
        answer = draft.attempt("The curve along rho", further.along_rho) or answer
    if further.disagreement:
        sentences.results.append(plain_model_sentence(draft.phrases, further.disagreement))
    draft.section("Sensitivity")
    _add_estimates(draft, answer)
    has_rho = _add_rho(draft.phrases, answer, sentences)
    _add_reliability(draft.phrases, sentences)
    _add_missing_shifts(draft, further, sentences)
    if not draft.fit.roles.total_only:
        _add_e_values(draft, has_rho, sentences)
    variants = draft.attempt("The robustness table", further.robustness) if further.robustness else None
    if variants is not None:
        draft.table("robustness", "The same analysis under other choices.", _main_rows(draft, variants))
        sentences.methods.append(
            "The supplement repeats the analysis under other reasonable choices of terms and priors."
        )
    return sentences


def _main_noun(phrases: Phrases) -> str:
    return phrases.tagged_noun(main_effect(phrases.answer).key)


def _add_estimates(draft: Draft, answer: Answer) -> None:
    """A whole curve along rho is a figure and a file, and the table has the rest."""
    phrases = draft.phrases
    varied = [effect for effect in answer.effects.values() if effect.key.is_sensitivity]
    if len(answer.question.rho) > 2:
        caption = "The estimates if something unmeasured moved both the mediator and the outcome."
        draft.figure("sensitivity", caption, partial(sensitivity, Phrases.of(draft.fit, answer)))
        along_rho = [effect for effect in varied if effect.key.tag("rho") not in (None, rho_tag("prior"))]
        draft.files["tables/rho_curve.csv"] = spreadsheet_csv(effect_table(phrases, along_rho))
        varied = [effect for effect in varied if effect not in along_rho]
    caption = "The estimates under other assumptions, and what would overturn them."
    draft.table("sensitivity", caption, effect_table(phrases, varied))
    draft.supplement += [
        Paragraph(capital(note.message)) for note in answer.notes if note.code == "rho_yardstick"
    ]


def _add_rho(phrases: Phrases, answer: Answer, sentences: Sentences) -> bool:
    """Also say whether there was such an analysis."""
    tipping = answer.effects.get(f"rho_at_zero{main_effect(phrases.answer).key.suffix}")
    if tipping is None:
        return False
    sentences.methods.append(
        "To gauge unmeasured confounding of the mediator and the outcome, we refitted the models with a "
        "correlation rho between their residuals (Imai et al., 2010)."
    )
    if not tipping.caveat:
        sentences.results.append(
            f"The {_main_noun(phrases)} would vanish if unmeasured confounding made the residuals of the mediator and "
            f"the outcome correlate at {phrases.amount(tipping)}."
        )
    return True


def _add_reliability(phrases: Phrases, sentences: Sentences) -> None:
    main = main_effect(phrases.answer).key
    for effect in phrases.answer.effects.values():
        if effect.key.tag("reliability") and effect.key.without("reliability") == main:
            subject = "We also refitted them" if sentences.methods else "We also refitted the models"
            sentences.methods.append(f"{subject} allowing for measurement error of a stated reliability.")
            sentences.results.append(
                f"Corrected for measurement error, the {_main_noun(phrases)} was {phrases.amount(effect)}."
            )


def _add_missing_shifts(draft: Draft, further: Further, sentences: Sentences) -> None:
    fit = draft.fit
    phrases = draft.phrases
    for number, name in enumerate(map(fit.table.resolve, phrases.answer.question.missing_shift), 1):
        caption = (
            f"The estimates if the missing values of {phrases.name(name)} were higher or lower than imputed."
        )
        draft.figure(f"missing_shift_{number}", caption, partial(further.draw, "missing_shift", column=name))
        sentences.methods.append(shift_method(fit, phrases, name))
        sentences.results.extend(tipping_sentences(fit, phrases, name))


def _add_e_values(draft: Draft, has_rho: bool, sentences: Sentences) -> None:
    phrases = draft.phrases
    key = str(main_effect(phrases.answer).key)
    table = draft.attempt("The E-values", partial(e_values, draft.fit, phrases.answer.question))
    if table is None or key not in table.index:
        return
    caption = (
        "E-values: the risk ratio with both mediator and outcome that a confounder needs to explain "
        "an estimate, or its interval, away."
    )
    is_converted = table["converted"].any()
    shown = (
        table.drop(columns=["approximate", "converted"]).rename(index=_titles(phrases, *SPLIT)).reset_index()
    )
    note = "Ratios were converted from standardised differences." if is_converted else ""
    draft.table("e_values", caption, shown, note)

    confounding = "that confounding" if has_rho else "unmeasured confounding of the mediator and the outcome"
    sentences.methods.append(
        f"We computed approximate E-values for {confounding} (Smith and VanderWeele, 2019)."
    )
    noun = _main_noun(phrases)
    if is_converted:
        sentences.methods.append(
            f"For those, an effect of d standard deviations of {phrases.name(phrases.roles.outcome)} was converted to "
            f"an approximate risk ratio, exp({LOG_RATIO_A_SD} d)."
        )
        noun += ", converted from a standardised difference to an approximate risk ratio,"
    elif not any(readout.is_probability for readout in phrases.answer.readouts):
        sentences.methods.append("For those, ratios of means were taken as risk ratios.")
    value, of_limit = table.loc[key, ["e_value", "e_value_interval"]]
    of_interval = f", and that of its interval {plain(of_limit)}" if of_limit > 1 else ""
    sentences.results.append(f"The E-value of the {noun} was {plain(value)}{of_interval}.")


def _main_rows(draft: Draft, variants: pd.DataFrame) -> pd.DataFrame:
    phrases = draft.phrases
    failed = variants[variants["effect"].isna()]
    for variant, error in zip(failed["variant"], failed["error"], strict=True):
        draft.absent[f"The variant '{variant}'"] = error
    titles = _titles(phrases, *MAIN_EFFECTS)
    variants = variants[variants["effect"].isin(titles) & variants["error"].isna()]
    estimate = variants["mean" if phrases.answer.question.scale == "difference" else "median"]
    table = variants.assign(
        effect=variants["effect"].map(titles), estimate=estimate, observations=variants["rows"].astype(int)
    )
    return table[["variant", "effect", "observations", "estimate", "lower", "upper"]]


def _titles(phrases: Phrases, *names: str) -> dict[str, str]:
    return {
        key: phrases.full_title(effect)
        for key, effect in phrases.answer.effects.items()
        if effect.key.name in names and effect.key.tag("readout") != "rmst"
    }

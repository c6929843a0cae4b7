"""The report of a mediation analysis."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd

from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.main_effects import headline
from chirho_mediation.results.numbers import plain
from chirho_mediation.results.phrases import Phrases, capital
from chirho_mediation.results.plots.catalogue import plot, with_curve
from chirho_mediation.results.report import estimands, methods
from chirho_mediation.results.report.document import Paragraph
from chirho_mediation.results.report.draft import Draft
from chirho_mediation.results.report.gaps import shift_method, tipping_sentences
from chirho_mediation.results.report.tables import effect_table
from chirho_mediation.results.wording import assumptions, notation_sentence
from chirho_mediation.sensitivity.e_values import LOG_RATIO_A_SD, e_values
from chirho_mediation.sensitivity.robustness import robustness
from chirho_mediation.spec.contrast import with_question
from chirho_mediation.spec.options import Options
from chirho_mediation.storage.files import spreadsheet_csv
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.keys import SPLIT, rho_tag
from chirho_mediation.worlds.paths import path_table


def write_report(fit: Fit, answer: Answer, folder: Path, refit: bool) -> Path:
    phrases, question, roles = Phrases.of(fit, answer), answer.question, fit.roles
    as_asked = replace(fit, options=with_question(fit.options, question, fit.table))
    draft, captions = Draft(phrases, fit, folder), _captions(fit, phrases)
    main = next(kind for kind in ("moderator", "curves", "dose", "diagram") if kind in captions)

    def add(*kinds: str) -> None:
        for kind in (kind for kind in kinds if kind in captions and kind != main):
            draft.figure(kind, captions[kind], partial(plot, fit, answer, kind, {}))

    draft.add_sample()
    add("overlap")
    draft.add_estimates(notation_sentence(phrases))
    caption = "Every path, with its coefficients and their product. The paths add up to the total effect."
    draft.table("paths", caption, draft.attempt("The table of paths", partial(path_table, fit, answer)))
    add("forest", "densities", "clusters", "curves", "time", "dose")
    draft.add_models()
    add("diagram")
    results, how = _add_sensitivity(draft, fit, refit)
    draft.add_checks()
    add("kaplan_meier")
    x, y = phrases.name(roles.treatment), phrases.name(roles.outcome)
    subject = (
        f"The disparity in {y} by {x}, and the role of"
        if question.disparity
        else f"The effect of {x} on {y}, through"
    )
    return draft.write(
        f"{subject} {phrases.mediators}",
        draft.picture(main, captions[main], partial(plot, fit, answer, main, {})),
        [
            estimands.of_mediation(phrases),
            methods.sample_and_models(as_asked, phrases),
            methods.estimation(as_asked, phrases),
            *[" ".join(how)] * bool(how),
        ],
        assumptions(fit, phrases),
        (*fit.notes, *(note for note in answer.notes if note.code != "rho_yardstick")),
        Options.model_validate(as_asked.options.model_dump()),
        " ".join(results),
    )


def _captions(fit: Fit, phrases: Phrases) -> dict[str, str]:
    """Those of the figures that suit this analysis."""
    answer, bands = phrases.answer, f"with {phrases.interval}s"
    moderator, treatment = phrases.moderator or answer.question.subgroups, phrases.name(fit.roles.treatment)
    noun = phrases.noun(headline(answer)[0]["tnie"].key)
    first = phrases.tags(tag for tag in headline(answer)[1] if tag.kind != "group")
    for_first = f", for {first}" * bool(first)  # the moderator's plot takes one contrast and readout
    along = (
        f"The {noun} along {phrases.name(str(moderator))}{for_first}, {bands}. The band is darker where it leaves "
        f"out {int(answer.question.scale != 'difference')}."
    )
    captions = {
        "diagram": (True, "The model that was fitted, and its estimates."),
        "forest": (True, f"Estimates {bands}."),
        "densities": (True, "The densities of the draws, shaded over their intervals."),
        "moderator": (
            moderator and fit.table.resolve(moderator) in fit.roles.covariates,
            along if answer.curves else f"Estimates by {phrases.name(str(moderator))}{for_first}, {bands}.",
        ),
        "curves": (
            answer.question.horizon,
            f"The curves in the three worlds that the estimates compare, {bands}.",
        ),
        "time": (answer.question.horizon, f"Estimates against time, {bands}."),
        "kaplan_meier": (
            answer.question.horizon,
            f"Fitted curves over the observed ones, unadjusted, by {treatment}.",
        ),
        "dose": (len(answer.contrasts) > 2, f"Estimates for each value of {treatment}, {bands}."),
        "clusters": (fit.model.cluster_effects, f"Each cluster's own effects, {bands}."),
        "overlap": (
            fit.roles.covariates and not (answer.contrasts[0].is_shift or answer.question.disparity),
            f"Propensity scores, by {treatment}.",
        ),
    }
    return {kind: caption for kind, (suits, caption) in captions.items() if suits}


def _add_sensitivity(draft: Draft, fit: Fit, refit: bool) -> tuple[list[str], list[str]]:
    """Return what the results say of these analyses, and what the methods do."""
    phrases, asked = draft.phrases, draft.phrases.answer
    answer = (
        draft.attempt("The curve along rho", partial(with_curve, fit, asked)) if refit else None
    ) or asked
    indirect, question, results, how = headline(asked)[0]["tnie"], answer.question, list[str](), list[str]()
    noun = phrases.noun(indirect.key) + f" ({phrases.tags(indirect.key.tags)})" * bool(indirect.key.tags)
    varied = [effect for effect in answer.effects.values() if effect.key.is_sensitivity]
    along_rho = [effect for effect in varied if effect.key.tag("rho") not in (None, rho_tag("prior"))]
    draft.section("Sensitivity")
    if len(question.rho) > 2:
        caption = "The estimates if something unmeasured moved both the mediator and the outcome."
        draft.figure("sensitivity", caption, partial(plot, fit, answer, "sensitivity", {}))
        draft.files["tables/rho_curve.csv"] = spreadsheet_csv(effect_table(phrases, along_rho))
    shown = [effect for effect in varied if effect not in along_rho or len(question.rho) <= 2]
    draft.table(
        "sensitivity",
        "The estimates under other assumptions, and what would overturn them.",
        effect_table(phrases, shown),
    )
    draft.supplement += [
        Paragraph(capital(note.message)) for note in answer.notes if note.code == "rho_yardstick"
    ]
    if tipping := answer.effects.get(f"rho_at_zero{indirect.key.suffix}"):
        how.append(
            "To gauge unmeasured confounding of the mediator and the outcome, we refitted the models with a "
            "correlation rho between their residuals (Imai et al., 2010)."
        )
        said = (
            f"The {noun} would vanish if unmeasured confounding made the residuals of the mediator and "
            "the outcome correlate at"
        )
        results += [] if tipping.caveat else [f"{said} {phrases.amount(tipping)}."]
    for effect in (
        e for e in varied if e.key.tag("reliability") and e.key.without("reliability") == indirect.key
    ):
        how.append("We also refitted them allowing for measurement error of a stated reliability.")
        results.append(f"Corrected for measurement error, the {noun} was {phrases.amount(effect)}.")
    for number, name in enumerate(map(fit.table.resolve, asked.question.missing_shift), 1):
        caption = (
            f"The estimates if the missing values of {phrases.name(name)} were higher or lower than imputed."
        )
        shifted = partial(plot, fit, asked, "missing_shift", {"column": name})
        draft.figure(f"missing_shift_{number}", caption, shifted)
        how.append(shift_method(fit, phrases, name))
        results += tipping_sentences(fit, phrases, name)
    table = draft.attempt("The E-values", partial(e_values, fit, asked.question))
    if table is not None and str(indirect.key) in table.index:
        caption = (
            "E-values: the risk ratio with both mediator and outcome that a confounder needs to explain "
            "an estimate, or its interval, away."
        )
        is_converted = table["converted"].any()
        note = "Ratios were converted from standardised differences." if is_converted else ""
        draft.table(
            "e_values",
            caption,
            table.drop(columns=["approximate", "converted"])
            .rename(index=_titles(phrases, *SPLIT))
            .reset_index(),
            note,
        )
        value, limit = table.loc[str(indirect.key), ["e_value", "e_value_interval"]]
        what = "that confounding" if tipping else "unmeasured confounding of the mediator and the outcome"
        how.append(f"We computed approximate E-values for {what} (Smith and VanderWeele, 2019).")
        if is_converted:
            how.append(
                f"For those, an effect of d standard deviations of {phrases.name(fit.roles.outcome)} was converted to "
                f"an approximate risk ratio, exp({LOG_RATIO_A_SD} d)."
            )
            noun += ", converted from a standardised difference to an approximate risk ratio,"
        elif not any(readout.is_probability for readout in asked.readouts):
            how.append("For those, ratios of means were taken as risk ratios.")
        of_interval = f", and that of its interval {plain(limit)}" if limit > 1 else ""
        results.append(f"The E-value of the {noun} was {plain(value)}{of_interval}.")
    if (
        refit
        and (variants := draft.attempt("The robustness table", partial(robustness, fit, asked.question)))
        is not None
    ):
        draft.table("robustness", "The same analysis under other choices.", _main_rows(draft, variants))
        how.append("The supplement repeats the analysis under other reasonable choices of terms and priors.")
    return results, how


def _main_rows(draft: Draft, variants: pd.DataFrame) -> pd.DataFrame:
    phrases = draft.phrases
    for variant, error in variants[variants["effect"].isna()][["variant", "error"]].to_numpy():
        draft.absent[f"The variant '{variant}'"] = error
    titles = _titles(phrases, "te", "pnde", "tnie")
    variants = variants[variants["effect"].isin(titles) & variants["error"].isna()]
    estimate = variants["mean" if phrases.answer.question.scale == "difference" else "median"]
    table = variants.assign(
        effect=variants["effect"].map(titles), estimate=estimate, observations=variants["rows"].astype(int)
    )
    return table[["variant", "effect", "observations", "estimate", "lower", "upper"]]


def _titles(phrases: Phrases, *names: str) -> dict[str, str]:
    effects = phrases.answer.effects
    return {
        key: phrases.full_title(e)
        for key, e in effects.items()
        if e.key.name in names and e.key.tag("readout") != "rmst"
    }

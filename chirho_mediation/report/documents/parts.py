"""The parts of a report, in their order."""

from functools import partial
from pathlib import Path

from chirho_mediation.effects.answer import Answer
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.assumptions import assumptions
from chirho_mediation.report.documents import estimands, methods
from chirho_mediation.report.documents.document import Code
from chirho_mediation.report.documents.draft import Draft
from chirho_mediation.report.documents.sensitivity import Further, add_sensitivity
from chirho_mediation.report.exports import paths_of
from chirho_mediation.report.main_effects import main_effect
from chirho_mediation.report.numbers import null_value
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.report.wording import notation_sentence


def write_report(fit: Fit, answer: Answer, folder: Path, config: str, further: Further) -> Path:
    """`config` is the YAML that repeats the analysis."""
    phrases = Phrases.of(fit, answer)
    identification = fit.analysis.identification
    draft = Draft(phrases, fit, folder)
    captions = _captions(fit, phrases)
    # The report has one figure, the first of these that suits the analysis. The others go in the supplement.
    main = next(kind for kind in ("moderator", "curves", "dose", "diagram", "forest") if kind in captions)

    def add_figures(*kinds: str) -> None:
        for kind in kinds:
            if kind in captions and kind != main:
                draft.figure(kind, captions[kind], partial(further.draw, kind))

    draft.add_sample()
    add_figures("overlap")
    draft.add_estimates("" if identification else notation_sentence(phrases))
    if not identification:
        caption = "Every path, with its coefficients and their product. The paths add up to the total effect."
        draft.table("paths", caption, draft.attempt("The table of paths", partial(paths_of, fit, answer)))
    add_figures("forest", "densities", "clusters", "curves", "time", "dose")
    if identification and identification.formula:
        draft.section("Identification")
        draft.supplement.append(Code(f"P({identification.of}) = {identification.formula}"))
    draft.add_models()
    add_figures("diagram")
    sensitivity = add_sensitivity(draft, further)
    draft.add_checks()
    add_figures("kaplan_meier")

    paragraphs = [
        estimands.of_total(phrases, identification) if identification else estimands.of_mediation(phrases),
        methods.sample_and_models(fit, phrases),
        methods.estimation(fit, phrases),
        " ".join(sensitivity.methods),
    ]
    return draft.write(
        _title(phrases),
        draft.picture(main, captions[main], partial(further.draw, main)),
        list(filter(None, paragraphs)),
        assumptions(fit, phrases),
        (*fit.notes, *(note for note in answer.notes if note.code != "rho_yardstick")),
        config,
        " ".join(sensitivity.results),
    )


def _title(phrases: Phrases) -> str:
    treatments = phrases.names([phrases.roles.treatment, *phrases.later])
    outcome = phrases.name(phrases.roles.outcome)
    if phrases.roles.total_only:
        return f"The effect of {treatments} on {outcome}"
    if phrases.answer.question.disparity:
        return f"The disparity in {outcome} by {treatments}, and the role of {phrases.mediators}"
    return f"The effect of {treatments} on {outcome}, through {phrases.mediators}"


def _captions(fit: Fit, phrases: Phrases) -> dict[str, str]:
    """Return the captions of the figures that suit this analysis, by kind."""
    answer = phrases.answer
    roles = fit.roles
    bands = f"with {phrases.interval}s"
    treatment = phrases.name(roles.treatment)
    captions = {"forest": f"Estimates {bands}."}
    if not roles.total_only:
        captions["diagram"] = "The model that was fitted, and its estimates."
        captions["densities"] = "The densities of the draws, shaded over their intervals."
        if fit.model.cluster_effects:
            captions["clusters"] = f"Each cluster's own effects, {bands}."
        if roles.covariates and not (answer.contrasts[0].is_shift or answer.question.disparity):
            captions["overlap"] = f"Propensity scores, by {treatment}."
    moderator = phrases.moderator or answer.question.subgroups
    if moderator and fit.table.resolve(moderator) in roles.covariates:
        captions["moderator"] = _moderator_caption(phrases, moderator)
    if answer.question.horizon:
        worlds = "two" if roles.total_only else "three"
        captions["curves"] = f"The curves in the {worlds} worlds that the estimates compare, {bands}."
        captions["time"] = f"Estimates against time, {bands}."
        captions["kaplan_meier"] = f"Fitted curves over the observed ones, unadjusted, by {treatment}."
    if len(answer.contrasts) > 2:
        captions["dose"] = f"Estimates for each value of {treatment}, {bands}."
    return captions


def _moderator_caption(phrases: Phrases, moderator: str) -> str:
    """Its plot takes the first contrast and readout."""
    answer = phrases.answer
    key = main_effect(answer).key
    first = phrases.tags(tag for tag in key.tags if tag.kind != "group")
    where = f"{phrases.name(moderator)}, for {first}" if first else phrases.name(moderator)
    if not answer.curves:
        return f"Estimates by {where}, with {phrases.interval}s."
    no_effect = null_value(is_ratio=answer.question.scale != "difference")
    return (
        f"The {phrases.noun(key)} along {where}, with {phrases.interval}s. The band is darker "
        f"where it leaves out {no_effect}."
    )

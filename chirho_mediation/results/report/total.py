"""The report of a total effect."""

from collections.abc import Sequence
from pathlib import Path

from chirho_mediation.graph.notation import write
from chirho_mediation.graph.verdicts import Verdict
from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.phrases import Phrases
from chirho_mediation.results.plots.effects import forest
from chirho_mediation.results.report import estimands, methods
from chirho_mediation.results.report.document import Code
from chirho_mediation.results.report.draft import Draft
from chirho_mediation.results.report.gaps import by_chained_equations
from chirho_mediation.spec.other_options import EffectOptions
from chirho_mediation.version import __version__


def write_report(
    asked: EffectOptions,
    phrases: Phrases,
    verdict: Verdict,
    fit: Fit | None,
    assumed: Sequence[str],
    folder: Path,
) -> Path:
    draft, roles = Draft(phrases, fit, folder), phrases.roles
    draft.add_sample()
    draft.add_estimates()
    if verdict.formula:
        draft.section("Identification")
        draft.supplement.append(Code(f"P({verdict.of}) = {write(verdict.formula)}"))
    if fit and not methods.is_reduced_form(fit, phrases):
        draft.add_models()
        draft.add_checks()
    imputations = max(effect.imputations for effect in phrases.answer.effects.values())
    gaps = ""
    if imputations > 1:
        gaps = f" We assumed gaps to be missing at random (Rubin, 1976). {by_chained_equations(imputations)}"
    by_counts = (
        f"The analysis included {len(phrases.table):,} observations.{gaps} We evaluated the identifying formula on "
        f"{asked.draws:,} posterior draws of the joint distribution of its variables. {methods.software(__version__)}"
    )
    return draft.write(
        f"The effect of {phrases.names([roles.treatment, *phrases.later])} on {phrases.name(roles.outcome)}",
        draft.picture("forest", f"Estimates with {phrases.interval}s.", lambda: forest(phrases)),
        [
            estimands.of_total(phrases, verdict),
            *(
                [methods.sample_and_models(fit, phrases), methods.estimation(fit, phrases)]
                if fit
                else [by_counts]
            ),
        ],
        assumed,
        phrases.answer.notes,
        asked,
    )

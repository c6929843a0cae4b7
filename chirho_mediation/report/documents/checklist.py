"""For the author: what the report covers of AGReMA's topics, and what only they can supply."""

from collections.abc import Mapping, Sequence

from chirho_mediation.report.documents.document import Block, Bullets, Document, Grid, Heading, Paragraph
from chirho_mediation.report.documents.references import cited_in

_YOURS = "To be completed: "
_TOPICS = (
    ("Title", f"{_YOURS}say that it is a mediation analysis."),
    ("Abstract", f"{_YOURS}the objectives, methods, results and conclusions."),
    ("Background and rationale", f"{_YOURS}why this mechanism, and the evidence for each of its steps."),
    ("Objectives", f"{_YOURS}what was hypothesised."),
    ("Study registration", f"{_YOURS}any protocol, and whether this analysis was planned."),
    (
        "Study design and source of data",
        f"{_YOURS}whether anything was randomised; the setting and the dates.",
    ),
    ("Participants", f"{_YOURS}eligibility, and the flow of people up to the data analysed."),
    ("Sample size", f"{_YOURS}how it was decided."),
    ("Effects of interest", "Report, Methods"),
    ("Assumed causal model", "The diagram"),
    ("Causal assumptions", "Report, Assumptions"),
    ("Measurement", f"{_YOURS}how, when and how blindly each variable was measured."),
    (
        "Measurement levels",
        f"{_YOURS}whether each was measured on people or on groups. Methods says how any clusters were analysed.",
    ),
    ("Statistical methods", "Report, Methods; supplement, Models"),
    ("Sensitivity analyses", "Report, Methods"),
    ("Ethical approval", f"{_YOURS}the committee, and consent."),
    ("Participants in the results", "Supplement, Sample"),
    ("Outcomes and estimates", "Report, Table 1; supplement, Estimates and Models"),
    ("Sensitivity parameters", "Report, Results; supplement, Sensitivity"),
    ("Limitations", f"{_YOURS}which assumptions are most in doubt."),
    ("Interpretation", f"{_YOURS}in the light of the size of the effects and of their uncertainty."),
    ("Implications", f"{_YOURS}for practice, policy and research."),
    ("Funding and role of sponsor", f"{_YOURS}the sources, and their part in the study."),
    ("Conflicts of interest", f"{_YOURS}those of every author."),
    (
        "Data and code",
        f"{_YOURS}where they can be had. The supplement has the options that repeat the analysis.",
    ),
)


def checklist(notes: Sequence[str], absent: Mapping[str, str], has_sensitivity: bool | None) -> Document:
    """`has_sensitivity` is None where there is no mediator, so that the guideline does not apply."""
    blocks: list[Block] = [
        Heading("Before you submit"),
        Bullets(notes) if notes else Paragraph("The analysis raised no notes."),
    ]
    if absent:
        blocks += [
            Heading("Left out of the report"),
            Bullets([f"{part}: {why}." for part, why in absent.items()]),
        ]
    if has_sensitivity is not None:
        rows = [
            (
                topic,
                where if has_sensitivity or not topic.startswith("Sensitivity") else f"{_YOURS}none was run.",
            )
            for topic, where in _TOPICS
        ]
        caption = "The topics of the AGReMA guideline (Lee et al., 2021), and where each is covered."
        blocks += [
            Heading("AGReMA"),
            Grid(caption, [("Topic", "Where"), *rows], (False, False), note=cited_in(caption)[0]),
        ]
    return Document("For the author", blocks)

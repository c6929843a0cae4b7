"""For the author: what the report covers of AGReMA's topics, and what only they can supply."""

from collections.abc import Mapping, Sequence

from chirho_mediation.report.documents.document import Block, Bullets, Document, Grid, Heading, Paragraph
from chirho_mediation.report.documents.references import cited_in

_TO_COMPLETE = "To be completed: "
_TOPICS = (
    ("Title", f"{_TO_COMPLETE}say that it is a mediation analysis."),
    ("Abstract", f"{_TO_COMPLETE}the objectives, methods, results and conclusions."),
    (
        "Background and rationale",
        f"{_TO_COMPLETE}why this mechanism, and the evidence for each of its steps.",
    ),
    ("Objectives", f"{_TO_COMPLETE}what was hypothesised."),
    ("Study registration", f"{_TO_COMPLETE}any protocol, and whether this analysis was planned."),
    (
        "Study design and source of data",
        f"{_TO_COMPLETE}whether anything was randomised; the setting and the dates.",
    ),
    ("Participants", f"{_TO_COMPLETE}eligibility, and the flow of people up to the data analysed."),
    ("Sample size", f"{_TO_COMPLETE}how it was decided."),
    ("Effects of interest", "Report, Methods"),
    ("Assumed causal model", "The diagram"),
    ("Causal assumptions", "Report, Assumptions"),
    ("Measurement", f"{_TO_COMPLETE}how, when and how blindly each variable was measured."),
    (
        "Measurement levels",
        f"{_TO_COMPLETE}whether each was measured on people or on groups. Methods says how any clusters were analysed.",
    ),
    ("Statistical methods", "Report, Methods; supplement, Models"),
    ("Sensitivity analyses", "Report, Methods"),
    ("Ethical approval", f"{_TO_COMPLETE}the committee, and consent."),
    ("Participants in the results", "Supplement, Sample"),
    ("Outcomes and estimates", "Report, Table 1; supplement, Estimates and Models"),
    ("Sensitivity parameters", "Report, Results; supplement, Sensitivity"),
    ("Limitations", f"{_TO_COMPLETE}which assumptions are most in doubt."),
    ("Interpretation", f"{_TO_COMPLETE}in the light of the size of the effects and of their uncertainty."),
    ("Implications", f"{_TO_COMPLETE}for practice, policy and research."),
    ("Funding and role of sponsor", f"{_TO_COMPLETE}the sources, and their part in the study."),
    ("Conflicts of interest", f"{_TO_COMPLETE}those of every author."),
    (
        "Data and code",
        f"{_TO_COMPLETE}where they can be had. The supplement has the options that repeat the analysis.",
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
        coverage = dict(_TOPICS)
        if not has_sensitivity:
            for topic in ("Sensitivity analyses", "Sensitivity parameters"):
                coverage[topic] = f"{_TO_COMPLETE}none was run."
        caption = "The topics of the AGReMA guideline (Lee et al., 2021), and where each is covered."
        blocks += [
            Heading("AGReMA"),
            Grid(caption, [("Topic", "Where"), *coverage.items()], (False, False), note=cited_in(caption)[0]),
        ]
    return Document("For the author", blocks)

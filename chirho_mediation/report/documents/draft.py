"""What every report has: one table and one figure, a supplement with numbered parts, and the files behind both."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd

from chirho_mediation.errors import MediationError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.report.documents.cautions import cautions
from chirho_mediation.report.documents.checklist import checklist
from chirho_mediation.report.documents.document import (
    Block,
    Bullets,
    Code,
    Document,
    Grid,
    Heading,
    Paragraph,
    Picture,
)
from chirho_mediation.report.documents.references import cited_in
from chirho_mediation.report.documents.tables import (
    csv,
    effect_table,
    is_numeric,
    latex,
    readable,
    sample_table,
)
from chirho_mediation.report.exports import coefficient_table, variance_components
from chirho_mediation.report.files import check_folder, write_folder
from chirho_mediation.report.finding import finding
from chirho_mediation.report.loadings import loadings
from chirho_mediation.report.main_effects import main_table, strata_of
from chirho_mediation.report.model_check import ModelCheck, check
from chirho_mediation.report.phrases import Phrases, with_commas
from chirho_mediation.report.plots import data
from chirho_mediation.report.plots.canvas import Canvas
from chirho_mediation.report.wording import equation_details, levels_sentence

DOCUMENTS = [
    f"{name}.{suffix}" for name in ("report", "supplement", "checklist") for suffix in ("html", "docx")
]
MAX_TABLE_ROWS = 500  # of a table in the supplement, besides the outcome's; its file has them all
_Part = TypeVar("_Part")


class Draft:
    def __init__(self, phrases: Phrases, fit: Fit, folder: Path) -> None:
        self.phrases = phrases
        self.fit = fit
        self.folder = folder
        self.digest = fit.digest()
        check_folder(folder, [*DOCUMENTS, "config.yaml"], self.digest)
        self.files: dict[str, bytes] = {}
        self.absent: dict[str, str] = {}  # the parts that are left out, each with the reason
        self.supplement: list[Block] = []
        self.checked = ModelCheck(())

    def attempt(self, name: str, make: Callable[[], _Part]) -> _Part | None:
        """A part that does not apply to this fit is left out, and the author is told why."""
        try:
            return make()
        except MediationError as error:
            self.absent[name] = str(error)
            return None

    def picture(self, name: str, caption: str, make: Callable[[], Canvas]) -> Picture | None:
        figure = self.attempt(f"The {name} plot", make)
        if figure is None:
            return None
        forms = figure.rendered_alike("svg", "pdf", "png")
        self.files |= {f"figures/{name}.{suffix}": content for suffix, content in forms.items()}
        return Picture(caption, forms["svg"], forms["png"])

    def section(self, title: str) -> None:
        # A section that stayed empty loses its heading.
        if self.supplement and isinstance(self.supplement[-1], Heading):
            self.supplement.pop()
        self.supplement.append(Heading(title))

    def figure(self, name: str, caption: str, make: Callable[[], Canvas]) -> None:
        picture = self.picture(name, f"Figure S{self._next(Picture)}. {caption}", make)
        if picture:
            self.supplement.append(picture)

    def table(self, name: str, caption: str, table: pd.DataFrame | None, note: str = "") -> None:
        if table is None or not len(table):
            return
        self.files |= {
            f"tables/{name}.csv": csv(table),
            f"tables/{name}.tex": latex(readable(table), is_numeric(table)),
        }
        # The outcome's equation comes last, but must not be the one that is cut off.
        is_of_outcome = table.iloc[:, 0] == self.phrases.roles.outcome
        shown = table[is_of_outcome | (np.arange(len(table)) < MAX_TABLE_ROWS)]
        if len(shown) < len(table):
            note += f" These are {len(shown):,} of {len(table):,} rows; tables/{name}.csv has them all."
        self.supplement.append(
            Grid(
                f"Table S{self._next(Grid)}. {caption}",
                readable(shown),
                is_numeric(table),
                note=note.strip(),
            )
        )

    def _next(self, kind: type) -> int:
        return 1 + sum(isinstance(block, kind) for block in self.supplement)

    def add_sample(self) -> None:
        fit = self.fit
        labels = self.phrases.name
        self.section("Sample")
        if not fit.reduced_form:
            notes = []
            if fit.study.is_weighted:
                notes.append("Means, standard deviations and percentages are weighted, and counts are not.")
            if fit.study.imputation:
                notes.append("Figures are averaged over the imputations.")
            self.table("sample", "The observations analysed.", sample_table(fit, labels), " ".join(notes))
        if any(fit.study.gaps.values()):
            self.figure("missingness", "Patterns of missing values.", lambda: data.missingness(fit, labels))

    def add_estimates(self, notation: str = "") -> None:
        answer = self.phrases.answer
        effects = [effect for effect in answer.effects.values() if not effect.key.is_sensitivity]
        self.section("Estimates")
        caption = f"All estimates, with {self.phrases.interval}s. Probabilities are fractions here."
        self.table(
            "effects", caption, effect_table(self.phrases, [*effects, *answer.means.values()]), notation
        )

    def add_models(self) -> None:
        fit = self.fit
        if not fit.has_equations:
            return
        self.section("Models")
        self._add_equations()
        self._add_variable_names()
        level = self.phrases.answer.question.level
        caption = "Coefficients, in the variables' own units and through each equation's link."
        coefficients = self.attempt("The coefficients", lambda: coefficient_table(fit, level))
        self.table(
            "coefficients", caption, coefficients, levels_sentence(fit, self.phrases, fit.model.equations)
        )
        if fit.roles.items and fit.model.regressions:
            self.table("loadings", "How the items measure the latent variables.", loadings(fit, level))
        if fit.model.cluster_effects:
            caption = "How intercepts and slopes vary between clusters."
            self.table("variance_components", caption, variance_components(fit, level))

    def _add_equations(self) -> None:
        fit = self.fit
        rows = []
        for name, equation in fit.model.equations.items():
            distribution = f"{equation.family_name}, {equation.link} link{equation_details(fit, equation)}"
            rows.append((name, equation.formula, distribution))
        table = pd.DataFrame(rows, columns=["variable", "formula", "distribution"])
        self.table("equations", "The equations.", table)
        for note in fit.notes:
            if note.code == "terms_added":
                self.supplement.append(Paragraph(note.finding))
            if note.fix:
                self.supplement.append(Code(note.fix))

    def _add_variable_names(self) -> None:
        """The equations use the columns' names, so list those that have a label or a unit elsewhere."""
        labels = self.phrases.name
        rows = [(name, labels.axis(name)) for name in self.fit.table.columns if labels.axis(name) != name]
        table = pd.DataFrame(rows, columns=["name", "variable"])
        self.table("variables", "The variables' names in the data.", table)

    def add_checks(self) -> None:
        fit = self.fit
        self.section("Checks")
        checked = self.attempt("The model checks", lambda: check(fit)) if fit.has_equations else None
        if checked:
            self.checked = checked
            header, *rows = checked.counts()
            self.table(
                "checks",
                "Residual tests and posterior predictive checks.",
                pd.DataFrame(rows, columns=header),
            )
            caption = "Observed values beside those that each model generates."
            self.figure("predictive", caption, lambda: data.predictive(fit, self.phrases.name))

    def write(
        self,
        title: str,
        figure: Picture | None,
        methods: Sequence[str],
        assumptions: Sequence[str],
        notes: Sequence[Note],
        config: str,
        sensitivity: str,
    ) -> Path:
        """`config` is the YAML that repeats the analysis, and `sensitivity` sums up those analyses."""
        self._add_reproducibility(config)
        report: list[Block] = [
            Heading("Results"),
            *self._results(figure, notes, sensitivity),
            Heading("Methods"),
            *map(Paragraph, methods),
            Heading("Assumptions"),
            Paragraph("The estimates rest on these assumptions, which the data cannot confirm."),
            Bullets(assumptions),
            Heading("References"),
            *map(Paragraph, cited_in(" ".join(methods))),
        ]
        documents = {
            "report": Document(title, report),
            "supplement": Document(f"Supplement. {title}", self.supplement),
            "checklist": self._checklist(notes, sensitivity),
        }
        files = self.files | {"config.yaml": config.encode()}
        for name, document in documents.items():
            files[f"{name}.html"] = document.html()
            files[f"{name}.docx"] = document.word()
        write_folder(self.folder, files, self.digest)
        return self.folder / "report.html"

    def _add_reproducibility(self, config: str) -> None:
        phrases = self.phrases
        command = "effect config.yaml --report FOLDER" if phrases.roles.total_only else "report config.yaml"
        versions = ", ".join(f"{name} {version}" for name, version in self.fit.versions.items())
        self.section("Reproducibility")
        self.supplement += [
            Paragraph(
                "With these options as config.yaml beside the data, the command chirho-mediation "
                f"{command} repeats the analysis."
            ),
            Code(config),
            Paragraph(f"{versions}. SHA-256 of the columns analysed: {phrases.table.digest()}"),
        ]

    def _results(self, figure: Picture | None, notes: Sequence[Note], sensitivity: str) -> list[Block]:
        blocks: list[Block] = [Paragraph(finding(self.phrases)), self._main_table()]
        if figure:
            blocks.append(figure._replace(caption=f"Figure 1. {figure.caption}"))
        caveats = " ".join(filter(None, [sensitivity, *cautions(self.phrases, notes, self.checked)]))
        if caveats:
            blocks.append(Paragraph(caveats))
        return blocks

    def _checklist(self, notes: Sequence[Note], sensitivity: str) -> Document:
        messages = [note.message for note in notes]
        messages += [test.message for test in self.checked.findings if test.fails]
        has_sensitivity = None if self.phrases.roles.total_only else bool(sensitivity)
        return checklist(list(dict.fromkeys(messages)), self.absent, has_sensitivity)

    def _main_table(self) -> Grid:
        phrases = self.phrases
        rows = main_table(phrases)
        cells = [[row.title, *row.cells] for row in rows]
        # All columns but the titles are aligned to the right.
        right = [position > 0 for position in range(len(cells[0]))]
        self.files |= {
            "tables/main.csv": csv(pd.DataFrame(cells[1:], columns=cells[0])),
            "tables/main.tex": latex(cells, right),
        }
        readouts = dict.fromkeys(
            phrases.readout(stratum.effects[0].key) for stratum in strata_of(phrases.answer)
        )
        opening = "Disparity by" if phrases.answer.question.disparity else "Effects of"
        subject = with_commas(phrases.contrast(*phrases.answer.contrasts), phrases.people)
        caption = f"Table 1. {opening} {subject}: {phrases.scale(list(readouts))}."
        note = "The supplement has all estimates."
        has_column_per_effect = len(rows[0].cells) > 2
        if has_column_per_effect:
            note = f"Brackets hold {phrases.interval}s. {note}"
        headers = [number for number, row in enumerate(rows) if row.is_header]
        return Grid(caption, cells, right, headers, note)

"""What `effect` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from chirho_mediation.checks.overlap import propensity
from chirho_mediation.errors import OptionError
from chirho_mediation.graph.notation import write
from chirho_mediation.graph.verdicts import Verdict
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.paths import user_path
from chirho_mediation.results.design import rows_phrase
from chirho_mediation.results.estimates import Estimates, figures_of, frame_of
from chirho_mediation.results.model_check import ModelCheck, check
from chirho_mediation.results.orientation import oriented
from chirho_mediation.results.phrases import Phrases
from chirho_mediation.results.text import Text, brief, bullets, effects_grid, fit_sections, paragraph
from chirho_mediation.results.wording import adjusted_for, contrast_sentence, data_assumptions
from chirho_mediation.sensitivity.front_door import front_door_curve
from chirho_mediation.spec.contrast import Arms
from chirho_mediation.spec.other_options import EffectOptions
from chirho_mediation.worlds.summary import Effect


@dataclass(frozen=True, eq=False, repr=False)
class TotalEffect(Estimates):
    """The posterior total effect, and the effect on the treated. Immutable; print it for a summary."""

    _asked: EffectOptions
    _phrases: Phrases
    _verdict: Verdict
    _rows_read: int
    _fit: Fit | None = None
    _assumed: tuple[str, ...] = ()  # in place of the usual

    def __post_init__(self) -> None:
        if self._fit:
            object.__setattr__(self, "_fit", oriented(self._fit, self._phrases.answer.question))

    @property
    def _effects(self) -> Mapping[str, Effect]:
        return self._phrases.answer.effects

    @property
    def _arms(self) -> Arms | None:
        is_one = not (self._phrases.later or self._phrases.roles.instrument)
        return self._phrases.answer.contrasts[0] if is_one else None

    @property
    def notes(self) -> tuple[Note, ...]:
        """What a reader should know about the data and the fit."""
        return self._phrases.answer.notes

    @property
    def means(self) -> pd.DataFrame:
        """The outcome's mean, or its risk, under control and under treatment. An instrument gives neither."""
        return frame_of(self._phrases.answer.means, "world")

    def with_notes(self, notes: Sequence[Note]) -> "TotalEffect":
        answer = replace(self._phrases.answer, notes=(*self.notes, *notes))
        return replace(self, _phrases=replace(self._phrases, answer=answer))

    def report(self, folder: str | PathLike[str]) -> Path:
        """Write the report, its supplement and a checklist, as HTML and Word, and return the path of `report.html`."""
        from chirho_mediation.results.report.total import write_report

        return write_report(
            self._asked, self._phrases, self._verdict, self._fit, self._assumptions, user_path(folder)
        )

    def overlap(self) -> pd.DataFrame:
        """Each row's arm and propensity score, and whether its effect is an extrapolation."""
        if self._fit is None or self._arms is None:
            raise OptionError(
                f"a propensity score goes with one treatment and regressions, not the {self._verdict.strategy}"
            )
        return propensity(self._fit, self._arms)

    def check(self) -> ModelCheck:
        """Test each equation's residuals, and compare the data with data that the equations generate."""
        if self._fit is None:
            raise OptionError("the general formula has no equations to check")
        return check(self._fit)

    def front_door_sensitivity(
        self, arrows: Sequence[float] = (0, 0.1, 0.2, 0.3, 0.4, 0.5), correlation: float = 0.7
    ) -> pd.DataFrame:
        """The total effect if the hidden confounder also moved the mediator.

        Each of `arrows` is the confounder's correlation with the mediator, given the treatment. `correlation` is its
        correlation with the treatment, which the data cannot tell.
        """
        if self._verdict.strategy != "front door" or self._fit is None or self._arms is None:
            raise OptionError(f"this effect was estimated by {self._verdict.strategy}, not by the front door")
        return front_door_curve(self._fit, self._arms, arrows, correlation, self._asked.level)

    def to_dict(self) -> dict[str, Any]:
        verdict, posterior = self._verdict, self._fit and self._fit.posterior
        return {
            "rows": self._fit.row_counts
            if self._fit
            else {"read": self._rows_read, "used": len(self._phrases.table)},
            "identification": {
                "strategy": verdict.strategy,
                "formula": verdict.formula and write(verdict.formula),
                "adjust": list(self._fit.roles.covariates if self._fit else ()),
            },
            "level": self._asked.level,
            "effects": figures_of(self._effects),
            "means": figures_of(self._phrases.answer.means),
            "inference": {
                "method": posterior.method if posterior else "exact",
                "device": posterior.fitted_on if posterior else "cpu",
            },
            "notes": [asdict(note) for note in self.notes],
        }

    def details(self) -> str:
        """Every effect with its definition, the identifying formula, the equations and the assumptions."""
        verdict, fit, answer = self._verdict, self._fit, self._phrases.answer
        formula = (
            [paragraph(f"P({verdict.of}) = {write(verdict.formula)}", "  ", "    ")]
            if verdict.formula
            else []
        )
        reduced = " The equations below only serve to form its ratio, and are not causal."
        rows = f"Rows: {len(self._phrases.table):,} used of {self._rows_read:,} read"
        parts = [
            paragraph(contrast_sentence(self._phrases)),
            effects_grid([*answer.effects.values(), *answer.means.values()], self._asked.level),
            "\n".join([paragraph(self._how + reduced * bool(self._phrases.roles.instrument)), *formula]),
            *(fit_sections(fit, self._phrases) if fit else [rows]),
            bullets("Assumed", self._assumptions),
            bullets("Notes", [note.message for note in self.notes]),
        ]
        return Text("\n\n".join(part for part in parts if part))

    @property
    def _how(self) -> str:
        named = self._phrases.roles.covariates
        read = adjusted_for(self._fit) if self._fit and not self._phrases.roles.instrument else named
        covariates = self._phrases.names([name for name in named if name in read], 12)
        return (
            f"By {self._verdict.strategy}: {self._verdict.reason}."
            + f" Adjusted for {covariates}." * bool(covariates)
        )

    @property
    def _assumptions(self) -> list[str]:
        usual = (
            "The causal graph is right."
            if self._verdict.formula
            else "Given the covariates, nothing confounds the treatment and the outcome."
        )
        return [
            *(self._assumed or [usual]),
            *(data_assumptions(self._fit, self._phrases) if self._fit else []),
        ]

    def __repr__(self) -> str:
        rows = f"From {len(self._phrases.table):,} rows{rows_phrase(self._fit) if self._fit else ''}."
        return brief(self._phrases, [paragraph(f"{rows} {self._how}")], self.notes)

"""What `effect` returns."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pandas as pd

from chirho_mediation.checks.overlap import propensity
from chirho_mediation.errors import OptionError, listing
from chirho_mediation.graph.notation import write
from chirho_mediation.graph.verdicts import Verdict
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.results.estimates import Estimates
from chirho_mediation.results.model_check import ModelCheck, check
from chirho_mediation.results.text import bullets, effects_grid, fit_sections, paragraph
from chirho_mediation.results.wording import data_assumptions
from chirho_mediation.sensitivity.front_door import front_door_curve
from chirho_mediation.spec.contrast import Arms
from chirho_mediation.worlds.summary import Effect


@dataclass(frozen=True, eq=False, repr=False)
class TotalEffect(Estimates):
    """The posterior total effect, and the effect on the treated. Immutable; print it for a summary."""

    _heading: str
    _found: Mapping[str, Effect]
    _level: float
    _verdict: Verdict
    _rows: tuple[int, int]
    notes: tuple[Note, ...]
    _fit: Fit | None = None
    _arms: Arms | None = None
    _assumed: tuple[str, ...] = ()  # in place of the usual

    @property
    def _effects(self) -> Mapping[str, Effect]:
        return self._found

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
        return front_door_curve(self._fit, self._arms, arrows, correlation, self._level)

    def to_dict(self) -> dict[str, Any]:
        verdict, posterior = self._verdict, self._fit and self._fit.posterior
        return {
            "rows": self._fit.row_counts
            if self._fit
            else dict(zip(("read", "used"), self._rows, strict=True)),
            "identification": {
                "strategy": verdict.strategy,
                "formula": verdict.formula and write(verdict.formula),
                "adjust": list(self._fit.roles.covariates if self._fit else ()),
            },
            "level": self._level,
            "effects": self._figures(),
            "inference": {
                "method": posterior.method if posterior else "exact",
                "device": posterior.fitted_on if posterior else "cpu",
            },
            "notes": [asdict(note) for note in self.notes],
        }

    def __repr__(self) -> str:
        verdict, fit = self._verdict, self._fit
        how = f"By {verdict.strategy}: {verdict.reason}."
        if fit and fit.roles.covariates:
            how += f" Adjusted for {listing(fit.roles.covariates)}."
        assumed = list(self._assumed) or [
            "The graph is right."
            if verdict.formula
            else "Given the covariates, nothing confounds the treatment and the outcome."
        ]
        parts = [
            paragraph(self._heading),
            effects_grid(self._found.values(), self._level),
            paragraph(how)
            + (
                "\n" + paragraph(f"P({verdict.of}) = {write(verdict.formula)}", "  ", "    ")
                if verdict.formula
                else ""
            ),
            *(fit_sections(fit) if fit else [f"Rows: {self._rows[1]:,} used of {self._rows[0]:,} read"]),
            bullets("Assumed", assumed + (data_assumptions(fit) if fit else [])),
            bullets("Notes", [note.message for note in self.notes]),
        ]
        return "\n\n".join(part for part in parts if part)

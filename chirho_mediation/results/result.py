"""What `mediate` returns."""

import json
from dataclasses import asdict, dataclass
from html import escape
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.results.files import RESULT_FILES, spreadsheet_csv, write_folder
from chirho_mediation.results.storage import load_fit, packed, save_fit
from chirho_mediation.results.text import summary
from chirho_mediation.results.wording import assumptions
from chirho_mediation.spec.options import Options, Question
from chirho_mediation.worlds.answer import Answer, answer

FIGURES = ("mean", "median", "sd", "lower", "upper", "mcse")


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """Posterior effects, with the fit that they came from. Immutable; print it for a summary."""

    _fit: Fit
    _answer: Answer

    @property
    def effects(self) -> pd.DataFrame:
        """A row for each effect: mean, median, sd, lower, upper, mcse, and whether it is `meaningful`."""
        frame = pd.DataFrame.from_dict(self._figures(), orient="index").rename_axis("effect")
        return frame.astype(dict.fromkeys(FIGURES, float))

    @property
    def draws(self) -> pd.DataFrame:
        """A row for each posterior draw, and a column for each effect."""
        return pd.DataFrame({key: effect.draws for key, effect in self._answer.effects.items()}).rename_axis(
            "draw"
        )

    @property
    def notes(self) -> tuple[Note, ...]:
        """What a reader should know about the data and the fit."""
        return (*self._fit.notes, *self._answer.notes)

    def query(self, **options: Any) -> "Result":
        """Ask another question of the same fit. Options that are not given keep their values."""
        for name in options.keys() & Options.model_fields.keys() - Question.model_fields.keys():
            raise OptionError(f"{name!r} changes the fit, so query cannot take it; call mediate again")
        asked = self._answer.question.model_dump()
        return Result(self._fit, answer(self._fit, Question.checked(asked | options)))

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to one file, or to `fit.safetensors` if `path` is a folder. `load` opens it.

        The file holds the rows of the model's columns, so it is as confidential as the data.
        """
        save_fit(self._fit, self._answer, Path(path).expanduser())

    def write(self, folder: str | PathLike[str]) -> None:
        """Write the saved fit, the summary, the JSON, and the effects and their draws as CSV."""
        contents = (
            packed(self._fit, self._answer),
            f"{self}\n".encode(),
            json.dumps(self.to_dict(), indent=2, allow_nan=False).encode(),
            spreadsheet_csv(self.effects.reset_index()),
            spreadsheet_csv(self.draws),
        )
        write_folder(Path(folder).expanduser(), dict(zip(RESULT_FILES, contents, strict=True)))

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON values. A figure that does not exist is None."""
        fit, question, arms = self._fit, self._answer.question, self._answer.arms
        label = fit.table[fit.roles.treatment].label
        return {
            "treatment": {
                "column": fit.roles.treatment,
                "control": label(arms.control),
                "treated": label(arms.treated),
            },
            "mediators": list(fit.roles.mediators),
            "outcome": {
                "column": fit.roles.outcome,
                "effects_on": [r.description for r in self._answer.readouts],
            },
            "covariates": list(fit.roles.covariates),
            "rows": {"read": fit.rows_read, "used": len(fit.table)},
            "columns": {
                name: {"type": column.kind, "levels": list(column.levels), "missing": fit.gaps[name]}
                for name, column in fit.table.columns.items()
            },
            "equations": {
                name: {"formula": form.formula, "family": form.family.name, "link": form.family.link}
                for name, form in fit.model.forms.items()
            },
            "average_over": question.average_over,
            "level": question.level,
            "effects": self._figures(),
            "inference": {
                "method": fit.posterior.method,
                "device": fit.posterior.fitted_on,
                "draws": len(fit.posterior),
                "seed": fit.options.seed,
                "checks": [{**check, "columns": list(check["columns"])} for check in fit.posterior.checks],
            },
            "versions": dict(fit.versions),
            "assumptions": assumptions(fit),
            "notes": [asdict(note) for note in self.notes],
        }

    def _figures(self) -> dict[str, dict[str, Any]]:
        return {
            key: {
                **{figure: getattr(effect, figure) for figure in FIGURES},
                "meaningful": effect.caveat is None,
            }
            for key, effect in self._answer.effects.items()
        }

    def __repr__(self) -> str:
        return summary(self._fit, self._answer)

    def _repr_html_(self) -> str:
        return f'<pre class="tex2jax_ignore mathjax_ignore">{escape(repr(self))}</pre>'


def load(path: str | PathLike[str]) -> Result:
    """Open what `Result.save` or `--out` wrote. It needs no other file, and answers queries on the CPU."""
    return Result(*load_fit(Path(path).expanduser()))

"""What `mediate` returns."""

from copy import deepcopy
from dataclasses import asdict, dataclass
from html import escape
from typing import Any

import pandas as pd

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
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
        asked = self._answer.question.model_dump(include=set(Question.model_fields))
        return Result(self._fit, answer(self._fit, Question.checked(asked | options)))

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
                "device": str(fit.device),
                "draws": len(fit.posterior),
                "seed": fit.options.seed,
                "checks": deepcopy(list(fit.posterior.checks)),
            },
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

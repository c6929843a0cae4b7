"""What `mediate` returns."""

import json
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from torch import Tensor

from chirho_mediation.checks.baron_kenny import baron_kenny
from chirho_mediation.checks.overlap import overlap_notes, overlap_table
from chirho_mediation.checks.pointwise import compare_fits
from chirho_mediation.errors import OptionError
from chirho_mediation.fitting import with_plain_posterior
from chirho_mediation.inference.fit import MEANS, Fit
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.paths import user_path
from chirho_mediation.results.estimates import Estimates, figures_of, frame_of
from chirho_mediation.results.exports import coefficient_table, to_arviz, variance_components
from chirho_mediation.results.loadings import loadings
from chirho_mediation.results.model_check import ModelCheck, check
from chirho_mediation.results.orientation import oriented
from chirho_mediation.results.phrases import Phrases
from chirho_mediation.results.text import details, summary
from chirho_mediation.results.wording import assumptions
from chirho_mediation.sensitivity.ask import ask, fit_for
from chirho_mediation.sensitivity.e_values import e_values
from chirho_mediation.sensitivity.robustness import robustness
from chirho_mediation.spec.checked import listed
from chirho_mediation.spec.contrast import reference_value
from chirho_mediation.spec.labels import check_labels
from chirho_mediation.spec.options import Options, Question
from chirho_mediation.storage.files import (
    FIT_FILE,
    MANIFEST,
    RESULT_FILES,
    holds_result_files,
    spreadsheet_csv,
    write_folder,
)
from chirho_mediation.storage.fits import load_fit, packed, save_fit
from chirho_mediation.worlds.answer import Answer, curves_of
from chirho_mediation.worlds.by_cluster import effects_by_cluster
from chirho_mediation.worlds.individual import individual_effects
from chirho_mediation.worlds.paths import path_table
from chirho_mediation.worlds.shares import inclusion
from chirho_mediation.worlds.summary import Effect

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Result(Estimates):
    """Posterior effects, with the fit that they came from. Immutable; print it for a summary."""

    _fit: Fit
    _answer: Answer

    def __post_init__(self) -> None:
        object.__setattr__(self, "_fit", oriented(self._fit, self._answer.question))

    @property
    def _effects(self) -> Mapping[str, Effect]:
        return self._answer.effects

    @property
    def notes(self) -> tuple[Note, ...]:
        """What a reader should know about the data and the fit."""
        return (*self._fit.notes, *self._answer.notes)

    @property
    def means(self) -> pd.DataFrame:
        """The outcome's mean, or its risk, in the three worlds that the effects compare."""
        return frame_of(self._answer.means, "world")

    def details(self) -> str:
        """Every effect with its definition, the columns, the equations, the fit's check and the assumptions."""
        return details(self._fit, self._answer)

    @property
    def model(self) -> StructuralModel:
        """A copy of the structural model, a `PyroModule` that ChiRho's handlers apply to."""
        self._fit.need_equations("model")
        return deepcopy(self._fit.model)

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Posterior draws for the parameter sites of `model`, each [draws, 1, size], ready for `pyro.condition`."""
        self._fit.need_equations("parameters")
        return {
            site: draws[:, None].clone() for site, draws in self._fit.posterior.draws.items() if site != MEANS
        }

    @property
    def data(self) -> dict[str, Tensor]:
        """The treatment and covariates as `model` takes them, each [rows], with gaps filled by one imputation."""
        roles = self._fit.roles
        return self._fit.values((roles.treatment, *self._fit.given), np.arange(len(self._fit.table)))

    def query(self, **options: Any) -> "Result":
        """Ask another question of the same fit. Options that are not given keep their values.

        Default equations are refitted if it names a new group, so that the group gets paths of its own.
        """
        for name in options.keys() & Options.model_fields.keys() - Question.model_fields.keys():
            raise OptionError(f"{name!r} changes the fit, so query cannot take it; call mediate again")
        asked = self._answer.question.model_dump()
        for given, cleared in (
            ("shift", "control"),
            ("shift", "treated"),
            ("control", "shift"),
            ("treated", "shift"),
        ):
            asked |= {} if options.get(given) is None else {cleared: None}
        if options.get("moderator", asked["moderator"]) != asked["moderator"]:  # its values go with it
            asked["at"] = self._answer.question.bare().at
        asked |= options
        if not (len(listed(asked["rho"])) or asked["rho_prior"] or "rho_mediator" in options):
            del asked["rho_mediator"]
        question, roles = Question.checked(asked), self._fit.roles
        known = [*self._fit.table.columns, *self._fit.table.aliases, *roles.pooled, *roles.blocks]
        check_labels(options, [*known, *self._answer.question.labels, *self._answer.question.units])
        fit = fit_for(self._fit, question)
        found = ask(fit, question)
        if found.contrasts != self._answer.contrasts and fit.options.estimator == "model":
            kept = (note for note in fit.notes if note.code != "poor_overlap")
            fit = replace(fit, notes=(*kept, *overlap_notes(fit, found.contrasts)))
        return Result(fit, found)

    def dose_response(self) -> pd.DataFrame:
        """The effects with a column for the treated value. With only one, `treated="all"` is asked first."""
        result = (
            self
            if len(self._answer.contrasts) > 1
            else self.query(
                treated="all",
                control=reference_value(
                    self._fit.table[self._fit.roles.treatment], self._answer.contrasts[0]
                ),
            )
        )
        column, effects, parts = self._fit.table[self._fit.roles.treatment], result.effects.reset_index(), []
        keys = [effect.key for effect in result._effects.values()]
        for arms in result._answer.contrasts:
            own = [key.tag("dose") in (None, f"{column.name}={column.label(arms.treated)}") for key in keys]
            part = effects.assign(effect=[str(key.without("dose")) for key in keys])[own]
            parts.append(part.assign(treated=column.label(arms.treated) if column.levels else arms.treated))
        return pd.concat(parts, ignore_index=True)[["treated", *effects.columns]]

    def paths(self) -> pd.DataFrame:
        """Where the equations are linear: every path to the outcome, its coefficients, and their product."""
        return path_table(self._fit, self._answer)

    def johnson_neyman(self) -> pd.DataFrame:
        """The ranges of the moderator in which the indirect effect's interval lies above (`sign` 1) or below 0."""
        rows = [(key, *each) for key, curve in curves_of(self._answer).items() for each in curve.ranges()]
        return pd.DataFrame(rows, columns=["effect", "start", "end", "sign"])

    def individual_effects(self, kind: str = "expected") -> pd.DataFrame:
        """Effects for each row, with intervals, and its outcome under each arm.

        `expected` is the mean effect among people with the row's covariates. `counterfactual` is the row's own: its
        noise is recovered from all that was observed of it, so under the treatment that it got, it has its outcome.
        """
        return individual_effects(self._fit, self._answer, kind)

    def effects_by_cluster(self, cluster: str | None = None) -> pd.DataFrame:
        """Each cluster's own total, direct and indirect effects, with intervals. Name one of several groupings."""
        return effects_by_cluster(self._fit, self._answer, cluster)

    def variance_components(self) -> pd.DataFrame:
        """The sds of the cluster effects, and their correlations and covariances, on the columns' own scale."""
        return variance_components(self._fit, self._answer.question.level)

    def loadings(self) -> pd.DataFrame:
        """Each item's loading, raw and standardised, and each latent variable's reliability and sd."""
        return loadings(self._fit, self._answer.question.level)

    def inclusion(self) -> pd.DataFrame:
        """Under a sparse prior, each mediator's probability of mattering, and of each of its two paths."""
        return inclusion(self._fit)

    def overlap(self) -> pd.DataFrame:
        """Each row's arm and propensity score, and whether its effect is an extrapolation.

        Of several contrasts it takes the one that a note on overlap speaks of, or else the first.
        """
        return overlap_table(self._fit, self._answer.contrasts)

    def baron_kenny(self) -> pd.DataFrame:
        """The classic product and difference of coefficients beside the causal effects, and whether they agree."""
        return baron_kenny(self._fit, self._answer.question)

    def check(self) -> ModelCheck:
        """Test each equation's residuals, and compare the data with data that the equations generate."""
        return check(self._fit)

    def compare(self, other: "Result") -> pd.DataFrame:
        """Leave-one-out predictive accuracy of each equation that two fits share.

        A positive difference favours this one.
        """
        for fit in (self._fit, other._fit):
            fit.need_every_equation("compare")
        # Leaving a row out by importance sampling needs the posterior itself.
        return compare_fits(with_plain_posterior(self._fit), with_plain_posterior(other._fit))

    def e_values(self) -> pd.DataFrame:
        """The risk ratio with both mediator and outcome that a hidden confounder needs to explain each effect away."""
        return e_values(self._fit, self._answer.question)

    def robustness(self) -> pd.DataFrame:
        """Refit with other terms, rows and priors, and with the multiply robust estimator."""
        return robustness(self._fit, self._answer.question)

    def coefficients(self) -> pd.DataFrame:
        """Each equation's parameters, on the columns' own scale. A binary outcome's are for `outcome_level`."""
        return coefficient_table(self._fit, self._answer.question.level)

    def to_arviz(self) -> Any:
        """An ArviZ `DataTree` of the parameters, the effects, and the complete rows' log-likelihood."""
        return to_arviz(self._fit, self._answer)

    def plot(self, kind: str = "forest", **options: Any) -> "Figure":
        """Draw a matplotlib figure; its `savefig` writes SVG, PDF or PNG. docs/report.md lists the kinds."""
        from chirho_mediation.results.plots.catalogue import plot  # matplotlib is slow to load

        return plot(self._fit, self._answer, kind, options)

    def report(self, folder: str | PathLike[str], refit: bool = True) -> Path:
        """Write the report, its supplement and a checklist, as HTML and Word, and return the path of `report.html`.

        With `refit`, the curve along rho and the robustness table are computed for it.
        """
        from chirho_mediation.results.report.mediation import write_report

        return write_report(self._fit, self._answer, user_path(folder), refit)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to one file, or to `fit.safetensors` if `path` is a folder. `load` opens it.

        The file holds the rows of the model's columns, so share it only as you would share the data.
        """
        path = user_path(path)
        folder = path.parent if path.name == FIT_FILE else path
        if folder.is_dir() and holds_result_files(folder):
            self.write(folder)  # the summary and the tables there must describe this fit
        else:
            save_fit(self._fit, self._answer, folder if (folder / MANIFEST).exists() else path)

    def write(self, folder: str | PathLike[str]) -> None:
        """Write the saved fit, the summary, the details, the JSON, and the effects and their draws as CSV."""
        contents = (
            packed(self._fit, self._answer),
            f"{self}\n".encode(),
            f"{self.details()}\n".encode(),
            json.dumps(self.to_dict(), indent=2, allow_nan=False).encode(),
            spreadsheet_csv(self.effects.reset_index()),
            spreadsheet_csv(self.draws),
        )
        write_folder(user_path(folder), dict(zip(RESULT_FILES, contents, strict=True)), self._fit.digest())

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON values. A figure that does not exist is None."""
        fit, question, arms = self._fit, self._answer.question, self._answer.contrasts
        label = fit.table[fit.roles.treatment].label
        treated = [label(each.treated) for each in arms]
        return {
            "treatment": {
                "column": fit.roles.treatment,
                "control": None if arms[0].is_shift else label(arms[0].control),
                "treated": None if arms[0].is_shift else treated if len(arms) > 1 else treated[0],
            }
            | ({"shift": arms[0].treated} if arms[0].is_shift else {}),
            "mediators": list(fit.roles.pooled or fit.roles.mediators),
            "outcome": {
                "column": fit.roles.outcome,
                "effects_on": [r.description for r in self._answer.readouts],
            },
            "covariates": list(fit.roles.covariates),
            "rows": fit.row_counts,
            "columns": {
                name: {"type": column.kind, "levels": list(column.levels), "missing": fit.gaps[name]}
                for name, column in fit.table.columns.items()
                if name in fit.gaps
            },
            "equations": {
                name: {"formula": equation.formula, "family": equation.family_name, "link": equation.link}
                for name, equation in fit.model.equations.items()
            },
            "average_over": question.average_over,
            "post_treatment": list(fit.roles.post_treatment),
            "scale": question.scale,
            "standardize": question.standardize,
            "moderator": question.moderator,
            "at": [dict(values) for values in question.at],
            "among": [entry if isinstance(entry, str) else dict(entry) for entry in question.among],
            "level": question.level,
            "effects": figures_of(self._effects),
            "means": figures_of(self._answer.means),
            "inference": {
                "method": fit.posterior.method,
                "device": fit.posterior.fitted_on,
                "draws": len(fit.posterior),
                "seed": fit.options.seed,
                "checks": [found.to_dict() for found in fit.posterior.diagnostics],
            },
            "versions": dict(fit.versions),
            "assumptions": assumptions(fit, Phrases.of(fit, self._answer)),
            "notes": [asdict(note) for note in self.notes],
        }

    def __repr__(self) -> str:
        return summary(self._fit, self._answer)


def load(path: str | PathLike[str], model: Any = None) -> Result:
    """Open what `Result.save` or `--out` wrote. It needs no other file, and answers queries on the CPU.

    A fit of your own module holds none of its code: pass an instance of the same module as `model`.
    """
    return Result(*load_fit(user_path(path), model))

"""What `mediate` and `effect` return."""

import json
from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np
import pandas as pd
from torch import Tensor

from chirho_mediation.api.answering import answered, fit_for, with_question
from chirho_mediation.api.keywords import QueryKeywords
from chirho_mediation.api.robustness import robustness
from chirho_mediation.api.signatures import takes
from chirho_mediation.api.storage.fits import Saved, load_fit, packed, save_fit
from chirho_mediation.checks.baron_kenny import baron_kenny
from chirho_mediation.checks.overlap import propensity, shown_contrast
from chirho_mediation.checks.plain_model import Disagreement, plain_disagreement
from chirho_mediation.checks.pointwise import compare_fits
from chirho_mediation.checks.sensitivity.e_values import e_values
from chirho_mediation.checks.sensitivity.front_door import front_door_curve
from chirho_mediation.effects.answer import Answer, curves_of
from chirho_mediation.effects.by_cluster import effects_by_cluster
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.individual import individual_effects
from chirho_mediation.errors import OptionError
from chirho_mediation.estimators.answer import require
from chirho_mediation.estimators.sparse.shares import inclusion
from chirho_mediation.estimators.structural.fitting import with_plain_posterior
from chirho_mediation.inference.fit import MEANS, Fit
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.report.as_json import as_json
from chirho_mediation.report.estimates import Estimates, frame_of
from chirho_mediation.report.exports import coefficient_table, paths_of, to_arviz, variance_components
from chirho_mediation.report.files import (
    FIT_FILE,
    MANIFEST,
    RESULT_FILES,
    holds_result_files,
    spreadsheet_csv,
    write_folder,
)
from chirho_mediation.report.loadings import loadings
from chirho_mediation.report.model_check import ModelCheck, check
from chirho_mediation.report.orientation import oriented
from chirho_mediation.report.text import details, summary
from chirho_mediation.study.contrast import reference_value
from chirho_mediation.study.labels import check_labels
from chirho_mediation.study.options.config import config_of
from chirho_mediation.study.options.other_options import AnyOptions
from chirho_mediation.user_paths import user_path

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True, eq=False, repr=False)
class Result(Estimates):
    """Posterior effects, with the fit that they came from. Immutable; print it for a summary."""

    _options: AnyOptions  # as they would ask for this result from the start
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
        """The outcome's mean, or its risk, in the worlds that the effects compare. An instrument gives none."""
        return frame_of(self._answer.means, "world")

    def details(self) -> str:
        """Every effect with its definition, the columns, the equations, the fit's check and the assumptions."""
        return details(self._fit, self._answer)

    @property
    def model(self) -> StructuralModel:
        """A copy of the structural model, a `PyroModule` that ChiRho's handlers apply to."""
        require(self._fit.analysis, "result.model")
        return deepcopy(self._fit.model)

    @property
    def parameters(self) -> dict[str, Tensor]:
        """Posterior draws for the parameter sites of `model`, each [draws, 1, size], ready for `pyro.condition`."""
        require(self._fit.analysis, "result.model")
        return {
            site: draws[:, None].clone() for site, draws in self._fit.posterior.draws.items() if site != MEANS
        }

    @property
    def data(self) -> dict[str, Tensor]:
        """The treatment and covariates as `model` takes them, each [rows], with gaps filled by one imputation."""
        roles = self._fit.roles
        return self._fit.values((roles.treatment, *self._fit.given), np.arange(len(self._fit.table)))

    @takes("Query")
    def query(self, **options: Unpack[QueryKeywords]) -> "Result":
        """Ask another question of the same table. Options that are not given keep their values.

        The answer is the one that these options would have given from the start. It comes from the same fit, unless
        the question changes the default equations or the rows. It can name only columns that the fit read.
        """
        fit = self._fit
        question = self._answer.question
        columns = [*fit.table.columns, *fit.table.aliases, *fit.roles.pooled, *fit.roles.blocks]
        check_labels(options, [*columns, *question.labels, *question.units])
        asked = with_question(self._options, options, fit.table)
        return Result(asked, *answered(fit_for(fit, self._options, asked)))

    def dose_response(self) -> pd.DataFrame:
        """The effects with a column for the treated value. With only one, `treated="all"` is asked first."""
        require(self._fit.analysis, "dose_response()")
        treatment = self._fit.table[self._fit.roles.treatment]
        result = self
        if len(self._answer.contrasts) == 1:
            result = self.query(treated="all", control=reference_value(treatment, self._answer.contrasts[0]))
        keys = [effect.key for effect in result._effects.values()]
        effects = result.effects.reset_index().assign(effect=[str(key.without("dose")) for key in keys])
        parts = []
        for arms in result._answer.contrasts:
            label = treatment.label(arms.treated)
            is_of_dose = [key.tag("dose") in (None, f"{treatment.name}={label}") for key in keys]
            parts.append(effects[is_of_dose].assign(treated=label if treatment.levels else arms.treated))
        return pd.concat(parts, ignore_index=True)[["treated", *effects.columns]]

    def paths(self) -> pd.DataFrame:
        """Where the equations are linear: every path to the outcome, its coefficients, and their product."""
        return paths_of(self._fit, self._answer)

    def johnson_neyman(self) -> pd.DataFrame:
        """The ranges of the moderator in which the indirect effect's interval lies above (`sign` 1) or below 0."""
        rows = [(key, *span) for key, curve in curves_of(self._answer).items() for span in curve.ranges()]
        return pd.DataFrame(rows, columns=["effect", "start", "end", "sign"])

    def individual_effects(self, kind: str = "expected") -> pd.DataFrame:
        """Effects for each row, with intervals, and its outcome under each arm.

        `expected` is the mean effect among people with the row's covariates. `counterfactual` is the row's own: its
        noise is recovered from all that was observed of it, so under the treatment that it got, it has its outcome.
        """
        require(self._fit.analysis, "individual_effects()")
        return individual_effects(self._fit, self._answer, kind)

    def effects_by_cluster(self, cluster: str | None = None) -> pd.DataFrame:
        """Each cluster's own total, direct and indirect effects, with intervals. Name one of several groupings."""
        require(self._fit.analysis, "effects_by_cluster()")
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
        require(self._fit.analysis, "overlap()")
        return propensity(self._fit, shown_contrast(self._fit, self._answer.contrasts))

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
            require(fit.analysis, "compare()")
        # Leaving a row out by importance sampling needs the posterior itself.
        return compare_fits(with_plain_posterior(self._fit), with_plain_posterior(other._fit))

    def front_door_sensitivity(
        self, arrows: Sequence[float] = (0, 0.1, 0.2, 0.3, 0.4, 0.5), correlation: float = 0.7
    ) -> pd.DataFrame:
        """The total effect of `effect` by a front door, if the hidden confounder also moved the mediator.

        Each of `arrows` is the confounder's correlation with the mediator, given the treatment. `correlation` is its
        correlation with the treatment, which the data cannot tell.
        """
        identification = self._fit.analysis.identification
        if identification is None:
            raise OptionError(
                "front_door_sensitivity concerns a total effect; use effect with the same graph"
            )
        if not self._fit.roles.front_door:
            raise OptionError(
                f"this effect was estimated by {identification.strategy}, not by the front door"
            )
        return front_door_curve(self._fit, self._answer.question, arrows, correlation)

    def e_values(self) -> pd.DataFrame:
        """The risk ratio with both mediator and outcome that a hidden confounder needs to explain each effect away."""
        return e_values(self._fit, self._answer.question)

    def robustness(self) -> pd.DataFrame:
        """Refit with other terms, rows and priors, and with the multiply robust estimator."""
        return robustness(self._fit, self._options)

    def coefficients(self) -> pd.DataFrame:
        """Each equation's parameters, on the columns' own scale. A binary outcome's are for `outcome_level`."""
        return coefficient_table(self._fit, self._answer.question.level)

    def to_arviz(self) -> Any:
        """An ArviZ `DataTree` of the parameters, the effects, and the complete rows' log-likelihood."""
        return to_arviz(self._fit, self._answer)

    def plot(self, kind: str = "forest", **options: Any) -> "Figure":
        """Draw a matplotlib figure; its `savefig` writes SVG, PDF or PNG.

        The kinds are forest, densities, diagram, sensitivity, missing_shift, dose, moderator, individuals, clusters,
        curves, time, kaplan_meier, predictive, overlap and missingness.
        """
        from chirho_mediation.api.plots import Plots  # matplotlib is slow to load

        return Plots(*self._saved).draw(kind, **options)

    def report(self, folder: str | PathLike[str], refit: bool = True) -> Path:
        """Write the report, its supplement and a checklist, as HTML and Word, and return the path of `report.html`.

        With `refit`, a report of mediation also gets the curve along rho and the robustness table.
        """
        # matplotlib is slow to load.
        from chirho_mediation.api.plots import Plots
        from chirho_mediation.report.documents.parts import write_report
        from chirho_mediation.report.documents.sensitivity import Further

        plots = Plots(*self._saved)
        further = Further(plots.draw, None, None, self._disagreement)
        if refit and not self._fit.roles.total_only:
            further = further._replace(along_rho=plots.along_rho, robustness=self.robustness)
        config = config_of(self._options, self._fit.table.origin)
        return write_report(self._fit, self._answer, user_path(folder), config, further)

    def save(self, path: str | PathLike[str]) -> None:
        """Write the fit to one file, or to `fit.safetensors` if `path` is a folder. `load` opens it.

        The file holds the rows of the model's columns, so share it only as you would share the data.
        """
        path = user_path(path)
        folder = path.parent if path.name == FIT_FILE else path
        if folder.is_dir() and holds_result_files(folder):
            self.write(folder)  # the summary and the tables there must describe this fit
        else:
            save_fit(self._saved, folder if (folder / MANIFEST).exists() else path)

    def write(self, folder: str | PathLike[str]) -> None:
        """Write the saved fit, the summary, the details, the JSON, and the effects and their draws as CSV."""
        contents = (
            packed(self._saved),
            f"{self}\n".encode(),
            f"{self.details()}\n".encode(),
            json.dumps(self.to_dict(), indent=2, allow_nan=False).encode(),
            spreadsheet_csv(self.effects.reset_index()),
            spreadsheet_csv(self.draws),
        )
        write_folder(user_path(folder), dict(zip(RESULT_FILES, contents, strict=True)), self._fit.digest())

    def to_dict(self) -> dict[str, Any]:
        """Return the result as strict JSON values. A figure that does not exist is None."""
        return as_json(self._fit, self._answer)

    @property
    def _saved(self) -> Saved:
        return Saved(self._options, self._fit, self._answer)

    @cached_property
    def _disagreement(self) -> Disagreement | None:
        """It may take a second fit, so it waits until the summary is wanted."""
        return plain_disagreement(self._fit, self._answer)

    def __repr__(self) -> str:
        return summary(self._fit, self._answer, self._disagreement)


def load(path: str | PathLike[str], model: Any = None) -> Result:
    """Open what `Result.save` or `--out` wrote. It needs no other file, and answers queries on the CPU.

    A fit of your own module holds none of its code: pass an instance of the same module as `model`.
    """
    return Result(*load_fit(user_path(path), model))

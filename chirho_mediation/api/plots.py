"""The figures of a result, by name, with any further questions that they need."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from inspect import signature
from typing import Any

import numpy as np

from chirho_mediation.api.answering import fit_for, with_question
from chirho_mediation.checks.overlap import propensity, shown_contrast
from chirho_mediation.checks.sensitivity.ask import ask
from chirho_mediation.checks.sensitivity.missing_shift import usual_shifts
from chirho_mediation.checks.sensitivity.rho import USUAL_RHOS
from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.by_cluster import effects_by_cluster
from chirho_mediation.effects.individual import individual_effects
from chirho_mediation.errors import OptionError, listing, suggestion
from chirho_mediation.estimators.answer import answer, require
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.phrases import Phrases
from chirho_mediation.report.plots import data, survival
from chirho_mediation.report.plots import effects as of_effects
from chirho_mediation.report.plots.canvas import Canvas
from chirho_mediation.report.plots.diagram import diagram
from chirho_mediation.study.checked import listed
from chirho_mediation.study.contrast import choose_contrasts, is_continuous, reference_value
from chirho_mediation.study.options.other_options import AnyOptions
from chirho_mediation.tables.column import Column

MODERATOR_POINTS = 9
# What a figure shows that some analyses cannot give.
_NEEDS = {
    "diagram": "plot('diagram')",
    "dose": "dose_response()",
    "moderator": "plot('moderator')",
    "sensitivity": "rho",
    "missing_shift": "missing_shift",
    "individuals": "individual_effects()",
    "clusters": "effects_by_cluster()",
    "predictive": "check()",
    "overlap": "overlap()",
}


class Plots:
    def __init__(self, options: AnyOptions, fit: Fit, answer: Answer) -> None:
        self.options = options
        self.fit = fit
        self.answer = answer
        self.phrases = Phrases.of(fit, answer)

    def draw(self, kind: str, **settings: Any) -> Canvas:
        fit = self.fit
        phrases = self.phrases
        kinds: dict[str, Callable[..., Canvas]] = {
            "diagram": lambda: diagram(fit, phrases),
            "forest": partial(of_effects.forest, phrases),
            "densities": partial(of_effects.densities, phrases),
            "sensitivity": self._sensitivity,
            "missing_shift": self._missing_shift,
            "dose": self._dose,
            "moderator": self._moderator,
            "individuals": self._individuals,
            "clusters": self._clusters,
            "curves": lambda: survival.curves(fit, phrases),
            "time": lambda: survival.effects_in_time(fit, phrases),
            "kaplan_meier": lambda: survival.fitted_over_observed(fit, phrases),
            "predictive": lambda: data.predictive(fit.with_equations, phrases.name),
            "overlap": self._overlap,
            "missingness": lambda: data.missingness(fit, phrases.name),
        }
        if kind not in kinds:
            raise OptionError(f"there is no plot {kind!r}; {suggestion(kind, kinds, 'plots')}")
        taken = signature(kinds[kind]).parameters
        unknown = settings.keys() - taken.keys()
        if unknown:
            raise OptionError(
                f"the {kind} plot takes {listing(taken) or 'no options'}, not {listing(unknown)}"
            )
        if kind in _NEEDS:
            require(fit.analysis, _NEEDS[kind])
        return kinds[kind](**settings)

    def along_rho(self, mediator: str | None = None) -> Answer:
        """The answer with effects along rho, if it has too few."""
        question = self.answer.question
        if len(question.rho) > 2 and mediator in (None, question.rho_mediator):
            return self.answer
        grid = sorted({*USUAL_RHOS, *question.rho})
        fit = self._fit_for(rho=grid, rho_mediator=mediator or question.rho_mediator)
        curve = ask(fit, fit.analysis.question.bare().changed(missing_shift={}))
        return curve.with_effects(
            effect for effect in self.answer.effects.values() if effect.key.is_missing_shift
        )

    def _fit_for(self, **changes: Any) -> Fit:
        return fit_for(self.fit, self.options, with_question(self.options, changes, self.fit.table))

    def _sensitivity(self, mediator: str | None = None) -> Canvas:
        return of_effects.sensitivity(Phrases.of(self.fit, self.along_rho(mediator)))

    def _individuals(self, of: str = "expected") -> Canvas:
        return of_effects.individuals(self.phrases, individual_effects(self.fit, self.answer, of), of)

    def _clusters(self, cluster: str | None = None) -> Canvas:
        return of_effects.clusters(self.phrases, effects_by_cluster(self.fit, self.answer, cluster))

    def _overlap(self) -> Canvas:
        return data.overlap(propensity(self.fit, shown_contrast(self.fit, self.answer.contrasts), 100_000))

    def _missing_shift(self, column: str | None = None) -> Canvas:
        """Unless one is named, the column is the first that was shifted, or else the one with most gaps."""
        fit = self.fit
        asked = {
            fit.table.resolve(name): shifts for name, shifts in self.answer.question.missing_shift.items()
        }
        measured = [name for name in fit.roles.columns if name not in fit.roles.latent]
        with_most_gaps = min(measured, key=lambda name: fit.is_known([name]).sum())
        if fit.is_known([with_most_gaps]).all():
            raise OptionError("no column of this analysis has gaps, so there is nothing to shift")
        name = fit.table.resolve(column) if column else next(iter(asked), with_most_gaps)
        usual = usual_shifts(fit, name) if name in measured else []
        shifts = sorted({0.0, *usual, *asked.get(name, ())})
        question = self.answer.question.bare().changed(
            rho=(), rho_prior=None, rho_mediator=None, reliability=None, missing_shift={name: shifts}
        )
        return of_effects.missing_shift(Phrases.of(fit, ask(fit, question)))

    def _dose(self) -> Canvas:
        fit = self.fit
        treatment = fit.table[fit.roles.treatment]
        control = reference_value(treatment, self.answer.contrasts[0])
        if len(self.answer.contrasts) == 1:
            # Each dose of a continuous treatment has its whole effect, and not that of one sd.
            standardize = self.answer.question.standardize and not is_continuous(treatment)
            fit = self._fit_for(control=control, treated="all", standardize=standardize)
        question = fit.analysis.question.bare()
        doses = sorted(arms.treated for arms in choose_contrasts(treatment, question))
        labels = list(map(treatment.label, doses))
        answers = [answer(fit, question.changed(control=control, treated=label)) for label in labels]
        phrases = Phrases.of(fit, replace(self.answer, question=question))
        rounded_control = f"{float(control):.6g}" if is_continuous(treatment) else control
        name = f"{phrases.name.axis(treatment.name)}, against {rounded_control}"
        return of_effects.against(phrases, name, labels if treatment.levels else doses, answers)

    def _moderator(self, column: str | None = None, values: Sequence[Any] | None = None) -> Canvas:
        fit = self.fit
        question = self.answer.question
        if self.answer.curves and column is None and values is None:
            return of_effects.johnson_neyman(self.phrases)
        name = column or self.phrases.moderator or question.subgroups
        if name is None or fit.table.resolve(name) not in fit.roles.covariates:
            raise OptionError(
                f"the moderator plot needs column=, one of the covariates: {listing(fit.roles.covariates) or 'none'}"
            )
        moderator = fit.table[name]
        values = _points_of(moderator) if values is None else listed(values)

        # The plot compares groups itself. One group that every effect is among stays, unless this column picks it.
        among = question.among if len(question.among) == 1 else ()
        if among and not isinstance(among[0], str) and moderator.name in map(fit.table.resolve, among[0]):
            among = ()
        at = question.bare().at
        fixed = {fit.table.resolve(other): value for other, value in at[0].items()} if len(at) == 1 else {}
        points = [fixed | {moderator.name: value} for value in values]
        if moderator.name != self.phrases.moderator:
            fit = self._fit_for(moderator=None, subgroups=None, among=among, at=points)
        bare = question.bare().changed(subgroups=None, among=among)
        answers = [answer(fit, bare.changed(at=point)) for point in points]
        return of_effects.against(self.phrases, self.phrases.name.axis(moderator.name), values, answers)


def _points_of(moderator: Column) -> list[Any]:
    if moderator.levels:
        return list(map(moderator.label, moderator.distinct))
    if len(moderator.distinct) <= MODERATOR_POINTS:
        return moderator.distinct.tolist()
    low, high = np.nanquantile(moderator.values, [0.05, 0.95])
    return np.linspace(low, high, MODERATOR_POINTS).tolist()

"""The figures of a result, by name, with any further questions that they need."""

from collections.abc import Sequence
from dataclasses import replace
from inspect import signature
from typing import Any

import numpy as np

from chirho_mediation.checks.overlap import propensity
from chirho_mediation.errors import OptionError, listing, suggestion
from chirho_mediation.inference.fit import Fit
from chirho_mediation.results.phrases import Phrases
from chirho_mediation.results.plots import data, survival
from chirho_mediation.results.plots import effects as _effects
from chirho_mediation.results.plots.canvas import Canvas
from chirho_mediation.results.plots.diagram import diagram
from chirho_mediation.sensitivity.ask import ask, fit_for
from chirho_mediation.sensitivity.missing_shift import usual_shifts
from chirho_mediation.spec.checked import listed
from chirho_mediation.spec.contrast import choose_contrasts, is_continuous, reference_value
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.answer import Answer
from chirho_mediation.worlds.by_cluster import effects_by_cluster
from chirho_mediation.worlds.individual import individual_effects

RHO_GRID = (-0.85, -0.75, -0.6, -0.45, -0.3, -0.15, 0.0, 0.15, 0.3, 0.45, 0.6, 0.75, 0.85)
_NO_REFITS: dict[str, Any] = {
    "rho": (),
    "rho_prior": None,
    "rho_mediator": None,
    "reliability": None,
    "missing_shift": {},
}


def plot(fit: Fit, answer: Answer, kind: str, options: dict[str, Any]) -> Canvas:
    phrases = Phrases.of(fit, answer)
    kinds: dict[str, Any] = {
        "diagram": lambda: diagram(fit, phrases),
        "forest": lambda effects=None: _effects.forest(phrases, effects),
        "densities": lambda effects=None: _effects.densities(phrases, effects),
        "sensitivity": lambda mediator=None: _effects.sensitivity(
            Phrases.of(fit, with_curve(fit, answer, mediator))
        ),
        "missing_shift": lambda column=None: _missing_shift(fit, answer, column),
        "dose": lambda: _dose(fit, phrases),
        "moderator": lambda column=None, values=None: _moderator(fit, phrases, column, values),
        "individuals": lambda of="expected": _effects.individuals(
            phrases, individual_effects(fit, answer, of), of
        ),
        "clusters": lambda cluster=None: _effects.clusters(phrases, effects_by_cluster(fit, answer, cluster)),
        "curves": lambda: survival.curves(fit, phrases),
        "time": lambda: survival.effects_in_time(fit, phrases),
        "kaplan_meier": lambda: survival.fitted_over_observed(fit, phrases),
        "predictive": lambda: data.predictive(fit, phrases.name),
        "overlap": lambda: data.overlap(propensity(fit, answer.contrasts[0], 100_000)),
        "missingness": lambda: data.missingness(fit, phrases.name),
    }
    if kind not in kinds:
        raise OptionError(f"there is no plot {kind!r}; {suggestion(kind, kinds, 'plots')}")
    if unknown := options.keys() - signature(kinds[kind]).parameters.keys():
        raise OptionError(
            f"the {kind} plot takes {listing(signature(kinds[kind]).parameters) or 'no options'}, not "
            f"{listing(unknown)}"
        )
    return kinds[kind](**options)


def with_curve(fit: Fit, answer: Answer, mediator: str | None = None) -> Answer:
    """The answer with effects along rho, if it has too few."""
    if len(answer.question.rho) > 2 and mediator in (None, answer.question.rho_mediator):
        return answer
    rho = sorted({*RHO_GRID, *answer.question.rho})
    asked = {"rho": rho, "rho_mediator": mediator or answer.question.rho_mediator}
    question = Question.checked(answer.question.bare().model_dump() | asked | {"missing_shift": {}})
    curve = ask(fit_for(fit, question), question)
    shifted = {key: effect for key, effect in answer.effects.items() if effect.key.is_missing_shift}
    return replace(curve, effects=curve.effects | shifted)


def _missing_shift(fit: Fit, answer: Answer, name: str | None) -> Canvas:
    """Unless one is named, the column is the first that was shifted, or else the one with most gaps."""
    asked = {fit.table.resolve(column): shifts for column, shifts in answer.question.missing_shift.items()}
    measured = [column for column in fit.roles.columns if column not in fit.roles.latent]
    gappiest = min(measured, key=lambda column: fit.is_known([column]).sum())
    name = fit.table.resolve(name) if name else next(iter(asked), gappiest)
    usual = usual_shifts(fit, name) if name in measured else []
    question = _bare(answer, missing_shift={name: sorted({0.0, *usual, *asked.get(name, ())})})
    return _effects.missing_shift(Phrases.of(fit, ask(fit_for(fit, question), question)))


def _bare(answer: Answer, **changes: Any) -> Question:
    return Question.checked(answer.question.bare().model_dump() | _NO_REFITS | changes)


def _dose(fit: Fit, phrases: Phrases) -> Canvas:
    answer = phrases.answer
    if is_continuous(
        fit.table[fit.roles.treatment]
    ):  # each dose has its whole effect, and not that of one sd
        answer = replace(answer, question=answer.question.model_copy(update={"standardize": False}))
        phrases = replace(phrases, answer=answer)
    column, contrasts = fit.table[fit.roles.treatment], answer.contrasts
    control = reference_value(column, contrasts[0])
    if len(contrasts) == 1:
        contrasts = tuple(choose_contrasts(column, Question.checked({"control": control, "treated": "all"})))
    doses = sorted(arms.treated for arms in contrasts)
    answers = [
        ask(fit, _bare(answer, control=control, treated=column.label(dose), shift=None)) for dose in doses
    ]
    name = f"{phrases.name.axis(column.name)}, against {control}"
    return _effects.against(
        phrases, name, list(map(column.label, doses)) if column.levels else doses, answers
    )


def _moderator(fit: Fit, phrases: Phrases, name: str | None, values: Sequence[Any] | None) -> Canvas:
    answer = phrases.answer
    if answer.curves and name is None and values is None:
        return _effects.johnson_neyman(phrases)
    name = name or phrases.moderator or answer.question.subgroups
    if name is None or fit.table.resolve(name) not in fit.roles.covariates:
        raise OptionError(
            f"the moderator plot needs column=, one of the covariates: {listing(fit.roles.covariates) or 'none'}"
        )
    column = fit.table[name]
    if values is None and (column.levels or len(column.distinct) <= 9):
        values = list(map(column.label, column.distinct)) if column.levels else column.distinct.tolist()
    elif values is None:
        values = np.linspace(
            np.nanquantile(column.values, 0.05), np.nanquantile(column.values, 0.95), 9
        ).tolist()
    # The plot compares groups itself. One group that every effect is among stays, unless this column picks it.
    among = [
        entry
        for entry in answer.question.among
        if len(answer.question.among) == 1
        and (isinstance(entry, str) or column.name not in map(fit.table.resolve, entry))
    ]
    fixed = answer.question.bare().at
    at = {fit.table.resolve(other): value for other, value in (fixed[0] if len(fixed) == 1 else {}).items()}
    every = [at | {column.name: value} for value in listed(values)]
    if column.name != phrases.moderator:
        fit = fit_for(fit, _bare(answer, subgroups=None, among=among, at=every))
    answers = [ask(fit, _bare(answer, subgroups=None, among=among, at=one)) for one in every]
    return _effects.against(phrases, phrases.name.axis(column.name), listed(values), answers)

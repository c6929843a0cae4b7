"""From a fit and a question to effects."""

from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.spec.contrast import Arms, choose_arms, extrapolation
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds.average import ALL_ROWS, average
from chirho_mediation.worlds.engine import Worlds
from chirho_mediation.worlds.estimands import natural_effects
from chirho_mediation.worlds.population import population_of
from chirho_mediation.worlds.readouts import Readout, choose_readouts
from chirho_mediation.worlds.summary import Effect, proportion, summarise

MAX_ERROR = 0.05  # of the posterior sd
MAX_BLIND = 0.5
_PROPORTIONS = (
    ("proportion_mediated", "proportion owed to mediation", "tnie", "pnde"),
    ("proportion_explained", "proportion explained by mediation", "pnie", "tnde"),
)


@dataclass(frozen=True, eq=False)
class Answer:
    question: Question
    arms: Arms
    readouts: tuple[Readout, ...]
    effects: dict[str, Effect]
    notes: tuple[Note, ...]


def answer(fit: Fit, question: Question, all_rows: int = ALL_ROWS) -> Answer:
    roles, table = fit.roles, fit.table
    arms = choose_arms(table[roles.treatment], question)
    notes = [
        note for value in (arms.control, arms.treated) for note in _check_value(fit, roles.treatment, value)
    ]
    readouts = choose_readouts(fit.model.forms[roles.outcome], table[roles.outcome], question)
    estimands = natural_effects(roles, arms)
    worlds = list(dict.fromkeys(world for estimand in estimands for world in estimand.signs))
    signs = np.array(
        [[estimand.signs.get(world, 0) for world in worlds] for estimand in estimands], dtype=float
    )
    contrasts = np.kron(np.eye(len(readouts)), signs)

    for_units, for_moves, for_average = np.random.default_rng([fit.options.seed, 1]).spawn(3)
    uncertain = question.average_over == "population"
    population = population_of(table, roles.treatment, roles.covariates, uncertain, for_units, fit.device)
    with isolated():
        evaluate = Worlds(fit.model, roles.outcome, worlds, readouts)
        moves = _blind_moves(fit.model, for_moves)
        averages = average(evaluate, fit.posterior.draws, population, contrasts, moves, for_average, all_rows)

    draws = contrasts @ averages.means.T
    rounding = 1e-13 * np.abs(averages.means).max()
    draws[np.abs(draws).max(1) <= rounding] = 0.0  # an effect that the equations rule out
    blind = np.sqrt((averages.others**2).sum(0) / max(len(averages.others), 1))
    effects: dict[str, Effect] = {}
    rough = []
    position = 0
    for readout in readouts:
        found = {}
        for estimand in estimands:
            effect = summarise(
                _tagged(estimand.key, readout.tag),
                estimand.title,
                estimand.definition,
                draws[position],
                question.level,
                fit.posterior.effective,
                averages.error[position] if draws[position].any() else 0.0,
            )
            if blind[position] > MAX_BLIND * draws[position].std() + rounding:
                effect = replace(effect, caveat="it depends on a combination of values that no row has")
            if averages.error[position] > MAX_ERROR * draws[position].std() + rounding:
                rough.append(effect.key)
            found[estimand.key] = effect
            position += 1
        for key, title, indirect, direct in _PROPORTIONS:
            found[key] = proportion(
                _tagged(key, readout.tag),
                title,
                found[indirect],
                found[direct],
                question.level,
                fit.posterior.effective,
            )
        effects |= {effect.key: effect for effect in found.values()}
    return Answer(question.question(), arms, tuple(readouts), effects, (*notes, *_caveats(effects, rough)))


def _tagged(key: str, tag: str) -> str:
    return f"{key}[{tag}]" if tag else key


def _check_value(fit: Fit, name: str, value: float) -> list[Note]:
    """Refuse a value that the equations cannot take, and mark one beyond the data."""
    factors = (factor for form in fit.model.forms.values() for factor in form.design.factors)
    if any(factor.levels and factor.columns == (name,) and value not in factor.levels for factor in factors):
        raise OptionError(
            f"{name} = {value:g} is not one of its levels: it has {fit.table[name].describe_values()}"
        )
    return extrapolation(fit.table[name], value)


def _blind_moves(model: StructuralModel, rng: np.random.Generator) -> dict[str, Tensor]:
    """Return random steps that no observed row would notice. An effect that does is the prior's alone."""
    count = 8 * any(len(mechanism.blind) for mechanism in model.mechanisms)
    return {
        m.site: m.blind.new_tensor(rng.standard_normal((count, len(m.blind)))) @ m.blind
        for m in model.mechanisms
    }


def _caveats(effects: dict[str, Effect], rough: list[str]) -> list[Note]:
    notes = []
    by_caveat: dict[tuple[bool, str], list[str]] = {}
    for effect in effects.values():
        if effect.caveat:
            by_caveat.setdefault((effect.mean is None, effect.caveat), []).append(effect.key)
    for (is_proportion, caveat), keys in by_caveat.items():
        code = "proportion_not_meaningful" if is_proportion else "not_determined"
        notes.append(Note(code, f"{listing(keys)}: not meaningful, because {caveat}."))
    if rough:
        message = (
            f"The simulation error of {listing(rough)} is over {MAX_ERROR:.0%} of the posterior sd, as happens with "
            "step functions and very heavy tails. It is included in mcse."
        )
        notes.append(Note("simulation_error", message))
    return notes

"""From a fit and a question to effects."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.inference.isolation import isolated
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.notes import Note
from chirho_mediation.spec.contrast import Arms, extrapolation
from chirho_mediation.spec.options import Question
from chirho_mediation.worlds import estimands as catalogue
from chirho_mediation.worlds.average import ALL_ROWS, average
from chirho_mediation.worlds.evaluator import AnyWorlds
from chirho_mediation.worlds.population import Population
from chirho_mediation.worlds.readouts import Readout, choose_readouts
from chirho_mediation.worlds.scales import check_scale, on_scale, worded
from chirho_mediation.worlds.settings import People, Settings
from chirho_mediation.worlds.summary import Effect, compare, proportions, summarise
from chirho_mediation.worlds.world import Estimand

MAX_ERROR = 0.05  # of the posterior sd
MAX_BLIND = 0.5
BLIND = "it depends on a combination of values that no row has"


@dataclass(frozen=True, eq=False)
class Answer:
    question: Question
    contrasts: tuple[Arms, ...]
    readouts: tuple[Readout, ...]
    effects: dict[str, Effect]
    notes: tuple[Note, ...]


def answer(fit: Fit, question: Question, all_rows: int = ALL_ROWS) -> Answer:
    roles, settings = fit.roles, Settings(fit, question)
    form, outcome = fit.model.forms[roles.outcome], fit.table[roles.outcome]
    readouts = check_scale(question.scale, form, choose_readouts(form, outcome, question))
    effects: list[Effect] = []
    for arms in settings.contrasts:
        dose = (
            f"{roles.treatment}={fit.table[roles.treatment].label(arms.treated)}"
            if len(settings.contrasts) > 1
            else ""
        )
        groups = [
            list(_Asked(fit, question, settings, arms, readouts).effects(p, all_rows))
            for p in settings.people
        ]
        labels = [people.label if len(groups) > 1 else "" for people in settings.people]
        for label, group in zip(labels, groups, strict=True):
            effects += [effect.tagged(dose).tagged(label) for effect in group]
        for label, group in zip(labels[1:], groups[1:], strict=True):
            for later, first in zip(group, groups[0], strict=True):
                if later.mean is not None:
                    gap = compare(later, first, question.level, fit.posterior.effective)
                    effects.append(gap.tagged(dose).tagged(f"{label} vs {labels[0]}"))
    notes = [
        *settings.notes,
        *(extrapolation(outcome, question.horizon) if question.horizon else []),
        *_caveats(effects),
    ]
    if roles.post_treatment:
        message = (
            f"Natural effects are left out: {roles.treatment} affects {listing(roles.post_treatment)}, which confounds "
            "the mediators and the outcome, so no data can identify them. The interventional effects stand in."
        )
        notes.insert(0, Note("natural_not_identified", message))
    by_key = {effect.key: effect for effect in effects}
    return Answer(question.question(), tuple(settings.contrasts), tuple(readouts), by_key, tuple(notes))


class _Asked:
    """The estimands of one contrast."""

    def __init__(
        self, fit: Fit, question: Question, settings: Settings, arms: Arms, readouts: list[Readout]
    ) -> None:
        self.fit, self.question, self.readouts, roles = fit, question, readouts, fit.roles
        self.split = split = catalogue.split_effects(roles, arms)
        self.estimands: list[Estimand] = [
            *[catalogue.total_effect(roles, arms)] * bool(roles.post_treatment),
            *split.values(),
        ]
        if question.via or (question.via is None and len(roles.mediators) > 1):
            self.estimands += catalogue.via_effects(
                roles, arms, split["tnie"], fit.model.forms[roles.outcome].parents
            )
        if question.ordered:
            self.estimands += catalogue.path_effects(roles, arms)
        self.estimands += catalogue.controlled_effects(
            roles, arms, settings.controlled, split, question.scale != "difference"
        )
        self.estimands += catalogue.written_effects(settings.worlds)

    def effects(self, people: People, all_rows: int) -> Iterator[Effect]:
        fit, question, draws = self.fit, self.question, self.fit.posterior.draws
        for_moves, for_average = np.random.default_rng([fit.options.seed, 1]).spawn(2)
        population = Population(fit, question.average_over == "population", people.at, people.among)
        with isolated():
            wanted = [world for estimand in self.estimands for world in estimand.signs]
            evaluate = AnyWorlds(fit.model, fit.roles.outcome, wanted, self.readouts, draws, population)
            signs = np.array(
                [[estimand.signs.get(world, 0) for world in evaluate.worlds] for estimand in self.estimands]
            )
            contrasts = np.kron(signs, np.eye(len(self.readouts)))
            averages = average(
                evaluate,
                draws,
                population,
                contrasts,
                _blind_moves(fit.model, for_moves),
                for_average,
                all_rows,
            )
        # Each contrast's simulation error and dependence on unseen cells, beside its posterior sd.
        sd = (averages.means @ contrasts.T).std(0) + 1e-11 * np.abs(averages.means).max() + 1e-300
        error = (averages.error / sd).reshape(len(signs), -1)
        blind = (np.sqrt((averages.others**2).sum(0) / max(len(averages.others), 1)) / sd).reshape(
            len(signs), -1
        )
        baseline = next(world for world, sign in self.split["te"].signs.items() if sign < 0)
        for number, readout in enumerate(self.readouts):
            means = dict(zip(evaluate.worlds, averages.means[:, number :: len(self.readouts)].T, strict=True))
            found = []
            differences: dict[str, Effect] = {}
            for position, estimand in enumerate(self.estimands):
                for scale in dict.fromkeys(["difference", question.scale]):
                    values = on_scale(estimand, means, baseline, scale)
                    effect = summarise(
                        worded(estimand, scale),
                        values,
                        question.level,
                        fit.posterior.effective,
                        error[position, number],
                    )
                    is_ratio = scale != "difference" and estimand.kind == "effect"
                    effect = replace(
                        effect,
                        is_ratio=is_ratio,
                        caveat=BLIND if blind[position, number] > MAX_BLIND else None,
                    )
                    differences.setdefault(estimand.key, effect)
                found.append(effect)
            split = {key: differences[estimand.key] for key, estimand in self.split.items()}
            after = self.estimands.index(self.split["pnie"]) + 1
            found[after:after] = proportions(split, question.level, fit.posterior.effective)
            yield from (effect.tagged(readout.tag) for effect in found)


def _blind_moves(model: StructuralModel, rng: np.random.Generator) -> dict[str, Tensor]:
    """Return random steps that no observed row would notice. An effect that does is the prior's alone."""
    count = 8 * any(len(mechanism.blind) for mechanism in model.mechanisms)
    return {
        m.site: m.blind.new_tensor(rng.standard_normal((count, len(m.blind)))) @ m.blind
        for m in model.mechanisms
    }


def _caveats(effects: list[Effect]) -> list[Note]:
    notes = []
    by_caveat: dict[tuple[bool, str], list[str]] = {}
    for effect in effects:
        if effect.caveat:
            by_caveat.setdefault((effect.mean is None, effect.caveat), []).append(effect.key)
    for (is_proportion, caveat), keys in by_caveat.items():
        code = "proportion_not_meaningful" if is_proportion else "not_determined"
        notes.append(Note(code, f"{listing(keys)}: not meaningful, because {caveat}."))
    if rough := [effect.key for effect in effects if effect.simulation_error > MAX_ERROR]:
        message = (
            f"The simulation error of {listing(rough)} is over {MAX_ERROR:.0%} of the posterior sd, as happens with "
            "step functions, very heavy tails and effects near 0. It is included in mcse."
        )
        notes.append(Note("simulation_error", message))
    return notes

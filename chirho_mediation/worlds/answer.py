"""From a fit and a question to effects."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from math import ceil

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.design_based import complier_shares
from chirho_mediation.inference.fit import Fit
from chirho_mediation.notes import Note
from chirho_mediation.spec.contrast import Arms
from chirho_mediation.spec.options import MAX_DRAWS, Question
from chirho_mediation.spec.roles import Roles
from chirho_mediation.worlds import estimands as catalogue
from chirho_mediation.worlds.average import ALL_ROWS, LOOSER
from chirho_mediation.worlds.estimate import estimate
from chirho_mediation.worlds.groups import lack_of_overlap
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.population import Population
from chirho_mediation.worlds.query import Outline, People, Query
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.shares import shares_of
from chirho_mediation.worlds.summary import Effect, compare, proportions, summarise
from chirho_mediation.worlds.world import Estimand

MIN_TAIL_DRAWS = 5
MAX_ERROR = 0.05  # of the posterior sd


@dataclass(frozen=True, eq=False)
class Answer:
    question: Question
    contrasts: tuple[Arms, ...]
    readouts: tuple[Readout, ...]
    effects: dict[str, Effect]
    notes: tuple[Note, ...]


def answer(
    fit: Fit, question: Question, all_rows: int = ALL_ROWS, readouts: Sequence[Readout] = ()
) -> Answer:
    """`readouts` replace those that the question implies."""
    if fit.has_means:
        raise OptionError("that cannot go with a network, whose effects do not come from equations")
    roles, query = fit.roles, Query(Outline.of(fit), question)
    readouts = readouts or query.readouts
    effects: list[Effect] = []
    for arms in query.contrasts:
        dose = query.dose_tag(arms)
        groups = [list(_effects(fit, question, query, arms, readouts, p, all_rows)) for p in query.people]
        labels = [people.label if len(groups) > 1 else "" for people in query.people]
        for label, group in zip(labels, groups, strict=True):
            effects += [effect.tagged("dose", dose).tagged("group", label) for effect in group]
        for label, group in zip(labels[1:], groups[1:], strict=True):
            for later, first in zip(group, groups[0], strict=True):
                if later.mean is not None:
                    gap = compare(later, first, question.level, fit.posterior.effective)
                    effects.append(gap.tagged("dose", dose).tagged("comparison", f"{label} vs {labels[0]}"))
    if (kappa := fit.sampling.kappa) is not None:
        bootstrap = Bootstrap(fit.sampling, len(fit.table), fit.options.seed)
        shares = complier_shares(bootstrap, kappa, fit.sampling.design_weights, len(fit.posterior))
        share = Estimand(Key("compliers"), "share of compliers", f"those whom {roles.instrument} moves", {})
        effects.append(summarise(share, shares.clip(0, 1), question.level, len(shares), 0.0))
    notes = [
        *identification_notes(roles),
        *query.notes,
        *caveat_notes(effects),
        *draws_notes(len(fit.posterior), question.level),
    ]
    by_key = {str(effect.key): effect for effect in effects}
    return Answer(question.question(), tuple(query.contrasts), tuple(readouts), by_key, tuple(notes))


def identification_notes(roles: Roles) -> list[Note]:
    message = (
        f"Natural effects are left out: {roles.treatment} affects {listing(roles.post_treatment)}, which confounds "
        "the mediators and the outcome, so no data can identify them. The interventional effects stand in."
    )
    if roles.front_door:
        message = f"The front door runs through {listing(roles.post_treatment)} too, so the effects are interventional."
    return [Note("natural_not_identified", message)] * bool(roles.post_treatment)


def wanted_effects(
    query: Query, question: Question, arms: Arms, readouts: Sequence[Readout]
) -> tuple[list[Estimand], dict[str, Estimand]]:
    """Return all that a question asks of one contrast and, among them, the split under the natural effects' names."""
    roles, model, split = query.roles, query.model, catalogue.split_effects(query.roles, arms)
    estimands = [*[catalogue.total_effect(roles, arms)] * bool(roles.post_treatment), *split.values()]
    if not roles.pooled and (
        question.via or (question.via is None and len(catalogue.via_paths(roles, model)) > 1)
    ):
        estimands += catalogue.via_effects(roles, arms, split["tnie"], model)
    if question.ordered:
        estimands += catalogue.path_effects(roles, arms)
    estimands += catalogue.controlled_effects(
        roles, arms, query.controlled, split, question.scale != "difference"
    )
    estimands += catalogue.written_effects(query.worlds)
    return estimands + (catalogue.world_risks(split) if readouts[0].horizon else []), split


def _effects(
    fit: Fit,
    question: Question,
    query: Query,
    arms: Arms,
    readouts: Sequence[Readout],
    people: People,
    all_rows: int,
) -> Iterator[Effect]:
    """The effects of one contrast, for one group of people."""
    roles, (estimands, split) = fit.roles, wanted_effects(query, question, arms, readouts)
    after_split = estimands.index(split["pnie"]) + 1
    population = Population(
        fit, question.average_over == "population", people.at, people.among, roles.front_door
    )
    baseline = next(world for world, sign in split["te"].signs.items() if sign < 0)
    caveat = lack_of_overlap(fit.table, roles, arms, people.at, people.among)
    for readout, found, differences in estimate(
        fit, question, estimands, readouts, population, baseline, all_rows, query.within_data
    ):
        parts = {key: differences[estimands.index(estimand)] for key, estimand in split.items()}
        shares = proportions(parts, question.level, fit.posterior.effective)
        if roles.pooled and question.via is not False:
            found += shares_of(fit, arms, found[estimands.index(split["tnie"])], question.level)
        yield from (
            readout.tagged(replace(effect, caveat=caveat or effect.caveat))
            for effect in (*found[:after_split], *shares, *found[after_split:])
            if effect.key.name != "risk" or readout.is_probability
        )


def caveat_notes(effects: list[Effect]) -> list[Note]:
    notes = []
    by_caveat: dict[tuple[bool, str], list[Key]] = {}
    for effect in effects:
        if effect.caveat:
            by_caveat.setdefault((effect.mean is None, effect.caveat), []).append(effect.key)
    for (is_proportion, caveat), keys in by_caveat.items():
        code = "proportion_not_meaningful" if is_proportion else "not_determined"
        notes.append(Note(code, f"{listing(keys)}: not meaningful, because {caveat}."))
    if rough := [effect.key for effect in effects if effect.simulation_error > _most_error(effect)]:
        message = (
            f"The simulation error of {listing(rough)} is over {MAX_ERROR:.0%} of the posterior sd, as happens with "
            "step functions, very heavy tails and effects near 0. It is included in mcse."
        )
        notes.append(Note("simulation_error", message))
    return notes


def _most_error(effect: Effect) -> float:
    return MAX_ERROR * (LOOSER if effect.key.name == "via_remainder" else 1)


def draws_notes(draws: int, level: float) -> list[Note]:
    enough = ceil(round(2 * MIN_TAIL_DRAWS / (1 - level), 6))
    fix = f"Use {enough:,} or more." if enough <= MAX_DRAWS else "Use a lower level."
    message = (
        f"{draws:,} draws are too few for {100 * level:.10g}% intervals, which come out too narrow. {fix}"
    )
    return [Note("few_draws", message)] if draws < enough else []

"""The answer to a question, and the notes that go with it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from chirho_mediation.effects.average import MEAN_TOLERANCE_FACTOR
from chirho_mediation.effects.effect import Effect, by_key
from chirho_mediation.effects.keys import Key
from chirho_mediation.effects.moderation import Curve
from chirho_mediation.effects.query import Query
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.effects.request import has_treated, treated_people
from chirho_mediation.errors import OptionError, listing
from chirho_mediation.notes import Note
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.question import MAX_DRAWS, Question
from chirho_mediation.study.roles import Roles

MIN_TAIL_DRAWS = 5  # beyond each end of an interval. With fewer, the interval comes out too narrow
MAX_SIMULATION_ERROR = 0.05  # as a share of the posterior sd. A larger one gets a note


@dataclass(frozen=True, eq=False)
class Answer:
    question: Question
    contrasts: tuple[Arms, ...]
    readouts: tuple[Readout, ...]
    effects: dict[str, Effect]
    notes: tuple[Note, ...]
    # The outcome's mean in each world that the total effect passes through.
    means: dict[str, Effect] = field(default_factory=dict)
    curves: dict[str, Curve] = field(default_factory=dict)  # of each indirect effect, along a moderator

    def with_effects(self, effects: Iterable[Effect], notes: Iterable[Note] = ()) -> "Answer":
        """Add effects, or replace those of the same keys."""
        return replace(self, effects=self.effects | by_key(effects), notes=(*self.notes, *notes))


def question_notes(query: Query, draws: int) -> list[Note]:
    """Return the notes on a question that can be written before the fit."""
    return [
        *_identification_notes(query.roles, query.question),
        *query.notes,
        *_untreated_notes(query),
        *draws_notes(draws, query.question.level),
    ]


def _identification_notes(roles: Roles, question: Question) -> list[Note]:
    if not roles.post_treatment or question.disparity:
        return []
    message = (
        f"Natural effects are left out: {roles.treatment} affects {listing(roles.post_treatment)}, which confounds "
        "the mediators and the outcome, so no data can identify them. The interventional effects stand in."
    )
    if roles.front_door:
        message = f"The front door runs through {listing(roles.post_treatment)} too, so the effects are interventional."
    return [Note("natural_not_identified", message)]


def _untreated_notes(query: Query) -> list[Note]:
    treatment = query.roles.treatment
    absent = [
        f"{arms.treated:g}"
        for arms in query.contrasts
        if has_treated(query, arms) and treated_people(query, arms) is None
    ]
    message = f"No rows have {treatment} = {listing(absent)}, so there is no effect on the treated."
    return [Note("no_ett", message)] if absent else []


def caveat_notes(effects: Sequence[Effect]) -> list[Note]:
    notes = []
    by_caveat: dict[tuple[str, str], list[Key]] = {}
    for effect in effects:
        if effect.caveat:
            code = "proportion_not_meaningful" if effect.key.is_proportion else "not_determined"
            by_caveat.setdefault((code, effect.caveat), []).append(effect.key)
    for (code, caveat), keys in by_caveat.items():
        notes.append(Note(code, f"{listing(keys)}: not meaningful, because {caveat}."))
    imprecise = [effect.key for effect in effects if _is_imprecise(effect, effects)]
    if imprecise:
        message = (
            f"The simulation error of {listing(imprecise)} is over {MAX_SIMULATION_ERROR:.0%} of the posterior sd, "
            "as happens with step functions, very heavy tails and effects near 0. It is included in mcse."
        )
        notes.append(Note("simulation_error", message))
    return notes


def _is_imprecise(effect: Effect, effects: Sequence[Effect]) -> bool:
    allowed = MAX_SIMULATION_ERROR
    if effect.key.name in ("via_remainder", "mean"):
        allowed *= MEAN_TOLERANCE_FACTOR
    if effect.key.name == "via_remainder" and effect.sd:
        # It is a difference of effects, and no more exact than they are.
        largest_sd = max(other.sd or 0.0 for other in effects if other.key.name.startswith("via"))
        allowed = max(allowed, MAX_SIMULATION_ERROR * largest_sd / effect.sd)
    return effect.simulation_error > allowed


def draws_notes(draws: int, level: float) -> list[Note]:
    enough = ceil(round(2 * MIN_TAIL_DRAWS / (1 - level), 6))
    fix = f"Use {enough:,} or more." if enough <= MAX_DRAWS else "Use a lower level."
    message = (
        f"{draws:,} draws are too few for {100 * level:.10g}% intervals, which come out too narrow. {fix}"
    )
    return [Note("few_draws", message)] if draws < enough else []


def curves_of(answer: Answer) -> dict[str, Curve]:
    if not answer.curves:
        raise OptionError("a Johnson-Neyman range needs a moderator that the equations take as a number")
    return answer.curves

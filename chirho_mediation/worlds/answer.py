"""From a fit and a question to effects."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import ceil

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.design_based import complier_shares
from chirho_mediation.inference.fit import Fit
from chirho_mediation.model.correlated import Correlated
from chirho_mediation.notes import Note
from chirho_mediation.spec.contrast import Arms
from chirho_mediation.spec.options import MAX_DRAWS, Question
from chirho_mediation.spec.roles import Roles
from chirho_mediation.worlds import estimands as catalogue
from chirho_mediation.worlds.average import ALL_ROWS, LOOSER
from chirho_mediation.worlds.estimate import as_risk, estimate
from chirho_mediation.worlds.groups import lack_of_overlap
from chirho_mediation.worlds.keys import Key
from chirho_mediation.worlds.moderation import Curve, curve_through, indexes, nodes_of
from chirho_mediation.worlds.population import Population
from chirho_mediation.worlds.query import Outline, People, Query
from chirho_mediation.worlds.readouts import Readout
from chirho_mediation.worlds.shares import shares_of
from chirho_mediation.worlds.standardize import unit_of
from chirho_mediation.worlds.summary import SAME_EFFECT, Effect, compare, proportions, summarise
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
    means: dict[str, Effect] = field(
        default_factory=dict
    )  # of the worlds that the total effect passes through
    curves: dict[str, Curve] = field(default_factory=dict)  # of each indirect effect, along a moderator


def answer(
    fit: Fit, question: Question, all_rows: int = ALL_ROWS, readouts: Sequence[Readout] = ()
) -> Answer:
    """`readouts` replace those that the question implies."""
    if fit.has_means:
        raise OptionError("that cannot go with a network, whose effects do not come from equations")
    roles, query = fit.roles, Query(Outline.of(fit), question)
    readouts = readouts or query.readouts
    effects, means, curves = list[Effect](), list[Effect](), dict[str, Curve]()
    level, worth = question.level, fit.posterior.effective
    for arms in query.contrasts:
        dose, asked = query.dose_tag(arms), _Contrast(fit, question, query, arms, readouts, all_rows)
        labels = [people.label if len(query.people) > 1 else "" for people in query.people]
        every = [*([("", query.everyone)] if query.everyone else []), *zip(labels, query.people, strict=True)]
        groups = []
        for label, people in every:
            groups.append(found := asked.effects(people))
            for kept, part in zip((effects, means), found, strict=True):
                kept += [effect.tagged("dose", dose).tagged("group", label) for effect in part]
        by_group = [own for own, _ in groups[-len(labels) :]]
        for label, group in zip(labels[1:], by_group[1:], strict=True):
            for later, first in zip(group, by_group[0], strict=True):
                if later.mean is not None:
                    gap = compare(later, first, level, worth)
                    effects.append(gap.tagged("dose", dose).tagged("comparison", f"{label} vs {labels[0]}"))
        if query.everyone:
            column, values = (
                fit.table[query.moderator],
                [people.at[query.moderator] for people in query.people],
            )
            effects += [
                index.tagged("dose", dose) for index in indexes(column, values, by_group, level, worth)
            ]
            if len(column.distinct) > 2 and not query.has_levels(column.name):
                curves |= {
                    str(key.tagged("dose", dose)): curve for key, curve in asked.curves(query.everyone)
                }
    if (kappa := fit.sampling.kappa) is not None:
        bootstrap = Bootstrap(fit.sampling, len(fit.table), fit.options.seed)
        shares = complier_shares(bootstrap, kappa, fit.sampling.design_weights, len(fit.posterior))
        share = Estimand(Key("compliers"), "share of compliers", f"those whom {roles.instrument} moves", {})
        effects.append(summarise(share, shares.clip(0, 1), question.level, len(shares), 0.0))
    notes = [
        *identification_notes(roles, question),
        *query.notes,
        # A moderator is often meant to move only some paths.
        *caveat_notes(
            [effect for effect in effects if not (query.everyone and effect.caveat == SAME_EFFECT)]
        ),
        *draws_notes(len(fit.posterior), question.level),
    ]
    return Answer(
        question.question(),
        tuple(query.contrasts),
        tuple(readouts),
        by_key(effects),
        tuple(notes),
        by_key(means),
        curves,
    )


def by_key(effects: Iterable[Effect]) -> dict[str, Effect]:
    return {str(effect.key): effect for effect in effects}


def identification_notes(roles: Roles, question: Question) -> list[Note]:
    message = (
        f"Natural effects are left out: {roles.treatment} affects {listing(roles.post_treatment)}, which confounds "
        "the mediators and the outcome, so no data can identify them. The interventional effects stand in."
    )
    if roles.front_door:
        message = f"The front door runs through {listing(roles.post_treatment)} too, so the effects are interventional."
    return [Note("natural_not_identified", message)] * bool(roles.post_treatment and not question.disparity)


def wanted_effects(
    query: Query, question: Question, arms: Arms
) -> tuple[list[Estimand], dict[str, Estimand]]:
    """Return all that a question asks of one contrast and, among them, the split under the natural effects' names."""
    roles = query.roles
    model = query.model
    confounded = isinstance(model.nodes[roles.outcome], Correlated)
    split = catalogue.split_effects(roles, arms, question.disparity, confounded)
    estimands = [*[catalogue.total_effect(roles, arms)] * split["te"].key.interventional, *split.values()]
    if not roles.pooled and (
        question.via or (question.via is None and len(catalogue.via_paths(roles, model)) > 1)
    ):
        estimands += catalogue.via_effects(roles, arms, split["tnie"], model)
    if question.ordered:
        estimands += catalogue.path_effects(roles, arms)
    estimands += catalogue.controlled_effects(
        roles, arms, query.controlled, split, question.scale != "difference"
    )
    return estimands + catalogue.written_effects(query.worlds), split


class _Contrast:
    """Answers a question for one pair of arms."""

    def __init__(
        self,
        fit: Fit,
        question: Question,
        query: Query,
        arms: Arms,
        readouts: Sequence[Readout],
        all_rows: int,
    ) -> None:
        self.fit, self.question, self.query, self.arms = fit, question, query, arms
        self.readouts, self.all_rows = readouts, all_rows
        self.estimands, self.split = wanted_effects(query, question, arms)

    def effects(self, people: People) -> tuple[list[Effect], list[Effect]]:
        """Also return the worlds' means."""
        fit, estimands, split, level = self.fit, self.estimands, self.split, self.question.level
        after_split, worth = max(map(estimands.index, split.values())) + 1, fit.posterior.effective
        caveat = lack_of_overlap(fit.table, fit.roles, self.arms, people.at, people.among)
        wanted, effects, means = (
            [*estimands, *catalogue.world_means(split["te"], split["tnie"])],
            list[Effect](),
            list[Effect](),
        )
        for readout, found, differences in self._estimate(wanted, people, self.query.within_data):
            parts = {key: differences[estimands.index(each)] for key, each in split.items()}
            shares = [
                _unless_assumed(share, parts)
                for share in proportions(parts, level, worth, self.question.scale)
            ]
            own = [*found[:after_split], *shares, *found[after_split : len(estimands)]]
            if fit.roles.pooled and self.question.via is not False:
                own += shares_of(fit, self.arms, found[estimands.index(split["tnie"])], level)
            risks = [as_risk(mean, readout, level, worth) for mean in found[len(estimands) :]]
            for kept, part in ((effects, own), (means, risks)):
                kept += [readout.tagged(replace(effect, caveat=caveat or effect.caveat)) for effect in part]
        return effects, means

    def curves(self, everyone: People) -> Iterator[tuple[Key, Curve]]:
        """Yield each readout's indirect effect along the moderator."""
        name, wanted = self.query.moderator, [self.split["te"], self.split["tnie"]]
        nodes = nodes_of(self.fit.table[name])
        by_node = [
            [
                readout.tagged(found[1])
                for readout, found, _ in self._estimate(
                    wanted, replace(everyone, at={**everyone.at, name: x}), False
                )
            ]
            for x in nodes.tolist()
        ]
        for along in zip(*by_node, strict=True):
            if not any(effect.caveat for effect in along):
                yield along[0].key, curve_through(nodes, along, self.question.level)

    def _estimate(
        self, estimands: Sequence[Estimand], people: People, within_data: bool
    ) -> Iterator[tuple[Readout, list[Effect], list[Effect]]]:
        fit, question = self.fit, self.question
        by_row = fit.roles.front_door or self.arms.is_shift
        population = Population(fit, question.average_over == "population", people.at, people.among, by_row)
        baseline = next(world for world, sign in self.split["te"].signs.items() if sign < 0)
        unit = unit_of(fit, question, self.arms)
        return estimate(
            fit, question, estimands, self.readouts, population, baseline, self.all_rows, within_data, unit
        )


def is_ruled_out(effect: Effect) -> bool:
    """Whether it is no effect in every draw, as when the model has no arrow to carry it."""
    return effect.sd == 0 and effect.mean == effect.is_ratio


def _unless_assumed(share: Effect, parts: Mapping[str, Effect]) -> Effect:
    """A share of 100% or 0% is no finding where the model leaves no room for one of its two parts."""
    names = ("pnde", "tnie") if share.key.name == "proportion_mediated" else ("tnde", "pnie")
    if share.key.disparity:
        nouns = ("the remaining disparity", "the reduction")
    else:
        nouns = ("the direct effect", "the indirect effect")
    ruled_out = [noun for name, noun in zip(names, nouns, strict=True) if is_ruled_out(parts[name])]
    if not ruled_out:
        return share
    return replace(share, caveat=f"the model fixes {' and '.join(ruled_out)} at 0")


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
    return MAX_ERROR * (LOOSER if effect.key.name in ("via_remainder", "mean") else 1)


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

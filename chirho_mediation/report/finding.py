"""The finding that was asked for, in a few sentences."""

from collections.abc import Iterator, Sequence

from chirho_mediation.effects.comparisons import SAME_EFFECT
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Key, Tag
from chirho_mediation.effects.moderation import Curve
from chirho_mediation.report.main_effects import (
    MAX_ROUTES_PER_STRATUM,
    Stratum,
    effects_named,
    largest_first,
    strata_of,
)
from chirho_mediation.report.numbers import decimals_for, fixed, null_value
from chirho_mediation.report.phrases import Phrases, capital, joined
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.moderator import listed_values

MAX_QUOTED = 4  # contrasts, horizons or groups that each get their figures
MAX_QUOTED_WITH_GROUPS = 2  # contrasts or horizons, when each takes several sentences about its groups


def finding(phrases: Phrases) -> str:
    # A comparison is one contrast on one readout. It has a stratum for everyone, for each group, or both.
    by_base: dict[tuple[Tag, ...], list[Stratum]] = {}
    for stratum in strata_of(phrases.answer):
        by_base.setdefault(stratum.base, []).append(stratum)
    comparisons = list(by_base.values())
    limit = MAX_QUOTED if len(comparisons[0]) == 1 else MAX_QUOTED_WITH_GROUPS
    quoted = comparisons if len(comparisons) <= limit else [comparisons[0], comparisons[-1]]

    sentences: list[str] = []
    for strata in quoted:
        groups = [stratum for stratum in strata if stratum.tag("group")]
        if groups:
            sentences += _moderation(phrases, strata, groups, is_first=not sentences)
        for stratum in strata:
            if stratum.tags != stratum.base:
                continue
            is_first = not sentences
            opening = "overall" if is_first or groups else "in turn"
            sentences += _decomposition(phrases, stratum, is_first, opening)
            if len(comparisons) == 1 and not groups:
                sentences += _further_effects(phrases, stratum)
    if len(quoted) < len(comparisons):
        sentences.append(f"The full table has the other {len(comparisons) - len(quoted)}.")
    for share in effects_named(phrases.answer, "compliers"):
        sentences.append(f"Compliers made up {phrases.amount(share)} of the population.")
    return " ".join(sentences)


def _decomposition(phrases: Phrases, stratum: Stratum, is_first: bool, opening: str) -> Iterator[str]:
    """The total effect and its two parts. The first figure of the finding also says what kind of interval it has."""
    total = stratum.get("te")
    direct = stratum.get("pnde")
    indirect = stratum.get("tnie")
    assert total is not None
    contrast = phrases.contrast(phrases.arms(total.key))
    opening = capital(phrases.people or opening)
    if total.caveat:
        yield f"{opening}, the {phrases.noun(total.key)} for {contrast} was {phrases.amount(total)}."
        return
    if total.key.disparity and direct and indirect:
        yield f"{opening}, {_disparity(phrases, total, direct, indirect, is_first)}"
        return
    verb = _direction(total, above="raised", below="lowered", unclear="did not clearly change")
    quantity = phrases.quantity(phrases.readout(total.key))
    yield f"{opening}, {contrast} {verb} {quantity}: the total effect was {phrases.amount(total, is_first)}."
    if direct and indirect:
        yield (
            f"The {phrases.noun(indirect.key)}, through {phrases.mediators}, was {phrases.amount(indirect)}, and the "
            f"{phrases.noun(direct.key)} was {phrases.amount(direct)}."
        )


def _direction(effect: Effect, above: str, below: str, unclear: str) -> str:
    """Choose a word by where the interval lies against no effect."""
    if not effect.is_clear:
        return unclear
    return above if (effect.estimate or 0) > null_value(effect.is_ratio) else below


def _disparity(phrases: Phrases, total: Effect, remaining: Effect, reduction: Effect, is_first: bool) -> str:
    arms = phrases.arms(total.key)
    treated = phrases.group(arms.treated)
    control = phrases.group(arms.control)
    quantity = phrases.quantity(phrases.readout(total.key))
    verb = "were" if quantity.startswith("the odds") else "was"
    direction = _direction(total, above="higher", below="lower", unclear="not clearly higher or lower")
    comparison = f"{quantity} {verb} {direction} where {treated} than where {control}"
    if phrases.roles.covariates:
        comparison += f", at the same {phrases.names(phrases.roles.covariates, MAX_QUOTED)}"
    preposition = "by a factor of" if reduction.is_ratio else "of"
    return (
        f"{comparison}: the disparity was {phrases.amount(total, is_first)}. If those with {treated} had "
        f"the other group's distribution of {phrases.mediators}, it would be {phrases.amount(remaining)}. That is a "
        f"reduction {preposition} {phrases.amount(reduction)}."
    )


def _further_effects(phrases: Phrases, stratum: Stratum) -> Iterator[str]:
    """What else was asked of one contrast."""
    share = stratum.get("proportion_mediated")
    if share and share.caveat:
        yield f"No proportion is given, because {share.caveat}."
    elif share:
        noun = "share that would go" if share.key.disparity else "proportion mediated"
        yield f"The {noun} was {phrases.amount(share)}."
    routes = [effect for effect in stratum.routes() if effect.key.is_route]
    if routes:
        yield _routes_sentence(phrases, routes)
    for effect in stratum.named("cde")[:MAX_QUOTED]:
        yield (
            f"With {phrases.setting(effect.key.of)} for everyone, the controlled direct effect was "
            f"{phrases.amount(effect)}."
        )
    # The plain total effect is among these, but has had its sentence.
    for effect in stratum.named("effect", "ett", "te", "bound")[: MAX_QUOTED + 1]:
        if effect.key.of or effect.key.name == "ett":
            yield f"The {phrases.title(effect)} was {phrases.amount(effect)}."


def _routes_sentence(phrases: Phrases, routes: list[Effect]) -> str:
    """Give the part of every mediator or, of many, the largest parts whose intervals leave out no effect."""
    subject = "path-specific effects" if routes[0].key.name == "path" else "parts"
    if len(routes) > MAX_ROUTES_PER_STRATUM:
        subject = f"largest {subject}"
        routes = largest_first(effect for effect in routes if effect.is_clear)[: MAX_ROUTES_PER_STRATUM - 1]
    if not routes:
        return "No single mediator clearly carried a part."
    amounts = joined(f"{phrases.amount(effect)} {phrases.title(effect)}" for effect in routes)
    return f"The {subject} were {amounts}."


def _moderation(
    phrases: Phrases, strata: Sequence[Stratum], groups: Sequence[Stratum], is_first: bool
) -> Iterator[str]:
    """Say how the indirect effect differs between groups or along a moderator, and whether the direct one does."""
    by_group = _effect_in_each(groups, "tnie")
    key = by_group[0].key
    moderator = phrases.moderator
    between_groups = [stratum for stratum in strata if stratum.tag("comparison")]
    differences = _effect_in_each(between_groups, "tnie")
    index = next((effect for stratum in strata for effect in stratum.named("index")), None)
    if index and index.caveat:
        index = None

    # The index compares only the two ends, between which the effect may rise and fall.
    varies = any(effect.is_clear for effect in [index, *differences] if effect)
    if varies:
        verb = "varied"
    elif _is_held_equal(phrases, differences):
        verb = "was not allowed by the equations to vary"
    else:
        verb = "did not clearly vary"
    along = f"with {phrases.name(moderator)}" if moderator else "between the groups"
    yield f"{_indirect_subject(phrases, key)} {verb} {along}."
    yield _groups_sentence(phrases, by_group, is_first)

    if index and moderator:
        yield _index_sentence(phrases, index, moderator)
    elif len(differences) == 1 and not differences[0].caveat:
        measure = "ratio" if by_group[0].is_ratio else "difference"
        yield f"The {measure} between them was {phrases.amount(differences[0])}."
    curve = phrases.answer.curves.get(str(key.without("group")))
    if moderator and curve:
        yield _range_sentence(phrases, phrases.noun(key), moderator, curve)
    direct_differences = _effect_in_each(between_groups, "pnde")
    if any(difference.is_clear for difference in direct_differences):
        verb = "also varied" if varies else "varied"
        yield f"The {phrases.noun(direct_differences[0].key)} {verb} {along}."


def _effect_in_each(strata: Sequence[Stratum], name: str) -> list[Effect]:
    effects = (stratum.get(name) for stratum in strata)
    return [effect for effect in effects if effect]


def _is_held_equal(phrases: Phrases, differences: Sequence[Effect]) -> bool:
    """Whether the equations lack the terms that would let the indirect effect differ between the groups."""
    if phrases.moderator and any(note.code == "no_moderation_terms" for note in phrases.answer.notes):
        return True
    return all(difference.caveat == SAME_EFFECT for difference in differences)


def _indirect_subject(phrases: Phrases, key: Key) -> str:
    """Write `The indirect effect of therapy (1 versus 0) on mean sleep, through worry,`."""
    opening = capital(f"{phrases.people}, the") if phrases.people else "The"
    contrast = phrases.contrast(phrases.arms(key))
    quantity = phrases.quantity(phrases.readout(key))
    if key.disparity:
        return f"{opening} {phrases.noun(key)} for {contrast} in {quantity}, from equal {phrases.mediators},"
    return f"{opening} {phrases.noun(key)} of {contrast} on {quantity}, through {phrases.mediators},"


def _groups_sentence(phrases: Phrases, by_group: Sequence[Effect], is_first: bool) -> str:
    """Give the effect in every group or, of many, in the two where it is lowest and highest."""

    def in_group(effect: Effect, named: bool = False) -> str:
        return f"{phrases.amount(effect, named)} where {phrases.setting(effect.key.tag('group') or '')}"

    meaningful = [effect for effect in by_group if not effect.caveat]
    if len(by_group) > MAX_QUOTED and meaningful:
        ranked = sorted(meaningful, key=lambda effect: effect.estimate or 0)
        return f"It ran from {in_group(ranked[0], is_first)} to {in_group(ranked[-1])}."
    first, *others = by_group
    amounts = joined([in_group(first, is_first), *map(in_group, others)])
    if len(by_group) == 3 and _is_at_percentiles(phrases):
        return f"It was {amounts}, which are its 16th, 50th and 84th percentiles."
    return f"It was {amounts}."


def _is_at_percentiles(phrases: Phrases) -> bool:
    """Whether the moderator is a quantity whose values the user left to us."""
    if not phrases.moderator:
        return False
    column = phrases.table[phrases.moderator]
    is_quantity = len(column.distinct) > MAX_ARMS and not column.levels
    return is_quantity and not listed_values(phrases.answer.question)


def _index_sentence(phrases: Phrases, index: Effect, moderator: str) -> str:
    levels = phrases.table[moderator].levels
    if levels:
        step = f"from {levels[0]} to {levels[-1]}"
    else:
        one_unit = f"1 {phrases.name.unit(moderator)}".rstrip()
        step = f"for an increase of {one_unit} in {phrases.name(moderator)}"
    change = "ratio" if index.is_ratio else "change"
    return f"The {phrases.title(index)}, its {change} {step}, was {phrases.amount(index)}."


def _range_sentence(phrases: Phrases, noun: str, moderator: str, curve: Curve) -> str:
    """Give the Johnson-Neyman ranges: the values of the moderator at which the interval leaves out no effect."""
    low, high = curve.values[[0, -1]]
    name = phrases.name(moderator)
    null = null_value(curve.is_ratio)

    def with_unit(value: float) -> str:
        decimals = decimals_for((high - low) / 10, value)
        return f"{fixed(value, decimals)} {phrases.name.unit(moderator)}".rstrip()

    ranges = []
    for start, end, sign in curve.ranges():
        if start == low and end == high:
            where = f"over the whole range of {name}"
        elif start == low:
            where = f"where {name} was below {with_unit(end)}"
        elif end == high:
            where = f"where {name} was above {with_unit(start)}"
        else:
            where = f"where {name} was between {with_unit(start)} and {with_unit(end)}"
        side = "above" if sign > 0 else "below"
        ranges.append(f"{side} {null} {where}")
    if not ranges:
        return f"The interval of the {noun} included {null} over the whole range of {name}."
    return f"The interval of the {noun} lay {joined(ranges)}."

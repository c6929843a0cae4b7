"""The finding that was asked for, in a few sentences."""

from collections.abc import Iterator, Sequence

from chirho_mediation.effects.comparisons import SAME_EFFECT
from chirho_mediation.effects.keys import Tag
from chirho_mediation.effects.moderation import Curve
from chirho_mediation.report.main_effects import MAX_ROUTES_EACH, Stratum, strata_of
from chirho_mediation.report.numbers import decimals_for, fixed
from chirho_mediation.report.phrases import Phrases, capital, joined
from chirho_mediation.study.contrast import MAX_ARMS
from chirho_mediation.study.moderator import listed_values

MAX_TOLD = 4  # contrasts, horizons or groups that each get their figures


def finding(phrases: Phrases) -> str:
    by_base: dict[tuple[Tag, ...], list[Stratum]] = {}
    for stratum in strata_of(phrases.answer):
        by_base.setdefault(stratum.base, []).append(stratum)
    every, said = list(by_base.values()), list[str]()
    most = MAX_TOLD if len(every[0]) == 1 else 2
    for strata in every if len(every) <= most else [every[0], every[-1]]:
        groups = [stratum for stratum in strata if stratum.tag("group")]
        if groups:
            said += _variation(phrases, strata, groups, not said)
        for overall in (stratum for stratum in strata if stratum.tags == stratum.base):
            said += _split(phrases, overall, not said, "overall" if groups or len(every) == 1 else "")
            said += _parts(phrases, overall) if len(every) == 1 and not groups else []
    said += [f"The full table has the other {len(every) - 2}."] * (len(every) > most)
    for share in (effect for effect in phrases.answer.effects.values() if effect.key.name == "compliers"):
        said.append(f"Compliers made up {phrases.amount(share)} of the population.")
    return " ".join(said)


def _split(phrases: Phrases, stratum: Stratum, is_first: bool, opening: str) -> Iterator[str]:
    total, direct, indirect = (stratum.get(name) for name in ("te", "pnde", "tnie"))
    assert total is not None
    arms, quantity = phrases.arms(total.key), phrases.quantity(phrases.readout(total.key))
    opening = capital(phrases.people or opening or ("overall" if is_first else "in turn"))
    rises = (total.estimate or 0) > total.is_ratio
    if total.caveat:
        yield f"{opening}, the {phrases.noun(total.key)} for {phrases.contrast(arms)} was {phrases.amount(total)}."
        return
    if total.key.disparity and direct and indirect:
        how = ("higher" if rises else "lower") if total.is_clear else "not clearly higher or lower"
        treated, control = phrases.group(arms.treated), phrases.group(arms.control)
        alike = f", at the same {phrases.names(phrases.roles.covariates, MAX_TOLD)}" * bool(
            phrases.roles.covariates
        )
        yield (
            f"{opening}, {quantity} {'were' if quantity.startswith('the odds') else 'was'} {how} where {treated} than "
            f"where {control}{alike}: the disparity was {phrases.amount(total, is_first)}. If those with {treated} had "
            f"the other group's distribution of {phrases.mediators}, it would be {phrases.amount(direct)}. That is a "
            f"reduction {'by a factor of' if indirect.is_ratio else 'of'} {phrases.amount(indirect)}."
        )
        return
    verb = ("raised" if rises else "lowered") if total.is_clear else "did not clearly change"
    yield (
        f"{opening}, {phrases.contrast(arms)} {verb} {quantity}: the total effect was "
        f"{phrases.amount(total, is_first)}."
    )
    if direct and indirect:
        yield (
            f"The {phrases.noun(indirect.key)}, through {phrases.mediators}, was {phrases.amount(indirect)}, and the "
            f"{phrases.noun(direct.key)} was {phrases.amount(direct)}."
        )


def _parts(phrases: Phrases, stratum: Stratum) -> Iterator[str]:
    """What else was asked of one contrast."""
    if (share := stratum.get("proportion_mediated")) and not share.caveat:
        yield (
            f"The {'share that would go' if share.key.disparity else 'proportion mediated'} was "
            f"{phrases.amount(share)}."
        )
    elif share and share.caveat:
        yield f"No proportion is given, because {share.caveat}."
    routes = [e for e in stratum.routes(10**9) if e.key.is_route]
    largest = sorted((e for e in routes if e.is_clear), key=lambda e: -abs((e.estimate or 0) - e.is_ratio))
    if told := routes if len(routes) <= MAX_ROUTES_EACH else largest[: MAX_ROUTES_EACH - 1]:
        kind = "path-specific effects" if told[0].key.name == "path" else "parts"
        which = kind if told is routes else f"largest {kind}"
        yield f"The {which} were {joined(f'{phrases.amount(effect)} {phrases.title(effect)}' for effect in told)}."
    elif routes:
        yield "No single mediator clearly carried a part."
    for effect in stratum.named("cde")[:MAX_TOLD]:
        yield (
            f"With {phrases.setting(effect.key.of)} for everyone, the controlled direct effect was "
            f"{phrases.amount(effect)}."
        )
    for effect in stratum.named("effect", "ett", "te", "bound")[: MAX_TOLD + 1]:
        if effect.key.of or effect.key.name == "ett":
            yield f"The {phrases.title(effect)} was {phrases.amount(effect)}."


def _variation(
    phrases: Phrases, strata: Sequence[Stratum], groups: Sequence[Stratum], is_first: bool
) -> Iterator[str]:
    effects = [effect for group in groups if (effect := group.get("tnie"))]
    gaps = {
        name: [e for s in strata if s.tag("comparison") and (e := s.get(name))] for name in ("tnie", "pnde")
    }
    index = next((e for stratum in strata for e in stratum.named("index")), None)
    key, moderator = effects[0].key, phrases.moderator
    varies = index.is_clear if index and not index.caveat else any(gap.is_clear for gap in gaps["tnie"])
    along = f"with {phrases.name(moderator)}" if moderator else "between the groups"
    subject = ("for {} in {}, from equal {}," if key.disparity else "of {} on {}, through {},").format(
        phrases.contrast(phrases.arms(key)), phrases.quantity(phrases.readout(key)), phrases.mediators
    )
    opening = capital(f"{phrases.people}, the" if phrases.people else "the")
    verb = "varied" if varies else "did not clearly vary"
    is_held = moderator and any(note.code == "no_moderation_terms" for note in phrases.answer.notes)
    if not varies and (is_held or all(gap.caveat == SAME_EFFECT for gap in gaps["tnie"])):
        verb = "was not allowed by the equations to vary"
    yield f"{opening} {phrases.noun(key)} {subject} {verb} {along}."
    ranked = sorted(
        (effect for effect in effects if not effect.caveat), key=lambda effect: effect.estimate or 0
    )
    told = effects if len(effects) <= MAX_TOLD or not ranked else [ranked[0], ranked[-1]]
    figures = [
        f"{phrases.amount(effect, is_first and effect is told[0])} where "
        f"{phrases.setting(effect.key.tag('group') or '')}"
        for effect in told
    ]
    are_percentiles = moderator and len(effects) == 3 and len(phrases.table[moderator].distinct) > MAX_ARMS
    are_percentiles = are_percentiles and not (
        phrases.table[str(moderator)].levels or listed_values(phrases.answer.question)
    )
    ending = ", which are its 16th, 50th and 84th percentiles" * bool(are_percentiles)
    yield f"It was {joined(figures)}{ending}." if told is effects else f"It ran from {' to '.join(figures)}."
    if index and moderator and not index.caveat:
        levels, unit = phrases.table[moderator].levels, f"1 {phrases.name.unit(moderator)}".rstrip()
        step = (
            f"from {levels[0]} to {levels[-1]}"
            if levels
            else f"for an increase of {unit} in {phrases.name(moderator)}"
        )
        change = "ratio" if index.is_ratio else "change"
        yield f"The {phrases.title(index)}, its {change} {step}, was {phrases.amount(index)}."
    elif len(gaps["tnie"]) == 1 and not gaps["tnie"][0].caveat:
        yield (
            f"The {'ratio' if effects[0].is_ratio else 'difference'} between them was "
            f"{phrases.amount(gaps['tnie'][0])}."
        )
    if moderator and (curve := phrases.answer.curves.get(str(key.without("group")))):
        yield _range_sentence(phrases, phrases.noun(key), moderator, curve)
    if any(gap.is_clear for gap in gaps["pnde"]):
        yield f"The {phrases.noun(gaps['pnde'][0].key)} {'also ' * varies}varied {along}."


def _range_sentence(phrases: Phrases, noun: str, moderator: str, curve: Curve) -> str:
    (low, high), name, null = curve.values[[0, -1]], phrases.name(moderator), int(curve.is_ratio)

    def value(x: float) -> str:
        return f"{fixed(x, decimals_for((high - low) / 10, x))} {phrases.name.unit(moderator)}".rstrip()

    said = []
    for start, end, sign in curve.ranges():
        where = f"was between {value(start)} and {value(end)}"
        where = (
            f"was below {value(end)}"
            if start == low
            else f"was above {value(start)}"
            if end == high
            else where
        )
        where = f"over the whole range of {name}" if (start, end) == (low, high) else f"where {name} {where}"
        said.append(f"{'above' if sign > 0 else 'below'} {null} {where}")
    return (
        f"The interval of the {noun} lay {joined(said)}."
        if said
        else f"The interval of the {noun} included {null} over the whole range of {name}."
    )

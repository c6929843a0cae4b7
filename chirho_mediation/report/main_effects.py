"""The effects that were asked for, and the one table that holds them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Tag
from chirho_mediation.report.phrases import Phrases, capital

MAX_ROUTES, MAX_ROUTES_EACH = 10, 4  # in a table of one set of effects, and of several
MAX_STRATA = 12
_MINOR = ("tnde", "pnie", "proportion_explained")
_SPLIT = ("te", "pnde", "tnie")


@dataclass
class Stratum:
    """The effects that share their tags: those on one readout, of one contrast, in one group or between two."""

    tags: tuple[Tag, ...]
    effects: list[Effect] = field(default_factory=list)
    means: list[Effect] = field(default_factory=list)

    def get(self, name: str) -> Effect | None:
        return next((e for e in self.effects if e.key.name == name and not (e.key.of or e.key.excess)), None)

    def named(self, *names: str) -> list[Effect]:
        """An excess is another number than the effect that it is named for, so it is left out."""
        return [effect for effect in self.effects if effect.key.name in names and not effect.key.excess]

    def tag(self, kind: str) -> str:
        return next((tag.text for tag in self.tags if tag.kind == kind), "")

    @property
    def base(self) -> tuple[Tag, ...]:
        return tuple(tag for tag in self.tags if tag.kind not in ("group", "comparison"))

    def routes(self, most: int) -> list[Effect]:
        """The path-specific effects if there are any, or else those through each mediator. Of many, the largest."""
        found = self.named("path") or self.named("via")
        kept = sorted(found, key=lambda effect: -abs((effect.estimate or 0) - effect.is_ratio))[:most]
        return [effect for effect in found if effect in kept]


def strata_of(answer: Answer) -> list[Stratum]:
    """Sensitivity analyses and restricted means are left out."""
    found: dict[tuple[Tag, ...], Stratum] = {}
    for effect in (
        e for e in answer.effects.values() if not e.key.is_sensitivity and e.key.name != "compliers"
    ):
        found.setdefault(effect.key.tags, Stratum(effect.key.tags)).effects.append(effect)
    for mean in answer.means.values():
        found[mean.key.tags].means.append(mean)
    return [stratum for stratum in found.values() if stratum.tag("readout") != "rmst"]


def headline(answer: Answer) -> tuple[dict[str, Effect], tuple[Tag, ...]]:
    """Return the first total, direct and indirect effects, under the natural effects' names, and their tags."""
    first = strata_of(answer)[0]
    return {name: effect for name in _SPLIT if (effect := first.get(name))}, first.tags


def main_effect(answer: Answer) -> Effect:
    """The first indirect effect or, where nothing is split, the total effect."""
    effects, _ = headline(answer)
    return effects.get("tnie") or effects["te"]


class Row(NamedTuple):
    key: str  # or the tags that its keys share
    title: str
    cells: tuple[str, ...]
    is_header: bool = False


def main_table(phrases: Phrases) -> list[Row]:
    strata = strata_of(phrases.answer)
    rows = (
        _of_several(phrases, strata)
        if len(strata) > 1 and strata[0].get("tnie")
        else _one_by_one(phrases, strata)
    )
    for share in (effect for effect in phrases.answer.effects.values() if effect.key.name == "compliers"):
        cells = phrases.figures(share) if len(rows[0].cells) == 2 else (phrases.cell(share), "", "")
        rows.append(Row(str(share.key), capital(share.title), cells))
    return rows


def effect_rows(phrases: Phrases, effects: Iterable[Effect]) -> list[Row]:
    return [
        Row(
            str(effect.key),
            "  " * (effect.key.name in ("via", "path", "via_remainder"))
            + capital(phrases.full_title(effect)),
            ("", "not meaningful") if effect.caveat else phrases.figures(effect),
        )
        for effect in effects
    ]


def _one_by_one(phrases: Phrases, strata: list[Stratum]) -> list[Row]:
    rows = [Row("", _measure(phrases, strata), ("Estimate", capital(phrases.interval)), True)]
    for stratum in strata[:MAX_STRATA]:
        parts = stratum.routes(MAX_ROUTES)
        parts += [e for e in stratum.named("via_remainder") if e.sd and not stratum.named("path")]
        is_four_way = bool(stratum.named("int_med"))
        others = [
            effect
            for effect in stratum.effects
            if effect.key.name not in (*_SPLIT, *_MINOR, "via", "path", "via_remainder")
            or (effect.key.name == "pnie" and is_four_way)
            or effect.key.excess
        ]
        shown = stratum.named(*_SPLIT)
        rows += effect_rows(
            phrases, [*shown, *parts, *(e for e in others if not (e.caveat and e.mean is None))]
        )
    rows += _left_out(len(strata) - MAX_STRATA, 2)
    for stratum in (stratum for stratum in strata[:MAX_STRATA] if stratum.means):
        rows.append(Row("", _mean_title(phrases, stratum.means[0]), ("", ""), True))
        rows += [
            Row("", f"  {title}", ("", "not meaningful") if mean.caveat else phrases.figures(mean))
            for title, mean in zip(world_titles(phrases, stratum.means), stratum.means, strict=True)
        ]
    return rows


def _of_several(phrases: Phrases, strata: list[Stratum]) -> list[Row]:
    """A row for each contrast, group or horizon, and a column for each of the three effects."""
    has_index = any(stratum.named("index") for stratum in strata)
    shown = [stratum for stratum in strata if not (has_index and stratum.tag("comparison"))]
    count = len(shown)
    shown = shown if count <= MAX_STRATA else [s for s in shown if not s.tag("comparison")][:MAX_STRATA]
    first = [effect.key for name in _SPLIT if (effect := strata[0].get(name))]
    rows = [Row("", _measure(phrases, strata), tuple(capital(phrases.noun(key)) for key in first), True)]
    for stratum in shown:
        key = stratum.effects[0].key.suffix
        rows.append(
            Row(
                key,
                phrases.tags(stratum.tags) or "Overall",
                tuple(phrases.cell(stratum.get(name)) for name in _SPLIT),
            )
        )
        if len(shown) <= MAX_STRATA // 2:
            parts = [e for e in stratum.routes(2 * MAX_ROUTES) if e.key.is_route]
            for effect in (
                *parts[: MAX_ROUTES_EACH * (len(parts) <= MAX_ROUTES_EACH)],
                *stratum.named("cde", "effect"),
            ):
                cells = ["", "", ""]
                cells[2 if effect in parts else 1 if effect.key.name == "cde" else 0] = phrases.cell(effect)
                rows.append(Row("", f"  {phrases.title(effect)}", tuple(cells)))
    rows += _left_out(count - len(shown), 3)
    for stratum in shown:
        kind = "path" if stratum.named("path") else "via"
        for index in stratum.named("index"):
            if index.key.of == phrases.moderator or (
                f", {kind} " in index.key.of and len(phrases.roles.routes) <= MAX_ROUTES_EACH
            ):
                rows.append(effect_rows(phrases, [index])[0]._replace(cells=("", "", phrases.cell(index))))
    with_means = [
        stratum for stratum in shown if stratum.means and not (phrases.moderator and stratum.tag("group"))
    ]
    if with_means and len(with_means) <= MAX_STRATA // 2:
        means = with_means[0].means
        title = (
            _mean_title(phrases, means[0])
            if len({phrases.readout(s.means[0].key) for s in with_means}) == 1
            else ""
        )
        title = title or ("Risk" if means[0].key.name == "risk" else "Probability")
        rows.append(
            Row("", title, tuple(world_titles(phrases, means, len(phrases.answer.contrasts) > 1)), True)
        )
        rows += [
            Row("", phrases.tags(s.tags) or "Overall", tuple(map(phrases.cell, s.means))) for s in with_means
        ]
    return rows


def _left_out(count: int, cells: int) -> list[Row]:
    return [Row("", f"and {count} more, in the full table", ("",) * cells)] * (count > 0)


def _measure(phrases: Phrases, strata: list[Stratum]) -> str:
    readout = phrases.readout(strata[0].effects[0].key)
    unit = "" if phrases.answer.question.standardize else phrases.unit(readout)
    on_survival = " in survival" * bool(
        readout.horizon and not readout.is_risk and phrases.answer.question.scale != "hazard_ratio"
    )
    return capital(phrases.measure(readout)) + on_survival + f" ({unit})" * bool(unit)


def _mean_title(phrases: Phrases, mean: Effect) -> str:
    readout, unit = phrases.readout(mean.key), phrases.name.unit(phrases.roles.outcome)
    title = capital((readout.risk or readout.description).removeprefix("the "))
    return title + f" ({unit})" * bool(unit and not readout.is_probability)


def world_titles(phrases: Phrases, means: list[Effect], for_any_arm: bool = False) -> list[str]:
    """For the worlds of control and of treatment and, between them, any with the mediators as under control."""
    arms, disparity = phrases.arms(means[0].key), phrases.answer.question.disparity
    control, treated = phrases.group(arms.control), "each group" if disparity else "treated"
    borrowed = f"as where {control}" if disparity else "as under control"
    if arms.is_shift:
        control, treated, borrowed = "as observed", "shifted", "as observed"
    elif phrases.later:
        control = "control"
    elif not for_any_arm:
        treated = phrases.group(arms.treated)
    between = f"{treated}, mediator{'s' * (len(phrases.roles.routes) > 1)} {borrowed}"
    return [control, *[between] * (len(means) - 2), treated]

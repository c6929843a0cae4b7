"""The effects that were asked for, and the one table that holds them."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Tag
from chirho_mediation.report.numbers import null_value
from chirho_mediation.report.phrases import NOT_MEANINGFUL, Phrases, capital

# These keep the main table to about one screen. The full table has everything.
MAX_ROUTES = 10  # mediators with a row, in a table of one set of effects
MAX_ROUTES_PER_STRATUM = 4  # the same in a table of several sets, and in a sentence
MAX_STRATA = 12
MAX_DETAILED_STRATA = 6  # with more strata, their routes and means are left out

MAIN_EFFECTS = ("te", "pnde", "tnie")
_ONLY_IN_FULL_TABLE = ("tnde", "pnie", "proportion_explained")
_PARTS_OF_INDIRECT = ("via", "path", "via_remainder")


@dataclass
class Stratum:
    """The effects that share their tags: those on one readout, of one contrast, in one group or between two."""

    tags: tuple[Tag, ...]
    effects: list[Effect] = field(default_factory=list)
    means: list[Effect] = field(default_factory=list)

    def get(self, name: str) -> Effect | None:
        return next((effect for effect in self.named(name) if not effect.key.of), None)

    def named(self, *names: str) -> list[Effect]:
        """An excess is another number than the effect that it is named for, so it is left out."""
        return [effect for effect in self.effects if effect.key.name in names and not effect.key.excess]

    def tag(self, kind: str) -> str:
        return next((tag.text for tag in self.tags if tag.kind == kind), "")

    @property
    def base(self) -> tuple[Tag, ...]:
        """The tags of the same contrast and readout over all groups."""
        return tuple(tag for tag in self.tags if tag.kind not in ("group", "comparison"))

    def routes(self, most: int | None = None) -> list[Effect]:
        """The path-specific effects if there are any, or else those through each mediator. Of many, the largest."""
        routes = self.named("path") or self.named("via")
        largest = largest_first(routes)[:most]
        return [effect for effect in routes if effect in largest]


def largest_first(effects: Iterable[Effect]) -> list[Effect]:
    """Sort effects by their distance from no effect."""
    return sorted(effects, key=lambda effect: -abs((effect.estimate or 0) - null_value(effect.is_ratio)))


def effects_named(answer: Answer, name: str) -> list[Effect]:
    return [effect for effect in answer.effects.values() if effect.key.name == name]


def strata_of(answer: Answer) -> list[Stratum]:
    """Sensitivity analyses and restricted means are left out."""
    by_tags: dict[tuple[Tag, ...], Stratum] = {}
    for effect in answer.effects.values():
        key = effect.key
        if not key.is_sensitivity and key.name != "compliers":
            by_tags.setdefault(key.tags, Stratum(key.tags)).effects.append(effect)
    for mean in answer.means.values():
        by_tags[mean.key.tags].means.append(mean)
    return [stratum for stratum in by_tags.values() if stratum.tag("readout") != "rmst"]


def headline(answer: Answer) -> dict[str, Effect]:
    """Return the first total, direct and indirect effects, under the natural effects' names."""
    first = strata_of(answer)[0]
    effects = {name: first.get(name) for name in MAIN_EFFECTS}
    return {name: effect for name, effect in effects.items() if effect}


def main_effect(answer: Answer) -> Effect:
    """The first indirect effect or, where nothing is split, the total effect."""
    effects = headline(answer)
    return effects.get("tnie") or effects["te"]


class Row(NamedTuple):
    key: str  # or the tags that its keys share
    title: str
    cells: tuple[str, ...]
    is_header: bool = False


def main_table(phrases: Phrases) -> list[Row]:
    strata = strata_of(phrases.answer)
    has_row_per_stratum = len(strata) > 1 and strata[0].get("tnie") is not None
    rows = _row_per_stratum(phrases, strata) if has_row_per_stratum else _row_per_effect(phrases, strata)
    for share in effects_named(phrases.answer, "compliers"):
        cells = (phrases.cell(share), "", "") if has_row_per_stratum else phrases.figures(share)
        rows.append(Row(str(share.key), capital(share.title), cells))
    return rows


def effect_row(phrases: Phrases, effect: Effect) -> Row:
    indent = "  " if effect.key.name in _PARTS_OF_INDIRECT else ""
    return Row(str(effect.key), indent + capital(phrases.full_title(effect)), _two_cells(phrases, effect))


def _two_cells(phrases: Phrases, effect: Effect) -> tuple[str, str]:
    return ("", NOT_MEANINGFUL) if effect.caveat else phrases.figures(effect)


def _row_per_effect(phrases: Phrases, strata: list[Stratum]) -> list[Row]:
    """A row for each effect, with its estimate and its interval, and then the means in the worlds compared."""
    shown = strata[:MAX_STRATA]
    rows = [Row("", _measure(phrases, strata), ("Estimate", capital(phrases.interval)), is_header=True)]
    for stratum in shown:
        rows += [effect_row(phrases, effect) for effect in _effects_shown(stratum)]
    rows += _left_out(len(strata) - len(shown), cell_count=2)
    for stratum in shown:
        if not stratum.means:
            continue
        rows.append(Row("", _mean_title(phrases, stratum.means[0]), ("", ""), is_header=True))
        for title, mean in zip(world_titles(phrases, stratum.means), stratum.means, strict=True):
            rows.append(Row("", f"  {title}", _two_cells(phrases, mean)))
    return rows


def _effects_shown(stratum: Stratum) -> list[Effect]:
    """The main effects, then the parts of the indirect one, then whatever else was asked for."""
    shown = [*stratum.named(*MAIN_EFFECTS), *stratum.routes(MAX_ROUTES)]
    if not stratum.named("path"):
        shown += [remainder for remainder in stratum.named("via_remainder") if remainder.sd]
    usual = {*MAIN_EFFECTS, *_PARTS_OF_INDIRECT, *_ONLY_IN_FULL_TABLE}
    # The pure indirect effect is one of the parts of the four-way decomposition.
    if stratum.named("int_med"):
        usual.remove("pnie")
    for effect in stratum.effects:
        is_further = effect.key.name not in usual or effect.key.excess
        is_undefined = effect.caveat and effect.mean is None
        if is_further and not is_undefined:
            shown.append(effect)
    return shown


def _row_per_stratum(phrases: Phrases, strata: list[Stratum]) -> list[Row]:
    """A row for each contrast, group or horizon, and a column for each of the three effects."""
    without_comparisons = [stratum for stratum in strata if not stratum.tag("comparison")]
    # An index of moderated mediation takes the place of the comparisons between groups.
    has_index = any(stratum.named("index") for stratum in strata)
    wanted = without_comparisons if has_index else strata
    shown = wanted if len(wanted) <= MAX_STRATA else without_comparisons[:MAX_STRATA]

    nouns = tuple(capital(phrases.noun(effect.key)) for effect in headline(phrases.answer).values())
    rows = [Row("", _measure(phrases, strata), nouns, is_header=True)]
    for stratum in shown:
        cells = tuple(phrases.cell(stratum.get(name)) for name in MAIN_EFFECTS)
        rows.append(Row(stratum.effects[0].key.suffix, _stratum_title(phrases, stratum), cells))
        if len(shown) <= MAX_DETAILED_STRATA:
            rows += _detail_rows(phrases, stratum)
    rows += _left_out(len(wanted) - len(shown), cell_count=3)
    for stratum in shown:
        rows += _index_rows(phrases, stratum)
    return rows + _mean_rows(phrases, shown)


def _stratum_title(phrases: Phrases, stratum: Stratum) -> str:
    return phrases.tags(stratum.tags) or "Overall"


def _cells_under(column: str, text: str) -> tuple[str, ...]:
    """Fill only the cell under one of the main effects."""
    return tuple(text if name == column else "" for name in MAIN_EFFECTS)


def _detail_rows(phrases: Phrases, stratum: Stratum) -> list[Row]:
    """Routes stand under the indirect effect, controlled effects under the direct one, and others under the total."""
    routes = [effect for effect in stratum.routes(2 * MAX_ROUTES) if effect.key.is_route]
    if len(routes) > MAX_ROUTES_PER_STRATUM:
        routes = []
    column_of = {"via": "tnie", "path": "tnie", "cde": "pnde", "effect": "te"}
    rows = []
    for effect in (*routes, *stratum.named("cde", "effect")):
        cells = _cells_under(column_of[effect.key.name], phrases.cell(effect))
        rows.append(Row("", f"  {phrases.title(effect)}", cells))
    return rows


def _index_rows(phrases: Phrases, stratum: Stratum) -> list[Row]:
    """The index of the whole indirect effect and, where the mediators are few, that of each."""
    kind_shown = "path" if stratum.named("path") else "via"
    has_few_routes = len(phrases.roles.routes) <= MAX_ROUTES_PER_STRATUM
    rows = []
    for index in stratum.named("index"):
        kind, _ = phrases.route_of_index(index.key)
        if not kind or (kind == kind_shown and has_few_routes):
            cells = _cells_under("tnie", phrases.cell(index))
            rows.append(effect_row(phrases, index)._replace(cells=cells))
    return rows


def _mean_rows(phrases: Phrases, strata: list[Stratum]) -> list[Row]:
    """A header that names the worlds compared, and a row for the means of each stratum in those worlds."""
    strata = [stratum for stratum in strata if stratum.means]
    if phrases.moderator:
        strata = [stratum for stratum in strata if not stratum.tag("group")]
    if not strata or len(strata) > MAX_DETAILED_STRATA:
        return []
    first_means = strata[0].means
    readouts = {phrases.readout(stratum.means[0].key) for stratum in strata}
    title = _mean_title(phrases, first_means[0]) if len(readouts) == 1 else ""
    if not title:
        title = "Risk" if first_means[0].key.name == "risk" else "Probability"
    worlds = world_titles(phrases, first_means, for_any_arm=len(phrases.answer.contrasts) > 1)
    rows = [Row("", title, tuple(worlds), is_header=True)]
    for stratum in strata:
        rows.append(Row("", _stratum_title(phrases, stratum), tuple(map(phrases.cell, stratum.means))))
    return rows


def _left_out(count: int, cell_count: int) -> list[Row]:
    if not count:
        return []
    return [Row("", f"and {count} more, in the full table", ("",) * cell_count)]


def _measure(phrases: Phrases, strata: list[Stratum]) -> str:
    question = phrases.answer.question
    readout = phrases.readout(strata[0].effects[0].key)
    title = capital(phrases.measure(readout))
    if readout.horizon and not readout.is_risk and question.scale != "hazard_ratio":
        title += " in survival"
    unit = phrases.unit(readout)
    if unit and not question.standardize:
        title += f" ({unit})"
    return title


def _mean_title(phrases: Phrases, mean: Effect) -> str:
    readout = phrases.readout(mean.key)
    title = capital((readout.risk or readout.description).removeprefix("the "))
    unit = phrases.name.unit(phrases.roles.outcome)
    if unit and not readout.is_probability:
        title += f" ({unit})"
    return title


def world_titles(phrases: Phrases, means: list[Effect], for_any_arm: bool = False) -> list[str]:
    """For the worlds of control and of treatment and, between them, any with the mediators as under control."""
    arms = phrases.arms(means[0].key)
    is_disparity = phrases.answer.question.disparity
    control = phrases.group(arms.control)
    treated = "each group" if is_disparity else "treated"
    as_under_control = f"as where {control}" if is_disparity else "as under control"
    if arms.is_shift:
        control = "as observed"
        treated = "shifted"
        as_under_control = "as observed"
    elif phrases.later:
        control = "control"
    elif not for_any_arm:
        treated = phrases.group(arms.treated)
    mediators = "mediators" if len(phrases.roles.routes) > 1 else "mediator"
    cross_worlds = [f"{treated}, {mediators} {as_under_control}" for _ in means[1:-1]]
    return [control, *cross_worlds, treated]

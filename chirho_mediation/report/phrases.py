"""The parts of an analysis in its user's own labels and units, for sentences, tables and figures to share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import Key, Tag
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.numbers import fixed, interval_decimals, percent, plain
from chirho_mediation.study.contrast import Arms, is_continuous, later_arms
from chirho_mediation.study.labels import Labels
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose

_NOUNS = {"te": "total effect", "pnde": "direct effect", "tnie": "indirect effect"}
_OF_DISPARITY = {"te": "disparity", "pnde": "remaining disparity", "tnie": "disparity reduction"}
_NOT_ON_THE_OUTCOME = ("compliers", "rho_at_zero", "r2_at_zero", "rho_at_interval", "tipping_point")
MAX_NAMED = 6
RULED_OUT = "fixed by the model"  # in place of an interval


def joined(items: Iterable[object], most: int = 100) -> str:
    """Write `a, b and c`."""
    *first, last = [str(item) for item in items] or [""]
    if len(first) >= most:
        return listing([*first, last], most)
    return f"{', '.join(first)} and {last}" if first else last


def capital(text: str) -> str:
    """For text that starts with a word of ours."""
    return text[:1].upper() + text[1:]


@dataclass(frozen=True, eq=False)
class Phrases:
    table: Table
    roles: Roles
    answer: Answer
    is_posterior: bool = True  # or its intervals come from a bootstrap
    later: Mapping[str, Arms] = field(default_factory=dict)  # the other treatments of a plan

    @classmethod
    def of(cls, fit: Fit, answer: Answer) -> "Phrases":
        roles = fit.roles
        if roles.total_only:  # the variables on the way to the outcome are no part of what was asked
            roles = replace(roles, mediators=(), order=())
        is_posterior = not (fit.is_cross_fitted or fit.with_equations.study.is_weighted)
        return cls(fit.table, roles, answer, is_posterior, later_arms(fit.table, answer.question))

    @cached_property
    def name(self) -> Labels:
        return Labels(self.table, self.answer.question)

    def names(self, columns: Iterable[str], most: int = 100) -> str:
        return joined(map(self.name, columns), most)

    @property
    def mediators(self) -> str:
        routes = self.roles.routes
        return (
            self.names(routes)
            if len(routes) <= MAX_NAMED
            else f"the {len(self.roles.pooled or self.roles.mediators):,} mediators"
        )

    @property
    def moderator(self) -> str | None:
        asked = self.answer.question.moderator
        spelt = asked and loose(self.table.resolve(asked))
        return next((name for name in self.roles.covariates if loose(name) == spelt), None)

    @property
    def interval(self) -> str:
        return f"{percent(self.answer.question.level)} {'credible' if self.is_posterior else 'confidence'} interval"

    def value(self, name: str, value: float) -> str:
        column = self.table[name]
        return (
            column.label(value) if column.levels else f"{column.label(value)} {self.name.unit(name)}".rstrip()
        )

    def arms(self, key: Key) -> Arms:
        column, contrasts = self.table[self.roles.treatment], self.answer.contrasts
        return next(
            (a for a in contrasts if key.tag("dose") == f"{column.name}={column.label(a.treated)}"),
            contrasts[0],
        )

    def readout(self, key: Key) -> Readout:
        own = (key.tag("readout") or "", key.tag("horizon") or "")
        return next(
            (r for r in self.answer.readouts if (r.tag, r.horizon_tag) == own), self.answer.readouts[0]
        )

    def contrast(self, *contrasts: Arms) -> str:
        """What is done, as the subject of a sentence."""
        treatment, first = self.roles.treatment, contrasts[0]
        name, span = (
            self.name(treatment),
            f"from {self.value(treatment, first.control)} to {self.value(treatment, first.treated)}",
        )
        if first.is_shift:
            way, size = "an increase" if first.treated > 0 else "a decrease", plain(abs(first.treated), 4)
            span = f"{way} of {size} {self.name.unit(treatment)}".rstrip()
            if not self.answer.question.standardize:
                return f"{span} in {name}"
            if not self.answer.question.shift:
                return f"{way} of one standard deviation in {name}"
        if self.answer.question.standardize and (first.is_shift or is_continuous(self.table[treatment])):
            return f"each standard deviation of {name} ({'in ' * first.is_shift}{span})"
        return joined(
            f"{self.name(name)} ({joined((self.value(name, arms.treated) for arms in own), MAX_NAMED)} versus "
            f"{self.value(name, own[0].control)})"
            for name, own in {
                treatment: contrasts,
                **{name: (arms,) for name, arms in self.later.items()},
            }.items()
        )

    def group(self, value: float) -> str:
        return f"{self.name(self.roles.treatment)} = {self.value(self.roles.treatment, value)}"

    def quantity(self, readout: Readout) -> str:
        """What the effects are on, as the scale takes it."""
        scale = self.answer.question.scale
        if scale == "hazard_ratio":
            return re.sub("^the risk", "the cumulative hazard", readout.risk or readout.description)
        return (
            re.sub("^the (probability|risk)", "the odds", readout.description)
            if scale == "odds_ratio"
            else readout.description
        )

    def measure(self, readout: Readout) -> str:
        """What kind of number an effect is."""
        question, ratios = (
            self.answer.question,
            {"odds_ratio": "odds ratio", "hazard_ratio": "cumulative hazard ratio"},
        )
        if question.scale == "ratio":
            return "risk ratio" if readout.is_risk or readout.level is not None else "ratio"
        return ratios.get(question.scale, "standardised difference" if question.standardize else "difference")

    def unit(self, readout: Readout) -> str:
        """That of an effect which is a difference."""
        if self.answer.question.scale != "difference":
            return ""
        if readout.is_probability:
            return "percentage points"
        return "SD" if self.answer.question.standardize else self.name.unit(self.roles.outcome)

    def scale(self, readouts: Sequence[Readout]) -> str:
        """Write `differences in mean pressure, in mmHg`."""
        first, question = readouts[0], self.answer.question
        every = [text.split(" ") for text in dict.fromkeys(map(self.quantity, readouts))]
        shared = sum(1 for _ in takewhile(lambda words: len(set(words)) == 1, zip(*every, strict=False)))
        later = (
            words[shared if shared > 2 and first.horizon else 0 :] for words in every[1:]
        )  # the risk by 5 years and 10 years
        what = joined(map(" ".join, (every[0], *later)), MAX_NAMED)
        if question.scale != "difference":
            return f"ratios of {what}"
        is_dose = self.answer.contrasts[0].is_shift or is_continuous(self.table[self.roles.treatment])
        each = f" for each standard deviation of {self.name(self.roles.treatment)}" * (
            question.standardize and is_dose
        )
        unit = self.unit(first) * all(self.unit(readout) == self.unit(first) for readout in readouts)
        return f"differences in {what}" + f", in {unit}" * bool(unit) + each

    @property
    def people(self) -> str:
        """Whom all effects concern, if not everyone, such as `among compliers`."""
        question = self.answer.question.bare()
        said = ["among compliers"] * (
            bool(self.roles.instrument) and len(self.table[self.roles.treatment].distinct) == 2
        )
        for among in question.among[: len(question.among) == 1]:
            arms = self.answer.contrasts[0]
            said.append(
                f"among those with {self.group(getattr(arms, among)) if isinstance(among, str) else self._set(among)}"
            )
        said += [f"with {self._set(at)} for everyone" for at in question.at[: len(question.at) == 1]]
        return ", ".join(said)

    def _set(self, values: Mapping[str, object]) -> str:
        return joined(f"{self.name(self.table.resolve(name))} = {value}" for name, value in values.items())

    def noun(self, key: Key) -> str:
        return "interventional " * key.interventional + (_OF_DISPARITY if key.disparity else _NOUNS)[key.name]

    def title(self, effect: Effect) -> str:
        """It starts with a word of ours."""
        key = effect.key
        if key.name in _NOUNS and not (key.of or key.excess):
            return self.noun(key)
        if key.name in ("via", "path"):
            route = self.route(key.name, key.of)
            return f"{route} less {self.route(key.name, key.versus)}" if key.versus else route
        if key.name == "index":
            kind, _, of = key.of.removeprefix(f"{self.moderator}").removeprefix(", ").partition(" ")
            return (
                "index of "
                f"{'moderation' if key.disparity else 'moderated mediation'}{f', {self.route(kind, of)}' * bool(kind)}"
            )
        if key.name in ("cde", "int_ref", "int_med"):
            title = f"{effect.title}, as an excess" if effect.is_excess and not key.excess else effect.title
            return f"{title}, at {self.setting(key.of)}" if key.of else title
        if key.name in ("mean", "effect"):
            return f"{'mean' if key.name == 'mean' else 'effect'} in the world {key.of}"
        short = {"proportion_mediated": "share of the disparity" if key.disparity else "proportion mediated"}
        return (short | {"via_remainder": effect.title.replace("their", "the mediators'")}).get(
            key.name, effect.title
        )

    def full_title(self, effect: Effect) -> str:
        return ", ".join(filter(None, (self.title(effect), self.tags(effect.key.tags))))

    def route(self, kind: str, of: str) -> str:
        routes, word = self.roles.routes, "through" if kind == "via" else "starting with"
        for name in (name for name in routes if of not in routes):
            if of == f"mean({name})":
                return f"{word} the cluster's mean of {self.name(name)}"
        return f"{word} {self.name(of)}"

    def setting(self, text: str) -> str:
        """Turn `age=60,sex=f vs age=20,sex=f` into words."""
        names = "|".join(
            map(re.escape, sorted([*self.table.columns, *self.table.aliases], key=len, reverse=True))
        )

        def spelt(found: re.Match[str]) -> str:
            name = self.table.resolve(found[2])
            unit = self.name.unit(name) * (name in self.table.columns and not self.table[name].levels)
            before = {",": ", ", " vs ": " versus "}.get(found[1], "")
            return f"{before}{self.name(name)} = {found[3]} {unit}".rstrip()

        return re.sub(
            rf"(^|,| vs )({names})=(.*?)(?=(?:,| vs )(?:{names})=|\Z)", spelt, text, flags=re.DOTALL
        )

    def tags(self, tags: Iterable[Tag]) -> str:
        def said(tag: Tag) -> str:
            if tag.kind == "horizon":
                return f"by {self.name.quantity(self.roles.outcome, float(tag.text.partition('=')[2]))}"
            if tag.kind in ("rho", "reliability"):
                return tag.text.replace("=prior", " from its prior").replace("=", " = ")
            if tag.kind == "missing_shift":
                shift, _, column = tag.text.removeprefix("missing_shift=").partition("in ")
                gaps = f"gaps in {self.name(column)}" if column else "gaps"
                return f"{gaps} shifted by {shift.strip()}" if shift else gaps
            return "restricted mean" if tag.text == "rmst" else self.setting(tag.text)

        return ", ".join(map(said, tags))

    def figures(self, effect: Effect) -> tuple[str, str]:
        """Return the estimate and its interval. Probabilities and shares are in percent."""
        # Under a sparse prior it is the data that keep a mediator out of every draw.
        if effect.is_ruled_out and not self.roles.pooled:
            return figures(effect)[0], RULED_OUT
        key, is_share = effect.key, effect.mean is None and effect.key.name.startswith("proportion")
        is_level = key.name in ("mean", "risk") and self.readout(key).is_probability
        in_points = self.readout(key).is_probability and self.answer.question.scale == "difference"
        if is_share or is_level or key.name == "compliers":
            return figures(effect, 100, "%")
        return figures(effect, 100 if in_points and key.name not in _NOT_ON_THE_OUTCOME else 1)

    def cell(self, effect: Effect | None) -> str:
        if effect is None or effect.caveat:
            return "" if effect is None else "not meaningful"
        estimate, interval = self.figures(effect)
        return f"{estimate} ({interval})" if interval else estimate

    def amount(self, effect: Effect, named: bool = False) -> str:
        """For a sentence. If `named`, it says what kind of number and of interval these are."""
        if effect.caveat:
            return f"not determined, because {effect.caveat}"
        (estimate, interval), readout = self.figures(effect), self.readout(effect.key)
        measure = self.measure(readout)
        if effect.is_ratio and named:
            estimate = f"{'an' if measure.startswith('o') else 'a'} {measure} of {estimate}"
        unit = self.unit(readout) * (
            not estimate.endswith("%") and effect.key.name not in _NOT_ON_THE_OUTCOME
        )
        amount = f"{estimate} {unit}".rstrip()
        if not interval:
            return amount
        if named and interval != RULED_OUT:
            return f"{amount} ({self.interval} {interval})"
        return f"{amount} ({interval})"


def figures(effect: Effect, factor: float = 1, sign: str = "") -> tuple[str, str]:
    """Round an estimate and its interval alike."""
    if effect.estimate is None or effect.lower is None or effect.upper is None:
        return "" if effect.estimate is None else plain(effect.estimate * factor, 2) + sign, ""
    numbers = [x * factor for x in (effect.estimate, effect.lower, effect.upper)]
    decimals = interval_decimals(numbers[0], numbers[1], numbers[2], float(effect.is_ratio))
    estimate, lower, upper = (
        fixed(x, max(decimals, 0) if sign and decimals else decimals) + sign for x in numbers
    )
    return estimate, f"{lower} to {upper}"

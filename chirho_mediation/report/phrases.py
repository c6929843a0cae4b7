"""The parts of an analysis in its user's own labels and units, for sentences, tables and figures to share."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from chirho_mediation.effects.answer import Answer
from chirho_mediation.effects.effect import Effect
from chirho_mediation.effects.keys import TIPPING_POINTS, Key, Tag
from chirho_mediation.effects.readouts import Readout
from chirho_mediation.errors import listing
from chirho_mediation.inference.fit import Fit
from chirho_mediation.report.numbers import fixed, interval_decimals, null_value, percent, plain
from chirho_mediation.study.contrast import Arms, is_continuous, later_arms
from chirho_mediation.study.labels import Labels
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Table
from chirho_mediation.tables.names import loose

_NOUNS = {"te": "total effect", "pnde": "direct effect", "tnie": "indirect effect"}
_DISPARITY_NOUNS = {"te": "disparity", "pnde": "remaining disparity", "tnie": "disparity reduction"}
_NOT_ON_THE_OUTCOME = ("compliers", *TIPPING_POINTS)  # these do not take the outcome's unit
MAX_LISTED = 6  # names or values in one phrase
MAX_LISTED_COVARIATES = 12  # a reader wants to see what was adjusted for, so these lists are longer
NOT_MEANINGFUL = "not meaningful"  # in place of the figures of an effect with a caveat
PERCENTAGE_POINTS = "percentage points"
RULED_OUT = "fixed by the model"  # in place of an interval


def joined(items: Iterable[object], most: int = 100) -> str:
    """Write `a, b and c`."""
    texts = [str(item) for item in items]
    if len(texts) > most:
        return listing(texts, most)
    if len(texts) <= 1:
        return "".join(texts)
    return f"{', '.join(texts[:-1])} and {texts[-1]}"


def with_commas(*parts: str) -> str:
    """Join the parts that are not empty."""
    return ", ".join(part for part in parts if part)


def capital(text: str) -> str:
    """Capitalise the first letter. The text must not start with a user's name, whose case has to stay."""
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
        is_design_based = fit.with_equations.study.is_weighted and not fit.roles.pooled
        is_posterior = not (fit.is_cross_fitted or is_design_based)
        return cls(fit.table, roles, answer, is_posterior, later_arms(fit.table, answer.question))

    @cached_property
    def name(self) -> Labels:
        return Labels(self.table, self.answer.question)

    def names(self, columns: Iterable[str], most: int = 100) -> str:
        return joined(map(self.name, columns), most)

    @property
    def mediators(self) -> str:
        if len(self.roles.routes) <= MAX_LISTED:
            return self.names(self.roles.routes)
        return f"the {len(self.roles.pooled or self.roles.mediators):,} mediators"

    @property
    def moderator(self) -> str | None:
        asked = self.answer.question.moderator
        if not asked:
            return None
        spelling = loose(self.table.resolve(asked))
        return next((name for name in self.roles.covariates if loose(name) == spelling), None)

    @property
    def interval(self) -> str:
        kind = "credible" if self.is_posterior else "confidence"
        return f"{percent(self.answer.question.level)} {kind} interval"

    def value(self, name: str, value: float) -> str:
        column = self.table[name]
        if column.levels:
            return column.label(value)
        return f"{column.label(value)} {self.name.unit(name)}".rstrip()

    def arms(self, key: Key) -> Arms:
        """The contrast that an effect is of. With only one, its key has no tag for it."""
        treatment = self.table[self.roles.treatment]
        for arms in self.answer.contrasts:
            if key.tag("dose") == f"{treatment.name}={treatment.label(arms.treated)}":
                return arms
        return self.answer.contrasts[0]

    def readout(self, key: Key) -> Readout:
        """The function of the outcome that an effect is on, such as its mean or a risk by some time."""
        tags = (key.tag("readout") or "", key.tag("horizon") or "")
        for readout in self.answer.readouts:
            if (readout.tag, readout.horizon_tag) == tags:
                return readout
        return self.answer.readouts[0]

    def contrast(self, *contrasts: Arms) -> str:
        """What is done, as the subject of a sentence."""
        treatment = self.roles.treatment
        first = contrasts[0]
        if first.is_shift:
            return self._shift(first.treated)
        if self._is_per_sd(first):
            span = f"from {self.value(treatment, first.control)} to {self.value(treatment, first.treated)}"
            return f"each standard deviation of {self.name(treatment)} ({span})"
        by_treatment: dict[str, Sequence[Arms]] = {treatment: contrasts}
        by_treatment |= {name: [arms] for name, arms in self.later.items()}
        return joined(self._versus(name, arms) for name, arms in by_treatment.items())

    def _is_per_sd(self, arms: Arms) -> bool:
        """Whether the effects are given for one standard deviation of the treatment."""
        if not self.answer.question.standardize:
            return False
        return arms.is_shift or is_continuous(self.table[self.roles.treatment])

    def _shift(self, size: float) -> str:
        """Write `an increase of 2 mg in dose`."""
        question = self.answer.question
        treatment = self.name(self.roles.treatment)
        direction = "an increase" if size > 0 else "a decrease"
        change = f"{direction} of {plain(abs(size), 4)} {self.name.unit(self.roles.treatment)}".rstrip()
        if not question.standardize:
            return f"{change} in {treatment}"
        if not question.shift:
            return f"{direction} of one standard deviation in {treatment}"
        return f"each standard deviation of {treatment} (in {change})"

    def _versus(self, treatment: str, contrasts: Sequence[Arms]) -> str:
        """Write `dose (10 and 20 versus 0)`."""
        treated = joined((self.value(treatment, arms.treated) for arms in contrasts), MAX_LISTED)
        control = self.value(treatment, contrasts[0].control)
        return f"{self.name(treatment)} ({treated} versus {control})"

    def group(self, value: float) -> str:
        return f"{self.name(self.roles.treatment)} = {self.value(self.roles.treatment, value)}"

    def quantity(self, readout: Readout) -> str:
        """What the effects are on, as the scale takes it."""
        scale = self.answer.question.scale
        if scale == "hazard_ratio":
            return re.sub("^the risk", "the cumulative hazard", readout.risk or readout.description)
        if scale == "odds_ratio":
            return re.sub("^the (probability|risk)", "the odds", readout.description)
        return readout.description

    def measure(self, readout: Readout) -> str:
        """What kind of number an effect is."""
        question = self.answer.question
        if question.scale == "ratio":
            return "risk ratio" if readout.is_risk or readout.level is not None else "ratio"
        if question.scale == "odds_ratio":
            return "odds ratio"
        if question.scale == "hazard_ratio":
            return "cumulative hazard ratio"
        return "standardised difference" if question.standardize else "difference"

    def unit(self, readout: Readout) -> str:
        """The unit of an effect that is a difference. A ratio has none."""
        if self.answer.question.scale != "difference":
            return ""
        if readout.is_probability:
            return PERCENTAGE_POINTS
        return "SD" if self.answer.question.standardize else self.name.unit(self.roles.outcome)

    def scale(self, readouts: Sequence[Readout], in_points: bool = True) -> str:
        """Write `differences in mean pressure, in mmHg`.

        Without `in_points`, differences in a probability are fractions, and so have no unit.
        """
        quantities = self.quantities(readouts)
        if self.answer.question.scale != "difference":
            return f"ratios of {quantities}"
        text = f"differences in {quantities}"
        unit = self.unit(readouts[0])
        is_shared = all(self.unit(readout) == unit for readout in readouts)
        if unit and is_shared and (in_points or unit != PERCENTAGE_POINTS):
            text += f", in {unit}"
        if self._is_per_sd(self.answer.contrasts[0]):
            text += f" for each standard deviation of {self.name(self.roles.treatment)}"
        return text

    def quantities(self, readouts: Sequence[Readout]) -> str:
        """Write `the risk by 5 years and 10 years`: later horizons drop the opening words that all share."""
        first, *later = (text.split(" ") for text in dict.fromkeys(map(self.quantity, readouts)))
        shared_count = 0
        for words_at_position in zip(first, *later, strict=False):
            if len(set(words_at_position)) > 1:
                break
            shared_count += 1
        if shared_count > 2 and readouts[0].horizon:
            later = [words[shared_count:] for words in later]
        return joined((" ".join(words) for words in (first, *later)), MAX_LISTED)

    @property
    def people(self) -> str:
        """Whom all effects concern, if not everyone, such as `among compliers`."""
        question = self.answer.question.bare()
        parts = []
        if self.roles.instrument and len(self.table[self.roles.treatment].distinct) == 2:
            parts.append("among compliers")
        # Several groups or settings are named beside each effect instead.
        if len(question.among) == 1:
            among = question.among[0]
            if isinstance(among, str):  # "treated" or "control"
                group = self.group(getattr(self.answer.contrasts[0], among))
            else:
                group = self._assignments(among)
            parts.append(f"among those with {group}")
        if len(question.at) == 1:
            parts.append(f"with {self._assignments(question.at[0])} for everyone")
        return ", ".join(parts)

    def _assignments(self, values: Mapping[str, object]) -> str:
        return joined(f"{self.name(self.table.resolve(name))} = {value}" for name, value in values.items())

    def noun(self, key: Key) -> str:
        nouns = _DISPARITY_NOUNS if key.disparity else _NOUNS
        return f"interventional {nouns[key.name]}" if key.interventional else nouns[key.name]

    def tagged_noun(self, key: Key) -> str:
        """Write `indirect effect (age = 60)`."""
        return f"{self.noun(key)} ({self.tags(key.tags)})" if key.tags else self.noun(key)

    def title(self, effect: Effect) -> str:
        """Name an effect. The title never starts with a user's name, so it can be capitalised."""
        key = effect.key
        if key.name in _NOUNS and not (key.of or key.excess):
            return self.noun(key)
        if key.name in ("via", "path"):
            route = self.route(key.name, key.of)
            return f"{route} less {self.route(key.name, key.versus)}" if key.versus else route
        if key.name == "index":
            return self._index_title(key)
        if key.name in ("cde", "int_ref", "int_med"):
            title = f"{effect.title}, as an excess" if effect.is_excess and not key.excess else effect.title
            return f"{title}, at {self.setting(key.of)}" if key.of else title
        if key.name in ("mean", "effect"):
            return f"{key.name} in the world {key.of}"
        if key.name == "proportion_mediated":
            return "share of the disparity" if key.disparity else "proportion mediated"
        if key.name == "via_remainder":
            return effect.title.replace("their", "the mediators'")
        return effect.title

    def _index_title(self, key: Key) -> str:
        title = "index of moderation" if key.disparity else "index of moderated mediation"
        kind, mediator = self.route_of_index(key)
        return f"{title}, {self.route(kind, mediator)}" if kind else title

    def route_of_index(self, key: Key) -> tuple[str, str]:
        """Return `via` or `path`, and the mediator. Both are empty for the index of the whole indirect effect."""
        # The key holds them only as text, as in `age, via sleep`.
        after_moderator = key.of.removeprefix(f"{self.moderator}").removeprefix(", ")
        kind, _, mediator = after_moderator.partition(" ")
        return kind, mediator

    def full_title(self, effect: Effect) -> str:
        return with_commas(self.title(effect), self.tags(effect.key.tags))

    def route(self, kind: str, mediator: str) -> str:
        preposition = "through" if kind == "via" else "starting with"
        if mediator not in self.roles.routes:
            for name in self.roles.routes:
                if mediator == f"mean({name})":
                    return f"{preposition} the cluster's mean of {self.name(name)}"
        return f"{preposition} {self.name(mediator)}"

    def setting(self, text: str) -> str:
        """Turn `age=60,sex=f vs age=20,sex=f` into words."""
        # A name may itself hold a comma or an equals sign, so the known names are matched, longest first.
        names = sorted([*self.table.columns, *self.table.aliases], key=len, reverse=True)
        any_name = "|".join(map(re.escape, names))
        next_assignment = rf"(?:,| vs )(?:{any_name})="
        assignment = rf"(^|,| vs )({any_name})=(.*?)(?={next_assignment}|\Z)"

        def in_words(match: re.Match[str]) -> str:
            separator, spelling, value = match.groups()
            name = self.table.resolve(spelling)
            is_numeric = name in self.table.columns and not self.table[name].levels
            unit = self.name.unit(name) if is_numeric else ""
            before = {",": ", ", " vs ": " versus "}.get(separator, "")
            return f"{before}{self.name(name)} = {value} {unit}".rstrip()

        return re.sub(assignment, in_words, text, flags=re.DOTALL)

    def tags(self, tags: Iterable[Tag]) -> str:
        return ", ".join(map(self._tag, tags))

    def _tag(self, tag: Tag) -> str:
        if tag.kind == "horizon":
            horizon = float(tag.text.partition("=")[2])
            return f"by {self.name.quantity(self.roles.outcome, horizon)}"
        if tag.kind in ("rho", "reliability"):
            return tag.text.replace("=prior", " from its prior").replace("=", " = ")
        if tag.kind == "missing_shift":
            shift, _, column = tag.text.removeprefix("missing_shift=").partition("in ")
            gaps = f"gaps in {self.name(column)}" if column else "gaps"
            return f"{gaps} shifted by {shift.strip()}" if shift else gaps
        return "restricted mean" if tag.text == "rmst" else self.setting(tag.text)

    def figures(self, effect: Effect) -> tuple[str, str]:
        """Return the estimate and its interval. Probabilities and shares are in percent."""
        # Under a sparse prior it is the data that keep a mediator out of every draw.
        if effect.is_ruled_out and not self.roles.pooled:
            estimate, _ = figures(effect)
            return estimate, RULED_OUT
        key = effect.key
        is_on_probability = self.readout(key).is_probability
        is_share = effect.mean is None and key.is_proportion
        is_probability = is_on_probability and key.name in ("mean", "risk")
        if is_share or is_probability or key.name == "compliers":
            return figures(effect, 100, "%")
        is_in_points = is_on_probability and self.answer.question.scale == "difference"
        if is_in_points and key.name not in _NOT_ON_THE_OUTCOME:
            return figures(effect, 100)
        return figures(effect)

    def cell(self, effect: Effect | None) -> str:
        if effect is None:
            return ""
        if effect.caveat:
            return NOT_MEANINGFUL
        estimate, interval = self.figures(effect)
        return f"{estimate} ({interval})" if interval else estimate

    def amount(self, effect: Effect, named: bool = False) -> str:
        """For a sentence. If `named`, it says what kind of number and of interval these are."""
        if effect.caveat:
            return f"not determined, because {effect.caveat}"
        amount, interval = self.figures(effect)
        readout = self.readout(effect.key)
        if effect.is_ratio and named:
            measure = self.measure(readout)
            article = "an" if measure == "odds ratio" else "a"
            amount = f"{article} {measure} of {amount}"
        if not amount.endswith("%") and effect.key.name not in _NOT_ON_THE_OUTCOME:
            amount += f" {self.unit(readout)}"
        amount = amount.rstrip()
        if not interval:
            return amount
        if named and interval != RULED_OUT:
            return f"{amount} ({self.interval} {interval})"
        return f"{amount} ({interval})"


def figures(effect: Effect, factor: float = 1, suffix: str = "") -> tuple[str, str]:
    """Round an estimate and its interval alike."""
    if effect.estimate is None:
        return "", ""
    estimate = effect.estimate * factor
    if effect.lower is None or effect.upper is None:
        return plain(estimate, 2) + suffix, ""
    lower = effect.lower * factor
    upper = effect.upper * factor
    decimals = interval_decimals(estimate, lower, upper, null_value(effect.is_ratio))
    # A percentage is never rounded to tens.
    if suffix and decimals is not None:
        decimals = max(decimals, 0)

    def written(number: float) -> str:
        return fixed(number, decimals) + suffix

    return written(estimate), f"{written(lower)} to {written(upper)}"

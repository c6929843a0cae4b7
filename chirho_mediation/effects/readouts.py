"""The number that is reported of the outcome: its mean, a level's probability, or survival or risk by a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from chirho_mediation.effects.keys import Key
from chirho_mediation.errors import OptionError, listing
from chirho_mediation.model.equation import ColumnEquation
from chirho_mediation.model.families import FlexibleHazard
from chirho_mediation.model.node import Conditional
from chirho_mediation.study.checked import listed
from chirho_mediation.study.contrast import MAX_ARMS, Arms, choose_levels
from chirho_mediation.study.events import risks_from
from chirho_mediation.study.labels import Labels
from chirho_mediation.study.question import Question
from chirho_mediation.study.roles import Roles
from chirho_mediation.tables.column import Column, Table


@dataclass(frozen=True)
class Readout:
    """The function of the outcome's distribution on which effects are taken."""

    description: str  # completes "effects on ..."
    tag: str = ""  # sets its effects' keys apart, when there are several readouts
    level: int | None = None
    horizon: float | None = None
    is_risk: bool = False  # of an event by the horizon, in place of survival
    cause: int | None = None  # that event's position among the competing ones. None stands for any event
    horizon_tag: str = ""
    risk: str = ""  # describes the risk that goes with a probability at a horizon

    def tagged(self, key: Key) -> Key:
        return key.tagged("readout", self.tag).tagged("horizon", self.horizon_tag)

    @property
    def is_mean(self) -> bool:
        return self.level is None and self.horizon is None

    @property
    def is_probability(self) -> bool:
        return self.level is not None or (self.horizon is not None and not self.tag)

    def __call__(self, outcome: Conditional) -> Tensor:
        """Return its value for each world, draw and row, in the shape of the outcome's mean."""
        if self.horizon is None:
            return outcome.mean if self.level is None else outcome.probability(self.level)
        if self.is_risk:
            if self.cause is None:
                return 1 - outcome.survival(self.horizon)
            return outcome.incidence(self.horizon, self.cause)
        if self.is_probability:
            return outcome.survival(self.horizon)
        return outcome.restricted_mean(self.horizon)

    def of_value(self, outcome: Tensor, equation: ColumnEquation) -> Tensor:
        """Return the readout of realised values of the outcome, in their shape. `__call__` gives its expectation."""
        if self.horizon is not None:
            if self.cause is not None and len(equation.causes) > 1:
                raise OptionError(
                    "a person's own counterfactual has a time but no cause; leave outcome_level out, or "
                    "use kind='expected'"
                )
            if equation.risks_from:
                raise OptionError(
                    "a person's own counterfactual cannot go with late entry; use kind='expected'"
                )
            survives = outcome > self.horizon
            return (~survives if self.is_risk else survives).double()
        return outcome if self.level is None else (outcome == equation.support[self.level]).double()


def choose_readouts(equation: ColumnEquation, table: Table, question: Question) -> list[Readout]:
    name = equation.name
    outcome = table[name]
    labels = Labels(table, question)
    if question.horizon is not None:
        if not equation.traits.survival:
            raise OptionError(
                f"horizon needs an outcome with an event, or with family: weibull, but {name!r} is "
                f"{equation.family_name}"
            )
        horizons = dict.fromkeys(listed(question.horizon))
        return [readout for horizon in horizons for readout in at_horizon(equation, table, question, horizon)]
    if equation.event or equation.entry or equation.family_name == FlexibleHazard.name:
        raise OptionError(
            f"{name!r} is a time to an event, so effects are taken at a time; name it with horizon="
        )
    levels = choose_levels(outcome, bool(equation.support), question)
    if levels is None:
        return [plain_readout(outcome, None, labels)]
    readouts = []
    for level in levels:
        value = outcome.distinct[level]
        tag = f"{name}={outcome.label(value)}" if len(levels) > 1 else ""
        readouts.append(
            replace(plain_readout(outcome, level, labels), tag=tag, level=equation.support.index(value))
        )
    return readouts


def observed_readout(table: Table, outcome: str, question: Question) -> Readout:
    """For an estimator that has no equation for the outcome: its mean, or the probability of one value."""
    column = table[outcome]
    has_levels = column.kind == "text" or len(column.distinct) == 2 or question.outcome_level is not None
    level, *others = choose_levels(column, has_levels, question) or [None]
    if others:
        raise OptionError(
            f"name one level of {outcome!r} with outcome_level=; it has {column.describe_values()}"
        )
    return plain_readout(column, level, Labels(table, question))


def plain_readout(outcome: Column, level: int | None, labels: Labels) -> Readout:
    """The outcome's mean, or the probability of one of its distinct values."""
    if level is None:
        return Readout(f"mean {labels(outcome.name)}")
    value = outcome.distinct[level]
    if outcome.is_indicator and value and labels.given(outcome.name):
        return Readout(f"the probability of {labels(outcome.name)}", level=level)
    return Readout(f"the probability that {labels(outcome.name)} = {outcome.label(value)}", level=level)


def at_horizon(equation: ColumnEquation, table: Table, question: Question, horizon: float) -> list[Readout]:
    """Survival and the restricted mean time or, with `outcome_level`, that event's risk."""
    labels = Labels(table, question)
    tag = f"horizon={horizon:.15g}" if isinstance(question.horizon, tuple) else ""
    when = labels.quantity(equation.name, horizon)
    since = f" from {equation.risks_from:g}" if equation.risks_from else ""

    def risk_of(code: float | None) -> str:
        event = _event_in_words(equation, table, labels, code)
        return f"the risk of {event}{since} {'to' if since else 'by'} {when}"

    if question.outcome_level is None:
        free = " free of any event" if len(equation.causes) > 1 else ""
        only_cause = equation.causes[0] if len(equation.causes) == 1 else None
        return [
            Readout(
                f"the probability of surviving{free}{since} to {when}",
                horizon=horizon,
                horizon_tag=tag,
                risk=risk_of(only_cause),
            ),
            Readout(
                f"the restricted mean survival time{free}{since} up to {when}",
                "rmst",
                horizon=horizon,
                horizon_tag=tag,
            ),
        ]
    if equation.event is None:
        raise OptionError(
            "with a horizon, outcome_level names an event, so the equation needs an event column"
        )
    events = table[equation.event]
    code = events.encode(question.outcome_level, "outcome_level")
    if code not in equation.causes:
        raise OptionError(
            f"outcome_level={question.outcome_level!r} is not an event; those in {events.name!r} are "
            f"{listing(map(events.label, equation.causes))}"
        )
    cause = equation.causes.index(code)
    risk = risk_of(code)
    return [Readout(risk, horizon=horizon, is_risk=True, cause=cause, horizon_tag=tag, risk=risk)]


def _event_in_words(equation: ColumnEquation, table: Table, labels: Labels, code: float | None) -> str:
    """Name the event that has this code in the event column. None stands for any event."""
    if not equation.event or code is None:
        return "the event" if len(equation.causes) <= 1 else "any event"
    events = table[equation.event]
    if events.is_indicator and code and labels.given(events.name):
        return labels(events.name)
    if events.kind == "text":
        return events.label(code)
    return f"{labels(events.name)} = {events.label(code)}"


def follow_up_range(table: Table, roles: Roles, contrasts: Sequence[Arms]) -> tuple[float, float, str]:
    """Return when follow-up begins, when it first ends among the arms that are compared, and that arm in words."""
    time = table[roles.outcome]
    treatment = table[roles.treatment]
    ends = [(float(time.distinct[-1]), "")]
    if len(treatment.distinct) <= MAX_ARMS:
        for value in {value for arms in contrasts for value in arms.values}:
            times_in_arm = time.values[(treatment.values == value) & ~time.gaps]
            if len(times_in_arm):
                ends.append(
                    (float(times_in_arm.max()), f" where {treatment.name} = {treatment.label(value)}")
                )
    last, where = min(ends)
    return risks_from(table, roles), last, where

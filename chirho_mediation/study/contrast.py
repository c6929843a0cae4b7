"""What is compared: two treatment values, and for a discrete outcome, which level. Sort order never decides."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import floor, log10
from typing import Any

import numpy as np

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.notes import Note
from chirho_mediation.study.question import Question, Summary, TotalQuestion, is_plan
from chirho_mediation.tables.column import Column, Table, Value, number_label

MAX_ARMS = 6  # a numeric treatment with more values is a quantity
MAX_DOSES = 12  # with more values, treated="all" takes a grid of doses
MAX_SHARE_OUT_OF_RANGE = 0.2  # the share of rows that a shift may take outside the observed range


@dataclass(frozen=True)
class Arms:
    """Two values of the treatment or, for a shift, two amounts that are added to each row's own."""

    control: float
    treated: float
    is_shift: bool = False

    @property
    def values(self) -> tuple[float, ...]:
        """The two treatment values. A shift has none, since each row gets its own."""
        return () if self.is_shift else (self.control, self.treated)

    def occur_in(self, treatment: Column) -> bool:
        return not self.is_shift and set(self.values) <= set(treatment.distinct)

    def of_rows(self, observed: Any) -> tuple[Any, Any]:
        """Return each row's control and treated value. `observed` is an array or a tensor, and both have its shape."""
        return observed * self.is_shift + self.control, observed * self.is_shift + self.treated


def has_arms(treatment: Column) -> bool:
    """Whether its values are so few that each can be treated on its own."""
    return bool(treatment.levels) or len(treatment.distinct) <= MAX_ARMS


def is_continuous(column: Column) -> bool:
    """Whether it is a quantity. A few whole numbers are not taken for one, since they may be the names of arms."""
    values = column.distinct
    return not column.levels and (len(values) > MAX_ARMS or (len(values) > 2 and bool((values % 1).any())))


def choose_contrasts(treatment: Column, question: Question) -> list[Arms]:
    """`treated` may be a list, or "all": every other level, or doses across the observed range."""
    if question.shift or (question.control is None and question.treated is None and is_continuous(treatment)):
        return [_shift(treatment, question)]
    treated: Sequence[Value | None] = (
        question.treated if isinstance(question.treated, tuple) else [question.treated]
    )
    named = [value for value in (question.control, *treated) if value is not None]
    labels = dict(zip(named, treatment.as_labels(named, "control and treated"), strict=True))
    named_control = None if question.control is None else labels[question.control]
    treated = [None if value is None else labels[value] for value in treated]
    has_several_arms = len(treatment.distinct) > 2 and not is_continuous(treatment)
    asks_for_all = question.treated == "all" and "all" not in treatment.levels
    if asks_for_all or (has_several_arms and question.treated is None):
        if question.control is None and not treatment.is_indicator:
            may_be_quantity = has_several_arms and not treatment.levels
            or_shift = ", or give shift=1 if it is a quantity" if may_be_quantity else ""
            raise OptionError(
                f"treatment {treatment.name!r} has {treatment.describe_values()}; name the one to compare the others "
                f"against with control={or_shift}"
            )
        values = treatment.distinct
        if treatment.kind == "number" and len(values) > MAX_DOSES:
            low, high = np.nanquantile(treatment.values, [0.05, 0.95])
            values = np.unique(np.linspace(low, high, 9).round(2 - floor(log10(high - low or 1))))
        control = 0.0 if named_control is None else treatment.encode(named_control, "control")
        treated = [treatment.label(value) for value in values if value != control]
    contrasts = [_arms(treatment, named_control, value, is_plan(question)) for value in treated or [None]]
    return list(dict.fromkeys(contrasts))


def _shift(treatment: Column, question: Question) -> Arms:
    has = f"treatment {treatment.name!r} has {treatment.describe_values()}"
    if question.disparity or is_plan(question):
        raise OptionError(f"{has}; name two with control= and treated=, since this cannot go with a shift")
    if treatment.levels or len(treatment.distinct) <= 2:
        raise OptionError(f"shift needs a treatment that is a quantity, but {has}; use control= and treated=")
    if question.shift:
        amount = question.shift
    elif question.standardize:
        amount = float(np.nanstd(treatment.values, ddof=1))
    else:
        amount = 1.0
    return Arms(0.0, amount, is_shift=True)


def choose_arms(treatment: Column, question: Question) -> Arms:
    """The first contrast."""
    return choose_contrasts(treatment, question)[0]


def only_arms(treatment: Column, question: Question, what: str) -> Arms:
    """Return the one contrast, and refuse several. `what` names the feature that can take only one."""
    first, *others = choose_contrasts(treatment, question)
    if others:
        raise OptionError(
            f"{what} compares two values, and {treatment.name!r} has {treatment.describe_values()}; name one as treated"
        )
    return first


def later_arms(table: Table, question: Question) -> dict[str, Arms]:
    """The values that a plan gives to each treatment after its first."""
    if not isinstance(question, TotalQuestion):
        return {}
    return {
        table.resolve(name): only_arms(table[name], question.of_treatment(name), "a plan")
        for name in question.later_treatments
    }


def label_of(values: Mapping[str, Value]) -> str:
    """Write values as they stand in a key: `m1=7,m2=6`."""
    return ",".join(f"{name}={number_label(x) if isinstance(x, float) else x}" for name, x in values.items())


def _arms(
    treatment: Column, named_control: Value | None, named_treated: Value | None, may_agree: bool
) -> Arms:
    values = treatment.distinct
    has = f"treatment {treatment.name!r} has {treatment.describe_values()}"
    if len(values) < 2:
        raise DataError(f"{has} only; an effect needs rows at two values of the treatment")
    control = None if named_control is None else treatment.encode(named_control, "control")
    treated = None if named_treated is None else treatment.encode(named_treated, "treated")
    if len(values) == 2:
        for option, value in (("control", control), ("treated", treated)):
            if value is not None and value not in values:
                raise OptionError(f"{option}={value:g} never occurs: {has}")
        if control is None and treated is None and treatment.is_indicator:
            control = 0.0
        if control is None and treated is not None:
            control = float(values[values != treated][0])
        elif treated is None and control is not None:
            treated = float(values[values != control][0])
    if control is None or treated is None:
        fix = (
            "name one with control= or treated="
            if len(values) == 2
            else "name two with control= and treated="
        )
        raise OptionError(f"{has}; {fix}")
    if control == treated and not may_agree:
        raise OptionError(f"control and treated are both {treatment.label(control)}; {has}")
    return Arms(control, treated)


def choose_levels(outcome: Column, discrete: bool, question: Question) -> tuple[int, ...] | None:
    """Return the positions of the levels whose probabilities are reported, or None for a mean."""
    has = f"outcome {outcome.name!r} has {outcome.describe_values()}"
    values = outcome.distinct.tolist()
    if not discrete:
        if question.outcome_level is not None:
            raise OptionError(
                f"outcome_level needs an outcome with levels, but {has} and is fitted as a number"
            )
        return None
    if question.outcome_level is not None:
        wanted = outcome.encode(question.outcome_level, "outcome_level")
        if wanted not in values:
            raise OptionError(f"outcome_level={question.outcome_level!r} never occurs: {has}")
        return (values.index(wanted),)
    if outcome.is_indicator:
        return (1,)
    if len(values) == 2:
        raise OptionError(f"{has}; name the one whose probability you want with outcome_level=")
    return tuple(range(len(values)))


def asks_for_first_level(outcome: Column, question: Summary) -> bool:
    """Whether effects are on the first of two levels. An equation is always fitted to the odds of the second."""
    if question.outcome_level is None or question.horizon is not None or len(outcome.distinct) != 2:
        return False
    return bool(outcome.encode(question.outcome_level, "outcome_level") == outcome.distinct[0])


def extrapolation(column: Column, value: float) -> list[Note]:
    """Mark a value that lies outside what was observed."""
    low, high = column.distinct[[0, -1]]
    if low <= value <= high:
        return []
    message = (
        f"{column.name} = {value:g} lies outside the observed range, {low:g} to {high:g}: "
        "effects there are an extrapolation that rests on the form of the equations."
    )
    return [Note("extrapolation", message)]


def shift_extrapolation(column: Column, shift: float) -> list[Note]:
    low, high = column.distinct[[0, -1]]
    moved = column.values[~column.gaps] + shift
    share = np.mean((moved < low) | (moved > high))
    message = (
        f"A shift of {shift:g} takes {share:.0%} of the rows outside the observed range of {column.name}, {low:g} to "
        f"{high:g}: the effects are an extrapolation that rests on the form of the equations. Use a smaller shift."
    )
    return [Note("extrapolation", message)] if share > MAX_SHARE_OUT_OF_RANGE else []


def reference_value(treatment: Column, arms: Arms) -> str:
    """The value against which doses are set: the control or, since a shift has none, the median."""
    median = np.nanquantile(treatment.values, 0.5, method="lower")
    return treatment.label(float(median) if arms.is_shift else arms.control)

"""What is compared: two treatment values, and for a discrete outcome, which level. Sort order never decides."""

from dataclasses import dataclass

from chirho_mediation.errors import DataError, OptionError
from chirho_mediation.notes import Note
from chirho_mediation.spec.options import Question
from chirho_mediation.tables.column import Column


@dataclass(frozen=True)
class Arms:
    control: float
    treated: float


def choose_arms(treatment: Column, question: Question) -> Arms:
    values = treatment.distinct
    has = f"treatment {treatment.name!r} has {treatment.describe_values()}"
    if len(values) < 2:
        raise DataError(f"{has} only; an effect needs rows at two values of the treatment")
    control, treated = (
        None if value is None else treatment.encode(value, option)
        for option, value in (("control", question.control), ("treated", question.treated))
    )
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
    if control == treated:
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

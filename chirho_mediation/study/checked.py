"""Validating options, and explaining what is wrong with them."""

import re
from collections.abc import Mapping
from itertools import product
from typing import Annotated, Any, ClassVar, NamedTuple, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from chirho_mediation.errors import OptionError, suggestion

# What to do instead, for the options that take one column.
_INSTEAD_OF_A_LIST = {
    "treatment": "To analyse each in turn, use batch with vary={'treatment': [...]}, and to adjust for the others, "
    "name them in covariates. If they mark the arms of one treatment, join them into one column",
    "outcome": "To analyse each in turn, use batch with vary={'outcome': [...]}. For a time and its event, name the "
    "time, and set equations={time: {'event': column}}. For the items of one scale, use latent",
    "cluster": "Name one grouping here, and add each other one to the equations' formulas, as (1 | column). If the "
    "columns name a cluster only together, join them into one",
    "weights": "If they are the weights of successive stages, multiply them into one column. Replicate weights are "
    "not used: give the main weight, with the design's strata and cluster",
    "moderator": "Name one here and the others in covariates, write their products in the equations' formulas, and "
    "set their values with at; or use batch with vary={'moderator': [...]}",
    "event": "Join them into one column that is 0 for a censored time, and has one value for each kind of event",
    "instrument": "Choose one, or combine them into one score, such as the treatment's prediction from all of them",
    **dict.fromkeys(
        ("strata", "subgroups", "by"), "Join them into one column, with a value for each combination"
    ),
    **dict.fromkeys(("rho_mediator", "imputation", "entry", "exposure", "trials"), "Choose one of them"),
}


def as_builtin(value: Any) -> Any:
    """Turn NumPy and pandas values, which users often have at hand, into Python's own."""
    return value.tolist() if hasattr(value, "tolist") else value


def listed(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        raise ValueError("a set has no order; give a list")
    value = list(value) if isinstance(value, range) else as_builtin(value)
    if value is None:
        return ()
    return [value] if isinstance(value, str | int | float | Mapping) else value


def _name(value: Any) -> Any:
    return str(value) if type(as_builtin(value)) is int else value


def _value(value: Any) -> Any:
    if not isinstance(as_builtin(value), bool | int | float | str):
        raise ValueError("it should be one number, word or truth value")
    return as_builtin(value)


def one_value_each(entries: Any) -> Any:
    """Write {column: [a, b]} as {column: a}, {column: b}. Several lists give every combination."""
    entries = listed(entries)
    if not isinstance(entries, list | tuple):
        return entries
    return [combination for entry in entries for combination in _combinations(entry)]


def _combinations(entry: Any) -> list[Any]:
    """What is no mapping, or has an empty list, stays as it is, for validation to judge."""
    if not isinstance(entry, Mapping):
        return [entry]
    choices = [_choices(value) for value in entry.values()]
    if not all(map(len, choices)):
        return [entry]
    return [dict(zip(entry, values, strict=True)) for values in product(*choices)]


def _choices(value: Any) -> Any:
    return as_builtin(value) if isinstance(as_builtin(value), list | tuple | range) else [value]


class Accepts(NamedTuple):
    """Marks an option that accepts more types than it stores. `text` is the annotation of those that it accepts."""

    text: str


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[tuple[Name, ...], BeforeValidator(listed)]
Value = Annotated[bool | int | float | str, BeforeValidator(_value)]
Values = Annotated[tuple[Value, ...], BeforeValidator(listed)]
Assignment = Annotated[dict[Name, Value], Field(min_length=1)]
SETTINGS = "Mapping[str, float | str | Iterable[float | str]]"
Assignments = Annotated[
    tuple[Assignment, ...], BeforeValidator(one_value_each), Accepts(f"{SETTINGS} | Iterable[{SETTINGS}]")
]


class Checked(BaseModel):
    """A frozen set of options whose faults come out as one `OptionError`."""

    shorthand: ClassVar[str] = ""  # the types that may stand for a mapping of its options
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, protected_namespaces=())

    @classmethod
    def checked(cls, given: Mapping[str, Any]) -> Self:
        # An option that is None or an empty list takes its default.
        cleared = {
            name
            for name, field in cls.model_fields.items()
            if not field.is_required()
            and (given.get(name) is None or (isinstance(given[name], list) and not given[name]))
        }
        try:
            return cls.model_validate({name: value for name, value in given.items() if name not in cleared})
        except ValidationError as error:
            # A misspelt option also leaves a required one missing; the spelling is the cause. Of the branches of a
            # union, the one that got deepest is the one that was meant.
            faults = [fault for fault in error.errors() if fault["loc"][:1] == error.errors()[0]["loc"][:1]]
            unknown = [fault for fault in error.errors() if fault["type"] == "extra_forbidden"]
            fault = unknown[0] if unknown else max(faults, key=lambda fault: len(fault["loc"]))
            raise OptionError(cls._explain(fault)) from None

    @classmethod
    def taken_from(cls, other: "Checked") -> Self:
        """Pick this class's options out of a larger set."""
        return cls.checked({name: getattr(other, name) for name in cls.model_fields})

    def changed(self, **changes: Any) -> Self:
        """Return a copy with other values, which are checked as any others are."""
        return self.checked(dict(self) | changes)

    @classmethod
    def _explain(cls, fault: Mapping[str, Any]) -> str:
        # Pydantic also names the branches of a union that it tried.
        path = [
            str(part)
            for part in fault["loc"]
            if not re.search(r"\[.*\]$|^(bool|int|float|str|constrained-(float|int)|NormalPrior)$", str(part))
        ]
        where = ".".join(path)
        if fault["type"] == "extra_forbidden":
            owner = cls if len(path) == 1 else _nested(cls.model_fields[path[0]].annotation)[0]
            return f"there is no option {where!r}; {suggestion(path[-1], owner.model_fields, 'options')}"
        if fault["type"] == "missing":
            return f"the option {where!r} is required"
        given = as_builtin(fault["input"])
        takes_one_column = path and path[-1] in _INSTEAD_OF_A_LIST
        if takes_one_column and isinstance(given, list | tuple | set) and _wants_one(fault):
            return _explain_list(where, list(given), _INSTEAD_OF_A_LIST[path[-1]])
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        return f"the option {where!r} cannot be {fault['input']!r:.80}: {reason}" if path else reason


def _wants_one(fault: Mapping[str, Any]) -> bool:
    """Whether a column's name was wanted. In `labels` and `units`, a key such as "treatment" is itself a column."""
    return fault["type"] in ("string_type", "int_type") and fault["loc"][0] not in ("labels", "units")


def _explain_list(where: str, given: list[Any], instead: str) -> str:
    start = f"the option {where!r} takes the name of one column"
    if not all(isinstance(item, str) for item in given) or len(set(given)) < len(given):
        return f"{start}, not its values. Put them in the table, and give that column's name"
    if len(given) == 1:
        return f"{start}, not a list; write {given[0]!r} without brackets"
    return f"{start}, not the list {given!r:.80}. {instead}"


def _nested(annotation: Any) -> list[type[Checked]]:
    if isinstance(annotation, type) and issubclass(annotation, Checked):
        return [annotation]
    return [nested_class for argument in get_args(annotation) for nested_class in _nested(argument)]

"""Each function's options, as `help`, tab completion and a type checker see them.

They are all made from the options' one definition. A type checker reads only source, so `make generated` writes its
part to `keywords.py`.
"""

import json
from collections.abc import Callable, Iterable, Mapping
from inspect import Parameter, cleandoc, signature
from textwrap import fill
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, TypeVar, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from chirho_mediation.study.checked import Accepts, Checked
from chirho_mediation.study.options.options import Options, ReadingOptions
from chirho_mediation.study.options.other_options import (
    AttributionOptions,
    BatchOptions,
    EffectOptions,
    PowerOptions,
)
from chirho_mediation.study.question import KnownQuestion, Question

_Function = TypeVar("_Function", bound=Callable[..., Any])
DOCSTRING_WIDTH = 100


class Keywords(NamedTuple):
    """The options that one function takes."""

    fields: Mapping[str, FieldInfo]
    required: frozenset[str]

    @classmethod
    def of(cls, main: type[Checked], optional: Mapping[str, FieldInfo] = {}) -> "Keywords":
        """All of `main`, and then the `optional` ones, none of which is required."""
        required = [name for name, field in main.model_fields.items() if field.is_required()]
        return cls(_in_order(main.model_fields) | _in_order(optional), frozenset(required))

    def type_of(self, name: str) -> str:
        """None stands for the default of any option that has one."""
        field = self.fields[name]
        types = _accepted(field.annotation, field.metadata)
        if name not in self.required and types != ["object"]:
            types.append("None")
        return _union(types)


def _in_order(fields: Mapping[str, FieldInfo]) -> dict[str, FieldInfo]:
    """The roles come first, and how to read a file last."""
    roles = [name for name in ("treatment", "mediators", "outcome", "covariates") if name in fields]
    others = sorted(fields, key=lambda name: name in ReadingOptions.model_fields)
    return {name: fields[name] for name in (*roles, *others)}


KEYWORDS = {
    "Mediate": Keywords.of(Options),
    "Effect": Keywords.of(EffectOptions),
    "Query": Keywords.of(Question, {"policy": EffectOptions.model_fields["policy"]}),
    "Batch": Keywords.of(BatchOptions, Options.model_fields),
    "Power": Keywords.of(PowerOptions, Options.model_fields),
    "Decompose": Keywords.of(KnownQuestion),
    "Attribute": Keywords.of(AttributionOptions),
    "Reading": Keywords.of(ReadingOptions),
}


def takes(kind: str) -> Callable[[_Function], _Function]:
    """Write one of the `KEYWORDS` into a function's signature, in place of `**options`, and into its docstring."""
    keywords = KEYWORDS[kind]

    def decorate(function: _Function) -> _Function:
        declared = signature(function)
        *others, _ = declared.parameters.values()
        options = [_parameter(name, keywords) for name in keywords.fields]
        function.__signature__ = declared.replace(parameters=[*others, *options])  # type: ignore[attr-defined]
        described = "\n".join(_described(name, keywords) for name in keywords.fields)
        function.__doc__ = (
            f"{cleandoc(function.__doc__ or '')}\n\nOther Parameters\n----------------\n{described}"
        )
        return function

    return decorate


def _parameter(name: str, keywords: Keywords) -> Parameter:
    field = keywords.fields[name]
    default = None if field.is_required() else field.default
    return Parameter(
        name, Parameter.KEYWORD_ONLY, default=Parameter.empty if name in keywords.required else default
    )


def _described(name: str, keywords: Keywords) -> str:
    # On the command line a flag is repeated where Python takes a list.
    description = str(keywords.fields[name].description).replace("repeat for", "a list for")
    description = description.replace("repeat to", "a list to")
    paragraph = fill(description, DOCSTRING_WIDTH, initial_indent="    ", subsequent_indent="    ")
    return f"{name} : {keywords.type_of(name)}\n{paragraph}"


def _union(types: list[str]) -> str:
    """To a type checker, a float may also be an int or a bool."""
    implied = ("bool", "int") if "float" in types else ()
    return " | ".join(text for text in dict.fromkeys(types) if text not in implied)


def _accepted(annotation: Any, metadata: Iterable[Any] = ()) -> list[str]:
    """Return the types, as text, that the validators turn into this one."""
    for mark in metadata:
        if isinstance(mark, Accepts):
            return [mark.text]
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        return _accepted(arguments[0], arguments[1:])
    if origin in (Union, UnionType):
        return [text for argument in arguments if argument is not NoneType for text in _accepted(argument)]
    if origin is Literal:
        return [f"Literal[{', '.join(map(json.dumps, arguments))}]"]
    if origin is dict:
        return [f"Mapping[str, {_union(_accepted(arguments[1]))}]"]
    if origin is tuple:
        item = _accepted(arguments[0])
        several = f"Iterable[{_union(item)}]"
        return [*item, several] if arguments[-1] is Ellipsis else [several]
    if annotation is Any:
        return ["Any"]
    if issubclass(annotation, Checked):
        return list(filter(None, ["Mapping[str, Any]", annotation.shorthand]))
    return [annotation.__name__]

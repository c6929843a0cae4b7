"""Command-line flags, made from the options so that the two cannot drift apart."""

import re
from argparse import SUPPRESS, Action, ArgumentParser, Namespace
from functools import partial
from typing import Any, NoReturn, get_args, get_origin

from chirho_mediation.errors import OptionError, suggestion
from chirho_mediation.study.checked import Checked, listed
from chirho_mediation.study.options.config import parse_yaml

_SHORT = {"treatment": "-t", "mediators": "-m", "outcome": "-y", "covariates": "-c"}


class Parser(ArgumentParser):
    """Refuses as the rest of the package does: with one message."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(allow_abbrev=False, **settings)

    def error(self, message: str) -> NoReturn:
        raise OptionError(f"{message}; see {self.prog} --help")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown and unknown[0].startswith("--"):
            flag = unknown[0].partition("=")[0]
            known = [flag for flag in self._option_string_actions if "_" not in flag]
            raise OptionError(f"there is no option {flag}; {suggestion(flag, known, 'options')}")
        if unknown:
            self.error(f"{unknown[0]!r} belongs to no option. Repeat a flag for each of its values")
        return parsed, unknown


class _Once(Action):
    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if hasattr(namespace, self.dest):
            parser.error(f"{flag} is given twice")
        setattr(namespace, self.dest, value)


class _OnceOrMore(Action):
    """One value stays as it is, and several make a list."""

    def __call__(
        self, parser: ArgumentParser, namespace: Namespace, value: Any, flag: str | None = None
    ) -> None:
        if hasattr(namespace, self.dest):
            value = [*listed(getattr(namespace, self.dest)), *listed(value)]
        setattr(namespace, self.dest, value)


def add_flags(parser: ArgumentParser, options: type[Checked]) -> None:
    """A list's flag is repeated for each item. A mapping is written as YAML."""
    roles_first = sorted(options.model_fields.items(), key=lambda item: item[0] not in _SHORT)
    for name, field in roles_first:
        if field.description is None:
            continue
        flags = [*_SHORT.get(name, "").split(), f"--{name.replace('_', '-')}"]
        settings: dict[str, Any] = {"dest": name, "default": SUPPRESS, "action": _Once, "metavar": "VALUE"}
        if get_origin(field.annotation) is tuple:
            settings["action"] = "append"
        if _holds_mapping(field.annotation):
            settings |= {"type": partial(_mapping_or_text, flag=flags[-1]), "metavar": "YAML"}
        if name in ("treated", "horizon") and get_origin(field.annotation) is not tuple:
            settings["action"] = _OnceOrMore
            settings["type"] = partial(_list_or_text, flag=flags[-1])
        if field.annotation in (bool, bool | None):
            settings |= {"nargs": "?", "const": True, "metavar": "true|false"}
        description = field.description.replace("%", "%%")
        if isinstance(field.default, str | int | float):
            description += f" (default: {str(field.default).lower()})"
        parser.add_argument(*flags, help=description, **settings)
        if "_" in name:
            parser.add_argument(f"--{name}", help=SUPPRESS, **settings)


def given_options(arguments: Namespace, options: type[Checked]) -> dict[str, Any]:
    return {name: value for name, value in vars(arguments).items() if name in options.model_fields}


def _list_or_text(text: str, flag: str) -> Any:
    return parse_yaml(text, flag) if re.fullmatch(r"\[.*,.*\]", text) else text


def _mapping_or_text(text: str, flag: str) -> Any:
    return parse_yaml(text, flag) if ":" in text or text.startswith(("{", "[")) else text


def _holds_mapping(annotation: Any) -> bool:
    is_model = isinstance(annotation, type) and issubclass(annotation, Checked)
    return is_model or get_origin(annotation) is dict or any(map(_holds_mapping, get_args(annotation)))

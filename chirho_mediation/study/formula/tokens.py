"""Formula text as a stream of names, numbers and operators."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple, NoReturn

from chirho_mediation.errors import FormulaError

MAX_FORMULA_CHARACTERS = 50_000  # far above real use
MAX_DEPTH = 40  # expressions are read and evaluated by recursion, which must not exhaust the stack

_WORD = r"[^\s+\-*/:^(),|~`<>=!'\"\[\]{};@#$%&\\?]"
_TOKEN = re.compile(
    rf"""\s*(?:
        `(?P<quoted>(?:[^`]|``)+)`
      | (?P<number>(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?)(?!{_WORD})
      | (?P<name>{_WORD}+)
      | (?P<operator>\*\*|[<>=!]=|[-+*/:^(),|~<>=])
      | (?P<other>\S)
    )""",
    re.VERBOSE,
)


class Token(NamedTuple):
    kind: str
    text: str


class Tokens:
    def __init__(self, text: str) -> None:
        self.text = text
        if len(text) > MAX_FORMULA_CHARACTERS:
            self.refuse(f"it is longer than the limit of {MAX_FORMULA_CHARACTERS:,} characters")
        matches = [(str(match.lastgroup), match) for match in _TOKEN.finditer(text.strip())]
        self._tokens = [Token(kind, match[kind].replace("``", "`")) for kind, match in matches]
        self._position = 0
        self._depth = 0

    def peek(self, ahead: int = 0) -> Token:
        position = self._position + ahead
        return self._tokens[position] if position < len(self._tokens) else Token("end", "")

    def next(self) -> Token:
        self._position += 1
        return self.peek(-1)

    def sees(self, *operators: str, ahead: int = 0) -> bool:
        token = self.peek(ahead)
        return token.kind == "operator" and token.text in operators

    def opens_bracket_with(self, operator: str) -> bool:
        """Whether the next token opens a bracket that holds this operator."""
        depth = 0
        ahead = 0
        while self.peek(ahead).kind != "end":
            if self.sees("(", ahead=ahead):
                depth += 1
            elif self.sees(")", ahead=ahead):
                depth -= 1
            if depth <= 0 or self.sees(operator, ahead=ahead):
                return depth == 1
            ahead += 1
        return False

    def accept(self, *operators: str) -> str | None:
        """Consume the next token if it is one of these operators."""
        return self.next().text if self.sees(*operators) else None

    def expect(self, operator: str) -> None:
        if not self.accept(operator):
            self.unexpected(repr(operator))

    @contextmanager
    def deeper(self) -> Iterator[None]:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            self.refuse(f"it nests deeper than the limit of {MAX_DEPTH}")
        yield
        self._depth -= 1

    def unexpected(self, wanted: str) -> NoReturn:
        token = self.peek()
        if token.kind == "end":
            self.refuse(f"it ends where {wanted} should follow")
        self.refuse(
            f"{token.text!r} stands where {wanted} should. A formula holds columns, + - * : and "
            "transforms such as log(x), and no other code. Put arithmetic inside I(...), and "
            "backticks around a name with spaces or symbols"
        )

    def refuse(self, reason: str) -> NoReturn:
        shown = self.text if len(self.text) <= 120 else self.text[:117] + "..."
        raise FormulaError(f"cannot read the formula {shown!r}: {reason}")


def substitute(
    text: str, column: str, term: str, resolve: Callable[[str], str], in_calls: bool = True
) -> str:
    """Write `term` wherever a formula names a column or, without `in_calls`, wherever it is a factor as it stands."""
    matches = list(_TOKEN.finditer(text))
    parts = []
    end = 0  # of the text that `parts` covers
    calls: list[bool] = []  # for each open bracket, whether it holds a function's arguments
    for before, match, after in zip([None, *matches], matches, [*matches[1:], None], strict=False):
        if match["operator"] == "(":
            calls.append(bool(before and before["name"]))
        elif match["operator"] == ")":
            calls = calls[:-1]
        name = match["name"] or (match["quoted"] or "").replace("``", "`")
        is_column = name and resolve(name) == column and not (after and after["operator"] == "(")
        if is_column and (in_calls or not any(calls)):
            start = match.end() - len(match[0].lstrip())  # a match takes in the spaces before it
            parts += [text[end:start], term]
            end = match.end()
    return "".join([*parts, text[end:]])

"""The grammar inside a transform, where `+`, `*` and `^` are arithmetic."""

from collections.abc import Callable

from chirho_mediation.errors import listing
from chirho_mediation.study.formula.terms import COMPARISONS, ELEMENTWISE, SPLINES, Expression
from chirho_mediation.study.formula.tokens import MAX_DEPTH, Tokens

_FUNCTIONS = (*ELEMENTWISE, "center", "scale", "mean", "first", "size", "I")
_OTHER_NAMES = {"centre": "center", "standardize": "scale", "ln": "log"}
_OTHER_NAMES |= {f"np.{name}": name for name in ELEMENTWISE}
WHOLE_FACTORS = ("C", "factor", "poly", "offset", *SPLINES)


class Arithmetic:
    def __init__(self, tokens: Tokens, resolve: Callable[[str], str]) -> None:
        self.tokens = tokens
        self.resolve = resolve

    def expression(self) -> Expression:
        left = self._sum()
        operator = self.tokens.accept(*COMPARISONS)
        if operator:
            left = (operator, left, self._sum())
        return left

    def operand(self) -> Expression:
        """Read a number, a column, a call or a bracketed expression."""
        tokens = self.tokens
        if tokens.accept("("):
            inner = self.expression()
            tokens.expect(")")
            return inner
        if tokens.peek().kind == "number":
            return ("number", float(tokens.next().text))
        if tokens.peek().kind == "name" and tokens.sees("(", ahead=1):
            return self._call(tokens.next().text)
        return self.column()

    def column(self) -> Expression:
        if self.tokens.peek().kind not in ("name", "quoted"):
            self.tokens.unexpected("a column")
        return ("column", self.resolve(self.tokens.next().text))

    def signed(self) -> Expression:
        """Read an operand with its sign and its power."""
        with self.tokens.deeper():
            if self.tokens.accept("-"):
                return ("*", ("number", -1.0), self.signed())
            base = self.operand()
            return ("^", base, self.signed()) if self.tokens.accept("^", "**") else base

    def _sum(self) -> Expression:
        return self._chain(("+", "-"), self._product)

    def _product(self) -> Expression:
        return self._chain(("*", "/"), self.signed)

    def _chain(self, operators: tuple[str, ...], read: Callable[[], Expression]) -> Expression:
        left = read()
        while self.tokens.sees(*operators):
            operator = self.tokens.next().text
            left = (operator, left, read())
            if _height(left) > MAX_DEPTH:
                self.tokens.refuse(f"an expression chains more than the limit of {MAX_DEPTH} operations")
        return left

    def _call(self, name: str) -> Expression:
        function = _OTHER_NAMES.get(name, name)
        if function in WHOLE_FACTORS:
            self.tokens.refuse(f"{name}() cannot stand inside another transform")
        if function not in _FUNCTIONS:
            known = listing((*_FUNCTIONS, *WHOLE_FACTORS), 30)
            self.tokens.refuse(f"{name}() is not a transform, and a formula runs no other code. Use {known}")
        if function == "mean":
            return self._mean()
        if function in ("first", "size"):
            self.tokens.expect("(")
            columns = [self.column()] if function == "first" else []
            self.tokens.expect(")")
            return ("mean", (function, *columns))
        argument = self.operand()
        return argument if function == "I" else (function, argument)

    def _mean(self) -> Expression:
        tokens = self.tokens
        tokens.expect("(")
        by_level = tokens.peek().text in ("C", "factor") and tokens.sees("(", ahead=1)
        if by_level:
            tokens.next()
            tokens.next()
        column = self.column()
        open_brackets = 2 if by_level else 1
        if not all(tokens.accept(")") for _ in range(open_brackets)):
            tokens.refuse("mean() takes one column, as in mean(x) or mean(C(x))")
        return ("mean", ("C", column) if by_level else column)


def _height(expression: Expression) -> int:
    return 1 + max((_height(part) for part in expression if isinstance(part, tuple)), default=0)

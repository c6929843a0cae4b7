"""The grammar of terms, in the notation of R: `+`, `-`, `*`, `:` and brackets."""

import re
from collections.abc import Callable

from chirho_mediation.formula.arithmetic import WHOLE_FACTORS, Arithmetic
from chirho_mediation.formula.terms import (
    COMPARISONS,
    SPLINES,
    Expression,
    Formula,
    Term,
    Varying,
    columns_of,
    means_in,
    spell,
)
from chirho_mediation.formula.tokens import Tokens

MAX_TERMS = 2_000
MAX_FACTORS = 8
MAX_DEGREE = 20


def parse_formula(text: str, response: str, resolve: Callable[[str], str] = str) -> Formula:
    """Read the right-hand side of the equation for `response`. `resolve` settles how names are spelt."""
    tokens = Tokens(text)
    if tokens.sees("(", ahead=1) and re.search(r"\)\s*~", text):
        tokens.refuse(
            f"only {response!r} itself can stand left of the ~, so that effects keep its units. For its logarithm, "
            "use family: lognormal; for another transform, make a column of it"
        )
    if tokens.sees("~", ahead=1):
        named = tokens.next().text
        if resolve(named) != response:
            tokens.refuse(f"it is the equation for {response!r}, but {named!r} stands left of the ~")
    written = text.partition("~")[2] if tokens.accept("~") else text
    reader = _Terms(tokens, resolve)
    terms = reader.sum([()], outermost=True)
    if tokens.peek().kind != "end":
        tokens.unexpected("an operator")
    if not terms:
        tokens.refuse("it has no terms; write 1 for an intercept alone")
    return Formula(written.strip(), tuple(sorted(terms, key=len)), reader.offset, tuple(reader.varying))


def parse_condition(text: str, resolve: Callable[[str], str] = str) -> Expression:
    """Read a comparison such as `age > 50`."""
    tokens = Tokens(text)
    condition = Arithmetic(tokens, resolve).expression()
    if (
        tokens.peek().kind != "end"
        or condition[0] not in COMPARISONS
        or not columns_of(condition)
        or means_in(condition)
    ):
        tokens.refuse("it must be one comparison of columns, such as age > 50")
    return condition


class _Terms:
    def __init__(self, tokens: Tokens, resolve: Callable[[str], str]) -> None:
        self.tokens = tokens
        self.arithmetic = Arithmetic(tokens, resolve)
        self.offset: Expression | None = None
        self.varying: list[Varying] = []

    def sum(self, start: list[Term], outermost: bool = False) -> list[Term]:
        terms = {frozenset(term): term for term in start}
        sign = self.tokens.accept("+", "-") or "+"
        while sign:
            if self.tokens.peek() == ("number", "0") and sign == "+":
                self.tokens.next()
                terms.pop(frozenset(), None)
            elif not (outermost and sign == "+" and (self._offset() or self._cluster_terms())):
                for term in self._product():
                    if sign == "+":
                        terms.setdefault(frozenset(term), term)
                    elif terms.pop(frozenset(term), None) is None:
                        self.tokens.refuse(
                            f"it takes away {':'.join(map(spell, term)) or 1}, which it does not hold. "
                            "Write a difference as I(a - b), and a name with a hyphen in backticks"
                        )
            self._limit(len(terms))
            sign = self.tokens.accept("+", "-") or ""
        return list(terms.values())

    def _offset(self) -> bool:
        if self.tokens.peek() != ("name", "offset") or not self.tokens.sees("(", ahead=1):
            return False
        self.tokens.next()
        added = self.arithmetic.operand()
        if not columns_of(added):
            self.tokens.refuse("offset() names no column")
        self.offset = ("+", self.offset, added) if self.offset else added
        return True

    def _cluster_terms(self) -> bool:
        if not self.tokens.opens_bracket_with("|"):
            return False
        self.tokens.next()
        terms = self.sum([()])
        self.tokens.expect("|")
        by = [self.arithmetic.column()[1]]
        groupings = [tuple(by)]
        while joint := self.tokens.accept("/", ":"):  # school/class is school, and school:class
            by.append(self.arithmetic.column()[1])
            groupings = [*(groupings if joint == "/" else groupings[:-1]), tuple(by)]
        if not terms or not self.tokens.accept(")") or len(set(by)) < len(by):
            self.tokens.refuse(
                "cluster effects are written as (1 | school), (1 + m | school) or (1 | school/class)"
            )
        for grouping in groupings:
            if any(set(grouping) == set(earlier.by) for earlier in self.varying):
                self.tokens.refuse(
                    f"it has two terms for {':'.join(grouping)}; write them as one, as in (1 + m | school)"
                )
            self.varying.append(Varying(grouping, tuple(sorted(terms, key=len))))
        return True

    def _product(self) -> list[Term]:
        terms = self._interaction()
        while self.tokens.accept("*"):
            other = self._interaction()
            terms = terms + other + self._cross(terms, other)
        return terms

    def _interaction(self) -> list[Term]:
        terms = self._power()
        while self.tokens.accept(":"):
            terms = self._cross(terms, self._power())
        return terms

    def _power(self) -> list[Term]:
        base = self._atom()
        if not self.tokens.accept("^", "**"):
            return base
        if len(base) == 1 and len(base[0]) == 1 and base[0][0][0] not in WHOLE_FACTORS:
            # R reads m^2 as m, which nobody means.
            return [(("^", base[0][0], self.arithmetic.signed()),)]
        if len(base) == 1:
            self.tokens.refuse("only a single number column has a power; put a product inside I(...)")
        terms = base
        for _ in range(self._degree() - 1):
            terms = self._cross(terms, base)
        return terms

    def _atom(self) -> list[Term]:
        tokens = self.tokens
        if tokens.accept("("):
            with tokens.deeper():
                terms = self.sum([])
            tokens.expect(")")
            return terms
        if tokens.peek() == ("number", "1"):
            tokens.next()
            return [()]
        if tokens.peek().kind == "name" and tokens.peek().text in WHOLE_FACTORS and tokens.sees("(", ahead=1):
            return self._whole_factor(tokens.next().text)
        factor = self.arithmetic.operand()
        if not columns_of(factor):
            tokens.refuse(f"{spell(factor)} names no column. Put arithmetic inside I(...)")
        return [(factor,)]

    def _whole_factor(self, function: str) -> list[Term]:
        self.tokens.expect("(")
        if function == "offset":
            self.tokens.refuse("offset() must be added as a term of its own")
        if function in SPLINES:
            base, freedom = self.arithmetic.expression(), 4
            if self.tokens.accept(","):
                if function != "rcs" and self.tokens.peek() == ("name", "df") and self.tokens.next():
                    self.tokens.expect("=")
                freedom = self._degree()
            if function == "bs" and freedom < 3:
                self.tokens.refuse("bs() needs df=3 or more")
            if function == "rcs" and freedom < 3:
                self.tokens.refuse("rcs() needs 3 or more knots")
            # A restricted cubic spline is the variable itself, and then its bends.
            columns = range(1, freedom - 1 if function == "rcs" else freedom + 1)
            factors: list[Expression] = [base] * (function == "rcs")
            factors += [(function, base, ("number", freedom), ("number", n)) for n in columns]
        elif function == "poly":
            base = self.arithmetic.expression()
            self.tokens.expect(",")
            powers = [("^", ("scale", base), ("number", float(n))) for n in range(2, self._degree() + 1)]
            factors = [("scale", base), *powers]
        else:
            factors = [("C", self.arithmetic.column())]
        self.tokens.expect(")")
        if not columns_of(*factors):
            self.tokens.refuse(f"{function}() names no column")
        return [(factor,) for factor in factors]

    def _degree(self) -> int:
        token = self.tokens.next()
        if token.text not in map(str, range(1, MAX_DEGREE + 1)):
            self.tokens.refuse(f"a degree is a whole number from 1 to {MAX_DEGREE}, not {token.text!r}")
        return int(token.text)

    def _cross(self, left: list[Term], right: list[Term]) -> list[Term]:
        self._limit(len(left) * len(right) // 4)  # before building them; some will coincide
        products: dict[frozenset[object], Term] = {}
        for term in (tuple(dict.fromkeys(a + b)) for a in left for b in right):
            if len(term) > MAX_FACTORS:
                self.tokens.refuse(f"a term multiplies more than the limit of {MAX_FACTORS} factors")
            products.setdefault(frozenset(term), term)
        return list(products.values())

    def _limit(self, terms: int) -> None:
        if terms > MAX_TERMS:
            self.tokens.refuse(f"it expands past the limit of {MAX_TERMS:,} terms")

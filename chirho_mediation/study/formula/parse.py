"""The grammar of terms, in the notation of R: `+`, `-`, `*`, `:` and brackets."""

import re
from collections.abc import Callable
from itertools import product

from chirho_mediation.study.formula.arithmetic import WHOLE_FACTORS, Arithmetic
from chirho_mediation.study.formula.terms import (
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
from chirho_mediation.study.formula.tokens import Tokens

# A short formula such as (a + b + c + d)^4 expands very fast. These lie far above real use.
MAX_TERMS = 2_000
MAX_FACTORS_IN_A_TERM = 8
MAX_DEGREE = 20
MAX_SPLINE_SIZE = 100
_DEFAULT_SPLINE_SIZE = 4  # degrees of freedom or, for rcs, knots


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
    terms = reader.sum([()], outermost=True)  # the empty term is the intercept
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
        """Add terms to those of `start`, and take terms away. The order of a term's factors does not matter."""
        terms = {frozenset(term): term for term in start}
        sign: str | None = self.tokens.accept("+", "-") or "+"
        while sign:
            if sign == "-":
                self._subtract(terms)
            elif self.tokens.peek() == ("number", "0"):
                self.tokens.next()
                terms.pop(frozenset(), None)
            elif not (outermost and self._read_special_term()):
                for term in self._product():
                    terms.setdefault(frozenset(term), term)
            self._limit(len(terms))
            sign = self.tokens.accept("+", "-")
        return list(terms.values())

    def _subtract(self, terms: dict[frozenset[Expression], Term]) -> None:
        for term in self._product():
            if frozenset(term) not in terms:
                self.tokens.refuse(
                    f"it takes away {':'.join(map(spell, term)) or 1}, which it does not hold. "
                    "Write a difference as I(a - b), and a name with a hyphen in backticks"
                )
            del terms[frozenset(term)]

    def _read_special_term(self) -> bool:
        """Read an offset or a bracket of cluster effects, if one comes next, and say whether one did."""
        return self._offset() or self._cluster_terms()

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
        while self.tokens.sees("/", ":"):  # school/class is school, and school:class
            if self.tokens.next().text == ":":
                groupings.pop()
            by.append(self.arithmetic.column()[1])
            groupings.append(tuple(by))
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
        if len(base) == 1:
            factors = base[0]
            if len(factors) != 1 or factors[0][0] in WHOLE_FACTORS:
                self.tokens.refuse("only a single number column has a power; put a product inside I(...)")
            # R reads m^2 as m, which nobody means.
            power = ("^", factors[0], self.arithmetic.signed())
            return [(power,)]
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
        if not (columns_of(factor) or means_in(factor)):
            tokens.refuse(f"{spell(factor)} names no column. Put arithmetic inside I(...)")
        return [(factor,)]

    def _whole_factor(self, function: str) -> list[Term]:
        self.tokens.expect("(")
        if function == "offset":
            self.tokens.refuse("offset() must be added as a term of its own")
        if function in SPLINES:
            factors = self._spline(function)
        elif function == "poly":
            factors = self._polynomial()
        else:
            factors = [("C", self.arithmetic.column())]
        self.tokens.expect(")")
        if not columns_of(*factors):
            self.tokens.refuse(f"{function}() names no column")
        return [(factor,) for factor in factors]

    def _spline(self, function: str) -> list[Expression]:
        variable = self.arithmetic.expression()
        size = _DEFAULT_SPLINE_SIZE
        if self.tokens.accept(","):
            if function != "rcs" and self.tokens.peek() == ("name", "df"):
                self.tokens.next()
                self.tokens.expect("=")
            size = self._degree(MAX_SPLINE_SIZE)
        if function == "bs" and size < 3:
            self.tokens.refuse("bs() needs df=3 or more")
        if function == "rcs" and size < 3:
            self.tokens.refuse("rcs() needs 3 or more knots")

        def basis(columns: int) -> list[Expression]:
            return [(function, variable, ("number", size), ("number", n)) for n in range(1, columns + 1)]

        if function == "rcs":
            # A restricted cubic spline is the variable itself, and a curved column for each inner knot.
            return [variable, *basis(size - 2)]
        return basis(size)

    def _polynomial(self) -> list[Expression]:
        scaled = ("scale", self.arithmetic.expression())
        self.tokens.expect(",")
        degree = self._degree()
        return [scaled, *(("^", scaled, ("number", float(n))) for n in range(2, degree + 1))]

    def _degree(self, most: int = MAX_DEGREE) -> int:
        token = self.tokens.next()
        if token.text not in map(str, range(1, most + 1)):
            self.tokens.refuse(f"a degree is a whole number from 1 to {most}, not {token.text!r}")
        return int(token.text)

    def _cross(self, left: list[Term], right: list[Term]) -> list[Term]:
        self._limit(len(left) * len(right) // 4)  # before building them; some will coincide
        products: dict[frozenset[object], Term] = {}
        for first, second in product(left, right):
            term = tuple(dict.fromkeys(first + second))
            if len(term) > MAX_FACTORS_IN_A_TERM:
                self.tokens.refuse(
                    f"a term multiplies more than the limit of {MAX_FACTORS_IN_A_TERM} factors"
                )
            products.setdefault(frozenset(term), term)
        return list(products.values())

    def _limit(self, terms: int) -> None:
        if terms > MAX_TERMS:
            self.tokens.refuse(f"it expands past the limit of {MAX_TERMS:,} terms")

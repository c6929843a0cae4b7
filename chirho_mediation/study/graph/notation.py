"""Writing formulas as text and as LaTeX."""

import re
from collections.abc import Mapping

from chirho_mediation.study.graph.expressions import At, Expression, P, Product, Ratio, Sum

MAX_WRITTEN_FACTORS = 400  # a formula shares its parts, so written out it may be far too long to read
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "\n": " ",
    **{character: f"\\{character}" for character in "&%$#_{}"},
}


def latex_text(text: str) -> str:
    """Escape text so that LaTeX prints just that."""
    return text.translate(str.maketrans(_LATEX))


class _TooLong(Exception):
    pass


def write(expression: Expression, latex: bool = False) -> str:
    try:
        return _Writer(latex).part(expression, {}, dict.fromkeys(expression.free, 1))
    except _TooLong:
        return f"(a formula of over {MAX_WRITTEN_FACTORS} factors)"


class _Writer:
    def __init__(self, latex: bool) -> None:
        self.latex = latex
        self.factors_written = 0

    def name(self, name: str) -> str:
        if self.latex:
            return name if re.fullmatch("[A-Za-z]", name) else rf"\text{{{latex_text(name)}}}"
        return name if re.fullmatch(r"[\w.]+", name) else f'"{name}"'

    def part(self, part: Expression, shown: Mapping[str, str], primes: Mapping[str, int]) -> str:
        """Write a part of a formula.

        `shown` is how the bound variables are written here. `primes` is how many each needs if a sum binds it again.
        """
        match part:
            case P():
                return self._probability(part, shown)
            case Product():
                return self._product(part, shown, primes)
            case Sum():
                bound = {name: self.name(name) + "'" * primes.get(name, 0) for name in part.over}
                more_primes = {name: primes.get(name, 0) + 1 for name in bound}
                body = self.part(part.body, {**shown, **bound}, {**primes, **more_primes})
                sign = r"\sum" if self.latex else "sum"
                return f"{sign}_{{{', '.join(bound.values())}}} {body}"
            case Ratio():
                top = self.part(part.top, shown, primes)
                bottom = self.part(part.bottom, shown, primes)
                return rf"\frac{{{top}}}{{{bottom}}}" if self.latex else f"[{top}] / [{bottom}]"
            case At():
                fixed = {
                    name: f"{self.name(name)}={self._symbol(symbol)}" for name, symbol in part.symbols.items()
                }
                more_primes = {name: max(primes.get(name, 0), 1) for name in fixed}
                return self.part(part.body, {**shown, **fixed}, {**primes, **more_primes})

    def _probability(self, probability: P, shown: Mapping[str, str]) -> str:
        self.factors_written += 1
        if self.factors_written > MAX_WRITTEN_FACTORS:
            raise _TooLong
        of = self._names(probability.of, shown)
        given = self._names(probability.given, shown)
        bar = r" \mid " if self.latex else " | "
        return f"P({of}{bar}{given})" if given else f"P({of})"

    def _product(self, product: Product, shown: Mapping[str, str], primes: Mapping[str, int]) -> str:
        texts = [self.part(factor, shown, primes) for factor in product.factors]
        if not texts:
            return "1"
        # Without brackets, a sum would seem to take in the factors after it.
        leading = [text if text.startswith("P(") else self._bracketed(text) for text in texts[:-1]]
        return " ".join([*leading, texts[-1]])

    def _names(self, names: tuple[str, ...], shown: Mapping[str, str]) -> str:
        return ", ".join(shown.get(name, self.name(name)) for name in names)

    def _symbol(self, symbol: str) -> str:
        return symbol.replace("*", "^*") if self.latex else symbol

    def _bracketed(self, text: str) -> str:
        return rf"\left[{text}\right]" if self.latex else f"[{text}]"

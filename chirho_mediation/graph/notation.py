"""Writing formulas as text and as LaTeX."""

import re
from collections.abc import Mapping

from chirho_mediation.graph.expressions import At, Expression, P, Product, Ratio, Sum

MAX_FACTORS = 400
_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
}
_LATEX |= {">": r"\textgreater{}", "|": r"\textbar{}", "[": "{[}", "]": "{]}", "\n": " "} | {
    c: f"\\{c}" for c in "&%$#_{}"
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
        return f"(a formula of over {MAX_FACTORS} factors)"


class _Writer:
    def __init__(self, latex: bool) -> None:
        self.latex, self.written = latex, 0

    def name(self, name: str) -> str:
        if self.latex:
            return name if re.fullmatch("[A-Za-z]", name) else rf"\text{{{latex_text(name)}}}"
        return name if re.fullmatch(r"[\w.]+", name) else f'"{name}"'

    def part(self, part: Expression, shown: Mapping[str, str], uses: Mapping[str, int]) -> str:
        """`shown` is how bound variables are written here, and `uses` how many primes the next binding of
        each needs.
        """
        match part:
            case P():
                self.written += 1
                if self.written > MAX_FACTORS:
                    raise _TooLong
                of, given = (
                    ", ".join(shown.get(v, self.name(v)) for v in names) for names in (part.of, part.given)
                )
                bar = r" \mid " if self.latex else " | "
                return f"P({of}{bar}{given})" if given else f"P({of})"
            case Product():
                texts = [self.part(factor, shown, uses) for factor in part.factors]
                opened, closed = (r"\left[", r"\right]") if self.latex else ("[", "]")
                return (
                    " ".join(
                        t if t.startswith("P(") or i == len(texts) - 1 else opened + t + closed
                        for i, t in enumerate(texts)
                    )
                    or "1"
                )
            case Sum():
                fresh = {name: self.name(name) + "'" * uses.get(name, 0) for name in part.over}
                body = self.part(
                    part.body, {**shown, **fresh}, {**uses, **{name: uses.get(name, 0) + 1 for name in fresh}}
                )
                return "{}sum_{{{}}} {}".format("\\" * self.latex, ", ".join(fresh.values()), body)
            case Ratio():
                top, bottom = self.part(part.top, shown, uses), self.part(part.bottom, shown, uses)
                return rf"\frac{{{top}}}{{{bottom}}}" if self.latex else f"[{top}] / [{bottom}]"
            case At():
                fixed = {
                    v: f"{self.name(v)}={s.replace('*', '^*') if self.latex else s}"
                    for v, s in part.symbols.items()
                }
                return self.part(
                    part.body,
                    {**shown, **fixed},
                    {**uses, **{name: max(uses.get(name, 0), 1) for name in fixed}},
                )

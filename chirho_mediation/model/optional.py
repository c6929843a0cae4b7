"""Terms that may or may not belong in an equation, and the prior under which a fit averages over them.

A term's size is the sd that it adds to the response, in residual sds, beyond what the sure terms explain. If the term
is there at all, it is normal with one of five sizes. Each is four times the one before and a quarter as likely, so
most terms are expected to be small, and a large one is hardly shrunk.
"""

from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import numpy as np
from scipy.special import logsumexp

from chirho_mediation.errors import OptionError, listing
from chirho_mediation.model.design import Design
from chirho_mediation.study.formula.parse import parse_formula
from chirho_mediation.study.formula.terms import Formula, Term, spell, term_in_words

TERM_SIZES = 0.1 * 4.0 ** np.arange(5)
SIZE_CHANCES = (1 / TERM_SIZES) / (1 / TERM_SIZES).sum()
# A term probably matters from odds of three to one, which Kass and Raftery (1995) call positive evidence.
PROBABLE = 0.75
MAX_NAMED_TERMS = 4


class OptionalTerm(NamedTuple):
    """Some of a formula's terms, which are in or out together."""

    text: str  # as a formula writes them
    words: str
    chance: float  # before the data
    labels: tuple[tuple[str, ...], ...]  # of each term's factors

    def positions(self, design: Design) -> list[int]:
        """Where its columns are in a design."""
        return design.positions_of(self.labels)

    def columns(self, design: Design) -> set[str]:
        """The variables that it reads."""
        return set(design.of_columns(self.positions(design)).columns)


class Weighed(NamedTuple):
    """An optional term, after the data."""

    equation: str
    term: OptionalTerm
    probability: float

    @property
    def probably_matters(self) -> bool:
        return self.probability >= PROBABLE


def optional_terms(
    chances: Mapping[str, float], formula: Formula, response: str, resolve: Callable[[str], str]
) -> tuple[OptionalTerm, ...]:
    """`chances` maps parts of the formula to their prior chances."""
    unclaimed = set(map(frozenset, formula.terms))
    optional = []
    for text, chance in chances.items():
        part = parse_formula(f"0 + {text}", response, resolve)
        terms = _without_lines(part.terms)
        is_plain = terms and all(terms) and not (part.offset or part.varying or part.means)
        if not is_plain or not unclaimed.issuperset(map(frozenset, terms)):
            raise OptionError(
                f"optional lists {text!r} for {response!r}. Each entry must be terms of that formula which no "
                "other entry has, and not its intercept, an offset, a cluster mean or cluster effects"
            )
        unclaimed.difference_update(map(frozenset, terms))
        labels = tuple(tuple(map(spell, term)) for term in terms)
        optional.append(OptionalTerm(text, terms_in_words(terms), chance, labels))
    return tuple(optional)


def terms_in_words(terms: Iterable[Term]) -> str:
    return listing(dict.fromkeys(map(term_in_words, terms)), MAX_NAMED_TERMS)


def probability_words(probability: float) -> str:
    return "over 0.99" if probability > 0.99 else f"{probability:.2f}"


def _without_lines(terms: Iterable[Term]) -> list[Term]:
    """`rcs` stands for a line and its bends, of which only the bends are optional."""
    terms = list(terms)
    lines = {
        frozenset(factor[1] if factor[0] == "rcs" else factor for factor in term)
        for term in terms
        if any(factor[0] == "rcs" for factor in term)
    }
    return [term for term in terms if frozenset(term) not in lines]


def log_bayes_factor(chi_square: np.ndarray, degrees_of_freedom: np.ndarray, rows: int) -> np.ndarray:
    """The evidence for each of some terms, [terms], from the statistics that test them."""
    columns = np.maximum(degrees_of_freedom, 1)[:, None]
    signal_to_noise = rows * np.square(TERM_SIZES) / columns
    explained = chi_square[:, None] * signal_to_noise / (1 + signal_to_noise)
    return logsumexp((explained - columns * np.log1p(signal_to_noise)) / 2, axis=1, b=SIZE_CHANCES)

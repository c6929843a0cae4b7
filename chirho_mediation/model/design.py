"""A formula's columns: as a matrix for fitting, and as a linear predictor across worlds."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations, product, zip_longest
from math import prod
from operator import mul

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import FormulaError
from chirho_mediation.model.factors import Factor, build_factor
from chirho_mediation.model.transforms import Bases, Values
from chirho_mediation.study.clusters import means_of
from chirho_mediation.study.formula.terms import Expression, Term
from chirho_mediation.tables.column import Table

MAX_COLUMNS = 1_000

Coded = tuple[int, bool]  # a factor's position, and whether it is in its reduced form
CodedColumn = tuple[int, bool, int]  # one column of a coded factor
Product = tuple[CodedColumn, ...]


@dataclass(frozen=True)
class Design:
    factors: tuple[Factor, ...]
    terms: tuple[tuple[Coded, ...], ...]

    @cached_property
    def products(self) -> tuple[Product, ...]:
        """Each column of the design, as the coded columns that multiply to it."""
        products: list[Product] = []
        for term in self.terms:
            by_factor = [
                [(f, reduced, j) for j in range(self.factors[f].width(reduced))] for f, reduced in term
            ]
            products += product(*by_factor)
        return tuple(products)

    @property
    def width(self) -> int:
        return len(self.products)

    @cached_property
    def columns(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(name for factor in self.factors for name in factor.columns))

    @cached_property
    def columns_by_term(self) -> list[set[str]]:
        return [{name for f, _ in term for name in self.factors[f].columns} for term in self.terms]

    def positions_of(self, terms: Iterable[Iterable[str]]) -> list[int]:
        """Where some terms' columns are. Each term is given by its factors' labels."""
        wanted = set(map(frozenset, terms))
        return [
            position
            for position, product in enumerate(self.products)
            if frozenset(self.factors[factor].label for factor, _, _ in product) in wanted
        ]

    def of_columns(self, positions: Iterable[int]) -> "Design":
        """Keep the terms that these columns belong to."""
        terms = dict.fromkeys(
            tuple((factor, reduced) for factor, reduced, _ in self.products[position])
            for position in positions
        )
        used = sorted({factor for term in terms for factor, _ in term})
        renumbered = (tuple((used.index(factor), reduced) for factor, reduced in term) for term in terms)
        return Design(tuple(self.factors[factor] for factor in used), tuple(renumbered))

    def is_linear_in(self, names: set[str]) -> bool:
        by_term = (
            [self.factors[f] for f, _ in term if names.intersection(self.factors[f].columns)]
            for term in self.terms
        )
        return all(len(reading) <= 1 and all(factor.is_linear for factor in reading) for reading in by_term)

    def matrix(self, values: Values) -> Tensor:
        """Map variables [..., rows] to the design matrix [..., rows, width]."""
        columns = list(map(_Coder(self, values), self.products))
        rows = next(iter(values.values())).shape[-1:]
        shape = np.broadcast_shapes(rows, *{column.shape for column in columns})
        return torch.stack([column.expand(shape) for column in columns], -2).mT

    def predictor(self, values: Values, coefficients: Tensor, treatment: str) -> Tensor:
        """Return the linear predictors [..., rows, predictors] without forming the matrix.

        `coefficients` is [..., 1, predictors, width]. A variable with leading axes moves between worlds and draws;
        the rest are the same in all. Each product of moving columns gets one slope, built from the small tensors,
        so that the large ones are touched once.
        """
        return _sum_of_products([pair for _, pair in self._slopes(values, coefficients, treatment)])

    def parts(
        self, values: Values, coefficients: Tensor, treatment: str, names: frozenset[str]
    ) -> dict[str, Tensor]:
        """Split the predictors by which of some variables a term reads. Under "" are the terms that read none."""
        by_name: dict[str, list[tuple[Tensor, Tensor | None]]] = {}
        for moving, pair in self._slopes(values, coefficients, treatment, names):
            read = (name for f, _, _ in moving for name in self.factors[f].columns if name in names)
            by_name.setdefault(next(read, ""), []).append(pair)
        return {name: _sum_of_products(pairs) for name, pairs in by_name.items()}

    def _slopes(
        self, values: Values, coefficients: Tensor, treatment: str, also: frozenset[str] = frozenset()
    ) -> Iterator[tuple[Product, tuple[Tensor, Tensor | None]]]:
        """Yield each product of moving columns, with its slope and its value."""
        moving = also.union(name for name in self.columns if name != treatment and values[name].dim() > 1)
        coder = _Coder(self, values)
        for by_moving, by_treatment in self._grouped(moving, treatment).items():
            slopes = []
            for of_treatment, members in by_treatment.items():
                if len(members) == 1 and not members[0][1]:
                    slope = coefficients[..., members[0][0]]
                else:
                    slope = coefficients[..., [position for position, _ in members]]
                    fixed = torch.broadcast_tensors(*(coder(coded_columns) for _, coded_columns in members))
                    slope = torch.einsum("...ep,...pn->...en", slope.squeeze(-3), torch.stack(fixed, -2)).mT
                slopes.append((slope, coder(of_treatment)[..., None] if of_treatment else None))
            yield by_moving, (_sum_of_products(slopes), coder(by_moving)[..., None] if by_moving else None)

    def _grouped(
        self, moving: frozenset[str], treatment: str
    ) -> dict[Product, dict[Product, list[tuple[int, Product]]]]:
        """Split each column into its moving, treatment and fixed parts, and group it by the first two."""

        def part(factor: Factor) -> int:
            """Number a factor's part: 0 for moving, 1 for the treatment, and 2 for fixed."""
            if moving & set(factor.columns):
                return 0
            return 1 if treatment in factor.columns else 2

        if (moving, treatment) not in self._groupings:
            parts = [part(factor) for factor in self.factors]
            groups: dict[Product, dict[Product, list[tuple[int, Product]]]] = {}
            for position, coded_columns in enumerate(self.products):
                by_moving, by_treatment, fixed = (
                    tuple(coded for coded in coded_columns if parts[coded[0]] == number)
                    for number in range(3)
                )
                groups.setdefault(by_moving, {}).setdefault(by_treatment, []).append((position, fixed))
            self._groupings[moving, treatment] = groups
        return self._groupings[moving, treatment]

    @cached_property
    def _groupings(self) -> dict[object, dict[Product, dict[Product, list[tuple[int, Product]]]]]:
        return {}


class _Coder:
    """Multiplies coded columns, coding each factor at most once."""

    def __init__(self, design: Design, values: Values) -> None:
        self.design = design
        self.values = values
        self.coded: dict[Coded, tuple[Tensor, ...]] = {}
        self.bases: Bases = {}

    def __call__(self, coded_columns: Product) -> Tensor:
        if not coded_columns:
            return next(iter(self.values.values())).new_ones(1)
        for factor, reduced, _ in coded_columns:
            if (factor, reduced) not in self.coded:
                self.coded[factor, reduced] = self.design.factors[factor].code(
                    self.values, reduced, self.bases
                )
        return reduce(mul, (self.coded[factor, reduced][j] for factor, reduced, j in coded_columns))


def _sum_of_products(pairs: list[tuple[Tensor, Tensor | None]]) -> Tensor:
    """Add up a * b, or a alone, smallest first, so that sums broadcast as late as they can."""

    def size(pair: tuple[Tensor, Tensor | None]) -> int:
        shapes = [part.shape[::-1] for part in pair if part is not None]
        return prod(max(lengths) for lengths in zip_longest(*shapes, fillvalue=0))

    (a, b), *rest = sorted(pairs, key=size)
    total = a if b is None else a * b
    for a, b in rest:
        total = total + a if b is None else total.addcmul(a, b)
    return total


def build_design(terms: Iterable[Term], table: Table, response: str) -> Design:
    terms = [
        expanded for term in terms for expanded in product(*(_by_share(factor, table) for factor in term))
    ]
    written = list(dict.fromkeys(factor for term in terms for factor in term))
    factors = tuple(build_factor(factor, table) for factor in written)
    present = {frozenset(term) for term in terms}
    coded = []
    for term in terms:
        reduced = _reducible(term, present)
        coded.append(tuple((written.index(factor), factor in reduced) for factor in term))
    width = sum(prod(factors[f].width(reduced) for f, reduced in term) for term in coded)
    if width > MAX_COLUMNS:
        raise FormulaError(
            f"the equation for {response!r} has {width:,} design columns, past the limit of "
            f"{MAX_COLUMNS:,}; drop interactions or group levels"
        )
    return Design(factors, tuple(coded))


def _by_share(factor: Expression, table: Table) -> list[Expression]:
    """The mean of a column with levels is a factor for each level's share."""
    means = means_of(factor, table) if factor[0] == "mean" else []
    return [factor] if len(means) < 2 else [("share", ("column", mean.name)) for mean in means]


def _reducible(term: Term, present: set[frozenset[Expression]]) -> Term:
    """Choose factors to centre. Centring adds the terms that lack them, so those must be present."""
    chosen: Term = ()
    for factor in term:
        trial = (*chosen, factor)
        subsets = (subset for size in range(1, len(trial) + 1) for subset in combinations(trial, size))
        if all(frozenset(term).difference(subset) in present for subset in subsets):
            chosen = trial
    return chosen

"""Coefficients on the columns' own scale, with a reference level for each factor, as R would print them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations, pairwise, product
from math import prod
from typing import NamedTuple

import numpy as np

from chirho_mediation.model.design import CodedColumn, Design
from chirho_mediation.model.families.contrasts import sum_to_zero
from chirho_mediation.model.families.family import Parameter
from chirho_mediation.model.formula_equation import FormulaEquation, VaryingTerms
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.tables.column import Table

INTERCEPT = "Intercept"


@dataclass(frozen=True, kw_only=True)
class FirstLevelEquation(FormulaEquation):
    """The equation of two levels whose coefficients are shown for the first. Its draws are still for the second.

    Under a sparse prior, the mediators' sums are in the outcome's units and turn with it, so their slopes stay.
    """

    flipped_parents: tuple[str, ...] = ()


class RawFactor(NamedTuple):
    """One factor of a term, as the user would write it."""

    label: str
    column: str | None  # None for a function of columns, such as a spline
    level: str | None = None

    @property
    def name(self) -> str:
        return self.label if self.level is None else f"{self.label}[{self.level}]"


RawTerm = tuple[RawFactor, ...]  # a product. The intercept has no factors


def raw_terms(design: Design, table: Table) -> dict[RawTerm, np.ndarray]:
    """Return each term of uncentred columns and first-level contrasts, with its row of the map from the design's."""
    rows: dict[RawTerm, np.ndarray] = defaultdict(lambda: np.zeros(design.width))
    first_order: dict[
        frozenset[RawFactor], RawTerm
    ] = {}  # a product may recur with its factors in another order
    for position, columns in enumerate(design.products):
        for parts in product(*(_expand(design, coded, table) for coded in columns)):
            term = tuple(factor for factor, _ in parts if factor)
            term = first_order.setdefault(frozenset(term), term)
            rows[term][position] += prod(weight for _, weight in parts)
    return dict(rows)


def shown_sign(term: RawTerm, equation: FormulaEquation) -> int:
    if not isinstance(equation, FirstLevelEquation):
        return 1
    is_flipped_too = any(factor.column in equation.flipped_parents for factor in term)
    return 1 if is_flipped_too else -1


def raw_scale(design: Design, equation: FormulaEquation, table: Table) -> tuple[list[str], np.ndarray]:
    """Return names such as `age`, `town[west]` and `arm:dose`, and the map [names, size] from the coefficients to them.

    With a categorical response each name is prefixed by a level, which is compared with the first. With
    competing events it is prefixed by the event.
    """
    rows = raw_terms(design, table)
    names = [":".join(factor.name for factor in term) or INTERCEPT for term in rows]
    matrix = np.array(list(rows.values()))
    if not equation.traits.ordered:
        coding = sum_to_zero(len(equation.support))
        label = table[equation.name].label
        names = [f"{label(level)}/{name}" for level in equation.support[1:] for name in names]
        matrix = np.kron(coding[1:] - coding[0], matrix)
    elif equation.event and len(equation.causes) > 1:
        names = [
            f"{table[equation.event].label(cause)}/{name}" for cause in equation.causes for name in names
        ]
        matrix = np.kron(np.eye(len(equation.causes)), matrix)
    elif isinstance(equation, FirstLevelEquation):
        matrix = matrix * np.array([[shown_sign(term, equation)] for term in rows])
    return names, matrix


def same_term(first: str, second: str) -> bool:
    return sorted(first.split(":")) == sorted(second.split(":"))


def _expand(design: Design, coded: CodedColumn, table: Table) -> list[tuple[RawFactor | None, float]]:
    """Write one coded column as a sum of raw ones. None is the constant."""
    position, reduced, place = coded
    factor = design.factors[position]
    column = factor.columns[0] if factor.expression[0] in ("column", "C") else None
    if not factor.levels:
        slope = (RawFactor(factor.label, column), 1 / factor.scale)
        return [slope, (None, -factor.centre / factor.scale)] if reduced else [slope]
    levels = [
        RawFactor(factor.label, column, table[factor.columns[0]].label(level)) for level in factor.levels
    ]
    if not reduced:
        return [(levels[place], 1.0)]
    first, *others = sum_to_zero(len(levels))[:, place]
    return [
        (None, first),
        *((level, weight - first) for level, weight in zip(levels[1:], others, strict=True)),
    ]


def entry_names(parameter: Parameter, equation: FormulaEquation, table: Table, size: int) -> list[str]:
    if parameter.is_vector:
        return [f"{parameter.name}{number + 1}" for number in range(size)]
    if not equation.arms:
        return [parameter.name]
    return [f"{parameter.name}[{table[equation.treatment].label(arm)}]" for arm in equation.arms]


def parameter_draws(
    model: StructuralModel, name: str, table: Table, draws: Parameters
) -> dict[str, np.ndarray]:
    """Return the draws of the coefficients, of the family's other parameters, and of the cluster effects' sds."""
    equation = model.regressions[name].equation

    def entries_of(ending: str) -> np.ndarray:
        """Return a site's draws, [size, draws]."""
        return draws[equation.site(ending)].cpu().numpy().T

    names, matrix = raw_scale(equation.design, equation, table)
    by_name = dict(zip(names, matrix @ entries_of("coefficients"), strict=True))
    if equation.zero:
        names, matrix = raw_scale(equation.zero, equation, table)
        by_name |= zip((f"zero/{name}" for name in names), matrix @ entries_of("zero"), strict=True)
    for parameter in equation.family.parameters:
        if equation.site(parameter.name) in draws:
            entries = entries_of(parameter.name)
            by_name |= zip(entry_names(parameter, equation, table, len(entries)), entries, strict=True)
    if equation.time_varying and equation.baseline:
        names, matrix = raw_scale(equation.time_varying, equation, table)
        ends = equation.baseline.period_edges.clip(min=0)
        entries = entries_of("time_varying")
        for (start, end), coding in zip(pairwise(ends), sum_to_zero(len(ends) - 1), strict=True):
            for term, x in zip(names, np.kron(coding, matrix) @ entries, strict=True):
                if not term.endswith(INTERCEPT):
                    by_name[f"{term} from {start:.3g} to {end:.3g}"] = x
    for terms in equation.varying:
        names, scale = effect_scale(model, equation, terms, table, draws)
        sds = np.linalg.norm(scale, axis=-1).T
        by_name |= zip((f"sd({name} | {terms.grouping})" for name in names), sds, strict=True)
    return by_name


def effect_scale(
    model: StructuralModel, equation: FormulaEquation, terms: VaryingTerms, table: Table, draws: Parameters
) -> tuple[list[str], np.ndarray]:
    """Name some cluster effects, and return their rows of the node's Cholesky factor, [draws, names, effects]."""
    names, matrix = raw_scale(terms.design, equation, table)
    return names, matrix @ model.nodes[terms.node].scale(draws)[:, equation.entries(terms)].cpu().numpy()


def component_draws(
    model: StructuralModel, table: Table, draws: Parameters
) -> Iterator[tuple[str, str, str, str, np.ndarray]]:
    """Yield the grouping, the kind, the one or two effects, and the draws of each sd, correlation and covariance."""
    for latent, node in model.cluster_effects.items():
        rows: dict[str, np.ndarray] = {}
        for regression in model.regressions.values():
            equation = regression.equation
            for terms in equation.varying:
                if terms.node == latent:
                    names, scale = effect_scale(model, equation, terms, table, draws)
                    rows |= zip(
                        (f"{equation.name}: {name}" for name in names), scale.swapaxes(0, 1), strict=True
                    )
        grouping = node.equation.grouping
        sds = {name: np.linalg.norm(row, axis=-1) for name, row in rows.items()}
        for name, sd in sds.items():
            yield grouping, "sd", name, "", sd
        covariances = {(a, b): (rows[a] * rows[b]).sum(-1) for a, b in combinations(rows, 2)}
        covariances = {pair: covariance for pair, covariance in covariances.items() if covariance.any()}
        for (a, b), covariance in covariances.items():
            yield grouping, "correlation", a, b, covariance / (sds[a] * sds[b])
        for (a, b), covariance in covariances.items():
            yield grouping, "covariance", a, b, covariance

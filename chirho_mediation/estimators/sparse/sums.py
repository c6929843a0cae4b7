"""The sums of the mediators that a sparse fit's outcome reads.

The first sum has a slope of 1. Each further one multiplies a column of the treatment, and so holds what the mediators
do in one arm and not in another. It reads the sums before it, which carries the correlation of their noises.
"""

from dataclasses import replace
from functools import reduce

import numpy as np

from chirho_mediation.defaults.terms.additions import by_level, written_factor
from chirho_mediation.model.analysis import Analysis
from chirho_mediation.model.design import Design
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.transforms import Values
from chirho_mediation.randomness import Stream
from chirho_mediation.study.contrast import Arms
from chirho_mediation.study.formula.terms import quote
from chirho_mediation.tables.column import Column, Table


def with_product_sums(analysis: Analysis) -> Analysis:
    """Add the further sums to an analysis that has equations for the first one and for the outcome."""
    of_sum, outcome = analysis.equations
    treatment = analysis.table[analysis.roles.treatment]
    levels = by_level(outcome.formula)
    has_levels = treatment.levels or treatment.name in levels
    count = len(treatment.distinct) - 1 if has_levels else 1
    names = [f"{of_sum.column} x {treatment.name}"]
    if count > 1:
        names = [f"{names[0]} {number + 1}" for number in range(count)]

    # Noise holds their places, as it does the first one's.
    noise = Stream.TEMPLATE.generator(0, 1).standard_normal((count, len(analysis.table)))
    columns = [Column(name, "number", values) for name, values in zip(names, noise, strict=True)]
    study = analysis.study.with_tables(lambda table: reduce(Table.with_column, columns, table))

    sums = [of_sum.column, *names]
    further = [
        replace(of_sum, column=name).with_terms(map(quote, sums[:number]), study.table)
        for number, name in enumerate(names, 1)
    ]
    factor = written_factor(treatment.name, levels)
    outcome = outcome.with_terms((f"{factor} * {quote(name)}" for name in names), study.table)
    return replace(analysis, study=study, equations=(of_sum, *further, outcome)).with_roles(
        mediators=tuple(sums)
    )


def multipliers(outcome: FormulaEquation, values: Values) -> np.ndarray:
    """Return what multiplies the first sum and each further one in the outcome's equation, [sums, rows]."""
    factor = outcome.design.factors[_line_of(outcome.treatment, outcome.design)]
    coded = [column.cpu().numpy() for column in factor.code(values, reduced=True)]
    return np.array([np.ones(len(coded[0])), *coded])


def multipliers_if_treated(outcome: FormulaEquation, values: Values, arms: Arms) -> np.ndarray:
    """Their means under treatment, [sums], at which the indirect effect is taken."""
    _, treated = arms.of_rows(values[outcome.treatment])
    return multipliers(outcome, {outcome.treatment: treated}).mean(1)


class SumsIn:
    """Writes slopes on some sums as an equation's coefficients, whose columns are standardised."""

    def __init__(self, equation: FormulaEquation, sums: list[str], values: Values, are_crossed: bool) -> None:
        """If they `are_crossed`, each sum but the first multiplies its column of the treatment."""
        design = equation.design
        self.width = design.width
        self.others = [
            position
            for position, product in enumerate(design.products)
            if all(set(design.factors[factor].columns).isdisjoint(sums) for factor, _, _ in product)
        ]
        self.other_columns = design.matrix(values).numpy()[:, self.others]  # [rows, columns]
        self.pseudo_inverse = np.linalg.pinv(self.other_columns)
        lines = [_line_of(name, design) for name in sums]
        self.centres = np.array([design.factors[line].centre for line in lines])
        self.scales = np.array([design.factors[line].scale for line in lines])
        products = [frozenset(product) for product in design.products]
        self.places = []
        for number, line in enumerate(lines):
            coded = {(line, True, 0)}
            if are_crossed and number:
                coded.add((_line_of(equation.treatment, design), True, number - 1))
            self.places.append(products.index(frozenset(coded)))

    def coefficients(self, slopes: np.ndarray, rest: np.ndarray) -> np.ndarray:
        """`rest`, [rows], is what the other columns must give beside the sums, once those are centred."""
        coefficients = np.zeros(self.width)
        coefficients[self.others] = self.pseudo_inverse @ rest
        coefficients[self.places] = slopes * self.scales
        return coefficients


def _line_of(name: str, design: Design) -> int:
    """The position of the factor that is a column as it stands."""
    return next(
        number for number, factor in enumerate(design.factors) if factor.expression == ("column", name)
    )

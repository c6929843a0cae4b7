"""Finding the analyses of a stack that call for more terms than their template has.

The additions and their thresholds are those of the search for terms. Their columns are only sketched, and tested one at
a time, because an analysis that is found is searched in full on its own.
"""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from chirho_mediation.defaults.terms.additions import KNOTS, Addition
from chirho_mediation.defaults.terms.candidates import ADMISSION_LEVEL, Parents, candidates
from chirho_mediation.defaults.terms.search import WRITTEN_STRICTNESS
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.inference.likelihood.target import Target
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.dataset import ALL
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.stack import Stack, slice_of_analyses
from chirho_mediation.numerics.curvature import second_differences, second_offsets
from chirho_mediation.numerics.score_test import separate_tests
from chirho_mediation.numerics.tensor_least_squares import cholesky, rough_dtype
from chirho_mediation.tables.column import Table

MAX_SKETCHED_SDS = 2.5  # sds, beyond which a sketched curve is level
MAX_SKETCHED_LEVELS = 20  # the template's own search has tried those of a column with more
MAX_TESTED_PREDICTORS = 6
# Among more analyses, a term must be that much clearer to send one to be fitted on its own.
ANALYSES_AT_USUAL_THRESHOLDS = 10


class _Test(NamedTuple):
    column: Tensor  # [rows] or [analyses, 1, rows]
    threshold: float  # the p-value below which an analysis lacks it


def lacks_terms(
    template: Template, target: Target, mode: Tensor, unshared_columns: Collection[str], strictness: float
) -> Tensor:
    """Mark the analyses whose residuals call for another term, [analyses]. `mode` is [analyses, parameters].

    Only terms that concern the `unshared_columns`, which differ between the analyses, are tested. The template has
    searched the rest.
    """
    stack = target.data
    assert isinstance(stack, Stack)
    (node,) = (target.model.regressions[name] for name in target.nodes)
    equation = node.equation
    design = equation.design
    lacks_a_term = torch.zeros(stack.analyses, dtype=torch.bool, device=stack.device)
    batches = _tests_by_shape(template, stack, equation, unshared_columns, strictness)
    has_intercept = () in design.products
    if not batches or not has_intercept:
        return lacks_a_term

    _, values = stack.complete(equation)
    counts = stack.counts(equation)
    dtype = rough_dtype(stack.device)
    design_matrix = equation.matrix(values).mT.to(dtype)
    critical_values = [
        mode.new_tensor(chdtri(1, np.array([test.threshold for test in batch]))) for batch in batches
    ]
    ridge = 1 + 1e-5 * mode.new_ones(design.width).diag()
    analyses_a_chunk = 2 * chunk_size(stack.device) // (design.width * stack.rows)
    for predictor in range(min(equation.predictors, MAX_TESTED_PREDICTORS)):
        # A step in the intercept is a step in every row's linear predictor.
        direction = mode.new_zeros(mode.shape[-1])
        direction[predictor * design.width + design.products.index(())] = 1.0
        stepped, _ = target.constrain(mode[:, None] + second_offsets(direction))
        for chunk in slices(stack.analyses, analyses_a_chunk):
            parameters = {site: value[chunk][..., None, :] for site, value in stepped.items()}
            densities = node.log_prob(parameters, values.part(ALL, analyses=chunk))
            scores, weights = second_differences(densities, slice_of_analyses(counts, chunk), axis=1)
            scores = scores.to(dtype)
            weights = weights.clamp_(min=0).to(dtype)
            x = slice_of_analyses(design_matrix, chunk)
            weighted = x * weights[..., None, :]
            factor = cholesky((weighted @ x.mT).double() * ridge)
            for batch, critical in zip(batches, critical_values, strict=True):
                columns = torch.broadcast_tensors(*(slice_of_analyses(test.column, chunk) for test in batch))
                statistics = _score_statistics(torch.stack(columns, -2), weighted, factor, scores, weights)
                lacks_a_term[chunk] |= (statistics > critical).any(-1)[:, 0]
    return lacks_a_term


def _tests_by_shape(
    template: Template,
    stack: Stack,
    equation: FormulaEquation,
    unshared_columns: Collection[str],
    strictness: float,
) -> list[list[_Test]]:
    """Return the columns to test. Those that all analyses share are kept apart, so that they are not copied."""
    fit = template.fit
    roles = fit.roles
    design = equation.design
    if not any(plan.flexible for plan in fit.analysis.equations if plan.column == equation.name):
        strictness = max(strictness, WRITTEN_STRICTNESS)
    parents = Parents(
        treatment=roles.treatment if roles.treatment in design.columns else None,
        mediators=[name for name in roles.modelled if name in design.columns],
        covariates=[name for name in roles.covariates if name in design.columns],
        of_outcome=equation.name == roles.outcome,
        modifiers=fit.analysis.demands.modifiers,
    )
    by_level = {factor.columns[0] for factor in design.factors if factor.levels}
    sketch = _Sketch(stack, fit.table, by_level)
    present_terms = {frozenset(term) for term in design.columns_by_term}

    by_dimensions: dict[int, list[_Test]] = {}
    for addition, odds in candidates(parents, fit.table, by_level, lambda name: 0.0):
        is_present = addition.shape == "line" and frozenset(addition.columns) in present_terms
        if is_present or {equation.name, *addition.columns}.isdisjoint(unshared_columns):
            continue
        if addition.shape == "levels" and len(fit.table[addition.columns[0]].distinct) > MAX_SKETCHED_LEVELS:
            continue
        columns = sketch.of_addition(addition)
        for column in columns:
            test = _Test(column, ADMISSION_LEVEL * odds / strictness / len(columns))
            by_dimensions.setdefault(column.dim(), []).append(test)
    return list(by_dimensions.values())


class _Sketch:
    """Cheap columns for additions: a square or a cube stands for a spline. Each is [rows] or [analyses, 1, rows]."""

    def __init__(self, stack: Stack, table: Table, by_level: Collection[str]) -> None:
        self.stack = stack
        self.table = table
        self.dtype = rough_dtype(stack.device)
        self.by_level = by_level
        self._known: dict[tuple[str, str], list[Tensor]] = {}

    def of_addition(self, addition: Addition) -> list[Tensor]:
        *others, last = addition.columns
        factors = [self._of_factor(name, "line") for name in others]
        factors.append(self._of_factor(last, "cube" if addition.knots > KNOTS[0] else addition.shape))
        products = factors[0]
        for factor in factors[1:]:
            products = [product * column for product in products for column in factor]
        return products

    def _of_factor(self, name: str, shape: str) -> list[Tensor]:
        if (name, shape) not in self._known:
            self._known[name, shape] = self._computed(name, shape)
        return self._known[name, shape]

    def _computed(self, name: str, shape: str) -> list[Tensor]:
        x = self.stack.tensors[name]
        if name in self.by_level or shape == "levels":
            return [(x == level).to(self.dtype) for level in self.table[name].distinct[1:].tolist()]
        if shape == "line":
            centred = x - x.mean(-1, keepdim=True)
            sd = centred.square().mean(-1, keepdim=True).sqrt()
            return [(centred / (sd + 1e-300)).to(self.dtype)]
        (standardised,) = self._of_factor(name, "line")
        z = standardised.clamp(-MAX_SKETCHED_SDS, MAX_SKETCHED_SDS)
        return [z * z * z if shape == "cube" else z * z]


def _score_statistics(z: Tensor, weighted: Tensor, factor: Tensor, scores: Tensor, weights: Tensor) -> Tensor:
    """Score-test each of the columns z, [..., tests, rows], and return chi-square statistics, [..., tests].

    `weighted` is the design times the rows' `weights`, [..., columns, rows], and `factor` is the Cholesky factor of
    its product with the design. The rows' `scores` and `weights` are [..., rows].
    """
    explained = torch.linalg.solve_triangular(factor, (weighted @ z.mT).double(), upper=False)
    model_variance, robust_variance = (torch.stack([weights, scores.square()], -2) @ z.square().mT).unbind(-2)
    unexplained_variance = model_variance - explained.square().sum(-2)
    variances = unexplained_variance * (robust_variance / model_variance).clamp(min=1)
    # A column that the design all but spans cannot be tested.
    is_testable = unexplained_variance > 1e-3 * model_variance
    total_scores = (scores[..., None, :] @ z.mT)[..., 0, :]
    return separate_tests(total_scores, variances, is_testable).statistic

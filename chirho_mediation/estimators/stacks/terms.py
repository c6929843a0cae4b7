"""Finding the analyses of a stack that call for more terms than their template has.

The additions and their thresholds are those of the search for terms. Their columns are only sketched, and tested one at
a time, because an analysis that is found is searched in full on its own.
"""

from collections.abc import Collection
from functools import cache, reduce
from operator import mul

import numpy as np
import torch
from scipy.special import chdtri
from torch import Tensor

from chirho_mediation.defaults.terms.additions import Addition
from chirho_mediation.defaults.terms.candidates import Parents, candidates
from chirho_mediation.defaults.terms.search import WRITTEN_STRICTNESS
from chirho_mediation.estimators.stacks.templates import Template
from chirho_mediation.inference.likelihood.target import Target
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.dataset import ALL
from chirho_mediation.model.stack import Stack, of_some
from chirho_mediation.numerics.curvature import second_differences, second_offsets
from chirho_mediation.numerics.score_test import separate_tests
from chirho_mediation.numerics.tensor_least_squares import cholesky

REACH = 2.5  # sds, beyond which a sketched curve is level
MAX_PREDICTORS = 6
# Among more analyses, a term must be that much clearer to send one to be fitted on its own.
ANALYSES_AT_USUAL_THRESHOLDS = 10


def lacks_terms(
    template: Template, target: Target, mode: Tensor, own: Collection[str], strictness: float
) -> Tensor:
    """`own` are the columns that differ between the analyses. The template has searched the rest."""
    stack, fit, roles = target.data, template.fit, template.fit.roles
    assert isinstance(stack, Stack)
    (node,) = (target.model.regressions[name] for name in target.nodes)
    equation, design = node.equation, node.equation.design
    found = torch.zeros(stack.analyses, dtype=torch.bool, device=stack.device)
    if not any(plan.flexible for plan in fit.analysis.equations if plan.column == equation.name):
        strictness = max(strictness, WRITTEN_STRICTNESS)
    parents = Parents(
        roles.treatment if roles.treatment in design.columns else None,
        [name for name in roles.modelled if name in design.columns],
        [name for name in roles.covariates if name in design.columns],
        equation.name == roles.outcome,
    )
    counts, levels = stack.counts(equation), {f.columns[0] for f in design.factors if f.levels}

    @cache
    def shaped(name: str, shape: str) -> list[Tensor]:
        x, column = stack.tensors[name], fit.table[name]
        if name in levels or shape == "levels":
            return [(x == level).float() for level in column.distinct[1:].tolist()]
        if shape != "line":
            z = shaped(name, "line")[0].clamp(-REACH, REACH)
            return [z * z * z if shape == "large" else z * z]
        x = x - x.mean(-1, keepdim=True)
        return [(x / (x.square().mean(-1, keepdim=True).sqrt() + 1e-300)).float()]

    def sketched(addition: Addition) -> list[Tensor]:
        parts = [shaped(name, "line") for name in addition.columns[:-1]] + [
            shaped(addition.columns[-1], addition.shape)
        ]
        return reduce(lambda first, second: [mul(a, b) for a in first for b in second], parts)

    held = {frozenset(term) for term in design.columns_by_term}
    tested: dict[int, list[tuple[Tensor, float]]] = {}
    for addition, threshold in candidates(parents, fit.table, levels, lambda name: 0.0):
        is_new = addition.shape != "line" or frozenset(addition.columns) not in held
        if is_new and not {equation.name, *addition.columns}.isdisjoint(own):
            for column in (columns := sketched(addition)):
                tested.setdefault(column.dim(), []).append((column, threshold / strictness / len(columns)))
    if not tested or () not in design.products:
        return found
    x, values = equation.matrix(stack.complete(equation)[1]).mT.float(), stack.complete(equation)[1]
    limits = [
        mode.new_tensor(chdtri(1, np.array([threshold for _, threshold in alike])))
        for alike in tested.values()
    ]
    ridge = 1 + 1e-5 * mode.new_ones(design.width).diag()
    for predictor in range(min(equation.predictors, MAX_PREDICTORS)):
        # A step in the intercept is a step in every row's linear predictor.
        direction = mode.new_zeros(mode.shape[-1])
        direction[predictor * design.width + design.products.index(())] = 1.0
        steps = second_offsets(direction)
        parameters = {site: p[..., None, :] for site, p in target.constrain(mode[:, None] + steps)[0].items()}
        for some in slices(stack.analyses, 2 * chunk_size(stack.device) // (design.width * stack.rows)):
            nudged, (own_x, own_counts) = (
                {site: p[some] for site, p in parameters.items()},
                (of_some(each, some) for each in (x, counts)),
            )
            densities = node.log_prob(nudged, values.part(ALL, analyses=some))
            scores, weights = second_differences(densities, own_counts, axis=1)
            scores = scores.float()
            weights = weights.clamp_(min=0).float()
            weighted = own_x * weights[..., None, :]
            factor = cholesky((weighted @ own_x.mT).double() * ridge)
            for alike, limit in zip(tested.values(), limits, strict=True):
                z = torch.stack(torch.broadcast_tensors(*(of_some(column, some) for column, _ in alike)), -2)
                found[some] |= (_statistics(z, weighted, factor, scores, weights) > limit).any(-1)[:, 0]
    return found


def _statistics(z: Tensor, weighted: Tensor, factor: Tensor, scores: Tensor, weights: Tensor) -> Tensor:
    """Score-test the columns z, [..., any, rows], against a weighted design, whose products have this factor."""
    shared = torch.linalg.solve_triangular(factor, (weighted @ z.mT).double(), upper=False)
    plain, robust = (torch.stack([weights, scores.square()], -2) @ z.square().mT).unbind(-2)
    beyond = plain - shared.square().sum(-2)
    variances = beyond * (robust / plain).clamp(min=1)
    return separate_tests(
        (scores[..., None, :] @ z.mT)[..., 0, :], variances, beyond > 1e-3 * plain
    ).statistic

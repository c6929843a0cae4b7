"""Widening a posterior to the sandwich variance, where an equation's spread is not what its family says.

A gaussian equation is widened only if a test finds its spread uneven, because with many covariates and few rows the
sandwich is noisy. Counts, amounts and times tie their spread to their mean. They are widened if the sandwich exceeds
the posterior by more than noise.
"""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from chirho_mediation.inference.bootstrap import bootstrap_of
from chirho_mediation.inference.coupling import without_coupling
from chirho_mediation.inference.diagnostics import Drawn
from chirho_mediation.inference.likelihood.factorise import of_analyses
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.scores import nearby_points, places_of, prior_precision, unit_scores
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.dataset import ALL, Dataset, Observed
from chirho_mediation.model.node import Node
from chirho_mediation.model.regression import Regression
from chirho_mediation.model.stack import Stack, slice_of_analyses
from chirho_mediation.numerics.curvature import eigh
from chirho_mediation.numerics.least_squares import NEGLIGIBLE
from chirho_mediation.numerics.score_test import uncorrelated_test
from chirho_mediation.numerics.tensor_least_squares import cholesky, cross_products, orthonormal_basis
from chirho_mediation.randomness import Stream

UNEVEN = 0.05  # the p-value of Koenker's test
MAX_DRIVERS = 4  # mediators
MAX_HC3_LEVERAGE = 0.5  # so that HC3 at most doubles a row's score
MIN_SANDWICH_FREEDOM = 6  # of a direction's Student-t
ROWS_A_PARAMETER = 20


class _Stretch(NamedTuple):
    moves: Tensor  # to add to the draws, [analyses, draws, size]
    covariance_change: Tensor  # [analyses, size, size]
    exceeds: Tensor  # marks where the sandwich exceeds a posterior that no test has doubted, [analyses]


def widened(target: Target, guide: Normal, drawn: Drawn, seed: int) -> Drawn:
    """Stretch draws to the sandwich variance. Each analysis's diagnostics name the equations concerned."""
    points = drawn.points
    data = target.data
    equations = target.model.equations
    nodes = [target.model.nodes[name] for name in target.nodes if name in equations]
    names: list[tuple[str, ...]] = [()] * len(points)
    if not nodes:
        return drawn
    marks = torch.stack([_is_doubted(node, data, equations).expand(len(points)) for node in nodes])
    is_doubted = dict(zip(nodes, marks.tolist(), strict=True))  # for each node, by analysis
    index = marks.any(0).nonzero()[:, 0]
    if not len(index):
        return drawn
    for number in index.tolist():
        names[number] = tuple(node.equation.name for node in nodes if is_doubted[node][number])
    nodes = [node for node in nodes if any(is_doubted[node])]
    if not isinstance(data, Stack):
        index = torch.arange(len(points), device=points.device)
    elif len(index) < len(points):
        target = of_analyses(target, index)
        guide = guide.of_analyses(index)
    tested = {node.equation.name for node in nodes if _is_gaussian(node)}
    is_tested = [bool(tested.intersection(names[number])) for number in index.tolist()]
    stretch = _stretch(target, nodes, guide, points[index], seed)
    is_moved = stretch.exceeds | torch.tensor(is_tested, device=points.device)
    for number, moved in zip(index.tolist(), is_moved.tolist(), strict=True):
        names[number] = names[number] if moved else ()
    return drawn._replace(
        points=points.index_add_(0, index, stretch.moves * is_moved[:, None, None]),
        diagnostics=[
            replace(of_analysis, widened=concerned) if concerned else of_analysis
            for of_analysis, concerned in zip(drawn.diagnostics, names, strict=True)
        ],
        covariance=drawn.covariance.index_add(0, index, stretch.covariance_change * is_moved[:, None, None]),
    )


def _stretch(target: Target, nodes: list[Node], guide: Normal, points: Tensor, seed: int) -> _Stretch:
    data = target.data
    nearby = nearby_points(Normal(points.mean(1), guide.scale))
    bootstrap = bootstrap_of(data.sampling, data.rows, seed)
    inflation = _inflation(nodes, data)
    scores = unit_scores(target, nearby, bootstrap, inflation)
    scores = scores - scores.mean(1, keepdim=True)
    units = points.new_full((1, 1), data.sampling.cluster_count or data.rows)
    if isinstance(data, Stack):
        units = (data.counts(nodes[0].equation) > 0).sum(-1).to(points.dtype)
    products = without_coupling(scores.mT @ scores, target, guide)
    sandwich = products * (units / (units - 1))[..., None] + prior_precision(target, nearby, guide)

    places = sorted({place for node in nodes for place in places_of(target, node.equation.name)})
    # The factor whitens these parameters' own margin.
    margin = guide.scale[:, places].mT
    factor = torch.linalg.qr(margin, mode="r").R  # CUDA would form each analysis's Q by a call of its own
    basis = torch.linalg.solve_triangular(factor, margin, upper=True, left=False)
    # In each principal direction, this is the sandwich's variance over the posterior's.
    ratios, directions = eigh(basis.mT @ sandwich @ basis)
    if all(map(_is_gaussian, nodes)):  # ample rows can also show that some direction is too wide
        min_ratio = (ROWS_A_PARAMETER * len(places) / units).clamp(max=1)
        exceeds = torch.zeros_like(ratios[:, 0], dtype=torch.bool)
    else:  # sparse counts only seem to
        min_ratio = torch.ones_like(units)
        parameters_a_unit = len(places) / units[:, 0]
        largest_by_chance = (1 + (2 * parameters_a_unit).sqrt()).square()
        mean_by_chance = 1 + 2 * (2 / units[:, 0]).sqrt()
        # HC3 exceeds a true model's variance by its factor in the rows that carry the scores, those with leverage.
        leverage = 1 - 1 / inflation
        expected = ((leverage * inflation).sum(-1) / leverage.sum(-1)).nan_to_num(1.0)
        relative = ratios / expected[:, None]
        exceeds = (relative.amax(-1) > largest_by_chance) | (relative.mean(-1) > mean_by_chance)

    tails = _student_factors(scores @ (basis @ directions), points.shape[1], seed)
    factors = tails * ratios.maximum(min_ratio).sqrt()[:, None]
    eye = points.new_ones(points.shape[-1]).diag()
    rotation = eye[:, places] @ torch.linalg.inv(factor) @ directions
    back = directions.mT @ factor @ eye[places]
    whitened = (points - points.mean(1, keepdim=True)) @ rotation
    moves = (whitened * (factors - 1)) @ back

    # The same map, at each direction's typical factor, takes the guide's covariance to the stretched one.
    root = guide.scale.mT
    typical_factors = factors.square().mean(1, keepdim=True).sqrt()
    stretched_root = root + (root @ rotation * (typical_factors - 1)) @ back
    covariance_change = stretched_root.mT @ stretched_root - root.mT @ root
    return _Stretch(moves - moves.mean(1, keepdim=True), covariance_change, exceeds)


def _student_factors(scores: Tensor, draws: int, seed: int) -> Tensor:
    """Map scores [analyses, units, directions] to factors, [analyses, draws, directions], that give t tails.

    The sandwich is itself unsure where a few units carry it, so each direction gets Satterthwaite's Student-t.
    A normal score's square varies by two thirds of its fourth power, so n like units give n degrees of freedom.
    """
    squares = scores.square()
    degrees_of_freedom = 3 * squares.sum(1).square() / (squares.square().sum(1) + 1e-300)
    degrees_of_freedom = degrees_of_freedom.clamp(min=MIN_SANDWICH_FREEDOM)[:, None]
    z = scores.new_tensor(Stream.SANDWICH.generator(seed).standard_normal((draws, scores.shape[-1])))
    # The cube root of a chi-square over its degrees of freedom is nearly normal (Wilson and Hilferty).
    variance = 2 / (9 * degrees_of_freedom)
    cube_roots = (1 - variance).addcmul(variance.sqrt(), z).clamp_(min=0.2)
    return cube_roots.rsqrt() / cube_roots


def _is_gaussian(node: Node) -> bool:
    """Whether least-squares residuals show its noise."""
    is_mixed = isinstance(node, Regression) and node.equation.varying
    return node.equation.traits.continuous and not (node.equation.traits.positive or is_mixed)


def _is_doubted(node: Node, data: Dataset, mediators: Collection[str]) -> Tensor:
    """Return a mark for each analysis, or one for all."""
    equation = node.equation
    if equation.traits.has_levels or not _is_gaussian(node):
        return torch.full((1,), not equation.traits.has_levels, device=data.device)
    patterns, values = data.complete(equation)
    if len(patterns) < 10:
        return torch.full((1,), False, device=data.device)
    if not isinstance(data, Stack):
        return _is_uneven(node, values, data.counts(equation), mediators, *_basis(node, data))
    x = _design(node, data)
    marks = []
    for chunk in slices(data.analyses, 2 * chunk_size(data.device) // (x.shape[-2] * data.rows)):
        counts = slice_of_analyses(data.counts(equation), chunk)
        basis, leverage = _orthonormal(slice_of_analyses(x, chunk), counts)
        is_uneven = _is_uneven(node, values.part(ALL, {}, chunk), counts, mediators, basis, leverage)
        marks.append(is_uneven.expand(chunk.stop - chunk.start))
    return torch.cat(marks)


def _is_uneven(
    node: Node, values: Observed, counts: Tensor, mediators: Collection[str], basis: Tensor, leverage: Tensor
) -> Tensor:
    """Test the spread against the fitted mean, the leverage, the mediators and a dose. Return [1 or analyses]."""
    equation = node.equation
    y = values[node.equation.name]
    if isinstance(node, Regression) and node.equation.offset:
        y = y - node.equation.offset_of(values)
    y = y - y.mean(-1, keepdim=True)
    fitted = (((counts * y)[..., None, :] @ basis.mT) @ basis)[..., 0, :]
    drivers = [fitted, leverage]
    for name in [name for name in equation.parents if name in mediators][:MAX_DRIVERS]:
        centred = values[name] - values[name].mean(-1, keepdim=True)
        drivers += [centred, centred * centred]
    treatment = next((values[name] for name in node.edges), y.new_zeros(1))
    arms = [treatment == arm for arm in equation.arms] or [treatment.isfinite()]
    if not equation.arms:
        drivers.append(treatment - treatment.mean(-1, keepdim=True))
    squares = (y - fitted).square() / (1 - leverage.clamp(max=0.9))
    return _koenker(squares, drivers, arms, counts).ravel() < UNEVEN


def _koenker(squares: Tensor, drivers: list[Tensor], arms: list[Tensor], counts: Tensor) -> Tensor:
    """Test whether squared residuals [..., rows] go with any of the drivers, within the arms. Return p-values."""
    relative = squares.new_full((), -1.0)  # each square over its arm's mean, less 1
    for in_arm in arms:
        arm_counts = in_arm * counts
        arm_size = arm_counts.sum(-1, keepdim=True).clamp(min=1e-300)
        mean = (squares * arm_counts).sum(-1, keepdim=True) / arm_size
        relative = relative + squares * (in_arm / (mean + 1e-300))
    indicators = [in_arm.to(squares) for in_arm in arms]
    columns = torch.stack(torch.broadcast_tensors(*indicators, *drivers, relative), -2)
    products = cross_products(columns, counts)
    sums_of_squares = products.diagonal(dim1=-2, dim2=-1)
    # The factor's last row holds the scores of the columns, each made orthonormal to those before it.
    factor = cholesky(products)
    of_drivers = slice(len(arms), -1)
    pivots = factor.diagonal(dim1=-2, dim2=-1)[..., of_drivers]
    is_testable = pivots.square() > NEGLIGIBLE * sums_of_squares[..., of_drivers] + 1e-200
    variance = (sums_of_squares[..., -1:] + 1e-300) / counts.sum(-1, keepdim=True)
    return uncorrelated_test(factor[..., -1, of_drivers], variance, is_testable).p_value


def _basis(node: Node, data: Dataset) -> tuple[Tensor, Tensor]:
    known = data.complete(node.equation)[1].known
    if "basis" not in known:
        known["basis"] = _orthonormal(_design(node, data), data.counts(node.equation))
    return known["basis"]


def _design(node: Node, data: Dataset) -> Tensor:
    """On the complete patterns, [..., columns, patterns]."""
    patterns, values = data.complete(node.equation)
    if isinstance(node, Regression):
        return node.equation.matrix(values).mT
    parents = [values[name] - values[name].mean() for name in node.equation.parents]
    return torch.stack([values[node.equation.name].new_ones(len(patterns)), *parents])


def _orthonormal(x: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Return a design, [..., columns, patterns], made orthonormal, and its patterns' leverage, [..., patterns]."""
    basis = orthonormal_basis(x, counts)
    return basis, basis.square().sum(-2)


def _inflation(nodes: list[Node], data: Dataset) -> Tensor:
    """Return HC3's factor for each row's score, [analyses, rows], since a row draws the fit towards itself."""
    leverage = torch.zeros(data.analyses, data.rows, dtype=torch.float64, device=data.device)
    for node in nodes:
        patterns = data.complete(node.equation)[0]
        if len(patterns) and not node.equation.per_cluster:
            members, pattern = (
                torch.as_tensor(x, device=data.device) for x in (patterns.members, patterns.pattern)
            )
            of_node = _basis(node, data)[1].reshape(-1, len(patterns))[:, pattern]
            leverage[:, members] = leverage[:, members].maximum(of_node)
    return 1 / (1 - leverage.clamp(max=MAX_HC3_LEVERAGE))

"""Widening a posterior to the sandwich variance, where an equation's spread is not what its family says.

A gaussian equation is widened only if a test finds its spread uneven, because with many covariates and few rows the
sandwich is noisy. Counts, amounts and times tie their spread to their mean. They are widened if the sandwich exceeds
the posterior by more than noise.
"""

from collections.abc import Collection

import numpy as np
import torch
from scipy.special import chdtrc
from torch import Tensor

from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.inference.scores import NUDGE, prior_precision, unit_scores
from chirho_mediation.likelihood.target import Normal, Target
from chirho_mediation.model.dataset import Dataset
from chirho_mediation.model.least_squares import whitener
from chirho_mediation.model.node import Node
from chirho_mediation.model.regression import Regression
from chirho_mediation.randomness import Stream

UNEVEN = 0.05  # the p-value of Koenker's test
MAX_DRIVERS = 4  # mediators
MAX_LEVERAGE = 0.5
MIN_FREEDOM = 6
ROWS_A_PARAMETER = 20


def widened(target: Target, guide: Normal, points: Tensor, seed: int) -> tuple[Tensor, list[tuple[str, ...]]]:
    """Stretch draws [analyses, draws, size] to the sandwich variance.

    Also return, for each analysis, the equations concerned.
    """
    data, nodes = target.data, [target.model.nodes[n] for n in target.nodes if n in target.model.equations]
    doubted = {
        node.equation.name: np.broadcast_to(_is_doubted(node, data, target.model.equations), len(points))
        for node in nodes
    }
    nodes = [node for node in nodes if doubted[node.equation.name].any()]
    names = [tuple(name for name, marks in doubted.items() if marks[number]) for number in range(len(points))]
    if not nodes:
        return points, names
    size, bootstrap = points.shape[-1], Bootstrap(data.sampling, data.rows, seed)
    eye = torch.eye(size, dtype=points.dtype, device=points.device)
    nearby = Normal(points.mean(1), guide.scale)(NUDGE * torch.cat([eye, -eye]))
    scores = unit_scores(target, nearby, bootstrap, _inflation(nodes, data))
    scores -= scores.mean(1, keepdims=True)
    units = data.sampling.cluster_count or data.rows
    sandwich = scores.swapaxes(1, 2) @ scores * units / (units - 1) + prior_precision(target, nearby, guide)

    own = np.concatenate(
        [np.full(p.size, any(_is_stretched(site, n) for n in nodes)) for site, p in target.priors.items()]
    )
    rows = guide.scale.cpu().numpy()[:, own]
    basis, factor = np.linalg.qr(rows.swapaxes(1, 2))  # the factor whitens these parameters' own margin
    values, vectors = np.linalg.eigh(basis.swapaxes(1, 2) @ sandwich @ basis)
    if all(map(_is_gaussian, nodes)):  # ample rows can also show that some direction is too wide
        least = min(ROWS_A_PARAMETER * own.sum() / units, 1)
    else:  # sparse counts only seem to
        least, by_chance = 1, (1 + np.sqrt(2 * own.sum() / units)) ** 2
        exceeds = (values.max(-1) > by_chance) | (values.mean(-1) > 1 + 2 * np.sqrt(2 / units))
        tested = {node.equation.name for node in nodes if _is_gaussian(node)}
        names = [
            some if marked or tested & set(some) else () for some, marked in zip(names, exceeds, strict=True)
        ]
    # The sandwich is itself unsure where a few units carry it, so each direction gets Satterthwaite's Student-t.
    squares = np.square(scores @ basis @ vectors)
    freedom = (2 * squares.sum(1) ** 2 / (np.square(squares).sum(1) + 1e-300)).clip(min=MIN_FREEDOM)[:, None]
    variances = Stream.SANDWICH.generator(seed).chisquare(freedom, (*points.shape[:2], own.sum())) / freedom
    more = (np.sqrt(values.clip(min=least)[:, None] / variances) - 1) * np.array(list(map(bool, names)))[
        :, None, None
    ]
    moves, draws = np.zeros(points.shape), points.cpu().numpy()[..., own]
    whitened = (draws - draws.mean(1, keepdims=True)) @ np.linalg.inv(factor) @ vectors
    moves[..., own] = (whitened * more) @ vectors.swapaxes(1, 2) @ factor
    return points + points.new_tensor(moves - moves.mean(1, keepdims=True)), names


def _is_stretched(site: str, node: Node) -> bool:
    return site == node.equation.site("coefficients") if node.equation.cluster_nodes else site in node.priors


def _is_gaussian(node: Node) -> bool:
    """Whether least-squares residuals show its noise."""
    is_mixed = isinstance(node, Regression) and (node.equation.mixture or node.equation.varying)
    return node.equation.traits.continuous and not (node.equation.traits.positive or is_mixed)


def _is_doubted(node: Node, data: Dataset, mediators: Collection[str]) -> np.ndarray | bool:
    """Return a mark for each analysis, or one for all."""
    equation = node.equation
    if equation.traits.has_levels:
        return False
    if not _is_gaussian(node):
        return True
    patterns, values = data.complete(equation)
    if len(patterns) < 10:
        return False
    columns = {name: x.cpu().numpy() for name, x in values.items()}
    y, counts, basis = columns[equation.name], patterns.counts, _basis(node, data)
    if isinstance(node, Regression) and node.equation.offset:
        y = y - node.equation.offset_of(values).cpu().numpy()
    y = y - y.mean(-1, keepdims=True)
    fitted = (basis @ (basis.swapaxes(-1, -2) @ (counts * y)[..., None]))[..., 0]
    leverage = np.square(basis).sum(-1)
    squares = np.square(y - fitted) / (1 - leverage.clip(max=0.9))
    drivers = [fitted, leverage]
    for m in [columns[name] for name in equation.parents if name in mediators][:MAX_DRIVERS]:
        drivers += [m := m - m.mean(-1, keepdims=True), m * m]
    treatment = next((columns[name] for name in node.edges), np.zeros(1))
    arms = [treatment == arm for arm in equation.arms] or [np.ones(len(counts), dtype=bool)]
    drivers += [] if equation.arms else [treatment + 0 * leverage]
    return _koenker(squares, np.stack(np.broadcast_arrays(*drivers), -1), arms, counts).ravel() < UNEVEN


def _koenker(
    squares: np.ndarray, drivers: np.ndarray, arms: list[np.ndarray], counts: np.ndarray
) -> np.ndarray:
    """Test whether squared residuals [..., rows] go with any drivers [..., rows, any], within the arms."""
    size = np.sqrt(np.einsum("...nk,...nk->...k", drivers, drivers))[..., None, :] + 1e-300
    relative = np.zeros(squares.shape)
    for rows in arms:
        shares = rows * counts / (rows * counts).sum(-1, keepdims=True).clip(min=1e-300)
        relative += rows * (squares / ((squares * shares).sum(-1, keepdims=True) + 1e-300) - 1)
        drivers = drivers - rows[..., None] * (shares[..., None, :] @ drivers)
    drivers = drivers / size
    weighted = (drivers * counts[:, None]).swapaxes(-1, -2)
    values, vectors = np.linalg.eigh(weighted @ drivers)
    seen, scores = values > 1e-10, (vectors.swapaxes(-1, -2) @ (weighted @ relative[..., None]))[..., 0]
    explained = (seen * np.square(scores) / np.where(seen, values, 1)).sum(-1)
    return chdtrc(
        np.maximum(seen.sum(-1), 1), explained * counts.sum() / (np.square(relative) @ counts + 1e-300)
    )


def _basis(node: Node, data: Dataset) -> np.ndarray:
    """Return the design on the complete patterns, [..., patterns, columns], orthonormal over the rows."""
    patterns, values = data.complete(node.equation)
    if "basis" not in values.known:
        if isinstance(node, Regression):
            x = node.equation.matrix(values).cpu().numpy()
        else:
            parents = (values[name].cpu().numpy() for name in node.equation.parents)
            x = np.column_stack([np.ones(len(patterns)), *(parent - parent.mean() for parent in parents)])
        values.known["basis"] = x @ whitener((x * patterns.counts[:, None]).swapaxes(-1, -2) @ x)
    return values.known["basis"]


def _inflation(nodes: list[Node], data: Dataset) -> np.ndarray:
    """Return HC3's factor for each row's score, [analyses, rows], since a row draws the fit towards itself."""
    leverage = np.zeros((data.analyses, data.rows))
    for node in nodes:
        patterns, own = data.complete(node.equation)[0], np.square(_basis(node, data)).sum(-1)
        if len(patterns) and not node.equation.per_cluster:
            own = own.reshape(-1, len(patterns))[:, patterns.pattern]
            leverage[:, patterns.members] = np.maximum(leverage[:, patterns.members], own)
    return 1 / (1 - leverage.clip(max=MAX_LEVERAGE))

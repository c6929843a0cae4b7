"""Correlating the draws of equations whose likelihood takes their errors as independent, though they go together.

Each equation's parameters keep their own mean and covariance. Between equations they take the correlation of the
sampling units' influence on them, as in a sandwich estimate for seemingly unrelated regressions.
"""

from collections.abc import Collection, Mapping
from itertools import permutations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.bootstrap import bootstrap_of
from chirho_mediation.inference.likelihood.target import Normal, Target
from chirho_mediation.inference.scores import nearby_points, places_of, unit_scores
from chirho_mediation.model.joint_noise import parallel_nodes
from chirho_mediation.numerics.curvature import map_eigenvalues

MIN_VARIANCE = 1e-6  # in posterior variances; it keeps a singular matrix's inverse root finite


class _Margin(NamedTuple):
    """The parameters of some of a target's equations, each equation's whitened by the mode."""

    places: list[int]  # in the target's points
    sizes: list[int]  # of each equation
    scale: Tensor  # [size, size], which undoes the whitening
    errors: Tensor  # [draws, size]
    covariance: Tensor  # [size, size]
    influence: Tensor  # [units, size]


def coupled(
    points: Mapping[Target, Tensor], modes: Mapping[Target, Normal], names: Collection[str], seed: int
) -> dict[Target, Tensor]:
    """Return each target's points, [draws, size], with those of the named equations coupled."""
    concerned = [target for target in points if not set(names).isdisjoint(target.nodes)]
    margins = [_margin(target, points[target], modes[target], names, seed) for target in concerned]
    sizes = [size for margin in margins for size in margin.sizes]
    errors = torch.cat([margin.errors for margin in margins], -1)
    covariance = torch.block_diag(*(margin.covariance for margin in margins))
    same_equation = torch.block_diag(*(errors.new_ones(size, size) for size in sizes)) > 0

    influence = torch.cat([margin.influence for margin in margins], -1)
    sandwich = influence.T @ influence
    standardise = _power(sandwich * same_equation, -0.5)
    between = (standardise @ sandwich @ standardise).where(~same_equation, 0.0)
    correlation = between + errors.new_ones(sum(sizes)).diag()
    whitened = errors @ _power(covariance, -0.5)
    errors = whitened @ _power(correlation, 0.5) @ _power(covariance * same_equation, 0.5)

    moved = dict(points)
    parts = errors.split([len(margin.places) for margin in margins], -1)
    for target, margin, part in zip(concerned, margins, parts, strict=True):
        moved[target] = points[target].clone()
        moved[target][:, margin.places] += (part - margin.errors) @ margin.scale.T
    return moved


def without_coupling(products: Tensor, target: Target, guide: Normal) -> Tensor:
    """Make the whitened scores' products, [analyses, size, size], between parallel mediators what the model expects.

    `coupled` allows for the difference, so it must not widen each equation's own margin as well.
    """
    names = [name for name in parallel_nodes(target.model) if name in target.nodes]
    if len(names) < 2:
        return products
    kept = products.new_ones(products.shape[1:])
    for first, second in permutations(names, 2):
        kept[np.ix_(places_of(target, first), places_of(target, second))] = 0
    expected = products.new_ones(products.shape[-1]).diag()
    whitener = torch.linalg.inv(guide.scale)
    excess = whitener.mT @ (products - expected) @ whitener
    return expected + guide.scale.mT @ (excess * kept) @ guide.scale


def _margin(target: Target, points: Tensor, mode: Normal, names: Collection[str], seed: int) -> _Margin:
    by_equation = [places_of(target, name) for name in target.nodes if name in names]
    places = [place for equation in by_equation for place in equation]
    scale = torch.block_diag(*(torch.linalg.qr(mode.scale[0, equation].T).R.T for equation in by_equation))
    errors = torch.linalg.solve_triangular(scale, (points - points.mean(0))[:, places].T, upper=False).T
    of_mode = torch.linalg.solve_triangular(scale, mode.scale[0, places], upper=False)
    # The draws may be too few to span their space, so the mode's covariance counts as `size` more of them.
    draws, size = errors.shape
    covariance = (errors.T @ errors + size * of_mode @ of_mode.T) / (draws + size)
    influence = _scores(target, mode, seed) @ of_mode.T
    return _Margin(places, list(map(len, by_equation)), scale, errors, covariance, influence)


def _scores(target: Target, mode: Normal, seed: int) -> Tensor:
    """Return [units, size], in the space that the mode whitens."""
    data = target.data
    bootstrap = bootstrap_of(data.sampling, data.rows, seed)
    scores = unit_scores(target, nearby_points(mode), bootstrap, mode.mean.new_ones(1, data.rows))[0]
    return scores - scores.mean(0)


def _power(matrix: Tensor, exponent: float) -> Tensor:
    return map_eigenvalues(matrix, lambda variances: variances.clamp(min=MIN_VARIANCE) ** exponent)

"""Averaging a posterior over its optional terms.

The model is fitted with all of them in. Their estimates are then normal around their true values, so the evidence for
a combination of terms and sizes is a normal density. Each draw takes a combination, and moves to where it would have
been under that prior (Matheron's rule). The step needs nothing but the fit's normal approximation, so it is the same
for every family, and under the sandwich, weights and clusters.

Here k counts the optional coefficients. They are scaled so that a term's prior variance is its size squared.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.inference.diagnostics import Drawn
from chirho_mediation.inference.likelihood.target import Target
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.optional import SIZE_CHANCES, TERM_SIZES, OptionalTerm
from chirho_mediation.numerics.curvature import eigh, map_eigenvalues
from chirho_mediation.randomness import Stream

MAX_COMBINATIONS = 256  # so three terms are enumerated, and more are sampled
# A direction of a term with under this share of its columns' information, such as an empty cell of a product, has no
# size of its own to go by. Its prior takes it to be like a typical column of the term.
MIN_INFORMATION_SHARE = 0.01
_VARIANCES = np.append(0, np.square(TERM_SIZES))  # of a term that is out, and of each size


class Averaged(NamedTuple):
    points: Tensor  # [analyses, draws, size]
    # By equation, the probability that each of its optional terms is in, [analyses, terms].
    inclusion: dict[str, np.ndarray]


class _Group(NamedTuple):
    equation: FormulaEquation
    term: OptionalTerm
    places: list[int]  # in a point


class _Combinations(NamedTuple):
    variances: Tensor  # [analyses, combinations, groups]
    weights: Tensor  # [analyses, combinations]


def averaged(target: Target, drawn: Drawn, seed: int) -> Averaged:
    # The widest terms go first, while the combinations are still few.
    groups = sorted(_groups(target), key=lambda group: -len(group.places))
    points = drawn.points
    if not groups:
        return Averaged(points, {})
    rng = Stream.AVERAGING.generator(seed, list(target.model.nodes).index(groups[0].equation.name))
    places = [place for group in groups for place in group.places]
    group_of = [number for number, group in enumerate(groups) for _ in group.places]

    scaler = _scaler(target, groups, drawn.curvature_scale)
    # The other parameters follow the optional ones by the curvature, so a term that is out leaves the fit without it.
    # By the sandwich they would draw on that term to become more exact, which no interval allows for.
    scaled_root = scaler @ drawn.curvature_scale[:, places]
    regression = torch.linalg.solve(scaled_root @ scaled_root.mT, scaled_root @ drawn.curvature_scale.mT)
    # The draws' own spread says how sure the data are of them.
    covariance = scaler @ drawn.covariance[:, places][..., places] @ scaler.mT
    coefficients = points[..., places] @ scaler.mT
    combinations = _combinations(coefficients.mean(1), covariance, groups, rng)

    variances = combinations.variances[..., group_of]
    gains = torch.linalg.solve(covariance[:, None] + variances.diag_embed(), covariance[:, None])
    analyses, draws, width = coefficients.shape
    # Neighbours mostly take the same combination, and their noises cancel, so little error is left in the mean.
    half = rng.standard_normal((draws // 2 + 1, 1, width))
    noise = np.hstack([half, -half]).reshape(-1, width)
    order = rng.permutation(draws)
    taken = _systematic(combinations.weights, draws, rng)[:, order.tolist()]
    prior_draws = variances.take_along_dim(taken[..., None], 1).sqrt_() * points.new_tensor(noise[order])
    excess = coefficients + prior_draws
    for chunk in slices(draws, chunk_size(points.device) // (analyses * width * width) + 1):
        of_draws = gains.take_along_dim(taken[:, chunk, None, None], 1)
        excess[:, chunk] = (excess[:, chunk, :, None] * of_draws).sum(-2)
    return Averaged(_less_product(points, excess, regression), _inclusion(groups, combinations))


def _less_product(points: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """Return `points - left @ right`. With one optional coefficient, as is usual, that takes a single pass."""
    return points.addcmul(left, right, value=-1) if left.shape[-1] == 1 else points - left @ right


def _groups(target: Target) -> Iterator[_Group]:
    starts = dict(zip(target.priors, [0, *target.boundaries], strict=True))
    regressions = target.model.regressions
    for equation in (regressions[name].equation for name in target.nodes if name in regressions):
        for term in equation.optional:
            places = [
                starts[site] + position
                for site, positions in equation.positions_of(term).items()
                for position in positions
            ]
            yield _Group(equation, term, places)


def _scaler(target: Target, groups: list[_Group], scale: Tensor) -> Tensor:
    """Return the map, [analyses, k, k], from the optional coefficients to the residual sds that they add."""
    places = [place for group in groups for place in group.places]
    root = scale[:, places]
    beyond_sure_terms = torch.linalg.inv(root @ root.mT)
    on_their_own = torch.linalg.inv(scale)[..., places].square().sum(-2)
    scaler = torch.zeros_like(beyond_sure_terms)
    start = 0
    for group in groups:
        width = len(group.places)
        block = slice(start, start + width)
        typical = on_their_own[:, block].mean(-1)[:, None, None]
        relative_root = map_eigenvalues(
            beyond_sure_terms[:, block, block] / typical,
            lambda shares: shares.where(shares > MIN_INFORMATION_SHARE, 1.0).sqrt(),
        )
        scaler[:, block, block] = relative_root * (typical * width / _rows(target, group.equation)).sqrt()
        start += width
    return scaler


def _rows(target: Target, equation: FormulaEquation) -> Tensor:
    """The total weight of the rows that inform an equation, [1 or analyses, 1, 1]."""
    rows = target.data.counts(equation).sum(-1).reshape(-1, 1, 1)
    return rows.where(rows > 0, target.data.rows)  # no row is complete if it reads a latent class


def _combinations(
    estimates: Tensor, covariance: Tensor, groups: list[_Group], rng: np.random.Generator
) -> _Combinations:
    """Give the terms their sizes one after another, as a particle filter does.

    `estimates` are [analyses, k]. Each combination carries the normal posterior of the terms that are still to come.
    """
    mean = estimates[:, None, :, None]
    covariance = covariance[:, None]
    weights = estimates.new_ones(len(estimates), 1)
    chosen = estimates.new_zeros(len(estimates), 1, 0)
    choices = estimates.new_tensor(_VARIANCES)
    for group in groups:
        width = len(group.places)
        chance = group.term.chance
        # Along its principal directions, a term's evidence is a product.
        spreads, directions = eigh(covariance[..., :width, :width])
        along = directions.mT @ mean[..., :width, :]
        totals = spreads.clamp(min=1e-300)[..., None] + choices
        log_evidence = -0.5 * (along.square() / totals + totals.log()).sum(-2)
        log_prior = estimates.new_tensor(np.append(1 - chance, chance * SIZE_CHANCES)).log()
        # Equal choices lie together, so that systematic sampling keeps their shares.
        parents = weights.shape[-1]
        weights = (weights.log()[..., None] + log_prior + log_evidence).mT.flatten(1).softmax(-1)

        if weights.shape[-1] > MAX_COMBINATIONS:
            kept = _systematic(weights, MAX_COMBINATIONS, rng)
            weights = weights.new_full(kept.shape, 1 / MAX_COMBINATIONS)
        else:
            kept = torch.arange(weights.shape[-1], device=weights.device).expand(weights.shape)
        parent = (kept % parents)[..., None, None]
        choice = choices[kept // parents][..., None]
        chosen = torch.cat([chosen.take_along_dim(parent[..., 0], 1), choice], -1)

        # The term's prior acts as an observation that it is 0, with the chosen variance.
        cross = (covariance[..., width:, :width] @ directions).take_along_dim(parent, 1)
        gain = cross / (spreads.take_along_dim(parent[..., 0], 1) + choice).clamp(min=1e-300)[..., None, :]
        mean = mean[..., width:, :].take_along_dim(parent, 1) - gain @ along.take_along_dim(parent, 1)
        covariance = covariance[..., width:, width:].take_along_dim(parent, 1) - gain @ cross.mT
    return _Combinations(chosen, weights)


def _systematic(weights: Tensor, count: int, rng: np.random.Generator) -> Tensor:
    """Pick positions, [analyses, count], as near to the proportions of their weights as whole numbers allow."""
    shares = weights.new_tensor((np.arange(count) + rng.random()) / count).expand(len(weights), -1)
    return torch.searchsorted(weights.cumsum(-1), shares.contiguous()).clamp(max=weights.shape[-1] - 1)


def _inclusion(groups: list[_Group], combinations: _Combinations) -> dict[str, np.ndarray]:
    probabilities = ((combinations.variances > 0) * combinations.weights[..., None]).sum(1).cpu().numpy()
    keys = [(group.equation.name, group.term) for group in groups]
    equations = {group.equation.name: group.equation for group in groups}
    return {
        name: probabilities[:, [keys.index((name, term)) for term in equation.optional]]
        for name, equation in equations.items()
    }

"""Averaging the worlds of a stack's analyses, as `average` does for one, but wholly on their device.

    mean(draw) = fine(centre) + coarse(draw) - coarse(centre)

The coarse points are a few calibrated rows. Their error is measured on the analyses whose worlds differ most.
"""

from collections.abc import Iterator
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.effects.calibration import calibrated, covariate_columns, spanning_rows
from chirho_mediation.effects.evaluator import AnyWorlds
from chirho_mediation.inference.bootstrap import Bootstrap
from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.dataset import ALL
from chirho_mediation.model.node import Parameters
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values
from chirho_mediation.numerics.quasi_random import SobolNormal, antithetic, power_of_two, with_unit_variance
from chirho_mediation.numerics.tensor_least_squares import cholesky, rough_dtype

FINE_POINTS = 2048  # for each dimension of noise
COARSE_ROWS = (16, 48, 192, 768)  # tried in turn, until the error is small enough
PROBED_ANALYSES = 16  # the analyses on which the coarse error is measured
STACK_PROBE_DRAWS = 4  # their draws that are also evaluated on every row
POSTERIOR_SD_DRAWS = 32  # their draws from which the posterior sd is taken
STACK_COARSE_TOLERANCE = 0.06  # of the posterior sd


class _Points(NamedTuple):
    given: Values  # [rows], or [analyses, rows]
    noise: Tensor
    weights: Tensor  # [1 or analyses, rows]


def stacked_means(
    evaluate: AnyWorlds,
    draws: Parameters,
    given: Values,
    weights: Tensor,
    contrasts: Tensor,
    bootstrap: Bootstrap | None,
    rng: np.random.Generator,
) -> tuple[Tensor, Tensor]:
    """Return each cell's mean, [cells, analyses, draws], and each contrast's error as a share of its sd.

    `draws` are [analyses, draws or 1, size], and `weights` those of the rows, [1 or analyses, rows].
    """
    centre = {site: x.mean(1, keepdim=True) for site, x in draws.items()}
    rows = weights.shape[-1]
    samples = power_of_two(FINE_POINTS * evaluate.noises / rows + 1) if evaluate.noises else 1
    every = _Points(
        given, _noise(evaluate, max(samples, 2), rows, weights, rng), weights / weights.sum(-1, True)
    )
    fine = torch.cat([values[:, :, 0] for _, values in _sweep(evaluate, centre, every)], 1)
    level = (fine * every.weights).sum(-1, keepdim=True)
    by_size = (contrasts @ level[..., 0]).abs().argsort(descending=True)
    probed = by_size[:, :PROBED_ANALYSES].T.flatten()[:PROBED_ANALYSES]
    pilot = {
        site: torch.cat([centre[site], x[:, :POSTERIOR_SD_DRAWS]], 1)[probed] if x.shape[1] > 1 else x[probed]
        for site, x in draws.items()
    }

    def changes(points: _Points, count: int) -> Tensor:
        """Return each contrast's change from the centre to `count` draws, [contrasts, probed, draws]."""
        parameters = {site: x[:, : count + 1] for site, x in pilot.items()}
        means = _weighted(evaluate, parameters, _of_analyses(points, probed))
        return torch.tensordot(contrasts, means[..., 1:] - means[..., :1], 1)

    reference = changes(every, STACK_PROBE_DRAWS)
    rounding = 1e-12 * level.abs().max()
    for coarse in _coarse(evaluate, every, fine, rng):
        estimates = changes(coarse, POSTERIOR_SD_DRAWS)
        root_mean_square = (estimates[..., :STACK_PROBE_DRAWS] - reference).square().mean(-1).sqrt()
        error = (root_mean_square / (estimates.std(-1) + rounding)).mean(-1)
        if error.max() < STACK_COARSE_TOLERANCE:
            break
    means = _weighted(evaluate, draws, coarse).add_(level - _weighted(evaluate, centre, coarse))
    if bootstrap:
        deviations = (fine - level).mul_(every.weights)
        if bootstrap.is_plain:  # no parameter shares its weights, so only the covariance matters
            factor = cholesky(torch.einsum("can,dan->acd", deviations, deviations))
            half = rng.standard_normal((len(fine), means.shape[-1] // 2 + 1))
            noise = means.new_tensor(np.hstack([half, -half])[:, : means.shape[-1]])
            means += factor.movedim(1, 0).contiguous() @ noise
        else:
            means += _resampled(deviations, every.weights, bootstrap, means.shape[-1])
    return means, error


def _coarse(evaluate: AnyWorlds, every: _Points, fine: Tensor, rng: np.random.Generator) -> Iterator[_Points]:
    """Yield ever more points. The first are as few as a linear model needs."""
    model = evaluate.parts[0].model
    shares = every.weights

    def centred(columns: list[Tensor]) -> Tensor:
        """Stack some columns as [1 or analyses, columns, rows], each less its weighted mean."""
        stacked = torch.stack(torch.broadcast_tensors(*columns, shares)[:-1], -2)
        mean = (stacked * shares[:, None]).sum(-1, keepdim=True)
        deviations = stacked - mean
        variance = (deviations.square() * shares[:, None]).sum(-1, keepdim=True)
        # What is constant among these people leaves only rounding, which no weights could remove.
        return deviations * (variance > 1e-20 * mean.square())

    def points(rows: Tensor, *columns: Tensor, fixed: Values = {}) -> _Points:
        """Take rows, [1 or analyses, any], with weights that give the centred `columns` a mean of 0."""
        given = {}
        for name, x in every.given.items():
            is_shared = x.dim() == 1 and len(rows) == 1
            given[name] = x[rows[0]] if is_shared else torch.atleast_2d(x).take_along_dim(rows, -1)
        given |= {name: x.expand(*x.shape[:-1], rows.shape[-1]) for name, x in fixed.items()}
        chosen = [x.take_along_dim(rows[:, None], -1) for x in columns]
        joined = torch.cat([x.expand(max(map(len, chosen)), -1, -1) for x in chosen], 1)
        weights = calibrated(shares.new_full(rows.shape, 1 / rows.shape[-1]), joined)
        return _Points(given, _noise(evaluate, 2, rows.shape[-1], shares, rng), weights)

    by_row = evaluate.parts[0].interventions.treatment is None
    if not evaluate.noises and all(equation.link == "identity" for equation in model.equations.values()):
        # A number that every equation takes as a straight line can stand at its mean.
        factors = [factor for equation in model.equations.values() for factor in equation.factors]
        nonlinear = {
            name for factor in factors if factor.levels or not factor.is_linear for name in factor.columns
        }
        in_products = _in_products(model, every.given)
        lines = {n: x for n, x in every.given.items() if n not in (*nonlinear, *in_products, model.treatment)}
        rest = {name: x for name, x in every.given.items() if name not in lines}
        moderators = covariate_columns(model, in_products, False)
        squares = []
        if len(moderators) < 4:
            squares = [x * y for x, y in combinations_with_replacement(moderators, 2)]
        columns = covariate_columns(model, rest, by_row) + squares
        others = centred(columns or [0 * shares])
        others = others[:, others.abs().amax((0, 2)) > 0]
        means = {name: (x * shares).sum(-1, keepdim=True).squeeze(0) for name, x in lines.items()}
        yield points(spanning_rows(others, shares > 0), others, fixed=means)
    covariates = centred(covariate_columns(model, every.given, by_row) or [0 * shares])
    values = centred([fine[0], fine[0].square(), fine[-1].square()])
    order = fine[0].mean(0, keepdim=True).argsort() if len(covariates) == 1 else fine[0].argsort()
    below = shares.take_along_dim(order, -1).cumsum(-1)
    for spare_rows in COARSE_ROWS:
        count = spare_rows + covariates.shape[1]  # calibration uses up a row for each covariate
        marks = shares.new_tensor((np.arange(count) + 0.5) / count).expand(len(below), -1).contiguous()
        yield points(order.take_along_dim(torch.searchsorted(below, marks), -1), covariates, values)


def _in_products(model: StructuralModel, given: Values) -> Values:
    """Return the covariates in which the worlds may be quadratic. Products with the treatment alone leave none."""
    terms = [names for node in model.regressions.values() for names in node.equation.design.columns_by_term]
    if all(len(names - {model.treatment}) < 2 for names in terms):
        return {}
    multiplied = {name for names in terms if len(names) > 1 for name in names} - {model.treatment}
    return {name: x for name, x in given.items() if name in multiplied}


def _noise(evaluate: AnyWorlds, samples: int, rows: int, like: Tensor, rng: np.random.Generator) -> Tensor:
    """Return quasi-random noise and its mirror image, [samples, rows, noises], with a variance of exactly 1."""
    if not evaluate.noises:
        return like.new_zeros(1, rows, 0)
    half = SobolNormal(evaluate.noises, rng).draw(rows * samples // 2, positive=evaluate.noises == 1)
    half = with_unit_variance(half).reshape(rows, samples // 2, -1).swapaxes(0, 1)
    return like.new_tensor(antithetic(half))


def _of_analyses(points: _Points, index: Tensor | slice) -> _Points:
    given = {name: x[index] if x.dim() > 1 else x for name, x in points.given.items()}
    return _Points(given, points.noise, points.weights[index if len(points.weights) > 1 else ALL])


def _sweep(evaluate: AnyWorlds, parameters: Parameters, points: _Points) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for some analyses at a time, their rows' weights and values, [cells, analyses, draws, rows]."""
    like = next(iter(parameters.values()))
    samples, rows, _ = points.noise.shape
    numbers = evaluate.width * like.shape[1] * samples * rows
    for chunk in slices(len(like), 2 * chunk_size(like.device) // numbers):
        chunk_points = _of_analyses(points, chunk)
        chunk_parameters = {site: x[chunk] for site, x in parameters.items()}
        yield chunk_points.weights, evaluate(chunk_parameters, chunk_points.given, chunk_points.noise)


def _weighted(evaluate: AnyWorlds, parameters: Parameters, points: _Points) -> Tensor:
    """Return the weighted mean over the points, [cells, analyses, draws]."""
    sums = []
    for weights, values in _sweep(evaluate, parameters, points):
        column = weights[0, :, None] if len(weights) == 1 else weights[..., None]
        sums.append(values @ column)
    return torch.cat(sums, 1)[..., 0]


def _resampled(deviations: Tensor, shares: Tensor, bootstrap: Bootstrap, draws: int) -> Tensor:
    """Return how far each draw's bootstrap moves the means, [cells, analyses, draws].

    `deviations` are [cells, analyses, rows], and `shares` [1 or analyses, rows]. Single precision is ample for so
    small a part.
    """
    unit = torch.as_tensor(bootstrap.unit, device=shares.device)

    def sums(x: Tensor) -> Tensor:
        totals = (
            x.new_zeros(*x.shape[:-1], len(bootstrap.mass)).index_add_(-1, unit, x).to(rough_dtype(x.device))
        )
        return torch.cat([totals @ weights.T for weights in bootstrap.multipliers(draws, totals)], -1)

    moves = sums(deviations) / (1 + sums(shares))
    return moves * moves.new_tensor(bootstrap.stretch(draws)[:, 0]) if bootstrap.is_stratified else moves

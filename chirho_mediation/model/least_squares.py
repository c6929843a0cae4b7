"""R factors of a design and its response, which hold all that a linear model needs of its rows."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.chunks import chunk_size, slices
from chirho_mediation.model.dataset import Dataset, Observed
from chirho_mediation.model.formula_equation import FormulaEquation
from chirho_mediation.model.stack import slice_of_analyses
from chirho_mediation.numerics.least_squares import least_squares
from chirho_mediation.numerics.tensor_least_squares import cholesky, cross_products

RANK_TOLERANCE = 1e-8  # of the largest singular value: about the root of double precision's rounding


class LeastSquares(NamedTuple):
    r_factor: np.ndarray  # [..., width, width], with R'R = X'X / rows
    constant: np.ndarray  # [..., width]: the coefficients that come nearest to 1
    coefficients: np.ndarray
    residual_sd: np.ndarray  # [...]
    response_sd: np.ndarray


def r_factor(columns: list[Tensor], weights: Tensor) -> Tensor:
    """Return the square R factor of some blocks of columns, [..., rows, any], with rows counted `weights` times."""
    shape = np.broadcast_shapes(*(x.shape[:-2] for x in columns), weights.shape[:-1])
    width = sum(x.shape[-1] for x in columns)
    parts = [weights.new_zeros(*shape, width, width)]
    for rows in slices(weights.shape[-1], max(8192, 8 * width)):
        block = torch.cat([x[..., rows, :].expand(*shape, -1, -1) for x in columns], -1)
        parts.append(torch.linalg.qr(block * weights[..., rows, None].sqrt(), mode="r").R)
    return torch.linalg.qr(torch.cat(parts, -2), mode="r").R


def regression_columns(equation: FormulaEquation, values: Observed) -> list[Tensor]:
    """Return X, a column of ones that tells how many rows there are, and the response on the scale of X."""
    y = equation.family.linearised(equation.position(values[equation.name]))
    if equation.offset and not equation.traits.counts:
        y = y - equation.offset_of(values)
    return [equation.matrix(values), y.new_ones(y.shape[-1], 1), y[..., None]]


def by_arm(columns: list[Tensor], counts: Tensor, arm: Tensor, arms: int) -> Tensor:
    """Return each arm's R factor, [..., arms, width, width]."""
    if counts.dim() > 1:
        return _by_products(columns, [counts * (arm == number) for number in range(arms)])
    return torch.stack([r_factor(columns, counts * (arm == number)) for number in range(arms)], -3)


def _by_products(columns: list[Tensor], counts: list[Tensor]) -> Tensor:
    """For a stack, from cross products, which are several times cheaper than QR. The last two are 1 and y."""
    *others, y = (x.mT for x in columns)
    centre = y.mean(-1, keepdim=True)  # its size would take the digits of its spread
    y = y - centre
    if all(x.dim() == 2 for x in others) and y.dim() > 2:
        design = torch.cat(others)
        of_arms = [_with_shared_design(design, y[..., 0, :], arm_counts) for arm_counts in counts]
        products = torch.stack(of_arms, -3)
    else:
        products = _in_chunks([*others, y], counts)
    factors = cholesky(products).mT
    factors[..., -1] += factors[..., -2] * centre
    return factors


def _with_shared_design(x: Tensor, y: Tensor, counts: Tensor) -> Tensor:
    """Return the cross products of [X y], [analyses, 1, width + 1, width + 1], without a copy of X for each analysis.

    `x` is [width, rows], `y` is [analyses, 1, rows], and `counts` are [1 or analyses, 1, rows].
    """
    weighted = y * counts
    with_y = weighted @ x.T
    upper = torch.cat([cross_products(x, counts).expand(len(y), -1, -1, -1), with_y[..., None]], -1)
    lower = torch.cat([with_y, (weighted * y).sum(-1, keepdim=True)], -1)
    return torch.cat([upper, lower[..., None, :]], -2)


def _in_chunks(blocks: list[Tensor], counts: list[Tensor]) -> Tensor:
    """Return each arm's cross products, [analyses, 1, arms, width, width], of blocks of columns, [..., any, rows]."""
    products = []
    analyses = max(len(x) if x.dim() > 2 else 1 for x in (*blocks, *counts))
    width = sum(x.shape[-2] for x in blocks)
    for chunk in slices(analyses, chunk_size(counts[0].device) // (width * counts[0].shape[-1])):
        rows = torch.cat(
            [slice_of_analyses(x, chunk).expand(chunk.stop - chunk.start, 1, -1, -1) for x in blocks], -2
        )
        of_arms = [cross_products(rows, slice_of_analyses(arm_counts, chunk)) for arm_counts in counts]
        products.append(torch.stack(of_arms, -3))
    return torch.cat(products)


def r_factors(equation: FormulaEquation, data: Dataset) -> Tensor:
    """Return each arm's R factor of [X 1 y] on the complete rows."""
    values = data.complete(equation)[1]
    if "r factors" not in values.known:
        counts = data.counts(equation)
        columns = regression_columns(equation, values)
        values.known["r factors"] = by_arm(columns, counts, equation.arm(values), len(equation.arms) or 1)
    return values.known["r factors"]


def pooled_least_squares(factors: Tensor) -> LeastSquares:
    """Pool R factors of [X 1 y], [..., arms, width + 2, width + 2]."""
    r = torch.linalg.qr(factors.flatten(-3, -2), mode="r").R.cpu().numpy()
    r = r / np.linalg.norm(r[..., -2], axis=-1)[..., None, None]
    x = r[..., :-2]
    one = r[..., -2]
    y = r[..., -1]
    constant, coefficients = np.moveaxis(least_squares(x, r[..., -2:], RANK_TOLERANCE), -1, 0)
    residual = y - (x @ coefficients[..., None])[..., 0]
    centred = y - one * (one * y).sum(-1, keepdims=True)
    return LeastSquares(x[..., :-2, :], constant, coefficients, *np.linalg.norm([residual, centred], axis=-1))

"""Least squares on batches of tensors, from Cholesky factors of cross products.

A singular design gets a tiny ridge, because finding its rank would make the host wait for the device. Designs are
[..., width, rows].
"""

from typing import Any

import torch
from torch import Tensor

RIDGE = (
    1e-11  # of each diagonal entry: well above double precision's rounding, and too small to move an estimate
)


def rough_dtype(device: torch.device) -> torch.dtype:
    """Return single precision, unless the caller has let torch cut its products to TF32's or bfloat16's few digits."""
    backend: Any = torch.backends.mkldnn if device.type == "cpu" else torch.backends.cuda
    return torch.float32 if backend.matmul.fp32_precision in ("none", "ieee") else torch.float64


def cross_products(x: Tensor, weights: Tensor) -> Tensor:
    """Map columns [..., width, rows] and weights [..., rows] to [..., width, width]."""
    if x.dim() == 2 and weights.dim() > 1:  # only the weights differ between analyses
        pairs = (x[:, None] * x).flatten(0, 1)
        return (weights @ pairs.T).unflatten(-1, (len(x), -1))
    return (x * weights[..., None, :]) @ x.mT


def cholesky(products: Tensor) -> Tensor:
    """Return the lower factor of cross products, [..., width, width], which may be singular.

    A column that adds nothing to the earlier ones keeps a trace of its length.
    """
    diagonal = products.diagonal(dim1=-2, dim2=-1)
    return torch.linalg.cholesky_ex(products + (RIDGE * diagonal + 1e-300).diag_embed()).L


def weighted_least_squares(x: Tensor, y: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """Regress y, [..., responses, rows], on x, with weights [..., rows].

    Return the coefficients, [..., responses, width], and the Cholesky factor of X'WX.
    """
    factor = cholesky(cross_products(x, weights))
    sums = x @ (y * weights[..., None, :]).mT
    return torch.cholesky_solve(sums, factor).mT, factor


def orthonormal_basis(x: Tensor, weights: Tensor) -> Tensor:
    """Return columns, [..., width, rows], that span those of `x` and are orthonormal under weights [..., rows]."""
    factor = cholesky(cross_products(x, weights))
    identity = factor.new_ones(factor.shape[-1]).diag()
    return torch.linalg.solve_triangular(factor, identity, upper=False) @ x

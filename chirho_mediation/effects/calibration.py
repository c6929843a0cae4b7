"""Calibration weights, under which a few rows have the covariate means of all. In a linear model that is exact."""

import torch
from torch import Tensor

from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.model.transforms import Values


def covariate_columns(model: StructuralModel, given: Values, with_treatment: bool) -> list[Tensor]:
    """Code the factors that stay as they are in every world, each column [..., rows]."""
    fixed = set(given) if with_treatment else set(given) - {model.treatment}
    factors = {
        factor.expression: factor
        for equation in model.equations.values()
        for factor in equation.factors
        if fixed >= set(factor.columns)
    }
    return [column for factor in factors.values() for column in factor.code(given, True)]


def calibrated(weights: Tensor, columns: Tensor) -> Tensor:
    """Move weights [..., rows] as little as will give columns [..., any, rows] a mean of 0, and keep their sum."""
    columns = columns / (columns.square().mean(-1, keepdim=True).sqrt() + 1e-300)
    design = torch.nn.functional.pad(columns, (0, 0, 0, 1), value=1.0)
    imbalance = torch.nn.functional.pad(-(columns * weights[..., None, :]).sum(-1), (0, 1))
    products = (design * weights[..., None, :]) @ design.mT + 1e-9 * design.new_ones(design.shape[-2]).diag()
    return weights * (1 + (torch.linalg.solve(products, imbalance[..., None]) * design).sum(-2))


def spanning_rows(columns: Tensor, present: Tensor) -> Tensor:
    """Choose rows [..., any + 1] that span centred columns [..., any, rows] and a constant, by pivoting."""
    residuals = torch.nn.functional.pad(columns, (0, 0, 0, 1), value=1.0) * present[..., None, :]
    chosen = []
    for _ in range(residuals.shape[-2]):
        row = (residuals.square().sum(-2) + present).argmax(-1, keepdim=True)
        chosen.append(row)
        pivot = residuals.take_along_dim(row[..., None], -1)
        residuals = residuals - pivot * (pivot.mT @ residuals) / (
            pivot.square().sum(-2, keepdim=True) + 1e-12
        )
    return torch.cat(chosen, -1)

"""Slopes and curvatures of tensor functions, by finite differences.

All the nudged points go through the function in one batch. Differences of gradients need no second derivatives, so any
likelihood will do.

A nudge is measured in a unit over which the function is smooth, such as a posterior sd. A longer one has more
truncation error and a shorter one more rounding error, and the balance depends on the formula. A sum over many rows
keeps about 12 digits, so rounding is about 1e-12.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

FORWARD_NUDGE = 1e-5  # the error is about h + rounding / h. This errs on the long side, for far larger sums
CENTRAL_NUDGE = 1e-4  # h^2 + rounding / h
SECOND_NUDGE = 1e-3  # h^2 + rounding / h^2, for a second difference of values
MAX_EIGH_MATRICES = 2**14  # at once: CUDA's batched routine is reported to fail from about twice as many


@dataclass(frozen=True)
class Differences:
    """Forward differences take 1 + k points for k directions. Central ones take 2k, and are more exact."""

    nudge: float
    is_central: bool

    def offsets(self, directions: Tensor) -> Tensor:
        """Map directions [k, size] to the offsets from the centre at which to evaluate, [points, size].

        Forward differences have the centre first. Central ones go up each direction, and then down each.
        """
        up = self.nudge * directions
        return torch.cat([up, -up] if self.is_central else [up.new_zeros(1, up.shape[-1]), up])

    def slopes(self, values: Tensor, axis: int = -2) -> Tensor:
        """Map values at the offsets, which lie along `axis`, to their slopes in the k directions."""
        if self.is_central:
            up, down = values.chunk(2, axis)
            return (up - down) / (2 * self.nudge)
        centre, up = values.tensor_split([1], axis)
        return (up - centre) / self.nudge

    def curvature(self, gradients: Tensor) -> Tensor:
        """Map gradients along the directions, [..., points, k], to minus the Hessian, [..., k, k]."""
        slopes = self.slopes(gradients)
        return (slopes + slopes.mT) / -2


FORWARD = Differences(FORWARD_NUDGE, is_central=False)
CENTRAL = Differences(CENTRAL_NUDGE, is_central=True)


def second_offsets(direction: Tensor) -> Tensor:
    """Map one direction, [size], to the offsets that `second_differences` needs, [3, size]."""
    up = SECOND_NUDGE * direction
    return torch.stack([up, torch.zeros_like(up), -up])


def second_differences(values: Tensor, weights: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """Return each value's slope and minus its second derivative, times `weights`, where no gradient is at hand.

    The three values at `second_offsets` lie along `axis`, which keeps a length of 1.
    """
    up, centre, down = values.split(1, axis)
    slopes = (up - down) * (weights / (2 * SECOND_NUDGE))
    curvatures = (2 * centre - up - down) * (weights / SECOND_NUDGE**2)
    return slopes, curvatures


def eigh(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Return the eigenvalues, [..., k], and eigenvectors, [..., k, k], of any number of symmetric matrices."""
    if matrix.shape[-1] == 1:
        return matrix[..., 0], torch.ones_like(matrix)
    if matrix.shape[:-2].numel() <= MAX_EIGH_MATRICES:
        return torch.linalg.eigh(matrix)
    parts = map(torch.linalg.eigh, matrix.flatten(0, -3).split(MAX_EIGH_MATRICES))
    eigenvalues, eigenvectors = map(torch.cat, zip(*parts, strict=True))
    return eigenvalues.reshape(matrix.shape[:-1]), eigenvectors.reshape(matrix.shape)


def map_eigenvalues(matrix: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function to the eigenvalues, [..., k], of symmetric matrices, [..., k, k], and keep the eigenvectors."""
    eigenvalues, eigenvectors = eigh(matrix)
    return (eigenvectors * function(eigenvalues)[..., None, :]) @ eigenvectors.mT

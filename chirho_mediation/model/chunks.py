"""Sums over rows, taken a piece at a time so that memory does not grow with rows x particles."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

Part = Callable[[Tensor, slice], Tensor]


def chunk_size(device: torch.device) -> int:
    """How many numbers a working tensor should hold: within cache on a CPU, enough to fill a GPU."""
    return 2**25 if device.type == "cuda" else 2**18


def slices(total: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def summed(part: Part, theta: Tensor, rows: int, width: int = 1) -> Tensor:
    """Add up `part(theta, some rows)`, which is [..., particles], for theta [..., particles, size].

    `width` is how many numbers a row needs for one particle.
    """
    budget = max(chunk_size(theta.device) // (width * theta.shape[:-2].numel()), 1)
    if theta.shape[-2] * rows <= budget:
        return part(theta, slice(0, rows))
    totals = []
    for some in slices(theta.shape[-2], budget // min(rows, 2048)):
        particles = theta[..., some, :]
        pieces = list(slices(rows, budget // particles.shape[-2]))
        if particles.requires_grad and torch.is_grad_enabled():
            totals.append(_SumWithGradient.apply(particles, part, pieces))
        else:
            totals.append(sum(part(particles, piece) for piece in pieces))
    return torch.cat(totals, dim=-1)


class _SumWithGradient(torch.autograd.Function):
    """Differentiates each piece while it is in cache, and keeps only the gradient."""

    @staticmethod
    def forward(context: Any, theta: Tensor, part: Part, pieces: list[slice]) -> Tensor:
        leaf = theta.detach().requires_grad_()
        total, gradient = theta.new_zeros(theta.shape[:-1]), torch.zeros_like(theta)
        for piece in pieces:
            with torch.enable_grad():
                value = part(leaf, piece)
                (slope,) = torch.autograd.grad(value.sum(), leaf)
            total, gradient = total + value, gradient + slope
        context.save_for_backward(gradient)
        return total

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor, None, None]:
        return upstream[..., None] * context.saved_tensors[0], None, None

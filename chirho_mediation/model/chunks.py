"""Sums over rows, taken a piece at a time so that memory does not grow with rows x particles."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

Part = Callable[[Mapping[str, Tensor], slice], Tensor]


def chunk_size(device: torch.device) -> int:
    """How many numbers a working tensor should hold: within cache on a CPU, enough to fill a GPU."""
    return 2**25 if device.type == "cuda" else 2**18


def slices(total: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def summed(part: Part, thetas: Mapping[str, Tensor], rows: int, width: int = 1) -> Tensor:
    """Add up `part(thetas, some rows)`, which is [..., particles], for thetas [..., particles, size].

    `width` is how many numbers a row needs for one particle.
    """
    like = next(iter(thetas.values()))
    budget = max(chunk_size(like.device) // (width * like.shape[:-2].numel()), 1)
    if like.shape[-2] * rows <= budget:
        return part(thetas, slice(0, rows))
    totals = []
    for some in slices(like.shape[-2], max(budget // min(rows, 2048), min(budget, 8))):
        particles = {site: theta[..., some, :] for site, theta in thetas.items()}
        pieces = list(slices(rows, budget // (some.stop - some.start)))
        if like.requires_grad and torch.is_grad_enabled():
            totals.append(_SumWithGradient.apply(part, pieces, list(particles), *particles.values()))
        else:
            totals.append(sum(part(particles, piece) for piece in pieces))
    return torch.cat(totals, dim=-1)


class _SumWithGradient(torch.autograd.Function):
    """Differentiates each piece while it is in cache, and keeps only the gradient."""

    @staticmethod
    def forward(context: Any, part: Part, pieces: list[slice], sites: list[str], *thetas: Tensor) -> Tensor:
        leaves = [theta.detach().requires_grad_() for theta in thetas]
        total, gradients = thetas[0].new_zeros(thetas[0].shape[:-1]), list(map(torch.zeros_like, thetas))
        for piece in pieces:
            with torch.enable_grad():
                value = part(dict(zip(sites, leaves, strict=True)), piece)
                slopes = torch.autograd.grad(value.sum(), leaves, materialize_grads=True)
            total, gradients = total + value, list(map(torch.add, gradients, slopes))
        context.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(upstream[..., None] * gradient for gradient in context.saved_tensors)

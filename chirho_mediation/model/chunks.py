"""Sums over rows, taken a chunk at a time so that memory does not grow with rows x particles."""

from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from functools import cache
from math import ceil
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.errors import FitError

Part = Callable[[Mapping[str, Tensor], slice], Tensor]
_Result = TypeVar("_Result")
_shrunk: ContextVar[int] = ContextVar("shrunk", default=1)


def chunk_size(device: torch.device) -> int:
    """How many numbers a working tensor should hold: within cache on a CPU, enough to fill a GPU."""
    on_gpu = min(2**26, _memory(device) // 1024)  # 0 on a CPU
    return max((on_gpu or 2**18) // _shrunk.get(), 64)


def stack_size(device: torch.device, numbers: int) -> int:
    """How many analyses to fit at once, if each one's largest tensor holds this many numbers.

    A stack's tensors take about 25 bytes for each at their peak, so on a GPU they fill under half of what is free.
    """
    return max((_memory(device) // 64 or 2_800_000) // numbers, 1)


@cache
def _memory(device: torch.device) -> int:
    """Return a GPU's free bytes, down to a power of two, so that small changes in them leave the chunks as they are."""
    return 0 if device.type == "cpu" else 2 ** max(_free_bytes(device).bit_length() - 1, 20)


def _free_bytes(device: torch.device) -> int:
    """Those that no process holds, and those that torch has reserved and is not using."""
    unclaimed, _ = torch.cuda.mem_get_info(device)
    return unclaimed + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def forget_free_memory() -> None:
    """Have it measured again when next needed. Asking the driver for every chunk would be slow."""
    _memory.cache_clear()


def within_memory(work: Callable[[], _Result]) -> _Result:
    """Do the work, and whenever the device runs out of memory, do it again in smaller chunks."""
    for factor in (1, 4, 16, 64, 256):
        token = _shrunk.set(factor)
        try:
            return work()
        except torch.OutOfMemoryError:
            pass
        finally:
            _shrunk.reset(token)
    raise FitError("the device is out of memory even in small chunks; use device='cpu'")


def in_order(x: Tensor) -> Tensor:
    """Sort along the last axis. On a CPU, NumPy is ten times as fast."""
    return torch.from_numpy(np.sort(x.numpy())) if x.device.type == "cpu" else x.sort().values


def order_of(x: Tensor) -> Tensor:
    return torch.from_numpy(np.argsort(x.numpy())) if x.device.type == "cpu" else x.argsort()


def slices(total: int, step: int) -> Iterator[slice]:
    step = max(step, 1)
    return (slice(start, min(start + step, total)) for start in range(0, total, step))


def even_slices(total: int, longest: int) -> Iterator[slice]:
    """Yield as few slices as `slices` would, of about one length, so that the last is no sliver."""
    return slices(total, ceil(total / max(ceil(total / longest), 1)))


def summed(part: Part, parameters: Mapping[str, Tensor], rows: int, width: int = 1) -> Tensor:
    """Add up `part(parameters, some rows)`, which is [..., particles], for parameters [..., particles, size].

    `width` is how many numbers a row needs for one particle.
    """
    like = next(iter(parameters.values()))
    budget = max(chunk_size(like.device) // (width * like.shape[:-2].numel()), 1)
    if like.shape[-2] * rows <= budget:
        return part(parameters, slice(0, rows))
    totals = []
    particles_at_once = max(budget // min(rows, 2048), min(budget, 8))
    for batch in slices(like.shape[-2], particles_at_once):
        particles = {site: x[..., batch, :] for site, x in parameters.items()}
        chunks = list(slices(rows, budget // (batch.stop - batch.start)))
        if like.requires_grad and torch.is_grad_enabled():
            totals.append(_SumWithGradient.apply(part, chunks, list(particles), *particles.values()))
        else:
            totals.append(sum(part(particles, chunk) for chunk in chunks))
    return torch.cat(totals, dim=-1)


def by_analyses(part: Part, parameters: Mapping[str, Tensor], numbers: int) -> Tensor:
    """Join `part(parameters, some analyses)`, for parameters [analyses, particles, size] that each take `numbers`."""
    like = next(iter(parameters.values()))
    totals = []
    step = max(chunk_size(like.device) // (numbers * like.shape[1]), 1)
    split = zip(*(x.split(step) for x in parameters.values()), strict=True)
    for analyses, tensors in zip(slices(len(like), step), split, strict=True):
        if like.requires_grad and torch.is_grad_enabled():
            totals.append(_SumWithGradient.apply(part, [analyses], list(parameters), *tensors))
        else:
            particles_at_once = max(chunk_size(like.device) // numbers, 8)
            pieces = zip(*(x.split(particles_at_once, 1) for x in tensors), strict=True)
            by_piece = [part(dict(zip(parameters, piece, strict=True)), analyses) for piece in pieces]
            totals.append(torch.cat(by_piece, 1))
    return torch.cat(totals)


class _SumWithGradient(torch.autograd.Function):
    """Differentiates each chunk while it is in cache, and keeps only the gradient."""

    @staticmethod
    def forward(
        context: Any, part: Part, chunks: list[slice], sites: list[str], *parameters: Tensor
    ) -> Tensor:
        leaves = [x.detach().requires_grad_() for x in parameters]
        total = parameters[0].new_zeros(parameters[0].shape[:-1])
        gradients = list(map(torch.zeros_like, parameters))
        for chunk in chunks:
            with torch.enable_grad():
                value = part(dict(zip(sites, leaves, strict=True)), chunk)
                slopes = torch.autograd.grad(value.sum(), leaves, materialize_grads=True)
            total = total + value
            gradients = list(map(torch.add, gradients, slopes))
        context.save_for_backward(*gradients)
        return total

    @staticmethod
    def backward(context: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, None, *(upstream[..., None] * gradient for gradient in context.saved_tensors)

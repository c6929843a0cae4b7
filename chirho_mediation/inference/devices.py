"""Choosing the device. Nothing here starts CUDA unless a GPU is chosen."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from chirho_mediation.errors import OptionError
from chirho_mediation.model.equation_plan import EquationPlan

# About a second of a core's tensor work. Less would not repay CUDA's start and the kernels' launches.
GPU_WORK = 2**24
# A normal equation reads its rows once. Any other reads them at every step, which takes about this many times as long.
ITERATED_WORK = 8
_turn: ContextVar[int | None] = ContextVar("turn", default=None)


def tensor_work(plans: Iterable[EquationPlan], rows: int, draws: int) -> int:
    """Estimate the work of one analysis, as the numbers in its designs and in its draws of their coefficients."""
    terms = (len(plan.formula.terms) * (1 if plan.family.traits.normal else ITERATED_WORK) for plan in plans)
    return sum(terms) * (rows + draws)


def check_device_name(wanted: str) -> None:
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,2})?", wanted):
        raise OptionError(f"device cannot be {wanted!r}; use auto, cpu, cuda or cuda:N")


def check_device(wanted: str) -> None:
    """Refuse a GPU that this machine lacks."""
    check_device_name(wanted)
    if wanted.startswith("cuda") and (torch.device(wanted).index or 0) >= _gpu_count():
        raise OptionError(
            f"device={wanted!r} is not available: this build of torch sees {_gpu_count()} CUDA devices. "
            "Use device='cpu', or install a CUDA build of torch on a machine with a GPU"
        )


def choose_device(wanted: str, work: int) -> torch.device:
    """`work` is the `tensor_work` of all the analyses that would share the device."""
    check_device(wanted)
    if wanted == "cpu" or (wanted == "auto" and (work < GPU_WORK or not _has_working_gpu())):
        return torch.device("cpu")
    index = None if wanted == "auto" else torch.device(wanted).index
    turn = _turn.get()
    if index is None and turn is not None:
        index = turn % _gpu_count()
    return _gpu(index)


@contextmanager
def taking_turn(turn: int) -> Iterator[None]:
    """Let the processes of one machine, each with a turn of its own, take its GPUs one after another.

    `torch.cuda.set_device` would do, but it starts CUDA even for work that then stays on the CPU.
    """
    token = _turn.set(turn)
    try:
        yield
    finally:
        _turn.reset(token)


def _has_working_gpu() -> bool:
    return torch.cuda.is_available()


def _gpu_count() -> int:
    return torch.cuda.device_count()


def _gpu(index: int | None) -> torch.device:
    return torch.device("cuda", torch.cuda.current_device() if index is None else index)

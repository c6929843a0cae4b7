"""Running Pyro without disturbing, or being disturbed by, the rest of the process."""

import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path

import pyro
import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR
from threadpoolctl import ThreadpoolController

from chirho_mediation.errors import OptionError
from chirho_mediation.inference.allocator import keeping_freed_memory
from chirho_mediation.progress import under_way

GPU_ROWS = 200_000
_PYRO_LOCK = threading.RLock()  # Pyro keeps one handler stack for all threads


@contextmanager
def isolated() -> Iterator[None]:
    """Hide our sites from the caller's handlers, and our work from the caller's autograd modes."""
    with (
        keeping_freed_memory(),
        _PYRO_LOCK,
        _freeing_plates(),
        pyro.poutine.block(),
        pyro.validation_enabled(False),
        torch.inference_mode(False),
        torch.no_grad(),
        _numpy_threads().limit(limits=1),
        under_way(),
    ):
        yield


@contextmanager
def _freeing_plates() -> Iterator[None]:
    """An interruption while Pyro enters a plate leaves its name taken, which would stop every later fit."""
    before = list(_DIM_ALLOCATOR._stack)
    try:
        yield
    finally:
        _DIM_ALLOCATOR._stack[:] = before


@cache
def _numpy_threads() -> ThreadpoolController:
    """NumPy's and SciPy's idle BLAS threads spin, and take the cores from torch's: a fit doubles in time."""
    pools = ThreadpoolController().select(user_api="blas")
    return pools.select(
        filepath=[pool["filepath"] for pool in pools.info() if "torch" not in Path(pool["filepath"]).parts]
    )


def choose_device(wanted: str, rows: int) -> torch.device:
    """Small work is mostly Python and kernel launches, which a GPU only slows."""
    if wanted == "auto":
        wanted = "cuda" if rows >= GPU_ROWS and torch.cuda.is_available() else "cpu"
    if not re.fullmatch(r"cpu|cuda(:[0-9]{1,2})?", wanted):
        raise OptionError(f"device cannot be {wanted!r}; use auto, cpu, cuda or cuda:N")
    device = torch.device(wanted)
    visible = torch.cuda.device_count()
    if device.type == "cuda" and (device.index or 0) >= visible:
        raise OptionError(
            f"device={wanted!r} is not available: this build of torch sees {visible} CUDA devices. "
            "Use device='cpu', or install a CUDA build of torch on a machine with a GPU"
        )
    return torch.device("cuda", torch.cuda.current_device()) if wanted == "cuda" else device

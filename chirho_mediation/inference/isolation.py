"""Running Pyro without disturbing, or being disturbed by, the rest of the process."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

import pyro
import torch
from pyro.poutine.runtime import _DIM_ALLOCATOR

from chirho_mediation.inference.allocator import keeping_freed_memory
from chirho_mediation.model.chunks import forget_free_memory
from chirho_mediation.progress import under_way

if TYPE_CHECKING:
    from threadpoolctl import ThreadpoolController

# Lightning, torch, scikit-learn and threadpoolctl set or delete these as they load and run. Putting back the whole
# environment would also undo what the caller's other threads did to it.
_LIBRARIES_VARIABLES = (
    *("PYTORCH_NVML_BASED_CUDA_CHECK", "USE_LIBUV", "WORLD_SIZE", "TORCHINDUCTOR_CACHE_DIR"),
    *("KMP_DUPLICATE_LIB_OK", "KMP_INIT_AT_FORK"),
)
_PYRO_LOCK = threading.RLock()  # Pyro keeps one handler stack for all threads


@contextmanager
def isolated() -> Iterator[None]:
    """Hide our sites from the caller's handlers, and our work from the caller's autograd modes."""
    with (
        keeping_freed_memory(),
        _PYRO_LOCK,
        _keeping_environment(),
        _freeing_plates(),
        pyro.poutine.block(),
        pyro.validation_enabled(False),
        torch.inference_mode(False),
        torch.no_grad(),
        _numpy_threads().limit(limits=1),
        under_way(),
    ):
        forget_free_memory()
        yield


@contextmanager
def _keeping_environment() -> Iterator[None]:
    before = {name: os.environ.get(name) for name in _LIBRARIES_VARIABLES}
    # The libraries ask for these once, on import, and rely on them from then on.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that looking for a GPU does not start CUDA
    os.environ.setdefault("KMP_DUPLICATE_LIB_OK", "True")
    try:
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _freeing_plates() -> Iterator[None]:
    """An interruption while Pyro enters a plate leaves its name taken, which would stop every later fit."""
    before = list(_DIM_ALLOCATOR._stack)
    try:
        yield
    finally:
        _DIM_ALLOCATOR._stack[:] = before


@cache
def _numpy_threads() -> "ThreadpoolController":
    """NumPy's and SciPy's idle BLAS threads spin, and take the cores from torch's: a fit doubles in time."""
    from threadpoolctl import ThreadpoolController  # it sets an environment variable

    pools = ThreadpoolController().select(user_api="blas")
    return pools.select(
        filepath=[pool["filepath"] for pool in pools.info() if "torch" not in Path(pool["filepath"]).parts]
    )

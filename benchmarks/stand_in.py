"""A stand-in for a GPU. Its tensors hold CPU values, report another device, and refuse what CUDA would refuse.

It counts what a GPU's gain is bounded by: kernel launches, waits for the device, and the host's own time.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from time import thread_time
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device as default_device
from torch.utils._python_dispatch import TorchDispatchMode

from chirho_mediation.inference import devices
from chirho_mediation.model import chunks

DEVICE = torch.device("xpu", 0)  # only a name: no call reaches torch with it
EIGH_LIMIT = 32_000  # matrices: about where cuSOLVER's batched routine is reported to fail
LARGE = 2**17  # bytes: smaller tensors do not count towards the memory
TRIAL_CALLS = 2_000
_MOVES = ("to", "cpu", "as_tensor", "tensor", "new_tensor")
_INDEXING = ("__getitem__", "__setitem__")
_TAKE_ANY = (*_INDEXING, "copy_", "expand_as", "_has_compatible_shallow_copy_type")
# Operators that only describe or allocate memory.
_FREE = {
    "_unsafe_view",
    "empty",
    "empty_like",
    "empty_strided",
    "new_empty",
    "scalar_tensor",
    "promote_types",
}
# Operators that wait for the device, for a value, for the size of their result or for a solver's status.
_WAITING = {
    *("_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "repeat_interleave"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}


def _tensors(*parts: Any) -> Iterator[Tensor]:
    for part in parts:
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, list | tuple) and part and not isinstance(part[0], int | float):
            yield from _tensors(*part)


def _is_there(x: Tensor) -> bool:
    return getattr(x.untyped_storage(), "is_there", False)


class _Operators(TorchDispatchMode):
    """Sees the operators that a call comes down to, and those of a backward pass."""

    def __init__(self) -> None:
        super().__init__()
        self.launches: Counter[str] = Counter()
        self.waits: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = operator.overloadpacket.__name__
        takes_mask = name in ("index", "index_put_", "_index_put_impl_") and any(
            index.dtype == torch.bool for index in _tensors(*args[1])
        )
        if name in _WAITING or takes_mask:
            self.waits[name] += 1
        if name == "linalg_qr" and "r" not in args[1:]:  # CUDA forms each matrix's Q by a call of its own
            self.launches[name] += args[0].shape[:-2].numel()
        if not (operator.is_view or name in _FREE):
            self.launches[name] += 1
        return operator(*args, **(kwargs or {}))


class StandIn(TorchFunctionMode):
    def __init__(self, memory: int, counts: bool) -> None:
        super().__init__()
        self.counts = counts
        self.operators = _Operators()
        self.memory = memory  # in bytes, as is the peak
        self.peak = 0
        self.bytes_moved = 0
        self._large: list[torch.UntypedStorage] = []
        self._excused = thread_time()
        self._calls = 0
        self._seconds_a_call = 0.0

    def __enter__(self) -> "StandIn":
        """Measure what it costs the host to come here at all, which with a GPU it would not pay."""
        x = torch.ones(1)
        start = thread_time()
        for _ in range(TRIAL_CALLS):
            x.dim()
        plain = thread_time() - start
        super().__enter__()
        self._excused = thread_time()
        for _ in range(TRIAL_CALLS):
            x.dim()
        self._seconds_a_call = (self.host_seconds - plain) / TRIAL_CALLS
        self._excused = thread_time()
        self._calls = 0
        return self

    @property
    def kernels(self) -> int:
        return self.operators.launches.total()

    @property
    def waits(self) -> int:
        """Reads, copies to and from the device, and the synchronisations that operators hide."""
        return self.operators.waits.total()

    @property
    def host_seconds(self) -> float:
        """This thread's time so far, with its work on the host's tensors, but not that on the device's."""
        return thread_time() - self._excused - self._calls * self._seconds_a_call

    def free_memory(self) -> int:
        """Large tensors are held until here, so that the time to free them is not taken for the host's."""
        self._large = [storage for storage in self._large if torch._C._storage_Use_Count(storage._cdata) > 1]
        return self.memory - sum(storage.nbytes() for storage in self._large)

    def __torch_function__(self, call: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = thread_time()
        self._calls += 1
        try:
            return self._run(call, args, kwargs or {})
        finally:
            self._excused += thread_time() - start

    def _on_host(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        start = thread_time()
        try:
            return call(*args, **kwargs)
        finally:
            self._excused -= thread_time() - start

    def _run(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = call.__name__
        inputs = list(_tensors(*args, *kwargs.values()))
        places = list(map(_is_there, inputs))
        if name == "__get__" and call.__self__ is Tensor.device and places[0]:  # type: ignore[attr-defined]
            return DEVICE
        is_by_default = (
            default_device.CURRENT_DEVICE == DEVICE and call in default_device._device_constructors()
        )
        if is_by_default and kwargs.get("device") is None:
            kwargs = kwargs | {"device": DEVICE}
        destinations = args[1:] if name in ("to", "_parse_to") else ()
        named = [x for x in (*destinations, kwargs.get("device")) if isinstance(x, str | torch.device)]
        if named:
            goes_there = torch.device(named[0]) == DEVICE
        elif name == "to":
            goes_there = places[-1]
        else:
            goes_there = any(places) and name != "cpu"
        if not (goes_there or any(places)):
            return self._on_host(call, args, kwargs)

        _refuse_faults(name, inputs, places)
        if named:
            args = [torch.device("cpu") if x is named[0] else x for x in args]
            kwargs = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
        with self.operators if self.counts else nullcontext():
            result = call(*args, **kwargs)
        if name in _MOVES:
            source = args[name == "new_tensor"]
            if goes_there != (isinstance(source, Tensor) and _is_there(source)):
                result = result.clone()
                self.bytes_moved += result.nbytes
                self.operators.launches["transfer"] += 1
                self.operators.waits["transfer"] += 1
        elif name == "tolist" or (name in _INDEXING and _is_on_host(args[1])):
            self.operators.launches["transfer"] += 1
            self.operators.waits["transfer"] += 1
        if goes_there:
            self._place(result)
        return result

    def _place(self, result: Any) -> None:
        for storage in (x.untyped_storage() for x in _tensors(result) if not _is_there(x)):
            if storage.nbytes() >= LARGE:
                used = self.memory - self.free_memory() + storage.nbytes()
                if used > self.memory:
                    raise torch.OutOfMemoryError("the device is out of memory")
                self.peak = max(self.peak, used)
                self._large.append(storage)
            storage.is_there = True  # type: ignore[attr-defined]


def _refuse_faults(name: str, inputs: list[Tensor], places: list[bool]) -> None:
    if name in ("linalg_eigh", "linalg_eigvalsh") and inputs[0].shape[:-2].numel() > EIGH_LIMIT:
        raise RuntimeError(f"the device cannot decompose {inputs[0].shape[:-2].numel():,} matrices at once")
    if name in ("numpy", "__array__"):
        raise TypeError("a tensor on the device cannot become an array; call cpu() first")
    if name in _INDEXING and not places[0]:
        raise RuntimeError(f"{name} takes the device's tensors into one of the host's")
    if any(places) and name not in (*_MOVES, *_TAKE_ANY):
        for x in (x for x, there in zip(inputs, places, strict=True) if not there and x.dim()):
            raise RuntimeError(f"{name} mixes the device's tensors with one of the host's, {tuple(x.shape)}")


def _is_on_host(index: Any) -> bool:
    """Whether an index has a list, an array or a tensor that must first be copied to the device."""
    parts = index if isinstance(index, tuple) else (index,)
    return any(
        not _is_there(part) if isinstance(part, Tensor) else hasattr(part, "__len__") for part in parts
    )


@contextmanager
def on_stand_in(gigabytes: float = 8, gpu_work: int = 0, counts: bool = True) -> Iterator[StandIn]:
    """Make it the machine's one GPU. `auto` takes it from `gpu_work` up, which by default is always.

    One that `counts` the operators is about half as fast.
    """
    stand_in = StandIn(int(gigabytes * 2**30), counts)
    with (
        patch.multiple(
            devices,
            GPU_WORK=gpu_work,
            _has_working_gpu=lambda: True,
            _gpu_count=lambda: 1,
            _gpu=lambda index: DEVICE,
        ),
        patch.object(chunks, "_free_bytes", lambda device: stand_in.free_memory()),
        stand_in,
    ):
        yield stand_in

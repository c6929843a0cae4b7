"""A stand-in for a GPU. Its tensors hold CPU values, report another device, and refuse to mix with the host's."""

import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from chirho_mediation.inference.isolation import choose_device
from chirho_mediation.model import chunks

DEVICE = torch.device("xpu", 0)  # only a name: no call reaches torch with it
_READS = (
    "item",
    "tolist",
    "__bool__",
    "__float__",
    "__int__",
    "__index__",
    "nonzero",
)  # these wait for the device
_TAKE_ANY = ("__getitem__", "__setitem__", "copy_", "expand_as", "_has_compatible_shallow_copy_type")


def _tensors(*parts: Any) -> Iterator[Tensor]:
    for part in parts:
        if isinstance(part, Tensor):
            yield part
        elif isinstance(part, list | tuple) and part and not isinstance(part[0], int | float):
            yield from _tensors(*part)


def _is_there(x: Tensor) -> bool:
    return getattr(x.untyped_storage(), "is_there", False)


def user_time() -> float:
    """This thread's, without the system's work of freeing large tensors, which a GPU would not leave to the host."""
    return resource.getrusage(getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)).ru_utime


class StandIn(TorchFunctionMode):
    """Counts the calls that compute on the device, and those that cross to or from it."""

    def __init__(self) -> None:
        super().__init__()
        self.kernels = self.transfers = 0
        self.seconds = 0.0  # of `user_time`, in torch's calls and in this bookkeeping

    def __torch_function__(self, call: Callable[..., Any], _: Any, args: Any = (), kwargs: Any = None) -> Any:
        start = user_time()
        try:
            return self._run(call, args, kwargs or {})
        finally:
            self.seconds += user_time() - start

    def _run(self, call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        name = call.__name__
        inputs = list(_tensors(*args, *kwargs.values()))
        places = list(map(_is_there, inputs))
        if name == "__get__" and call.__self__ is Tensor.device and places[0]:  # type: ignore[attr-defined]
            return DEVICE
        if name in ("numpy", "__array__") and places[0]:
            raise TypeError("a tensor on the device cannot become an array; call cpu() first")
        destinations = args[1:] if name == "to" else ()
        named = [x for x in (*destinations, kwargs.get("device")) if isinstance(x, str | torch.device)]
        goes_there = (
            torch.device(named[0]) == DEVICE if named else any(places[name == "to" and len(places) > 1 :])
        )
        goes_there &= name != "cpu"
        is_move = name in ("to", "cpu", "as_tensor", "tensor", "new_tensor")
        if any(places) and not is_move and name not in _TAKE_ANY:
            for x in (x for x, there in zip(inputs, places, strict=True) if not there and x.dim()):
                raise RuntimeError(
                    f"{name} mixes the device's tensors with one of the host's, {tuple(x.shape)}"
                )
        if name in ("__getitem__", "__setitem__") and any(places) and not places[0]:
            raise RuntimeError(f"{name} takes the device's tensors into one of the host's")
        if named:
            args = [torch.device("cpu") if x is named[0] else x for x in args]
            kwargs = kwargs | {"device": "cpu"} if "device" in kwargs else kwargs
        result = call(*args, **kwargs)
        source = args[name == "new_tensor"] if is_move and args else None
        if is_move and goes_there != (isinstance(source, Tensor) and _is_there(source)):
            result = result.clone()
            self.transfers += 1
        self.transfers += name in _READS and any(places)
        if goes_there:
            fresh = [x.untyped_storage() for x in _tensors(result) if not _is_there(x)]
            self.kernels += bool(fresh) or (name.endswith("_") and not name.endswith("__"))
            for storage in fresh:
                storage.is_there = True  # type: ignore[attr-defined]
        return result


@contextmanager
def on_stand_in(gigabytes: int = 8) -> Iterator[StandIn]:
    """Make it the device that every analysis chooses, with chunks sized to this much memory."""
    # These load every module that chooses a device.
    for name in ("api.batches.batch", "api.batches.power", "api.functions"):
        import_module(f"chirho_mediation.{name}")
    with ExitStack() as stack:
        for module in [m for m in list(sys.modules.values()) if m.__name__.startswith("chirho_mediation")]:
            if vars(module).get("choose_device") is choose_device:
                stack.enter_context(patch.object(module, "choose_device", lambda *_: DEVICE))
        stack.enter_context(
            patch.object(chunks, "_memory", lambda device: gigabytes * 2**30 * (device == DEVICE))
        )
        yield stack.enter_context(StandIn())

"""Running a user's Pyro program with chosen parameters and values, on a private copy."""

import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from copy import deepcopy
from functools import partial
from typing import Any

import pyro
import torch
from pyro.nn import PyroModule
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

from chirho_mediation.errors import MediationError, OptionError, listing

Site = dict[str, Any]
_LIBRARIES = ("torch", "pyro", "chirho_mediation", "contextlib", "functools")


class _Reached(Exception):
    """Ends a run at the site that was wanted."""


class _Visitor(pyro.poutine.messenger.Messenger):
    def __init__(self, visit: Callable[[Site], None]) -> None:
        super().__init__()
        self.visit = visit

    def _pyro_sample(self, site: Site) -> None:
        if not pyro.poutine.util.site_is_subsample(site):
            self.visit(site)


class _InDouble(TorchFunctionMode):
    """Widens the float32 tensors that a module makes or holds outside its parameters and buffers.

    With a `device`, it also brings those that lie elsewhere, such as a prior's.
    """

    def __init__(self, device: torch.device | None) -> None:
        super().__init__()
        self.device = device

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (
            torch.nn.functional.linear,
            torch.matmul,
            Tensor.matmul,
            Tensor.__matmul__,
            torch.mv,
            torch.mm,
        ):
            args = [x.double() if isinstance(x, Tensor) else x for x in args]
        if self.device and len({x.device for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)}) > 1:
            args, kwargs = tree_map_only(Tensor, lambda x: x.to(self.device), (args, kwargs))
        return (Tensor.double if function is Tensor.float else function)(*args, **(kwargs or {}))


class Program:
    """`variables` are its sample sites, in order, apart from those of `PyroSample` attributes, its `priors`."""

    def __init__(self, model: Any) -> None:
        if not callable(model) or isinstance(model, type):
            raise OptionError(f"model must be an instance of a PyroModule, not {model!r:.60}")
        self.is_module = isinstance(model, torch.nn.Module)
        self.model = deepcopy(model).cpu().double().eval() if self.is_module else model
        self.device = torch.device("cpu")
        self.parameters: dict[str, Tensor] = dict(self.model.named_parameters()) if self.is_module else {}
        self.modules = (
            [m for m in self.model.modules() if isinstance(m, PyroModule)] if self.is_module else []
        )
        # Pyro adds this only to modules that were made with local parameters switched on.
        for module in self.modules:
            module._pyro_context.param_state = {"params": {}, "constraints": {}}
        with self.running(), seeded(0), pyro.get_param_store().scope():
            self.priors = self._sites(self._touch_priors)
            self.sites = {
                name: site for name, site in self._sites(self.model).items() if name not in self.priors
            }
            self.stored = [
                *pyro.get_param_store().keys(),
                *(n for m in self.modules for n in m._pyro_context.param_state["params"]),
            ]
        observed = [
            name for name, site in self.sites.items() if site["is_observed"] and not is_deterministic(site)
        ]
        if observed:
            raise OptionError(
                f"the model observes {listing(observed)} itself; drop obs=, since the data are supplied for it"
            )
        # Those that are distributions, and not functions of the module.
        self.fixed_priors = {
            module._pyro_get_fullname(name)
            for module in self.modules
            for name, prior in module._pyro_samples.items()
            if hasattr(prior, "sample")
        }
        self.variables = tuple(name for name, site in self.sites.items() if not is_deterministic(site))

    def move(self, device: torch.device) -> None:
        self.device = device
        if self.is_module:
            self.model.to(device)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Compute in float64, keep parameters out of Pyro's global store, and report the program's own errors."""
        default = torch.get_default_dtype()
        elsewhere = self.device.type != "cpu"
        torch.set_default_dtype(torch.float64)
        try:
            with (
                pyro.settings.context(module_local_params=True),
                self.device if elsewhere else nullcontext(),
                _InDouble(self.device if elsewhere or torch.cuda.is_initialized() else None),
            ):
                yield
        except (MediationError, _Reached, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise OptionError(_failure(error)) from error
        finally:
            torch.set_default_dtype(default)

    def at_site(
        self,
        name: str,
        parameters: Mapping[str, Tensor],
        values: Mapping[str, Tensor],
        ask: Callable[[Any], Any],
    ) -> Any:
        """Run up to a site, with the sites before it set to `values`, and return `ask(its distribution)`."""
        run = (
            partial(torch.func.functional_call, self.model, dict(parameters))
            if self.is_module
            else self.model
        )
        return self._up_to(name, values, ask, run)

    def log_prior(self, name: str, values: Mapping[str, Tensor]) -> Tensor:
        """Score a `PyroSample` attribute, with it and those before it at these values."""
        return self._up_to(name, values, lambda fn: fn.log_prob(values[name]).sum(), self._touch_priors)

    def sample_prior(self, name: str, values: Mapping[str, Tensor]) -> Tensor:
        """Draw a `PyroSample` attribute, with those before it at these values."""
        return self._up_to(name, values, lambda fn: fn.sample(), self._touch_priors)

    def simulate(
        self, names: Sequence[str], rows: int, device: torch.device | str = "cpu"
    ) -> dict[str, Tensor]:
        """Return some sites' values for new people, on this device."""
        for name in names:
            if self.sites[name]["value"].dim():
                raise OptionError(
                    f"the site {name!r} must hold one number for a row; drop plates and trailing axes"
                )
        with self.running(), pyro.poutine.block(), pyro.plate("rows", rows):
            sites = pyro.poutine.trace(self.model).get_trace().nodes
        return {name: sites[name]["value"].double().expand(rows).to(device).clone() for name in names}

    def _up_to(
        self, name: str, values: Mapping[str, Tensor], ask: Callable[[Any], Any], run: Callable[[], object]
    ) -> Any:
        answers = []

        def visit(site: Site) -> None:
            if site["name"] == name:
                answers.append(ask(site["fn"]))
                raise _Reached
            if site["name"] in values:
                # A categorical site gives whole numbers, which the module may index with.
                like = (self.sites.get(site["name"]) or self.priors[site["name"]])["value"]
                value = values[site["name"]]
                site["value"] = value if like.is_floating_point() else value.to(like.dtype)

        with suppress(_Reached), pyro.poutine.block(), _Visitor(visit):
            run()
        return answers[0]

    def _touch_priors(self) -> None:
        with self.modules[0]._pyro_context if self.modules else nullcontext():
            for module in self.modules:
                for name in module._pyro_samples:
                    getattr(module, name)

    def _sites(self, run: Callable[[], object]) -> dict[str, Site]:
        with pyro.poutine.block():
            nodes = pyro.poutine.trace(run).get_trace().nodes
        return {
            n: s
            for n, s in nodes.items()
            if s["type"] == "sample" and not pyro.poutine.util.site_is_subsample(s)
        }


def _failure(error: BaseException) -> str:
    """Say what the module raised, and at which line of its own code. Pyro's trace wraps that in an error of its own."""
    while type(error.__cause__) is type(error) and error.__cause__:
        error = error.__cause__
    frames = [
        (frame, line)
        for frame, line in traceback.walk_tb(error.__traceback__)
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    ]
    message = f"the model failed with {type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
    if frames:
        last = traceback.StackSummary.extract(frames[-1:])[0]
        message += f", at line {last.lineno} in {last.name}"
        if last.line:
            message += f" ({last.line})"
    if not frames or re.search("shape|size|dimension|ambiguous|element", str(error)):
        message += (
            ". It must take no arguments, describe one row, and work when every site holds a vector of rows"
        )
    return message


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """Seed torch's generators for the CPU and any GPUs in use, and then put the caller's states back.

    `torch.manual_seed` would also reseed devices that have not started, whose states cannot be saved.
    """
    gpus = torch.cuda.default_generators  # empty until CUDA starts
    with torch.random.fork_rng(devices=range(len(gpus)), device_type="cuda"):
        for generator in (torch.default_generator, *gpus):
            generator.manual_seed(seed)
        yield


def is_deterministic(site: Site) -> bool:
    return bool(site["infer"].get("_deterministic"))

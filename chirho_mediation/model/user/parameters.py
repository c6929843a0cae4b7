"""A module's parameters as named sites, each a flat vector with a prior."""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import ComposeTransform, ReshapeTransform, biject_to

from chirho_mediation.errors import OptionError
from chirho_mediation.model.chunks import chunk_size
from chirho_mediation.model.node import Broadcasting, Parameters, SitePrior
from chirho_mediation.model.user.program import Program

PREFIX = "model."
FIRST_STEP = 0.01


class ModuleParameters:
    """The plain parameters that are fitted, which get the prior sds in `spread`, then the `PyroSample` attributes."""

    def __init__(self, program: Program, spread: Mapping[str, float], is_network: bool = False) -> None:
        self.program = program
        self.spread = spread
        self.is_network = is_network
        self.vectorises = True
        self.shapes = {name: tuple(program.parameters[name].shape) for name in spread}
        self.shapes |= {name: tuple(site["value"].shape) for name, site in program.priors.items()}
        self.priors: dict[str, SitePrior] = {
            PREFIX + name: _PlainPrior(program.parameters[name].detach().cpu().flatten().numpy(), sd)
            for name, sd in spread.items()
        }
        rng = np.random.default_rng(0)
        self.priors |= {PREFIX + name: _SampledPrior(self, name, rng) for name in program.priors}

    def flattened(self, parameters: Parameters, names: Sequence[str], like: Tensor) -> Tensor:
        """Join some sites' values into [..., size]."""
        parts = [parameters[PREFIX + name] for name in names]
        shape = np.broadcast_shapes((1,), *(part.shape[:-1] for part in parts))
        return torch.cat([like.new_zeros(*shape, 0), *(part.expand(*shape, -1) for part in parts)], -1)

    def unflattened(self, vector: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        parts = vector.split([prod(self.shapes[name]) for name in names]) if names else ()
        return {name: part.reshape(self.shapes[name]) for name, part in zip(names, parts, strict=True)}

    def at_site(
        self, name: str, vector: Tensor, values: Mapping[str, Tensor], ask: Callable[[Any], Any]
    ) -> Any:
        named = self.unflattened(vector, list(self.shapes))
        plain = {name: named.pop(name) for name in self.spread}
        return self.program.at_site(name, plain, {**values, **named}, ask)

    def map_draws(self, function: Callable[..., tuple[Tensor, ...]], *batched: Tensor) -> Sequence[Tensor]:
        """Apply a function along the first axis. The module sees one draw, so its code need not broadcast."""
        if self.vectorises and len(batched[0]) > 1:
            try:
                # A hidden layer makes the rows that much wider.
                widest = max((shape[0] for shape in self.shapes.values() if len(shape) > 1), default=1)
                numbers = batched[-1][0].numel() * widest
                at_once = max(8 * chunk_size(batched[0].device) // max(numbers, 1), 1)
                chunk = at_once if at_once < len(batched[0]) else None
                with self.program.running():
                    return torch.func.vmap(function, randomness="same", chunk_size=chunk)(*batched)
            except OptionError:  # it branches on values, or writes in place
                self.vectorises = False
        with self.program.running():
            return [torch.stack(parts) for parts in zip(*map(function, *batched), strict=True)]


class _ModulePrior:
    null_space = None
    first: np.ndarray

    @property
    def size(self) -> int:
        return len(self.first)

    @property
    def start(self) -> tuple[np.ndarray, np.ndarray]:
        return self.first, FIRST_STEP * np.eye(self.size)


class _PlainPrior(_ModulePrior):
    """Independent normals around 0."""

    transform = biject_to(dist.constraints.real)

    def __init__(self, first: np.ndarray, sd: float) -> None:
        self.first = first
        self.sd = sd
        self.by_device: dict[torch.device, dist.Distribution] = {}

    def distribution(self, device: torch.device, earlier: Parameters) -> dist.Distribution:
        if device not in self.by_device:
            zeros = torch.zeros(self.size, dtype=torch.float64, device=device)
            self.by_device[device] = dist.Normal(zeros, zeros + self.sd, validate_args=False).to_event(1)
        return self.by_device[device]


class _SampledPrior(_ModulePrior):
    """The prior of a `PyroSample`, which may depend on those before it."""

    def __init__(self, owner: ModuleParameters, name: str, rng: np.random.Generator) -> None:
        self.owner = owner
        self.name = name
        shape = owner.shapes[name]
        support = owner.program.priors[name]["fn"].support
        if support.is_discrete:
            raise OptionError(
                f"the PyroSample {name!r} is discrete; only continuous parameters can be fitted"
            )
        free = biject_to(support).inverse_shape(torch.Size(shape))
        self.transform = ComposeTransform(
            [
                ReshapeTransform(torch.Size([prod(free)]), free),
                biject_to(support),
                ReshapeTransform(torch.Size(shape), torch.Size([prod(shape)])),
            ]
        )
        self.first = 0.1 * rng.standard_normal(prod(free))

    def distribution(self, device: torch.device, earlier: Parameters) -> "_SampledDistribution":
        return _SampledDistribution(self.owner, self.name, dict(earlier), device)


class _SampledDistribution(Broadcasting):
    def __init__(self, owner: ModuleParameters, name: str, earlier: Parameters, device: torch.device) -> None:
        super().__init__((), [prod(owner.shapes[name])])
        self.owner = owner
        self.name = name
        self.earlier = earlier
        self.device = device

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        owner = self.owner
        name = self.name
        program = self.owner.program
        names = list(program.priors)[: list(program.priors).index(name)]
        vectors = owner.flattened(
            self.earlier, names, torch.zeros((), dtype=torch.float64, device=self.device)
        )
        by_draw = () if vectors.shape[:-1] == (1,) else vectors.shape[:-1]
        shape = (*sample_shape, *np.broadcast_shapes(by_draw, self.batch_shape))
        vectors = vectors.expand(*(shape or (1,)), -1).flatten(0, -2)
        with program.running():
            draws = [program.sample_prior(name, owner.unflattened(x, names)) for x in vectors]
        return torch.stack(draws).to(vectors).reshape(*shape, *self.event_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        owner = self.owner
        name = self.name
        program = self.owner.program
        if name in program.fixed_priors:
            with program.running():
                density = program.priors[name]["fn"].log_prob(
                    value.reshape((*value.shape[:-1], *owner.shapes[name]))
                )
            return density.reshape(*value.shape[:-1], -1).sum(-1)
        names = list(program.priors)[: list(program.priors).index(name) + 1]
        vectors = owner.flattened({**self.earlier, PREFIX + name: value}, names, value)
        (density,) = owner.map_draws(
            lambda x: (program.log_prior(name, owner.unflattened(x, names)),), vectors.flatten(0, -2)
        )
        return density.view(vectors.shape[:-1])

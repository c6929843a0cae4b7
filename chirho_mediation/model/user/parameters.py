"""A module's parameters as one unconstrained vector, with a prior."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor

from chirho_mediation.errors import OptionError
from chirho_mediation.model.user.program import Program


@dataclass(frozen=True, eq=False)
class Layout:
    """The plain parameters that are fitted, then the `PyroSample` attributes, with their shapes."""

    plain: dict[str, tuple[int, ...]]
    sampled: dict[str, tuple[int, ...]]
    spread: np.ndarray  # the prior sd of each plain entry

    @property
    def size(self) -> int:
        return sum(map(prod, (*self.plain.values(), *self.sampled.values())))


class Parameters:
    def __init__(self, program: Program, layout: Layout) -> None:
        self.program, self.layout = program, layout
        self.transforms = {
            name: torch.distributions.biject_to(program.priors[name]["fn"].support) for name in layout.sampled
        }
        self.vectorises = True

    def unpack(self, theta: Tensor) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
        """Split [size] into plain parameters, and unconstrained values of the sampled ones."""
        parts, start = [], 0
        for shapes in (self.layout.plain, self.layout.sampled):
            parts.append(
                {
                    n: theta[start : (start := start + prod(shape))].reshape(shape)
                    for n, shape in shapes.items()
                }
            )
        return parts[0], parts[1]

    def at_site(
        self, name: str, theta: Tensor, values: Mapping[str, Tensor], ask: Callable[[Any], Any]
    ) -> Any:
        plain, free = self.unpack(theta)
        sampled = {site: self.transforms[site](value) for site, value in free.items()}
        return self.program.at_site(name, plain, {**values, **sampled}, ask)

    def log_prior(self, theta: Tensor) -> Tensor:
        def one(theta: Tensor) -> tuple[Tensor]:
            free = self.unpack(theta)[1]
            values = {site: self.transforms[site](value) for site, value in free.items()}
            stretch = [
                self.transforms[site].log_abs_det_jacobian(free[site], values[site]).sum() for site in free
            ]
            return (torch.stack(self.program.log_prior(values) + stretch).sum(),)

        spread = theta.new_tensor(self.layout.spread)
        weak = -0.5 * (theta[..., : len(spread)] / spread).square().sum(-1)
        return (
            weak + self.each(one, theta.reshape(-1, theta.shape[-1]))[0].view(weak.shape)
            if self.transforms
            else weak
        )

    def each(self, function: Callable[..., tuple[Tensor, ...]], *batched: Tensor) -> Sequence[Tensor]:
        """Apply a function along the first axis. The module sees one draw, so its code need not broadcast."""
        if self.vectorises:
            try:
                with self.program.running():
                    return torch.func.vmap(function)(*batched)
            except OptionError:  # it branches on values, or writes in place
                self.vectorises = False
        with self.program.running():
            return [torch.stack(parts) for parts in zip(*map(function, *batched), strict=True)]


class ModulePrior(dist.TorchDistribution):
    arg_constraints: ClassVar[dict[str, object]] = {}
    support = dist.constraints.real_vector

    def __init__(self, parameters: Parameters) -> None:
        self.parameters = parameters
        super().__init__(torch.Size(), torch.Size([parameters.layout.size]), validate_args=False)

    def expand(self, batch_shape: Sequence[int], _instance: object = None) -> "ModulePrior":
        return self

    def log_prob(self, theta: Tensor) -> Tensor:
        return self.parameters.log_prior(theta)

"""One structural equation: a variable as a function of its parents and its own noise."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.nn import PyroModule
from torch import Tensor

from chirho_mediation.families import family_for
from chirho_mediation.families.base import Family
from chirho_mediation.model.design import Design
from chirho_mediation.model.expressions import Values
from chirho_mediation.model.prior import Prior


@dataclass(frozen=True)
class Form:
    """What an equation is, apart from its parameters."""

    column: str
    formula: str
    family_name: str
    link: str
    design: Design
    support: tuple[float, ...] = ()  # with levels: the value that stands for each

    @cached_property
    def family(self) -> Family:
        return family_for(self.column, self.family_name, self.link, len(self.support))

    @property
    def parents(self) -> tuple[str, ...]:
        return self.design.columns

    @property
    def size(self) -> int:
        return self.family.predictors * self.design.width + self.family.extras

    def split(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Split [..., size] into coefficients [..., predictors, width] and extras [..., extras]."""
        shape = (self.family.predictors, self.design.width)
        return theta[..., : shape[0] * shape[1]].unflatten(-1, shape), theta[..., shape[0] * shape[1] :]

    def position(self, value: Tensor) -> Tensor:
        """Map a column's values to what the family takes."""
        if self._values_are_positions:
            return value
        return torch.searchsorted(value.new_tensor(self.support), value.contiguous()).to(value.dtype)

    def value(self, position: Tensor) -> Tensor:
        return position if self._values_are_positions else position.new_tensor(self.support)[position.long()]

    @property
    def _values_are_positions(self) -> bool:
        return self.support == tuple(range(len(self.support)))


class Conditional(dist.TorchDistribution):
    """A variable's distribution given its parents.

    It scores observations as any distribution does. A sample from it is a function of `noise`, so
    worlds that share the noise describe the same person.
    """

    arg_constraints: ClassVar[dict[str, object]] = {}
    support = dist.constraints.real

    def __init__(
        self, form: Form, eta: Tensor, extra: Tensor, noise: Tensor, shape: Sequence[int] = ()
    ) -> None:
        self.form, self.eta, self.extra, self.noise = form, eta, extra, noise
        shape = np.broadcast_shapes(eta.shape[:-1], noise.shape[:-1], shape)
        super().__init__(torch.Size(shape), validate_args=False)

    def expand(self, batch_shape: torch.Size, _instance: object = None) -> "Conditional":
        return Conditional(self.form, self.eta, self.extra, self.noise, batch_shape)

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        value = self.form.value(self.form.family.value(self.eta, self.extra, self.noise))
        return value.expand(*sample_shape, *self.batch_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return self.form.family.log_prob(self.eta, self.extra, self.form.position(value))

    @property
    def mean(self) -> Tensor:
        family = self.form.family
        if not family.has_levels:
            return family.mean(self.eta, self.extra)
        if self.form.support == (0, 1):
            return family.probability(self.eta, self.extra, 1)
        return family.probabilities(self.eta, self.extra) @ self.eta.new_tensor(self.form.support)


class Mechanism(PyroModule):
    """An equation with a prior on its parameters, which are one unconstrained vector, `theta`."""

    def __init__(self, form: Form, prior: Prior) -> None:
        super().__init__()
        self.form, self.prior = form, prior
        # Buffers follow .to(device); a distribution built once would stay behind.
        self.register_buffer("prior_mean", torch.tensor(prior.mean))
        self.register_buffer("prior_scale", torch.tensor(prior.scale))
        self.register_buffer("blind", torch.tensor(prior.blind))

    @property
    def site(self) -> str:
        return f"{self.form.column}.theta"

    def sample_theta(self) -> Tensor:
        prior = dist.MultivariateNormal(self.prior_mean, scale_tril=self.prior_scale, validate_args=False)
        return pyro.sample(self.site, prior)

    def forward(
        self, theta: Tensor, values: Values, noise: Tensor, moving: Collection[str], treatment: str
    ) -> Conditional:
        """`theta` is [size] or [..., 1, size], values are [..., rows], and noise is [..., rows, noises]."""
        coefficients, extra = self.form.split(torch.atleast_2d(theta))
        eta = self.form.design.predictor(values, coefficients, moving, treatment)
        return Conditional(self.form, eta, extra, noise)

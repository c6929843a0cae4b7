"""A set of parameters whose posterior is independent of all the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import accumulate
from operator import add

import pyro
import torch
from torch import Tensor

from chirho_mediation.model.likelihood import Likelihood
from chirho_mediation.model.mechanism import Mechanism


@dataclass(frozen=True, eq=False)
class Block:
    """Called, it is a Pyro program: its mechanisms' priors, and their data as one factor."""

    mechanisms: Sequence[Mechanism]
    likelihood: Likelihood
    start: Tensor  # [..., size]: where the search for the mode begins

    def __call__(self) -> None:
        theta = torch.cat([mechanism.sample_theta() for mechanism in self.mechanisms], dim=-1)
        pyro.factor("likelihood", self.likelihood(theta))

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(mechanism.form.column for mechanism in self.mechanisms)

    @property
    def prior_scale(self) -> Tensor:
        return torch.block_diag(*(mechanism.prior_scale for mechanism in self.mechanisms))

    def by_site(self, theta: Tensor) -> dict[str, Tensor]:
        parts = theta.tensor_split(
            list(accumulate(mechanism.form.size for mechanism in self.mechanisms))[:-1], -1
        )
        return {mechanism.site: part for mechanism, part in zip(self.mechanisms, parts, strict=True)}

    def log_density(self, theta: Tensor) -> Tensor:
        """Map [..., particles, size] to the unnormalised log posterior, [..., particles]."""
        trace = pyro.poutine.trace(pyro.condition(self, data=self.by_site(theta))).get_trace()
        sites = [site for site in trace.nodes.values() if site["type"] == "sample"]
        return reduce(add, (site["fn"].log_prob(site["value"]) for site in sites))

    def with_gradient(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log posterior and its gradient."""
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            density = self.log_density(theta)
            return density.detach(), torch.autograd.grad(density.sum(), theta)[0]

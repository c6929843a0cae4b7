"""A set of parameters whose posterior is independent of all the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from operator import add

import pyro
import torch
from torch import Tensor

from chirho_mediation.likelihood.base import Likelihood
from chirho_mediation.likelihood.joint import Joint
from chirho_mediation.likelihood.piece import Piece
from chirho_mediation.model.mechanism import Mechanism


@dataclass(frozen=True, eq=False)
class Block:
    """Called, it is a Pyro program: its mechanisms' priors, and their data as one factor."""

    mechanisms: Sequence[Mechanism]
    likelihood: Likelihood
    start: Tensor  # [..., size]: where the search for the mode begins
    scale: Tensor  # [..., size, size]: the size of its first steps
    complete: Sequence[Piece] = ()  # the complete rows of each equation
    simpler: Sequence["Block"] = ()  # one for each site; their modes are a better start

    def __call__(self) -> None:
        thetas = {site: mechanism.sample_theta() for site, mechanism in self.owners.items()}
        pyro.factor("likelihood", self.likelihood(thetas))

    @cached_property
    def owners(self) -> dict[str, Mechanism]:
        return {mechanism.site: mechanism for mechanism in self.mechanisms}

    @property
    def columns(self) -> tuple[str, ...]:
        return tuple(mechanism.form.column for mechanism in self.mechanisms)

    @property
    def pieces(self) -> list[Piece]:
        """The likelihood row by row."""
        return [*self.complete, *(self.likelihood.completed if isinstance(self.likelihood, Joint) else ())]

    def by_site(self, theta: Tensor) -> dict[str, Tensor]:
        ends = list(accumulate(mechanism.form.size for mechanism in self.owners.values()))
        return dict(zip(self.owners, theta.tensor_split(ends[:-1], -1), strict=True))

    def log_density(self, theta: Tensor) -> Tensor:
        """Map [..., particles, size] to the unnormalised log posterior, [..., particles]."""
        return _log_joint(pyro.condition(self, data=self.by_site(theta)))

    def log_prior(self, theta: Tensor) -> Tensor:
        priors = [mechanism.sample_theta for mechanism in self.owners.values()]
        return _log_joint(pyro.condition(lambda: [prior() for prior in priors], data=self.by_site(theta)))

    def with_gradient(self, theta: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log posterior and its gradient."""
        with torch.enable_grad():
            theta = theta.detach().requires_grad_()
            density = self.log_density(theta)
            return density.detach(), torch.autograd.grad(density.sum(), theta)[0]


def _log_joint(program: object) -> Tensor:
    sites = [
        site for site in pyro.poutine.trace(program).get_trace().nodes.values() if site["type"] == "sample"
    ]
    return reduce(add, (site["fn"].log_prob(site["value"]) for site in sites))

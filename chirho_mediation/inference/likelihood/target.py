"""The posterior density that the mode, SVI, the importance check and HMC all take."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import accumulate
from operator import add
from typing import Any, NamedTuple

import numpy as np
import pyro
import torch
from scipy.linalg import block_diag
from torch import Tensor

from chirho_mediation.inference.likelihood.by_row import RowLikelihood
from chirho_mediation.inference.likelihood.cluster_integral import ClusterLikelihood
from chirho_mediation.inference.likelihood.handler import Likelihood, Observe
from chirho_mediation.inference.likelihood.latent_block import LatentBlock
from chirho_mediation.inference.likelihood.marginal import MarginalLikelihood
from chirho_mediation.model.dataset import Dataset, Observed
from chirho_mediation.model.node import Parameters, SitePrior
from chirho_mediation.model.prior import LinkedNormal, Prior
from chirho_mediation.model.structural import StructuralModel
from chirho_mediation.progress import tick


class Normal(NamedTuple):
    """The distribution of `mean + scale @ z`, for standard normal z."""

    mean: Tensor  # [analyses, size]
    scale: Tensor  # [analyses, size, size]

    def __call__(self, z: Tensor) -> Tensor:
        """Map whitened points [..., particles, size] to [analyses, particles, size]."""
        if z.dim() == 2 and self.mean.dim() == 2 and len(self.mean) == len(self.scale) > 1:
            # One product serves a whole stack, and leaves each parameter's particles side by side for what follows.
            points = torch.addmm(self.mean.reshape(-1, 1), self.scale.flatten(0, 1), z.T)
            return points.unflatten(0, self.mean.shape).mT
        return (z @ self.scale.mT).add_(self.mean[..., None, :])

    def of_analyses(self, index: Tensor) -> "Normal":
        return Normal(self.mean[index], self.scale[index])

    @classmethod
    def joined(cls, parts: Sequence["Normal"]) -> "Normal":
        """Put independent parts side by side."""
        mean = torch.cat([part.mean for part in parts], -1)
        ends = accumulate(part.mean.shape[-1] for part in parts)
        rows = [
            torch.nn.functional.pad(part.scale, (end - part.mean.shape[-1], mean.shape[-1] - end))
            for part, end in zip(parts, ends, strict=True)
        ]
        return cls(mean, torch.cat(rows, -2))


@dataclass(frozen=True, eq=False)
class Target:
    """Some of the model's nodes, conditioned on data, whose parameters are independent of all the others'.

    A point holds the unconstrained values of their parameter sites. Points come as [analyses, particles, size].
    """

    model: StructuralModel
    nodes: tuple[str, ...]
    data: Dataset
    likelihood: Likelihood
    analyses: int = 1
    complete: Sequence[RowLikelihood] = ()  # the complete rows of each node
    simpler: Sequence["Target"] = ()  # of complete rows alone; their modes are a better start

    def program(self, batch: Likelihood | None = None) -> None:
        """Run the model on the data, or on a minibatch of it. This is the Pyro program that is fitted."""
        with Observe(batch or self.likelihood, self.nodes, self._columns, self.priors):
            self.model(self._columns, only=self.nodes)

    def log_prob(self, points: Tensor, batch: Likelihood | None = None) -> Tensor:
        """Return the unnormalised log posterior, [analyses, particles]. It is the sum over the program's sites."""
        tick()
        if self.normal_prior is not None:
            return self.normal_prior.log_prob(points) + (batch or self.likelihood)(self.parameters_at(points))
        parameters, log_jacobian = self.constrain(points)
        with _Score({site: x[..., None, :] for site, x in parameters.items()}) as score:
            self.program(batch)
        return reduce(add, score.log_densities).squeeze(-1) + log_jacobian

    def with_gradient(self, points: Tensor, batch: Likelihood | None = None) -> tuple[Tensor, Tensor]:
        """Return the log posterior, [analyses, particles], and its gradient, [analyses, particles, size]."""
        with torch.enable_grad():
            points = points.detach().requires_grad_()
            density = self.log_prob(points, batch)
            return density.detach(), torch.autograd.grad(density.sum(), points)[0]

    def parameters_at(self, points: Tensor) -> dict[str, Tensor]:
        """Return each site's values, [..., size]."""
        return {site: self.priors[site].transform(free) for site, free in self._split(points).items()}

    def constrain(self, points: Tensor) -> tuple[dict[str, Tensor], Tensor | float]:
        """Also return the log-determinant of that change of variables."""
        parameters = {}
        log_jacobian = 0.0
        for site, free in self._split(points).items():
            prior = self.priors[site]
            value = prior.transform(free)
            parameters[site] = value
            if value is not free:
                stretch = prior.transform.log_abs_det_jacobian(free, value)
                if not prior.transform.domain.event_dim:
                    stretch = stretch.sum(-1)
                log_jacobian = log_jacobian + stretch
        return parameters, log_jacobian

    def by_site(self, normal: Normal) -> dict[str, Normal]:
        """Return each site's margin."""
        parts = zip(
            self.priors,
            normal.mean.tensor_split(self.boundaries, -1),
            normal.scale.tensor_split(self.boundaries, -2),
            strict=True,
        )
        return {site: Normal(mean, torch.linalg.qr(rows.mT, mode="r").R.mT) for site, mean, rows in parts}

    def start(self, modes: Mapping[str, Normal] = {}, draws: Parameters = {}) -> Normal:
        """Where a search for the mode begins: at a site's earlier draws, [draws, size], or mode, if it has any."""
        parts = []
        for site, prior in self.priors.items():
            if site in draws:
                free = prior.transform.inv(draws[site])
                mean = free.mean(0)
                scale = free.std(0).diag_embed()
            elif site in modes:
                mean, scale = modes[site]
            else:
                mean, scale = (torch.as_tensor(np.array(x), device=self.data.device) for x in prior.start)
            size = mean.shape[-1]
            mean = mean.reshape(-1, size)
            scale = scale.reshape(-1, size, size)
            parts.append(Normal(mean.expand(self.analyses, -1), scale.expand(self.analyses, -1, -1)))
        return Normal.joined(parts)

    @cached_property
    def priors(self) -> dict[str, SitePrior]:
        return {site: prior for name in self.nodes for site, prior in self.model.nodes[name].priors.items()}

    @cached_property
    def boundaries(self) -> list[int]:
        """Where in a point each site but the first begins."""
        return list(accumulate(prior.size for prior in self.priors.values()))[:-1]

    @cached_property
    def columns(self) -> tuple[str, ...]:
        """The nodes that users know by name."""
        equations = (self.model.nodes[name].equation for name in self.nodes)
        return tuple(e.name for e in equations if e.name in self.model.equations or e.for_gaps)

    @property
    def marginal(self) -> MarginalLikelihood | None:
        return self.likelihood if isinstance(self.likelihood, MarginalLikelihood) else None

    @property
    def clusters(self) -> ClusterLikelihood | None:
        return self.marginal.clusters if self.marginal else None

    @property
    def block(self) -> LatentBlock | None:
        return next(
            (node for rows in self.complete for node in rows.nodes if isinstance(node, LatentBlock)), None
        )

    @property
    def by_row(self) -> list[RowLikelihood]:
        return [*self.complete, *(self.marginal.completed if self.marginal else ())]

    def _split(self, points: Tensor) -> dict[str, Tensor]:
        """Return each site's unconstrained values. Short ones are copied, since kernels crawl over a strided axis."""
        parts = points.split([prior.size for prior in self.priors.values()], -1)
        return {
            site: free.contiguous() if free.shape[-1] < 4 and free.stride(-1) == 1 else free
            for site, free in zip(self.priors, parts, strict=True)
        }

    @cached_property
    def normal_prior(self) -> LinkedNormal | None:
        """The sites' priors as one normal distribution of a point. A module's may be anything, and then it is None."""
        priors = [prior for prior in self.priors.values() if isinstance(prior, Prior)]
        if len(priors) < len(self.priors):
            return None
        mean = np.concatenate([prior.mean for prior in priors])
        return LinkedNormal(Prior(mean, block_diag(*(prior.scale for prior in priors))), self.data.device)

    @cached_property
    def _columns(self) -> Observed:
        read = (name for node in self.nodes for name in self.model.nodes[node].equation.columns)
        return self.data.columns(
            name for name in dict.fromkeys([self.model.treatment, *read]) if name in self.data.values
        )


class _Score(pyro.poutine.messenger.Messenger):
    """Does the work of Pyro's `condition` and `trace` at a third of their cost."""

    def __init__(self, parameters: Parameters) -> None:
        super().__init__()
        self.parameters = parameters
        self.log_densities: list[Tensor] = []

    def _pyro_sample(self, site: dict[str, Any]) -> None:
        site["value"] = self.parameters.get(site["name"], site["value"])
        site["stop"] = True
        self.log_densities.append(site["fn"].log_prob(site["value"]))

"""Coordinates around a point, in which each parameter is unconstrained and has the unit of its prior."""

from collections.abc import Collection, Mapping
from itertools import accumulate

import torch
from torch import Tensor

from chirho_mediation.model.node import Parameters, SitePrior

MAX_MOVE = (
    1.5  # on the scale of a parameter's link: an expansion around the centre is not trusted beyond this
)
LINEAR_SITES = ("coefficients", "zero", "baseline", "time_varying")


class Frame:
    def __init__(self, priors: Mapping[str, SitePrior], centre: Parameters) -> None:
        """`centre` has one particle."""
        self.transforms = {site: prior.transform for site, prior in priors.items()}
        self.centre = self._unconstrained(centre)
        scales = [self.centre.new_tensor(prior.start[1]) for prior in priors.values()]
        self.scale = torch.block_diag(*scales)
        self.ends = list(accumulate(map(len, scales)))[:-1]
        self.whitener = torch.linalg.inv(self.scale)

    def __len__(self) -> int:
        return len(self.scale)

    def coordinates(self, parameters: Parameters) -> Tensor:
        """Return [particles, size]."""
        return (self._unconstrained(parameters) - self.centre) @ self.whitener.T

    def bounded(self, parameters: Parameters) -> Tensor:
        """The same near the centre. Only coefficients go far, since nothing else has a likelihood like a parabola."""
        parts = (self._unconstrained(parameters) - self.centre).tensor_split(self.ends, -1)
        moves = [
            x if site.endswith(LINEAR_SITES) else MAX_MOVE * (x / MAX_MOVE).tanh()
            for site, x in zip(self.transforms, parts, strict=True)
        ]
        return torch.cat(moves, -1) @ self.whitener.T

    def parameters(self, x: Tensor) -> dict[str, Tensor]:
        """Map coordinates, [particles, size], back to each site's values."""
        parts = (self.centre + x @ self.scale.T).tensor_split(self.ends, -1)
        return {
            site: transform(part)
            for (site, transform), part in zip(self.transforms.items(), parts, strict=True)
        }

    def axes_of(self, sites: Collection[str]) -> list[int]:
        spans = zip(self.transforms, [0, *self.ends], [*self.ends, len(self)], strict=True)
        return [axis for site, start, stop in spans if site in sites for axis in range(start, stop)]

    def _unconstrained(self, parameters: Parameters) -> Tensor:
        return torch.cat([transform.inv(parameters[site]) for site, transform in self.transforms.items()], -1)

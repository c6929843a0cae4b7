"""A parameter site's prior: normal on the scale of its link."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyro.distributions as dist
import torch
from torch import Tensor
from torch.distributions import Transform, biject_to

from chirho_mediation.model.families.normal import HALF_LOG_TAU
from chirho_mediation.model.node import Broadcasting, Parameters

_SUPPORTS = {
    "identity": dist.constraints.real,
    "log": dist.constraints.positive,
}
_TRANSFORMS = {
    "identity": biject_to(dist.constraints.real),
    "log": dist.transforms.ExpTransform(),
}


@dataclass(frozen=True, eq=False)
class Prior:
    mean: np.ndarray  # [size]
    scale: np.ndarray  # [size, size], lower triangular
    link: str = "identity"
    null_space: np.ndarray | None = None
    initial: tuple[np.ndarray, np.ndarray] | None = None  # a better start than its own mean and scale
    _by_device: dict[torch.device, "LinkedNormal"] = field(default_factory=dict, init=False, repr=False)

    @property
    def transform(self) -> Transform:
        return _TRANSFORMS[self.link]

    @property
    def size(self) -> int:
        return self.mean.shape[-1]

    @property
    def first(self) -> np.ndarray:
        return self.start[0]

    @property
    def start(self) -> tuple[np.ndarray, np.ndarray]:
        return self.initial or (self.mean, self.scale)

    def distribution(self, device: torch.device, earlier: Parameters) -> "LinkedNormal":
        if device not in self._by_device:
            self._by_device[device] = LinkedNormal(self, device)
        return self._by_device[device]


def scaled_priors(priors: dict[str, Prior], factor: float) -> dict[str, Prior]:
    return {
        site: replace(
            p, scale=p.scale * factor, null_space=None if p.null_space is None else p.null_space * factor
        )
        for site, p in priors.items()
    }


class LinkedNormal(Broadcasting):
    """A transformed multivariate normal. It inverts its scale once, where torch's would solve at every call."""

    def __init__(self, prior: Prior, device: torch.device) -> None:
        log_volume = (
            np.log(np.diagonal(prior.scale, axis1=-2, axis2=-1)).sum(-1) + prior.mean.shape[-1] * HALF_LOG_TAU
        )
        arrays = [prior.mean, prior.scale, np.linalg.inv(prior.scale), np.asarray(log_volume)]
        self.loc, self.scale_tril, self.whitener, self.log_volume = (
            torch.as_tensor(x, device=device) for x in arrays
        )
        self.link = prior.link
        self.transform = prior.transform
        self.support = dist.constraints.independent(_SUPPORTS[prior.link], 1)
        super().__init__(self.loc.shape[:-1], self.loc.shape[-1:])

    def sample(self, sample_shape: Sequence[int] = ()) -> Tensor:
        z = self.loc.new_empty(*sample_shape, *self.batch_shape, *self.event_shape).normal_()
        return self.transform(self.loc + z @ self.scale_tril.T)

    def log_prob(self, value: Tensor) -> Tensor:
        free = self.transform.inv(value)
        z = (free - self.loc) @ self.whitener.T
        density = -0.5 * z.square().sum(-1) - self.log_volume
        if self.link == "identity":
            return density
        return density - self.transform.log_abs_det_jacobian(free, value).sum(-1)

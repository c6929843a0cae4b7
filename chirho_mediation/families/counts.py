"""What the families of counts share: a log link, and quantiles found by search."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.families.base import Family
from chirho_mediation.families.normal import ENDLESS, normal_cdf, normal_score
from chirho_mediation.families.special import rough_gamma_quantile

PRIOR_SPREAD = 2.5


class Counts(Family):
    links = ("log",)
    counts = True
    accepts = "whole numbers from 0"

    @abstractmethod
    def tail(self, mean: Tensor, extra: Tensor, y: Tensor, upper: bool) -> Tensor:
        """Return the probability of at most `y` or, if `upper`, of more."""

    @abstractmethod
    def variance(self, mean: Tensor, extra: Tensor) -> Tensor: ...

    def supports(self, y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y % 1 == 0)

    def mean(self, eta: Tensor, extra: Tensor) -> Tensor:
        return eta[..., 0].exp()

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        mean, z = torch.broadcast_tensors(
            self.mean(eta, extra).clamp(1e-100, 1e12), noise[..., 0].clamp(max=7)
        )
        scale = self.variance(mean, extra) / mean
        probe = (rough_gamma_quantile(mean / scale, z) * scale).nan_to_num(0.0).round().flatten()
        shape, target = mean.shape, normal_cdf(z).flatten()
        mean, extra = mean.flatten(), extra.expand(*shape, -1).flatten(0, -2)
        low, high = torch.full_like(probe, -1), torch.full_like(probe, torch.inf)  # low < the value <= high
        open_, stride = torch.arange(len(probe), device=probe.device), 1.0
        while len(open_) and stride < 2**120:  # stride out from the guess, then halve
            enough = self.tail(mean[open_], extra[open_], probe, upper=False) >= target[open_]
            low[open_], high[open_] = low[open_].where(enough, probe), probe.where(enough, high[open_])
            middle = ((low[open_] + high[open_]) / 2).floor()
            probe = torch.where(enough, (probe - stride).maximum(middle), (probe + stride).minimum(middle))
            unsettled = high[open_] - low[open_] > 1
            open_, probe, stride = open_[unsettled], probe[unsettled], 2.0 * stride
        return high.view(shape)

    def noise_range(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        mean = self.mean(eta, extra)
        low, high = (
            normal_score(self.tail(mean, extra, top, False), self.tail(mean, extra, top, True))
            for top in ((y - 1).clamp(min=0), y)
        )
        return low.where(y > 0, -ENDLESS), high

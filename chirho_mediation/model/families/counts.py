"""What the families of counts share: a log link, and quantiles found by search."""

from abc import abstractmethod
from dataclasses import fields, replace

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.model.families.family import Family, Traits
from chirho_mediation.model.families.normal import ENDLESS, normal_cdf, normal_score
from chirho_mediation.model.families.special import rough_gamma_quantile

# The search for a quantile is sure to end only within these limits.
_LOG_MEAN_RANGE = (-230.0, 27.6)  # means from 1e-100 to 1e12
_MAX_NOISE = 7  # the probability below it is still told apart from 1
_MAX_STRIDE = 2**120


class CountFamily(Family):
    links = ("log",)
    traits = Traits(counts=True, positive=True)
    accepts = "whole numbers from 0"

    @abstractmethod
    def tail(self, y: Tensor, upper: bool) -> Tensor:
        """Return the probability of at most `y` or, if `upper`, of more."""

    @property
    @abstractmethod
    def variance(self) -> Tensor: ...

    @staticmethod
    def supports(y: np.ndarray) -> np.ndarray:
        return (y >= 0) & (y % 1 == 0)

    @property
    def mean(self) -> Tensor:
        return self.eta.exp()

    def value(self, noise: Tensor) -> Tensor:
        """Return the smallest count whose cumulative probability reaches that of the noise, [..., rows].

        The search starts from the gamma distribution with the same mean and variance. It strides away from there,
        twice as far each time, until it has bracketed the count, and then bisects.
        """
        bounded = replace(self, eta=self.eta.clamp(*_LOG_MEAN_RANGE))
        scale, z = torch.broadcast_tensors(bounded.variance / bounded.mean, noise.clamp(max=_MAX_NOISE))
        guess = rough_gamma_quantile(bounded.mean / scale, z) * scale
        guess = guess.nan_to_num(0.0).round().flatten()
        target = normal_cdf(z).flatten()
        names = [field.name for field in fields(self) if field.name != "link"]
        flat = {name: getattr(bounded, name).expand(z.shape).flatten() for name in names}
        # Throughout, low < the count <= high.
        low = torch.full_like(guess, -1)
        high = torch.full_like(guess, torch.inf)
        searching = torch.arange(len(guess), device=guess.device)
        stride = 1.0
        while len(searching) and stride < _MAX_STRIDE:
            family = replace(self, **{name: parameter[searching] for name, parameter in flat.items()})
            enough = family.tail(guess, upper=False) >= target[searching]
            low[searching] = low[searching].where(enough, guess)
            high[searching] = guess.where(enough, high[searching])
            middle = ((low[searching] + high[searching]) / 2).floor()
            guess = torch.where(enough, (guess - stride).maximum(middle), (guess + stride).minimum(middle))
            unsettled = high[searching] - low[searching] > 1
            searching = searching[unsettled]
            guess = guess[unsettled]
            stride *= 2
        return high.view(z.shape)

    def noise_range(self, y: Tensor) -> tuple[Tensor, Tensor]:
        low = self._highest_noise((y - 1).clamp(min=0))
        high = self._highest_noise(y)
        return low.where(y > 0, -ENDLESS), high

    def _highest_noise(self, y: Tensor) -> Tensor:
        return normal_score(self.tail(y, upper=False), self.tail(y, upper=True))

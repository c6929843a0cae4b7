"""A time to an event, as an accelerated failure time model: the linear predictor is the log of its scale.

A censored time is passed as its negative, so that one tensor carries the whole observation.
"""

from math import log

import numpy as np
import torch
from torch import Tensor

from chirho_mediation.families.base import Defaults
from chirho_mediation.families.normal import ENDLESS, normal_score
from chirho_mediation.families.positive import Positive


class Weibull(Positive):
    name = "weibull"
    accepts = "times above 0"

    @property
    def extra_names(self) -> tuple[str, ...]:
        return ("shape",)

    def defaults(self, y: np.ndarray) -> Defaults:
        return Defaults(np.log([np.abs(y).sum() / max((y > 0).sum(), 1)]), 2.5, (0.0,), (1.5,))

    def log_prob(self, eta: Tensor, extra: Tensor, y: Tensor) -> Tensor:
        log_hazard = self._log_cumulative_hazard(eta, extra, y.abs().log())
        return (y > 0) * (log_hazard + (extra[..., 0] - y.abs().log())) - log_hazard.exp()

    def value(self, eta: Tensor, extra: Tensor, noise: Tensor) -> Tensor:
        log_hazard = (-torch.special.log_ndtr(-noise[..., 0])).log()
        return eta[..., 0].addcmul(log_hazard, (-extra[..., 0]).exp()).exp()

    def noise_range(self, eta: Tensor, extra: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
        hazard = self._log_cumulative_hazard(eta, extra, y.abs().log()).exp()
        z = normal_score(-(-hazard).expm1(), (-hazard).exp())
        return z, z.where(y > 0, ENDLESS)

    def mean(self, eta: Tensor, extra: Tensor) -> Tensor:
        return (eta[..., 0] + (1 + (-extra[..., 0]).exp()).lgamma()).exp()

    def survival(self, eta: Tensor, extra: Tensor, horizon: float) -> Tensor:
        return (-self._log_cumulative_hazard(eta, extra, log(horizon)).exp()).exp()

    def restricted_mean(self, eta: Tensor, extra: Tensor, horizon: float) -> Tensor:
        """The mean time lived before the horizon."""
        hazard = self._log_cumulative_hazard(eta, extra, log(horizon)).exp()
        return self.mean(eta, extra) * torch.special.gammainc((-extra[..., 0]).exp(), hazard)

    def _log_cumulative_hazard(self, eta: Tensor, extra: Tensor, log_time: Tensor | float) -> Tensor:
        return (log_time - eta[..., 0]) * extra[..., 0].exp()
